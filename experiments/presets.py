"""The presets' trees, read from `conf/` so that a benchmark measures what a preset runs."""

import json
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

import specloop
from specloop import Chain, DynamicTree, TreeShape

CONF = Path(__file__).resolve().parents[1] / "conf"
HEAD_PRESET, DRAFT_MODEL_PRESET, QUANTISED_PRESET = "eagle3_cpu", "smollm2_1_7b", "smollm2_1_7b_q4"
TREE_KEYS = ("nodes", "depth", "top_k", "keep_above", "expand_above")
TREE_HELP = f"a chain's depth, or {','.join(TREE_KEYS)}"


def preset_tree(experiment: str | None = None) -> Any:
    """The tree of `experiment=NAME`, or of a run without one."""
    files = [_read("config"), *([_read(f"experiment/{experiment}")] if experiment else [])]
    choices = [choice for file in files for choice in file["defaults"] if isinstance(choice, dict)]
    *_, kind = (choice[key] for choice in choices for key in ("tree", "override /tree") if key in choice)
    options = _read(f"tree/{kind}") | files[-1].get("tree", {})
    return getattr(specloop, options.pop("_target_").removeprefix("specloop."))(**options)


def parse_tree(text: str) -> TreeShape:
    sizes = dict(zip(TREE_KEYS, json.loads(f"[{text}]"), strict=False))
    return DynamicTree(**sizes) if len(sizes) > 1 else Chain(depth=int(text))


def _read(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_text())
