"""`final_number` against lm-eval's two GSM8K filters, on GSM8K's own solutions and on a model's answers.

python -m experiments.final_number gsm8k_test.jsonl gsm8k_train.jsonl --answers answers.jsonl

Every disagreement is printed. The model answers the first file's first questions, unless --answers exists already.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from specloop import Engine, Target
from specloop.data import Prompt, load_prompts
from specloop.evaluation.tasks import BUILT_IN

# The patterns of lm-eval 0.4.13's tasks/gsm8k/gsm8k.yaml, and which match each filter takes.
FILTERS = {"strict-match": (r"#### (\-?[0-9\.\,]+)", 0), "flexible-extract": (r"(-?[$0-9.,]{2,})|(-?[0-9]+)", -1)}
IGNORED = (",", r"\$", r"(?s).*#### ", r"\.$")


def lm_eval_score(name: str, reference: str, text: str) -> bool:
    pattern, index = FILTERS[name]
    matches = list(re.finditer(pattern, text.partition("Question:")[0]))  # lm-eval stops generating there
    if not matches:
        return False
    answer = "".join(matches[index].groups("")).strip()
    for ignored in IGNORED:
        answer, reference = re.sub(ignored, "", answer), re.sub(ignored, "", reference)
    return answer == reference


def generate(problems: Sequence[Prompt], options: argparse.Namespace) -> None:
    engine = Engine(Target.from_pretrained(options.target, dtype="bfloat16"), batch_size=48, prefix_cache=False)
    outputs = engine.generate(problems[: options.limit], max_new_tokens=options.max_new_tokens)
    rows = [{"index": i, "text": each.text, "finish_reason": each.finish_reason} for i, each in enumerate(outputs)]
    options.answers.write_text("".join(json.dumps(row) + "\n" for row in rows))


def compare(title: str, answers: Iterable[tuple[Prompt, str, bool]]) -> None:
    """Each answer is a problem, a text, and whether the text was cut."""
    counts: Counter[str] = Counter()
    for problem, text, cut in answers:
        reference = problem.reference or ""
        verdict = BUILT_IN["final_number"].judge(problem, text, cut=cut)
        counts.update(answers=1, cut=int(cut), unreadable=int(verdict is None), right=int(bool(verdict)))
        theirs = {name: lm_eval_score(name, reference, text) for name in FILTERS}
        for name, right in theirs.items():
            counts[f"right by {name}"] += right
            counts[f"disagreements with {name}"] += right != bool(verdict)
        if set(theirs.values()) != {bool(verdict)}:
            print(f"{problem.source}, {reference.splitlines()[-1]}: {verdict}, {cut=}, {theirs}\n  {text[-300:]!r}")
    print(f"{title}: {dict(counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", help="GSM8K's files")
    parser.add_argument("--answers", type=Path, help="where the model's answers are kept; without it, none are scored")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=200)
    options = parser.parse_args()
    files = [load_prompts(path) for path in options.data]
    problems = [problem for file in files for problem in file]
    compare("own solutions", ((each, each.reference or "", False) for each in problems))
    # A solution scored against itself passes however it is read. Its prose alone does not.
    compare("solutions without ####", ((each, (each.reference or "").partition("####")[0], False) for each in problems))
    if options.answers:
        if not options.answers.exists():
            generate(files[0], options)
        rows = map(json.loads, options.answers.read_text().splitlines())
        compare("model", ((files[0][row["index"]], row["text"], row["finish_reason"] == "length") for row in rows))


if __name__ == "__main__":
    main()
