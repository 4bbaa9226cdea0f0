"""transformers' private API. pyproject.toml bounds the versions on which each use was tested."""

from collections.abc import Callable, Iterable
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from specloop.errors import SpecloopError

# Setting an attribute that transformers no longer reads would fail in silence.
_NEEDED = {
    PreTrainedConfig: ("_attn_implementation", "_experts_implementation"),
    PreTrainedModel: ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"),
}
if _gone := [name for owner, names in _NEEDED.items() for name in names if not hasattr(owner, name)]:
    raise SpecloopError(
        f"transformers {transformers.__version__} has no {_gone[0]}; install a version that specloop requires"
    )

# Without it, as in 5.17, a tensor-parallel plan can be applied, but some families then give other tokens.
CAN_SHARD = hasattr(PreTrainedModel, "_expand_parallel_plan")
_FROM_FILES = "_specloop_from_files"


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str | None) -> None:
    """In its sub-configs too. The model's public setter does nothing for a class whose source it cannot read."""
    config._attn_implementation = name


def experts_implementation(config: PreTrainedConfig) -> str | None:
    return config._experts_implementation


def set_experts_implementation(config: PreTrainedConfig, name: str | None) -> None:
    config._experts_implementation = name


def is_routed(module: nn.Module) -> bool:
    """Whether it holds stacked experts, and runs them by its config's implementation."""
    return all(hasattr(module, name) for name in ("_apply_gate", "is_transposed", "has_gate", "has_bias", "config"))


def gated(experts: Any, gate_and_up: Tensor) -> Tensor:
    """The family's own gated activation, for one row of each route."""
    return experts._apply_gate(gate_and_up)


def after_experts(experts: Any, outputs: Tensor, choices: Tensor) -> Tensor:
    """The norm that some families give each route's output."""
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(outputs, choices)
    return outputs


def is_stateful(model: PreTrainedModel) -> bool:
    """Whether transformers cannot roll its cache back to an earlier token."""
    return getattr(model, "_is_stateful", False)


def ignore_unexpected_keys(model: PreTrainedModel, patterns: Iterable[str]) -> None:
    """Loading will not report the checkpoint's tensors that match these regular expressions."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}


def ignore_missing_keys(model: PreTrainedModel) -> None:
    model._keys_to_ignore_on_load_missing = {"."}


def load_edited(
    family: type[PreTrainedModel], edit: Callable[[PreTrainedModel], None], name: str | None, **options: Any
) -> tuple[PreTrainedModel, list[str], list[str]]:
    """`from_pretrained`, with `edit` called on the model before it has weights. Then the missing and unread tensors."""

    def build(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        family.__init__(model, *args, **kwargs)
        edit(model)

    # transformers finds a checkpoint's conversions by the class's name and module.
    edited: Any = type(family.__name__, (family,), {"__init__": build, "__module__": family.__module__})
    # By default, newer releases download kernels from the hub for a model on a GPU, and run those as its layers.
    model, report = edited.from_pretrained(name, output_loading_info=True, use_kernels=False, **options)
    model.__class__ = family
    if name is None:
        vars(model).pop("_weight_conversions", None)
    vars(model)[_FROM_FILES] = name is not None
    return model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def came_from_files(model: PreTrainedModel) -> bool:
    """A quantiser that widens the weights as it loads them removes the usual mark, and leaves `is_quantized`."""
    return vars(model).get(_FROM_FILES, "_weight_conversions" in vars(model) or "is_quantized" in vars(model))


def apply_tensor_parallelism(model: Any, mesh: Any, plan: dict[str, str]) -> None:
    try:  # imported late: it changes between releases, and only `parallel.tensor` needs it
        from transformers.distributed import tensor_parallel

        tensor_parallel.apply_tensor_parallelism(model, mesh, model._expand_parallel_plan(plan))
    except (ImportError, AttributeError, TypeError) as error:
        raise SpecloopError(
            f"parallel.tensor was tested with transformers 5.27, and this one fails: {error}"
        ) from error
