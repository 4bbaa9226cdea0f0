"""DFlash heads in the z-lab (SpecForge) and speculators layouts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, Qwen3Config

from specloop.drafters.checkpoints import layouts, weights
from specloop.drafters.checkpoints.files import Config, opened, section, write
from specloop.drafters.checkpoints.layouts import (
    building,
    flag,
    is_speculators,
    read_layers,
    refuse_variants,
    write_layers,
)
from specloop.drafters.dflash.head import DFlashHead
from specloop.drafters.head import layer_windows
from specloop.errors import SpecloopError, require_int
from specloop.target import Target

_TAPS = {"aux_hidden_state_layer_ids": 0, "dflash_config.target_layer_ids": 1, "target_layer_ids": 1}
_BLOCK_KEYS = ("block_size", "mask_token_id", "sample_from_anchor")


def load_dflash(
    source: str, target: Target, *, revision: str | None = None, dummy: bool = False, taps: Sequence[int] | None = None
) -> DFlashHead:
    with opened(source, revision, "a DFlash head") as files:
        config = files.config
        layouts.require_drafter(config, "dflash")
        refuse_variants(section(config, "dflash_config"), known=["target_layer_ids", "causal", *_BLOCK_KEYS])
        keys = layouts.layer_keys(config, ["aux_hidden_state_layer_ids", "sliding_window_non_causal", *_BLOCK_KEYS])
        layers = _as_qwen3(read_layers(keys, ["qwen3", "llama"]))
        layouts.check_target(config, layers, target)
        taps = _taps(config, layers.num_hidden_layers, target) if taps is None else taps
        sizes = layouts.checked_tap_sizes(config, layers, target, taps)
        block = _block(config, layers)
        with building():
            head = DFlashHead(layers, taps=taps, tap_sizes=sizes, **block)
        if dummy:
            return weights.randomised(head, config, target)
        return weights.filled(head, files.tensors(), config, target)


def _as_qwen3(layers: PreTrainedConfig) -> Qwen3Config:
    """speculators builds Qwen3 layers whichever family the config names."""
    keys = write_layers(layers) | {"model_type": "qwen3", "use_sliding_window": any(layer_windows(layers))}
    keys["layer_types"] = keys.get("layer_types") or ["full_attention"] * layers.num_hidden_layers
    return read_layers(keys, ["qwen3"])  # type: ignore[return-value]


def _taps(config: Config, layers: int, target: Target) -> list[int]:
    taps, count = layouts.stated_taps(config, _TAPS), target.layer_count
    if is_speculators(config):
        if taps is None:
            raise SpecloopError("it states no aux_hidden_state_layer_ids; set drafter.taps")
        layouts.refuse_last_state(config, taps, target)
    if taps is not None:
        return taps
    ids = [count // 2] if layers == 1 else [round(1 + index * (count - 4) / (layers - 1)) for index in range(layers)]
    return [index + 1 for index in ids]


def _block(config: Config, layers: Qwen3Config) -> dict[str, Any]:
    keys = config | section(config, "dflash_config")
    for key in _BLOCK_KEYS:
        if config.get(key) not in (None, keys.get(key)):
            raise SpecloopError(f"it gives {key} as both {config[key]!r} and {keys[key]!r}")
    require_int("its block_size", keys.get("block_size"), 2)
    require_int("its mask_token_id", keys.get("mask_token_id"), 0)
    if keys["mask_token_id"] >= layers.vocab_size:
        raise SpecloopError(f"its mask_token_id, {keys['mask_token_id']}, is outside the vocabulary")
    windows = layer_windows(layers)
    if is_speculators(keys):
        if any(windows) and keys.get("sliding_window_non_causal") is None:
            raise SpecloopError("it must state sliding_window_non_causal: vLLM assumes true, and speculators false")
        causal = not flag(keys, "sliding_window_non_causal")
    else:
        key = "is_causal" if keys.get("is_causal") is not None else "causal"
        causal = flag(keys, key, True)
        if keys.get(key) and not all(windows):
            raise SpecloopError(f"its {key} makes full-attention layers causal, which specloop does not implement")
    if not causal and any(window and window < keys["block_size"] for window in windows):
        raise SpecloopError("its sliding_window is shorter than its block, and not causal: readers disagree on that")
    return dict(
        block_size=keys["block_size"],
        mask_token_id=keys["mask_token_id"],
        causal_windows=causal and any(windows),
        from_anchor=flag(keys, "sample_from_anchor"),
    )


def save_dflash(
    head: DFlashHead, folder: Path, target: Target, *, layout: str = "auto", dtype: torch.dtype = torch.bfloat16
) -> None:
    windowed = any(layer_windows(head.config))
    obstacles = {
        "specforge": {
            "a reduced vocabulary": head.vocabulary is not None,
            "an embedding or lm_head of its own": len(head.borrowed) < 2,
            "sample_from_anchor": head.from_anchor,
            "sliding layers that are not causal": windowed and not head.causal_windows,
        },
        "speculators": {},
    }
    layout = layouts.choose_layout(layout, obstacles)
    layouts.warn_of_unserved_taps(head.taps, target)
    block = {"block_size": head.block_size, "mask_token_id": head.mask_token_id}
    if layout == "specforge":
        config = write_layers(head.config) | {
            "architectures": ["DFlashDraftModel"],
            "block_size": head.block_size,
            "num_target_layers": target.layer_count,
            "dflash_config": block | {"target_layer_ids": [tap - 1 for tap in head.taps]},
        }
    else:
        config = layouts.speculators_config("dflash", head, target, architecture="DFlashDraftModel", depth=head.depth)
        config |= block | {
            "aux_hidden_state_layer_ids": list(head.taps),
            "sliding_window_non_causal": not (windowed and head.causal_windows),
            "sample_from_anchor": head.from_anchor,
        }
    config["target_hidden_size"] = head.tap_sizes[0]
    write(folder, config | layouts.stamp("dflash", head, target), weights.exported(head), dtype)
