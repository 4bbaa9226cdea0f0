"""Heads with DFlash's backbone, in the z-lab (SpecForge), DeepSpec and speculators layouts."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, Qwen3Config

from specloop.drafters.checkpoints import layouts, weights
from specloop.drafters.checkpoints.files import MASK_EMBEDDING, Config, Files, Tensors, section, unpickle
from specloop.drafters.checkpoints.layouts import (
    NEUTRAL,
    building,
    flag,
    is_foreign,
    is_speculators,
    read_layers,
    refuse_variants,
    write_layers,
)
from specloop.drafters.checkpoints.readings import Reading, refuse_unstated
from specloop.drafters.dflash.head import DFlashHead
from specloop.drafters.head import layer_windows
from specloop.drafters.rotary import reordered
from specloop.errors import SpecloopError, require_int, require_number
from specloop.target import Target

_TAPS = {"aux_hidden_state_layer_ids": 0, "dflash_config.target_layer_ids": 1, "target_layer_ids": 1}
_SCALE = "input_embedding_scale"
_BLOCK_KEYS = ("block_size", "mask_token_id", "sample_from_anchor", _SCALE)

log = logging.getLogger(__name__)


def load_dflash(
    files: Files, target: Target, kind: type[DFlashHead], *, taps: Sequence[int] | None, dummy: bool
) -> DFlashHead:
    config = _settled(files)
    own = [*_BLOCK_KEYS, *kind.defaults, *kind.assumed]
    nested = section(config, "dflash_config")
    refuse_variants(nested, known=["target_layer_ids", "causal", *own])
    keys = layouts.layer_keys(config, ["aux_hidden_state_layer_ids", "sliding_window_non_causal", *own])
    keys, other_rotations = layouts.rotation_as_trained(config, keys)
    keys = {key: keys[key] for key in keys.keys() - {_SCALE, *kind.defaults}}
    layers = _as_qwen3(read_layers(keys, ["qwen3", "llama"]))
    layouts.check_target(config, layers, target)
    taps = _taps(config, layers.num_hidden_layers, target) if taps is None else taps
    sizes = layouts.checked_tap_sizes(config, layers, target, taps)
    block = _block(config, layers, kind, files.overrides)
    with building():
        head = kind(layers, taps=taps, tap_sizes=sizes, draft_size=weights.draft_size(config, target), **block)
    if dummy:
        return weights.randomised(head, config, target)
    other_scales = _other_scales(config, head, target)
    tensors = reordered(files.tensors(), head.config, to_file=False)
    if path := files.find(MASK_EMBEDDING):
        tensors["mask_embedding"] = _mask_embedding(path, head.mask_token_id)
        head.mask_embedding = torch.empty(layers.hidden_size)
    readings = [*_other_blocks(files, head), *other_rotations, *other_scales]
    return weights.filled(head, tensors, config, target).set_origin(files.provenance(), readings)


def _settled(files: Files) -> Config:
    """An override of a block's key counts in both places where a config may have that key."""
    nested = section(files.config, "dflash_config")
    repeated = {key: files.overrides[key] for key in _BLOCK_KEYS if key in files.overrides and key in nested}
    return files.config | {"dflash_config": nested | repeated} if repeated else files.config


def _other_blocks(files: Files, head: DFlashHead) -> list[Reading]:
    if not is_foreign(files.config):
        return []
    readings = []
    # speculators has trained DSpark both ways, and SpecForge's configs leave the key out.
    if "sample_from_anchor" in files.overrides or "sample_from_anchor" in head.assumed:
        readings.append(Reading({"sample_from_anchor": not head.from_anchor}))
    if "sliding_window_non_causal" in files.overrides:
        readings.append(Reading({"sliding_window_non_causal": head.causal_windows}))
    return readings


def _other_scales(config: Config, head: DFlashHead, target: Target) -> list[Reading]:
    """Refuses a config that leaves the scale open."""
    if not is_foreign(config) or (scale := target_embedding_scale(target)) == 1:
        return []
    if config.get(_SCALE) is None and section(config, "dflash_config").get(_SCALE) is None:
        dispute = f"the target multiplies its embeddings by {scale}, and trainers and engines differ on the head's"
        refuse_unstated(_SCALE, dispute, f"{scale} or 1")
    return [
        Reading({_SCALE: other}) for other in (1, scale) if not math.isclose(other, head.embedding_scale, rel_tol=0.01)
    ]


@torch.no_grad()
def target_embedding_scale(target: Target) -> float:
    """The factor that the target's embedding module puts on its table, as Gemma's does."""
    embedding = target.held_model.get_input_embeddings()
    if type(embedding) is torch.nn.Embedding:
        return 1
    tokens = torch.arange(min(16, target.vocab_size), device=target.device)
    scale = float(embedding(tokens[None]).double().norm() / target.table(embedding)[tokens].double().norm())
    return 1 if math.isclose(scale, 1, rel_tol=0.01) else round(scale, 5)


