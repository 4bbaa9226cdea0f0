"""Which of transformers' implementations runs the routed experts in a pass on a GPU.

`grouped_mm` reads each expert's weights once, but without a native kernel it reads its offsets on the host, and no CUDA
graph can hold that. `batched_mm` reads nothing on the host, but copies an expert's weights for every token sent to it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from specloop.compat.transformers import experts_implementation, set_experts_implementation

# The most that `batched_mm` may copy for one matmul. Beyond it, copying costs more than a graph saves.
_COPY_BYTES = 2**30


class ExpertsSwitch:
    """For a model whose config is the target's own. A choice of `eager`, or of a custom kernel, is left alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config, self._usual = model.config, experts_implementation(model.config)
        stacks = [weight for name, weight in model.named_parameters() if "experts" in name and weight.ndim == 3]
        self._most_tokens = 0
        if stacks and self._usual in ("auto", "grouped_mm") and _grouped_mm_waits(stacks[0]):
            routes = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or len(stacks[0])
            self._most_tokens = _COPY_BYTES // (routes * max(stack[0].nbytes for stack in stacks))

    @contextmanager
    def for_pass(self, tokens: int, *, prefill: bool) -> Iterator[None]:
        """Use `batched_mm` in a step that is small enough. A prefill is never captured, so it has no need to copy."""
        if prefill or tokens > self._most_tokens:
            yield
            return
        set_experts_implementation(self._config, "batched_mm")
        try:
            yield
        finally:
            set_experts_implementation(self._config, self._usual)


def _grouped_mm_waits(weight: Tensor) -> bool:
    """torch has a native kernel for bf16 on sm_90 and sm_100, and transformers has its own for 8 bits."""
    if not weight.is_cuda or weight.itemsize == 1:
        return False
    return weight.dtype != torch.bfloat16 or torch.cuda.get_device_capability(weight.device)[0] not in (9, 10)
