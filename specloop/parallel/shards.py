"""Tensor parallelism, by the plan that transformers ships with each family.

Only the layers are sharded. The embedding table and `lm_head` stay whole, for the verifier and for draft heads.
"""

from typing import Any

from torch import nn
from torch.distributed import DeviceMesh
from transformers import PreTrainedModel

from specloop.compat.transformers import CAN_SHARD, apply_tensor_parallelism
from specloop.errors import SpecloopError
from specloop.parallel.stage import layers_of, name_of

# These let ranks share a head. Where the heads divide, they are the plain styles.
_PLAIN_STYLES = {"unit_colwise": "colwise", "unit_rowwise": "rowwise"}


def check_shardable(model: PreTrainedModel, shards: int) -> None:
    family, config = type(model).__name__, model.config.get_text_config()
    if not _plan(model):
        raise SpecloopError(f"transformers has no tensor-parallel plan for {family}'s layers; use parallel.pipeline")
    if getattr(model.config, "quantization_config", None):
        raise SpecloopError("parallel.tensor cannot shard a quantised checkpoint; use parallel.pipeline")
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % shards or kv_heads % shards:
        fitting = ", ".join(str(size) for size in range(1, heads + 1) if not heads % size and not kv_heads % size)
        raise SpecloopError(
            f"parallel.tensor={shards} does not divide the target's {heads} query heads and {kv_heads} KV heads; "
            f"use one of {fitting}, or parallel.pipeline"
        )
    if not CAN_SHARD:
        raise SpecloopError("parallel.tensor needs a later transformers, such as 5.27; or use parallel.pipeline")


def shard(model: Any, mesh: DeviceMesh) -> None:
    """Apply the plan before the weights load, so that transformers reads only this rank's slice of each weight."""
    apply_tensor_parallelism(model, mesh, _plan(model))


def keep_slices(model: nn.Module) -> None:
    """After loading: plain tensors in place of DTensors, which inference would unwrap at every call."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if hasattr(weight, "to_local"):
                setattr(module, name, nn.Parameter(weight.to_local(), requires_grad=False))


def _plan(model: PreTrainedModel) -> dict[str, str]:
    layers = f"{name_of(model, layers_of(model))}."
    plan = model.tp_plan or {}
    return {name: _PLAIN_STYLES.get(style, style) for name, style in plan.items() if name.startswith(layers)}