def _mask_embedding(path: Path, token: int) -> torch.Tensor:
    stored = unpickle(path)
    if isinstance(stored, dict):
        if stored.get("mask_token_id", token) != token:
            raise SpecloopError(f"{path.name} is for token {stored['mask_token_id']}, and its mask_token_id is {token}")
        stored = stored.get("embedding")
    if not isinstance(stored, torch.Tensor):
        raise SpecloopError(f"{path.name} must hold a tensor, or a dict with one under `embedding`")
    return stored.detach().flatten()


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


def _block(config: Config, layers: Qwen3Config, kind: type[DFlashHead], overrides: Config) -> dict[str, Any]:
    keys = config | section(config, "dflash_config")
    for key in (*_BLOCK_KEYS, *kind.defaults):
        if config.get(key) not in (None, keys.get(key)):
            raise SpecloopError(f"it gives {key} as both {config[key]!r} and {keys[key]!r}")
    assumed = {"sample_from_anchor": "DSpark" in str(config.get("architectures"))} | kind.assumed | kind.defaults
    if is_speculators(config) and assumed["sample_from_anchor"] and keys.get("sample_from_anchor") is None:
        refuse_unstated("sample_from_anchor", "vLLM assumes false, and speculators true")
    keys = {_SCALE: 1} | assumed | {key: value for key, value in keys.items() if value is not None}
    for key in kind.assumed.keys() - {"sample_from_anchor", "sliding_window_non_causal"}:
        if kind.assumed[key] not in (None, keys[key]):
            refuse_variants({key: keys[key]}, known=())
    require_int("its block_size", keys.get("block_size"), 2)
    require_number(f"its {_SCALE}", keys[_SCALE], 0, math.inf, "0 or more")
    require_int("its mask_token_id", keys.get("mask_token_id"), 0)
    if keys["mask_token_id"] >= layers.vocab_size:
        raise SpecloopError(f"its mask_token_id, {keys['mask_token_id']}, is outside the vocabulary")
    windows = layer_windows(layers)
    if is_speculators(keys):
        if any(windows) and keys.get("sliding_window_non_causal") is None:
            refuse_unstated("sliding_window_non_causal", "vLLM assumes true, and speculators false")
        causal = not flag(keys, "sliding_window_non_causal")
    else:
        key = "is_causal" if keys.get("is_causal") is not None else "causal"
        causal = flag(keys, key, True)
        if keys.get(key) and not all(windows):
            raise SpecloopError(f"its {key} makes full-attention layers causal, which specloop does not implement")
        if "sliding_window_non_causal" in overrides:  # this layout has no such key, but the user's choice still counts
            causal = not flag(overrides, "sliding_window_non_causal")
    if not causal and any(window and window < keys["block_size"] for window in windows):
        raise SpecloopError("its sliding_window is shorter than its block, and not causal: readers disagree on that")
    return dict(
        block_size=keys["block_size"],
        mask_token_id=keys["mask_token_id"],
        causal_windows=causal and any(windows),
        from_anchor=flag(keys, "sample_from_anchor"),
        embedding_scale=keys[_SCALE],
        **{key: keys[key] for key in kind.defaults},
    )


def export_dflash(head: DFlashHead, target: Target, layout: str) -> tuple[Config, Tensors]:
    windowed = any(layer_windows(head.config))
    obstacles = {
        "specforge": {
            "a reduced vocabulary": head.vocabulary is not None,
            "an embedding or lm_head of its own": len(head.borrowed) < 2,
            "sample_from_anchor": head.from_anchor != head.assumed.get("sample_from_anchor", False),
            "a changed head": head.is_changed(),
            "sliding layers that are not causal": windowed and not head.causal_windows,
        },
        "speculators": {},
    }
    layout = layouts.choose_layout(layout, {name: obstacles[name] for name in head.architectures})
    if head.vocabulary is not None and not head.others_read_reduced:
        log.warning("speculators reads %s with the whole vocabulary only: see drafter.vocab_size", head.family)
    block: Config = {"block_size": head.block_size, "mask_token_id": head.mask_token_id}
    block |= {key: value for key, value in head.options.items() if value != NEUTRAL.get(key)}
    if head.embedding_scale != 1 or target_embedding_scale(target) != 1:
        block[_SCALE] = head.embedding_scale
    architecture = head.architectures[layout]
    if layout == "specforge":
        block |= {key: value for key, value in head.assumed.items() if isinstance(value, str)}
        config = write_layers(head.config) | {
            "architectures": [architecture],
            "block_size": head.block_size,
            "num_target_layers": target.layer_count,
            "dflash_config": block | {"target_layer_ids": [tap - 1 for tap in head.taps]},
        }
        if head.family == "dspark":  # vLLM and SGLang read its keys at the top level alone
            config |= head.options | {"sample_from_anchor": head.from_anchor}
    else:
        config = layouts.speculators_config(head.family, head, target, architecture=architecture, depth=head.depth)
        config |= block | {
            "aux_hidden_state_layer_ids": list(head.taps),
            "sliding_window_non_causal": not (windowed and head.causal_windows),
            "sample_from_anchor": head.from_anchor,
        }
    config["target_hidden_size"] = head.tap_sizes[0]
    tensors = reordered(weights.exported(head), head.config, to_file=True)
    tensors = {MASK_EMBEDDING if name == "mask_embedding" else name: tensor for name, tensor in tensors.items()}
    return config | layouts.stamp(head.family, head, target), tensors
