"""GSM8K accuracy against speed, for the lossy rules and a lossless one.

python -m experiments.studies.lossy --data gsm8k_test.jsonl
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments.common import MODELS, MODELS_HELP, first_turns, print_table, with_interval
from experiments.studies.batch import Timed, figures, time_rounds
from experiments.studies.setting import INK, load_target, reporting
from specloop import Chain, DraftModel, Engine, Match, Output, Relaxed, Sampling, Target, Typical
from specloop.data import load_prompts
from specloop.evaluation.intervals import discordance_interval, proportion_interval, rate_interval
from specloop.evaluation.tasks import load_metrics, score_output

RULES = {
    "match": (Match(), "#3b8fd9"),
    "typical": (Typical(), "#e08a1e"),
    "relaxed, delta 0.2": (Relaxed(delta=0.2), "#9a77d1"),
    "relaxed": (Relaxed(), "#e0566b"),
}


def outputs_of(rounds: Sequence[Timed]) -> list[Output]:
    return [output for each in rounds for output in each.outputs]


def accuracy(right: Sequence[float], plain_right: Sequence[float]) -> dict[str, Any]:
    count, pairs = len(right), list(zip(right, plain_right, strict=True))
    gained, lost = pairs.count((1, 0)), pairs.count((0, 1))
    return {
        "accuracy": sum(right) / count,
        "accuracy_interval": proportion_interval(sum(right), count),
        "gained": gained,
        "lost": lost,
        "difference": (gained - lost) / count,
        "difference_interval": discordance_interval(gained, lost, count),
    }


def lengths(ours: Sequence[Timed], plain: Sequence[Timed]) -> dict[str, Any]:
    """A lossy rule changes the answers' lengths, so tokens a second need not say how soon a problem is done."""
    outputs, seconds = outputs_of(ours), [(b.seconds, a.seconds) for a, b in zip(ours, plain, strict=True)]
    steps = [count for output in outputs for count in output.emitted_per_step]
    return {
        "acceptance_length": sum(steps) / len(steps),
        "mean_tokens": sum(each.tokens for each in ours) / len(outputs),
        "cut_short": sum(output.finish_reason == "length" for output in outputs),
        "problem_speedup": sum(b for b, _ in seconds) / sum(a for _, a in seconds),
        "problem_interval": None if ours is plain else rate_interval(seconds),
    }


def draw(figure: Figure, results: dict[str, dict[str, Any]]) -> None:
    figure.set_size_inches(7, 4)
    axes = figure.subplots()
    axes.axvline(1, color=INK, linewidth=0.8)
    for name, row in results.items():
        x, y, colour = row["speedup"], 100 * row["accuracy"], RULES[name][1] if name in RULES else INK
        axes.plot(x, y, "s" if row["lossy"] else "o", color=colour, label=name)
        axes.vlines(x, *(100 * bound for bound in row["accuracy_interval"]), color=colour)
        axes.hlines(y, *(row["interval"] or (x, x)), color=colour)
    axes.set(title="GSM8K accuracy, %; squares are lossy, and bars are 95% intervals")
    axes.set(xlabel="tokens a second ÷ plain decoding's", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=len(results))


def cells(row: dict[str, Any]) -> list[str]:
    bounds = row["difference_interval"]
    return [
        with_interval(row["accuracy"], row["accuracy_interval"], ".0%"),
        with_interval(row["difference"], bounds, "+.0%") if bounds else "the same text",
        f"{row['gained']}, {row['lost']}",
        f"{row['acceptance_length']:.2f}",
        with_interval(row["speedup"], row["interval"]),
        with_interval(row["problem_speedup"], row["problem_interval"]),
        f"{row['mean_tokens']:.0f}, {row['cut_short']}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--target", default="1.7B", help=MODELS_HELP)
    parser.add_argument("--draft", default="135M", help=MODELS_HELP)
    parser.add_argument("--limit", type=int, default=104, help="problems")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4, help="a round is two batches")
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0.7, help="at 0, `typical` is lossless")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    options = parser.parse_args()
    problems = load_prompts(options.data, limit=options.limit)
    metrics, target = load_metrics("final_number", problems), load_target(options)
    draft, size = Target.from_pretrained(MODELS.get(options.draft, options.draft)), options.batch_size
    engines = {"plain": Engine(target, batch_size=size, prefix_cache=False)}
    for name, (rule, _) in RULES.items():
        drafter = DraftModel(draft)  # each its own, or every turn would capture its graphs again
        engines[name] = Engine(
            target, drafter=drafter, tree=Chain(options.depth), verifier=rule, batch_size=size, prefix_cache=False
        )
    prompts = first_turns(target, problems)
    rounds = [prompts[start : start + 2 * size] for start in range(0, len(prompts), 2 * size)]
    timed = time_rounds(engines, rounds, options.max_new_tokens, Sampling(temperature=options.temperature))

    right = {
        name: [
            score_output(metrics, problem, output)["final_number"] or 0.0
            for problem, output in zip(problems, outputs_of(each), strict=True)
        ]
        for name, each in timed.items()
    }
    results = {
        name: {"lossy": not engines[name].verifier.lossless}
        | figures(each, timed["plain"])
        | lengths(each, timed["plain"])
        | accuracy(right[name], right["plain"])
        for name, each in timed.items()
    }
    for row in results.values():
        if not row["lossy"] and row["equal_to_plain"] == row["requests"]:
            row["difference_interval"] = None
    with reporting("lossy", target, options, results) as figure:
        draw(figure, results)
    header = ["", "accuracy", "less plain's", "gained, lost", "τ", "tokens/s ÷ plain", "problems/s ÷ plain"]
    rows = [[name, *cells(row)] for name, row in results.items()]
    print_table(f"{target.name}: {len(problems)} problems", target.device, [*header, "tokens, cut short"], rows)


if __name__ == "__main__":
    main()
