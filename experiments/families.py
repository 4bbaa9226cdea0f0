"""Decodes a tiny random model of every causal and image-text type in transformers, and writes docs/families.md.

python -m experiments.families [type ...]
"""

import argparse
import multiprocessing
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from tests.any_family import TYPES, Outcome, try_type

PAGE = Path(__file__).parents[1] / "docs/families.md"
INTRODUCTION = """\
# Model families

`python -m experiments.families` writes this page, here with transformers {version}. For each causal and image-text
type it saves a tiny random model, loads it with `Target.from_pretrained`, and decodes a ragged batch on partly accepted
trees. A type is exact if every token is the argmax of transformers' own pass over the output.
"""
HEADINGS = {
    "exact": "Exact",
    "wrong": "Wrong",
    "crashed": "Crashed",
    "refused": "Refused",
    "untested": "Untested, since the sweep cannot make a tiny model that runs in transformers",
}


def page(outcomes: dict[str, Outcome]) -> str:
    parts = [INTRODUCTION.format(version=transformers.__version__)]
    for verdict, heading in HEADINGS.items():
        found = {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict == verdict}
        parts.append(f"## {heading}: {len(found)}\n")
        if verdict == "refused":
            by_cause = defaultdict(list)
            for name, detail in found.items():
                by_cause[
                    re.sub(r" \d+, a \w+,| by [\d.]+%|, and specloop keeps.*", "", detail.partition(": ")[2])
                ].append(name)
            rows = (f"| {cause} | {', '.join(names)} |\n" for cause, names in sorted(by_cause.items()))
            parts.append("| cause | types |\n| --- | --- |\n" + "".join(rows))
        elif found:
            parts.append(textwrap.fill(", ".join(found), 120, break_on_hyphens=False) + "\n")
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="print these alone, and leave the page")
    chosen, outcomes = parser.parse_args().types, {}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with multiprocessing.Pool(2, torch.set_num_threads, (1,), maxtasksperchild=40) as pool:
        for name, outcome in zip(chosen or TYPES, pool.imap(try_type, chosen or TYPES), strict=True):
            outcomes[name] = outcome
            print(name, *outcome, flush=True)
    if not chosen:
        PAGE.write_text(page(outcomes), encoding="utf-8")
    sys.exit(any(outcome.verdict in ("wrong", "crashed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
