"""Eagle3 heads in the original, SpecForge and speculators layouts. The first two differ only in their config."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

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
from specloop.drafters.eagle3.head import LAYER_KINDS, Eagle3Head, Eagle3Variant
from specloop.drafters.head import default_taps, layer_windows
from specloop.drafters.rotary import reordered
from specloop.errors import SpecloopError
from specloop.target import Target

_ARCHITECTURE = "LlamaForCausalLMEagle3"
_IDS = "eagle_aux_hidden_state_layer_ids"
_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm")
_SERVED_DEPTH = 3  # what an engine drafts unless it is told otherwise

log = logging.getLogger(__name__)


def load_eagle3(
    source: str,
    target: Target,
    *,
    revision: str | None = None,
    dummy: bool = False,
    taps: Sequence[int] | None = None,
    kind: type[Eagle3Head] = Eagle3Head,
) -> Eagle3Head:
    with opened(source, revision, "an Eagle3 head") as files:
        config = files.config
        layouts.require_head(config, kind)
        refuse_variants(
            section(config, "eagle_config"), known=[_IDS, "layer_ids", "norm_before_fc", "return_hidden_post_norm"]
        )
        keys = layouts.layer_keys(config, [_IDS, *_NORMS, "norm_output", "embed_requires_grad"])
        if config.get("architectures") == [_ARCHITECTURE]:  # a Llama layer, though model_type may be the target's
            keys = keys | {"model_type": "llama"}
        layers, variant = read_layers(keys, LAYER_KINDS), _variant(config)
        layouts.check_target(config, layers, target)
        taps = _taps(config, target) if taps is None else taps
        sizes = layouts.checked_tap_sizes(config, layers, target, taps)
        with building():
            head = kind(layers, taps=taps, tap_sizes=sizes, variant=variant)
        if dummy:
            return weights.randomised(head, config, target)
        tensors = reordered(files.tensors(), head.config, to_file=False)
        prefix = "model." if "model.fc.weight" in tensors else ""
        first = "midlayer." if any("midlayer." in name for name in tensors) else "layers.0."

        def stored_name(name: str) -> str:
            return name if name == weights.LM_HEAD else prefix + name.replace("layers.0.", first)

        # SpecForge and EAGLE train their lm_head, so the target's is no substitute.
        needs = [weights.LM_HEAD] if config.get("draft_vocab_size") and not is_speculators(config) else []
        return weights.filled(head, tensors, config, target, stored_name=stored_name, needs=needs)


def _variant(config: Config) -> Eagle3Variant:
    nested = section(config, "eagle_config")  # where TensorRT-LLM's heads state their variant
    norms = {key: flag(config, key) or flag(nested, key) for key in _NORMS}
    if norms["norm_before_fc"] and norms["fc_norm"]:
        raise SpecloopError("its norm_before_fc and fc_norm exclude each other")
    if is_speculators(config):
        if config.get("norm_before_residual") is None:
            raise SpecloopError("it must state norm_before_residual: vLLM assumes true, and speculators false")
        return Eagle3Variant(**norms, norm_states=flag(config, "norm_output"))
    if nested.get("return_hidden_post_norm") is not None:
        return Eagle3Variant(**norms, norm_states=flag(nested, "return_hidden_post_norm"))
    if config.get("norm_output") is not None and "specloop" not in config:
        log.warning(
            "this head's norm_output is read as SpecForge means it: whether the logits get the final norm. If it says "
            "whether the next depth does, as in serving engines, copy it to eagle_config.return_hidden_post_norm"
        )
    return Eagle3Variant(**norms, norm_logits=flag(config, "norm_output", True))


def _taps(config: Config, target: Target) -> Sequence[int]:
    plain = {_IDS: 0, "target_layer_ids": 1, "eagle_config.layer_ids": 0}
    taps = layouts.stated_taps(config, plain | {f"eagle_config.{_IDS}": 1})
    if taps is None:
        if target.layer_count < 7:
            raise SpecloopError("it states no taps, and the usual ones need a target of 7 layers; set drafter.taps")
        return default_taps(target)
    # Published heads use the nested key in both conventions. Only a first id of 1 is read alike by everyone.
    if layouts.stated_taps(config, plain) is None and taps[0] != 2:
        raise SpecloopError(
            f"its eagle_config.{_IDS} is ambiguous: it means hidden_states {taps} if SpecForge wrote it, and "
            f"{[tap - 1 for tap in taps]} in vLLM's convention; set drafter.taps to one of them"
        )
    layouts.refuse_last_state(config, taps, target)
    return taps


def save_eagle3(
    head: Eagle3Head, folder: Path, target: Target, *, layout: str = "auto", dtype: torch.dtype = torch.bfloat16
) -> None:
    variant, layers = head.variant, head.config
    obstacles = {
        "specforge": {
            "norm_before_residual": variant.norm_before_residual,
            "norm_before_fc": variant.norm_before_fc,
            "states that are passed on after the final norm": variant.norm_states,
            "several layers": layers.num_hidden_layers > 1,
            "Qwen3 layers": layers.model_type != "llama",
            "a sliding window": any(layer_windows(layers)),
            "biases": layers.attention_bias or getattr(layers, "mlp_bias", False),
            "other than three taps": len(head.taps) != 3,
            "a changed head": head.is_changed(),
        },
        "speculators": {"logits without the final norm": not (variant.norm_logits or variant.norm_states)},
    }
    layout = layouts.choose_layout(layout, obstacles)
    layouts.warn_of_unserved_taps(head.taps, target)
    if layout == "specforge":
        tensors = weights.exported(head, needs=[weights.LM_HEAD])
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        config = _specforge_config(head)
    else:
        # speculators 0.9 leaves a table that the file lacks uninitialised.
        tensors = weights.exported(head, needs=[weights.EMBEDDING, weights.LM_HEAD])
        config = layouts.speculators_config(
            "eagle3", head, target, architecture="Eagle3DraftModel", depth=_SERVED_DEPTH
        )
        config |= {key: getattr(variant, key) for key in _NORMS} | {"norm_output": variant.norm_states}
        if len(head.taps) != 3:  # or vLLM sizes `fc` for three
            config["transformer_layer_config"]["num_aux_hidden_states"] = len(head.taps)
    config |= {_IDS: list(head.taps), "target_hidden_size": head.tap_sizes[0]}
    write(folder, config | layouts.stamp("eagle3", head, target), reordered(tensors, layers, to_file=True), dtype)


def _specforge_config(head: Eagle3Head) -> Config:
    config = write_layers(head.config) | {
        "architectures": [_ARCHITECTURE],
        "draft_vocab_size": head.lm_head.out_features,
        "eagle_config": {_IDS: [tap - 1 for tap in head.taps], "use_aux_hidden_state": True},
    }
    if head.variant.fc_norm:
        config["fc_norm"] = True
    if not head.variant.norm_logits:  # never true, which means something else to the engines
        config["norm_output"] = False
    return config
