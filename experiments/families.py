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

`python -m experiments.families` writes this page, here with transformers {version}. It decodes a tiny random model of
each causal and image-text type, with draft trees. A type is exact if every token is the argmax of transformers' own
forward pass.
"""
HEADINGS = {"exact": "Exact", "wrong": "Wrong", "crashed": "Crashed", "refused": "Refused", "untested": "Untested"}
UNTESTED = "The script cannot build a working tiny model of these types.\n"
# The page's words for each refusal that matches a pattern. The first match wins.
CAUSES = {
    "tensors are missing": "Tensors are missing from the checkpoint",
    "takes no position_ids": "The model takes no `position_ids`",
    "logits differ": "A tree's logits differ from the eager logits",
    "attention mask": "The model builds or edits its attention mask",
    "it has .+ layers|not intercepted": "A layer mixes tokens in an unsupported way",
    "encoder-decoder": "The model is an encoder-decoder",
    "bypasses": "Attention bypasses transformers' `AttentionInterface`",
    "bidirectional": "Attention is bidirectional, since `is_decoder=False`",
    "is sparse": "Attention is sparse, with its own cache",
    "skips layer": "Text skips the cross-attention layers",
}


def cause_of(refusal: str) -> str:
    """The page's words for a refusal, or else the refusal's own."""
    reason = refusal.partition(": ")[2]
    return next((cause for pattern, cause in CAUSES.items() if re.search(pattern, reason)), reason)


def page(outcomes: dict[str, Outcome]) -> str:
    parts = [INTRODUCTION.format(version=transformers.__version__)]
    for verdict, heading in HEADINGS.items():
        found = {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict == verdict}
        parts.append(f"## {heading}: {len(found)}\n")
        if verdict == "untested":
            parts.append(UNTESTED)
        if verdict == "refused":
            by_cause = defaultdict(list)
            for name, detail in found.items():
                by_cause[cause_of(detail)].append(name)
            parts.append("".join(f"- {cause}: {', '.join(names)}\n" for cause, names in sorted(by_cause.items())))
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
