"""How often the audit's test of whole sequences calls a lossless rule biased.

    python -m experiments.audit_false_alarms

Real audits test the engine's noise as well, but are too dear to reach the default level. Draws from the exact law do.
"""

import argparse
from dataclasses import replace
from itertools import cycle

import numpy as np

from specloop import BlockVerification, Chain, Match, Rejection, StaticTree, Traversal, audit_verifier
from specloop.audit.exact import next_token_tables, sequence_probabilities
from specloop.audit.run import DEFAULT_LENGTH, DEFAULT_SAMPLES, DEFAULT_SAMPLING
from specloop.audit.statistics import SequenceTest

LEVELS = (0.05, 0.01, 0.001, 0.0001)
_DRAWS_AT_ONCE = 100


def real_audits(runs: int, samples: int) -> list[float]:
    pairings = [
        (Match(), Chain()),
        (Rejection(), StaticTree()),
        (BlockVerification(), Chain()),
        (Traversal(), StaticTree()),
    ]
    reports = (
        audit_verifier(rule, tree=tree, sampling=replace(DEFAULT_SAMPLING, seed=seed), samples=samples)
        for seed, (rule, tree) in zip(range(runs), cycle(pairings))
    )
    return [report.sequence_p_value for report in reports if report.sequence_p_value is not None]


def exact_draws(runs: int) -> list[float]:
    law = sequence_probabilities(next_token_tables(DEFAULT_SAMPLING, DEFAULT_LENGTH))
    test, rng = SequenceTest(law, DEFAULT_SAMPLES), np.random.default_rng(0)
    sizes = [min(_DRAWS_AT_ONCE, runs - done) for done in range(0, runs, _DRAWS_AT_ONCE)]
    return [p for size in sizes for p in test.p_value(rng.multinomial(DEFAULT_SAMPLES, law.ravel(), size))]


def print_row(source: str, samples: int, p_values: list[float]) -> None:
    alarms = [sum(p < level for p in p_values) for level in LEVELS]
    print(f"| {source} | " + " | ".join(f"{count:,}" for count in (samples, len(p_values), *alarms)) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=200)
    parser.add_argument("--samples", type=int, default=1000, help="in each real audit")
    parser.add_argument("--draws", type=int, default=100_000)
    options = parser.parse_args()
    print("| Source | Samples | Runs | " + " | ".join(f"p < {level:g}" for level in LEVELS) + " |")
    print("| --- " * (3 + len(LEVELS)) + "|")
    print_row("the engine, four lossless rules", options.samples, real_audits(options.audits, options.samples))
    print_row("the exact law", DEFAULT_SAMPLES, exact_draws(options.draws))


if __name__ == "__main__":
    main()
