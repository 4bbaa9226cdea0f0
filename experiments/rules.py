"""What each verification rule accepts, and what it gives up, by temperature: python -m experiments.rules

Nothing is timed. Each rule decodes all the prompts in one batch, and plain decoding runs once a temperature.
Drafts are chains, which every rule accepts; on a chain, traversal is the same rule as block.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from experiments.common import MODELS, MODELS_HELP, first_turns, print_table, with_interval
from specloop import (
    BlockVerification,
    Chain,
    DraftModel,
    Eagle3,
    Engine,
    Match,
    NGram,
    Output,
    Rejection,
    Relaxed,
    Sampling,
    Target,
    Traversal,
    Typical,
)
from specloop.data import load_prompts
from specloop.drafters import Drafter
from specloop.evaluation.likelihood import log_likelihoods
from specloop.evaluation.live import Turn
from specloop.evaluation.lossless import fidelity_of
from specloop.evaluation.metrics import quality, quality_intervals

RULES = {
    "match": Match(),
    "rejection": Rejection(),
    "block": BlockVerification(),
    "traversal": Traversal(),
    "typical": Typical(),
    "relaxed": Relaxed(),
}
# Model-written, and short, because every rule reads every prompt at every temperature.
OPENINGS = [
    "The bicycle was invented because",
    "To make a simple tomato soup,",
    "def is_prime(n):\n",
    "Dear Ms. Okafor,\n\nThank you",
    "The night the lighthouse went dark,",
    "Photosynthesis is the process",
    "To solve 3x + 5 = 20,",
    "A hash table stores",
    "The city council voted on Monday",
    "import csv\n\ndef load(path):\n",
    "The fall of the Roman Republic",
    "When interest rates rise,",
    "My grandmother always said that",
    "Three tips for sleeping better:\n",
    "The area of a triangle",
    "A first-time visitor to Kyoto should",
]
# Mid-tones on a clear background show on both light and dark pages.
INK = "#808890"
COLOURS = ["#3b8fd9", "#1fa67a", "#9a77d1", "#8a9a2b", "#e08a1e", "#e0566b"]

Setting = tuple[float, str]  # a temperature, and a rule or "plain"


class Result(NamedTuple):
    figures: dict[str, Any]
    intervals: dict[str, Any]
    equal: int  # outputs with plain decoding's tokens


def decode(
    target: Target, drafter: Drafter, prompts: Sequence[Any], options: argparse.Namespace
) -> dict[Setting, list[Output]]:
    batch_size = min(len(prompts), options.batch_size)
    outputs = {}
    for temperature, rule in product(options.temperatures, ["plain", *RULES]):
        print(f"Decoding with {rule} at temperature {temperature}", file=sys.stderr)
        engine = Engine(
            target,
            drafter=drafter if rule in RULES else None,
            tree=Chain(options.depth),
            verifier=RULES.get(rule),
            batch_size=batch_size,
            prefix_cache=False,
        )
        sampling = Sampling(temperature=temperature, seed=options.seed)
        outputs[temperature, rule] = engine.generate(prompts, max_new_tokens=options.max_new_tokens, sampling=sampling)
    return outputs


def score(target: Target, outputs: Mapping[Setting, list[Output]]) -> dict[Setting, Result]:
    turns: dict[Setting, list[Turn]] = {setting: [] for setting in outputs if setting[1] in RULES}
    for index, answers in enumerate(zip(*outputs.values(), strict=True)):
        scores = log_likelihoods(target, answers[0].prompt_ids, [answer.token_ids for answer in answers])
        sums = dict(zip(outputs, scores, strict=True))
        for setting, found in turns.items():
            plain = (setting[0], "plain")
            ours, theirs = outputs[setting][index], outputs[plain][index]
            found.append(
                Turn(index, 0, ours, theirs, log_likelihood=sums[setting], baseline_log_likelihood=sums[plain])
            )
    return {
        setting: Result(
            quality(found),
            quality_intervals(found),
            sum(turn.output.token_ids == turn.baseline.token_ids for turn in found),
        )
        for setting, found in turns.items()
    }


def draw(results: Mapping[Setting, Result], temperatures: Sequence[float], path: Path) -> None:
    style: dict[Any, Any] = dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK
    )
    style |= {"axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "rules", "font.size": 11}
    panels = {
        "acceptance_length": "Acceptance length, tokens a step",
        "log_likelihood_difference": "Log-likelihood less plain decoding's, nats a token",
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(10, 4), layout="constrained")
        for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for (rank, (rule, verifier)), colour in zip(enumerate(RULES.items()), COLOURS, strict=True):
                places = [place + 0.12 * (rank - (len(RULES) - 1) / 2) for place in range(len(temperatures))]
                points = [results[temperature, rule] for temperature in temperatures]
                marker, label = ("o", rule) if verifier.lossless else ("D", f"{rule} (lossy)")
                axes.plot(places, [point.figures[key] for point in points], marker, color=colour, label=label)
                for place, point in zip(places, points, strict=True):
                    if bounds := point.intervals[key]:
                        axes.vlines(place, *bounds, color=colour)
            axes.set_xticks(range(len(temperatures)), list(map(str, temperatures)))
            axes.set_xlabel("temperature; bars are 95% intervals")
            axes.set_title(title, loc="left", fontsize=11)
            axes.grid(axis="y", color=INK, alpha=0.2)
        axes.axhline(0, color=INK, linewidth=0.8, zorder=0)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(RULES), frameon=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)


def named_drafter(name: str) -> Drafter:
    if name.startswith("eagle3="):
        return Eagle3(checkpoint=name.removeprefix("eagle3="))
    return NGram() if name == "ngram" else DraftModel(MODELS.get(name, name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="360M", help=MODELS_HELP)
    parser.add_argument("--drafter", default="135M", help=f"ngram, eagle3=FOLDER, or a draft model: {MODELS_HELP}")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.4, 0.7, 1.0])
    parser.add_argument("--data", help=f"a prompt file; default: {len(OPENINGS)} short openings to continue")
    parser.add_argument("--limit", type=int, default=len(OPENINGS), help="prompts; openings repeat with fresh noise")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("runs/rules.svg"))
    options = parser.parse_args()
    target = Target.from_pretrained(MODELS.get(options.target, options.target))
    drafter = named_drafter(options.drafter)
    prompts: Sequence[Any] = [OPENINGS[index % len(OPENINGS)] for index in range(options.limit)]
    if options.data:
        prompts = first_turns(target, load_prompts(options.data, limit=options.limit))

    results = score(target, decode(target, drafter, prompts, options))
    rows = [
        [
            temperature,
            f"`{rule}`",
            fidelity_of(RULES[rule]),
            with_interval(figures["acceptance_length"], intervals["acceptance_length"]),
            with_interval(figures["log_likelihood"], None),
            with_interval(figures["baseline_log_likelihood"], None),
            with_interval(figures["log_likelihood_difference"], intervals["log_likelihood_difference"], "+.2f"),
            f"{equal} of {len(prompts)}",
        ]
        for (temperature, rule), (figures, intervals, equal) in results.items()
    ]
    title = (
        f"{target.name} with {MODELS.get(options.drafter, options.drafter)} drafting a chain of {options.depth}: "
        f"{len(prompts)} prompts, up to {options.max_new_tokens} new tokens each; 95% intervals over prompts"
    )
    header = [
        "temperature",
        "rule",
        "fidelity",
        "acceptance length",
        "log-likelihood",
        "plain's",
        "difference",
        "equal to plain",
    ]
    print_table(title, target.device, header, rows)
    draw(results, options.temperatures, options.figure)


if __name__ == "__main__":
    main()
