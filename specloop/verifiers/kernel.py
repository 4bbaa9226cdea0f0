"""Launching a user's Triton kernel as a verification rule."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, DraftTree
from specloop.errors import SpecloopError
from specloop_kernels import runtime

_POINTERS = ("tokens", "parents", "p", "q", "seeds", "last", "token")
_CONSTANTS = ("ROWS", "N", "V")


def is_kernel(function: object) -> bool:
    return type(function).__module__.startswith("triton.")


def check_kernel(kernel: Any) -> None:
    if is_kernel(inner := kernel.fn):
        while is_kernel(inner):
            inner = inner.fn
        raise SpecloopError(
            f"verifier kernel {inner.__name__} is wrapped in @triton.autotune or @triton.heuristics; keep only "
            f"@triton.jit: the engine sets {', '.join(_CONSTANTS)} itself, and tuning cannot run inside a CUDA graph"
        )
    names = list(kernel.arg_names)
    if len(names) != len(_POINTERS + _CONSTANTS) or set(names[len(_POINTERS) :]) != set(_CONSTANTS):
        raise SpecloopError(
            f"verifier kernel {kernel.fn.__name__} takes ({', '.join(names)}); expected ({', '.join(_POINTERS)}) and "
            f"then the tl.constexpr arguments {', '.join(_CONSTANTS)}"
        )


def run_kernel(kernel: Any, tree: DraftTree, p: Tensor, q: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Each row's last accepted node and next token, [B]. Rows and vocabulary are padded so that it needs no masks."""
    batch, nodes, vocab_size = p.shape
    width = runtime.next_power_of_2(vocab_size)
    # The interpreter pays for each program, so there one program takes as many requests as it can hold.
    room = runtime.INTERPRETER_BLOCK // width if runtime.is_interpreted(p.device) else 1
    rows = min(runtime.next_power_of_2(batch), max(room, 1))
    programs = runtime.cdiv(batch, rows)
    padded = torch.arange(programs * rows, device=p.device).clamp(max=batch - 1)
    p, q = (pad(table, (0, width - vocab_size)) for table in (p, q))
    seeds = sequences.params.stream + sequences.steps
    last, token = torch.full_like(padded, EMPTY), torch.full_like(padded, EMPTY)
    inputs = [tensor[padded].contiguous() for tensor in (tree.tokens, tree.parents, p, q, seeds)]
    runtime.launch(kernel, (programs,), *inputs, last, token, ROWS=rows, N=nodes, V=width)
    return last[:batch], token[:batch]
