"""Which matrices `quantization=q8_0` and `q4_0` round to integer blocks, and which stay wider, as in llama.cpp."""

import re

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from specloop.errors import require_choice
from specloop_kernels.native.blocks import BLOCK, ROUNDED_TYPES

# llama.cpp gives it Q6_K, or Q8_0 where its rows are no multiple of 256.
_OUTPUT_TYPE = "q8_0"
# Routers, tables of positions and token types, and Gemma's small projections.
_STAYS_FLOAT = re.compile(
    r"(^|\.)(router|gate|shared_expert_gate|wpe|embed_positions|position_embeddings?|token_type_embeddings"
    r"|altup\w*|laurel|per_layer_model_projection)(\.|$)"
)


def choose_block_types(model: nn.Module, quantization: str) -> dict[nn.Module, str]:
    """The block type of each linear layer and embedding. Those that are left out stay in floats."""
    require_choice("quantization", quantization, ROUNDED_TYPES)
    output = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    chosen: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D | nn.Embedding) or _STAYS_FLOAT.search(name):
            continue
        outputs, inputs = reversed(module.weight.shape) if isinstance(module, Conv1D) else module.weight.shape
        if outputs < BLOCK or inputs % BLOCK:
            continue
        is_output = output is not None and module.weight is output.weight  # a tied embedding is, too
        chosen[module] = _OUTPUT_TYPE if is_output else quantization
    return chosen
