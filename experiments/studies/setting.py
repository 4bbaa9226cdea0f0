"""What the studies share: their options, drafters, rollout and files."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from experiments.common import MODELS, MODELS_HELP, describe_machine, say, spec_bench
from specloop import (
    MTP,
    DFlash,
    DFlash2,
    Drafter,
    DraftModel,
    DSpark,
    DynamicTree,
    Eagle3,
    LayerSkip,
    Merged,
    NGram,
    SuffixDecoding,
    Target,
    TokenRecycling,
)
from specloop.data import Prompt
from specloop.evaluation import Rollout
from specloop.evaluation.spec_bench import TASKS

HEADS = {"eagle3": Eagle3, "mtp": MTP, "dflash": DFlash, "dspark": DSpark, "dflash2": DFlash2}
HEAD_TREE = DynamicTree(nodes=8, depth=4, top_k=3, keep_above=0.02, expand_above=0.2)
INK = "#808890"  # legible on a light page and on a dark one
COLOURS = {
    "plain": INK,
    "ngram": "#3b8fd9",
    "suffix": "#1fa67a",
    "token_recycling": "#22b8cf",
    "layer_skip": "#5c6f82",
    "eagle3": "#e08a1e",
    "mtp": "#9a77d1",
    "dflash": "#8a9a2b",
    "dspark": "#d4b106",
    "dflash2": "#5f7a1f",
    "draft_model": "#a9745b",
    "suffix+token_recycling": "#c45bb0",
    "suffix+eagle3": "#e0566b",
}


def parser_for(description: str | None, *, limit: int, max_new_tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    add_drafter_options(parser)
    parser.add_argument("--limit", type=int, default=limit, help="prompts of each task")
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens)
    parser.add_argument("--cache-dir")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    return parser


def add_drafter_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--heads", nargs="*", type=_head, default=[], help="such as eagle3=FOLDER dspark=FOLDER")
    parser.add_argument("--drafters", nargs="+", choices=list(COLOURS)[1:], help="these alone")


def _head(text: str) -> tuple[str, str]:
    kind, _, folder = text.partition("=")
    if kind not in HEADS or not folder:
        raise argparse.ArgumentTypeError(f"expected KIND=FOLDER, with KIND one of {', '.join(HEADS)}; got {text!r}")
    return kind, folder


def load_target(options: argparse.Namespace) -> Target:
    return Target.from_pretrained(MODELS.get(options.target, options.target))


def drafters(options: argparse.Namespace, default: list[str] | None = None) -> dict[str, Drafter]:
    """A FOLDER of "dummy" is a random head."""
    found: dict[str, Drafter] = {"ngram": NGram(), "suffix": SuffixDecoding(), "token_recycling": TokenRecycling()}
    found |= {"layer_skip": LayerSkip(), "suffix+token_recycling": Merged(SuffixDecoding(), TokenRecycling())}
    for kind, folder in options.heads:
        source: dict[str, Any] = {"load_format": "dummy"} if folder == "dummy" else {"checkpoint": folder}
        found[kind] = HEADS[kind](**source)
        if kind == "eagle3":
            found["suffix+eagle3"] = Merged(SuffixDecoding(), Eagle3(**source))
    if options.target in ("360M", MODELS["360M"]):
        found["draft_model"] = DraftModel(MODELS["135M"])
    if missing := set(options.drafters or ()) - set(found):
        sys.exit(f"no {', '.join(sorted(missing))}: a head needs --heads, and draft_model needs --target 360M")
    return {name: found[name] for name in options.drafters or default or found if name in found}


def prompts_of(options: argparse.Namespace, tasks: list[str]) -> list[Prompt]:
    return spec_bench(options.data, tasks, limit=options.limit)


def roll_out(target: Target, options: argparse.Namespace) -> Rollout:
    """Greedy, with every turn. Studies with the same options find it in the cache."""
    say("rolling out")
    prompts = prompts_of(options, list(TASKS))
    return Rollout(target, prompts, max_new_tokens=options.max_new_tokens, cache_dir=options.cache_dir)


@contextmanager
def reporting(name: str, target: Target, options: argparse.Namespace, results: Any) -> Iterator[Figure]:
    """Writes NAME.json, and NAME.svg once the caller has drawn."""
    sizes = {key: value for key, value in vars(options).items() if key not in ("data", "heads", "cache_dir", "out")}
    about = {"format": 1, "machine": describe_machine(target.device), "options": sizes}
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"{name}.json").write_text(json.dumps({**about, "results": results}, indent=1) + "\n")

    style: dict[Any, Any] = dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"], INK
    )
    style |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left", "axes.titlesize": 11}
    style |= {"axes.grid": True, "axes.grid.axis": "y", "axes.axisbelow": True, "grid.alpha": 0.2}
    with matplotlib.rc_context(style | {"svg.hashsalt": name, "svg.fonttype": "none", "legend.frameon": False}):
        figure = Figure(figsize=(10, 6.5), layout="constrained")
        yield figure
        figure.savefig(options.out / f"{name}.svg", transparent=True, metadata={"Date": None})
