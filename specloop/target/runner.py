"""The ways to run a model over flat tokens: lowered to fused ops, by its own modules, or compiled."""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specloop.compat.torch import with_children
from specloop.errors import SpecloopError
from specloop.target.attention import CachedAttention, attending_with
from specloop.target.compiling import as_one_op, compile_layers
from specloop.target.derived import Derived
from specloop.target.experts import ExpertsSwitch
from specloop.target.gguf.dequantized import dequantized_note
from specloop.target.invariance import Invariant, needs_invariance
from specloop.target.kv_cache import KVSpec
from specloop.target.lowering import Lowered, Untraceable, lower
from specloop.target.matmul import Matmuls, has_room_to_merge, native_failure
from specloop.target.mixers import OneText, has_known_mixers, mixing_by
from specloop.target.packed import describe_blocks, pack_weights
from specloop.target.packed_experts import holds_packed_experts, pack_experts, route_natively, unserved_experts
from specloop.target.quantization import dequantising, describe
from specloop.target.survey import refusal
from specloop.target.taps import AbsentLayer, Taps
from specloop_kernels import native, resolve_backend
from specloop_kernels.backend import HAS_TRITON

_SCORED = 2  # among a pass's arguments


class Runner:
    """Runs one model's forward pass in the fastest way that works.

    `owns` says that nobody else holds the model's tensors.

    kind      "fused" (the kernels), "traced" (the same graph on torch's ops), "modules" or "compiled".
    matmuls   None if the model is not to be lowered, and so neither are its draft heads.
    """

    def __init__(
        self, model: PreTrainedModel, taps: Taps, specs: Sequence[KVSpec], *, matmul: str, compile: bool, owns: bool
    ) -> None:
        self._model, self._taps, self._specs, self._setting = model, taps, specs, matmul
        self._lowered: Lowered | None = None
        self._sdpa_only, self._picks_rows = False, "logits_to_keep" in signature(model.forward).parameters
        self._numbers: list[int] | None = None
        self._blocks = describe_blocks(model)
        self.kind, self._fallback = "compiled" if compile else "modules", ""
        self._experts, self._dequantising = ExpertsSwitch(model), dequantising(model)
        matmuls = Matmuls.choose(matmul if not compile else "torch", model.device, model.dtype)
        self._matmuls = replace(matmuls, derived=_new_derived(model))
        self.matmuls: Matmuls | None = None
        if compile:
            if matmul not in ("auto", "torch"):
                raise SpecloopError(f"target.compile uses torch's own matmuls, so target.matmul cannot be {matmul!r}")
            if not taps.layers:
                raise SpecloopError(f"target.compile needs the layers of {type(model).__name__} to be in one list")
            if has_known_mixers(model):
                raise SpecloopError(f"target.compile cannot serve the recurrent layers of {type(model).__name__}")
            compile_layers(taps.layers)
        elif matmul != "torch" and model.dtype != torch.float64:
            self._lower(owns)
        self.matmul = self._matmuls.count(model)
        self._has_native_experts = any(map(holds_packed_experts, model.modules()))
        self._unserved = unserved_experts(model) if self.matmuls and self.matmuls.native else ""
        if matmul not in ("auto", "torch") and matmul not in self.matmul and not self._blocks:
            raise SpecloopError(f"target.matmul={matmul} suits no layer of this model on this machine; use auto")

    def _lower(self, owns: bool) -> None:
        model, matmuls = self._model, self._matmuls
        if on_gpu := _is_gpu(model.device):
            matmuls.owns, matmuls.merges = owns, owns or has_room_to_merge(model, model.device)
            if not HAS_TRITON:
                self._fallback = "Triton is not installed"
            elif not matmuls.merges:
                self._fallback = "merging q, k and v would copy more than the GPU has room for; use from_pretrained"
        elif matmuls.native:
            pack_weights(model)
            pack_experts(model)
            route_natively(model)
        else:
            self._fallback = (self._setting == "auto" and native_failure()) or ""
            if not matmuls.names:
                return
        self.matmuls = matmuls
        everything = partial(self._by_modules, self._taps.all)
        try:
            with mixing_by(OneText()):
                self._lowered = lower(
                    model,
                    everything,
                    self._example,
                    matmuls,
                    model.dtype,
                    positions=1,
                    specs=self._specs,
                    numbers=self._numbers,
                    layers=self._taps.layers,
                    invariant=needs_invariance(model),
                )
        except Untraceable as reason:
            self._run_modules(str(reason))
        else:
            self.kind = "fused" if matmuls.native or (on_gpu and HAS_TRITON) else "traced"
            matmuls.serve_modules(self._lowered.opaque)

    def with_layers(self, layers: Collection[int]) -> Self:
        """The same pass with these decoder layers alone. It shares their modules, and finds their state by index."""
        if self.kind == "compiled" or self._taps.layer_list is None or any(spec.layer is None for spec in self._specs):
            raise SpecloopError("skipping layers needs a target that is not compiled, with numbered layers in one list")
        twin = copy.copy(self)
        kept = (layer if index in layers else AbsentLayer(layer) for index, layer in enumerate(self._taps.layers))
        twin._skip_to(_replaced(self._model, self._taps.layer_list, nn.ModuleList(kept)), layers)  # noqa: SLF001
        return twin

    def _skip_to(self, model: Any, layers: Collection[int]) -> None:
        self._model, self._taps = model, Taps(model, len(self._taps.layers))
        self._numbers = [number for number, spec in enumerate(self._specs) if spec.layer in layers]
        if self._lowered is not None:
            self._matmuls = replace(self._matmuls, derived=_new_derived(model))
            self._lower(owns=False)

    def drop_programs(self) -> None:
        """Call it before the weights are repacked, so that panels which widen free their old memory at once."""
        if self._lowered is not None:
            self._lowered.drop_programs()

    def update(self) -> bool:
        """Follow new values of the model's tensors, in place. False if only a new runner can follow them."""
        return self._matmuls.derived.update()

    @property
    def slowdown(self) -> str:
        """Why it is not the fastest way, unless that was asked for."""
        reasons = [
            self._fallback,
            self._experts.slowdown,
            self._unserved,
            dequantized_note(self._model),
            self._dequantising,
        ]
        return "; and ".join(filter(None, reasons))

    @property
    def execution(self) -> str:
        text = self.kind
        if self.kind == "fused":
            text += f", on native {native.instruction_set()} kernels" if self._matmuls.native else ", on Triton kernels"
        if "fp8" in self.matmul:
            text += ", with FP8 matmuls"
        if self._blocks:
            text += f", with integer matmuls in {self._blocks}"
        if self._has_native_experts:
            text += ", with native experts"
        if self._lowered and self._lowered.opaque:
            text += f", around {', '.join(sorted({type(module).__name__ for module in self._lowered.opaque}))}"
        reason = self.slowdown or (self._model.dtype == torch.float64 and self.kind == "modules" and "it is in float64")
        return f"{text}, because {reason}" if reason else text

    def reserve(self, positions: int) -> None:
        """Make the tables that passes up to this position read."""
        if self._lowered:
            self._lowered.reserve(positions)

    def attention_backend(self, wanted: str) -> str:
        """`wanted`, unless Triton's attention failed the check at load."""
        return "torch" if self._sdpa_only else resolve_backend(wanted, self._model.device)

    def recurrent_backend(self, wanted: str) -> str:
        """As for attention, but the C kernels run only beside native programs."""
        if self._blocks:  # torch's scans sum a text in another order than a tree
            return "native"
        backend = self.attention_backend(wanted)
        has_programs = self._lowered is not None and self._matmuls.native
        return "torch" if backend == "native" and not has_programs else backend

    def fall_back(self, reason: str) -> bool:
        """Take the next slower way, if there is one."""
        if self._lowered is not None:
            self._run_modules(f"its {self.kind} pass failed the check at load: {reason}")
        elif resolve_backend("auto", self._model.device) == "triton" and not self._sdpa_only:
            self._sdpa_only, self._fallback = True, f"SDPA serves, since Triton's attention failed its check: {reason}"
        else:
            return False
        return True

    def _run_modules(self, reason: str) -> None:
        self._lowered, self.kind, self._fallback = None, "modules", reason
        self._matmuls.derived.truncate(0)
        self._matmuls.serve_modules([self._model])

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        scored: Tensor,
        attend: CachedAttention,
        taps: Sequence[int],
        *,
        scores_all: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """[T], [T] and [S] -> the scored tokens' logits [1, S, V], and the taps side by side [T, taps * hidden].

        `scores_all` says that `scored` is 0, 1, ..., T - 1.
        """
        self._taps.check(taps)
        has_programs = self._lowered is not None and attend.cache.backend == "native"  # those are invariant already
        with self._experts.for_pass(), Invariant() if self._blocks and not has_programs else nullcontext():
            logits, *states = self._run((tokens[None], positions[None], scored), attend, taps, scores_all)
        return logits, torch.cat(states, dim=-1) if taps else None

    def _run(
        self, inputs: tuple[Tensor, Tensor, Tensor], attend: CachedAttention, taps: Sequence[int], scores_all: bool
    ) -> Sequence[Tensor]:
        if self._lowered:
            self._lowered.reserve(attend.cache.positions)
            outputs = (0, *(1 + tap for tap in taps)) if taps else (0,)
            function = self._lowered.function(attend.cache.backend, outputs, _SCORED if scores_all else None)
            return function(*inputs, attend)
        if self.kind == "compiled":
            with as_one_op(attend) as op:
                return self._by_modules(taps, *inputs, op)
        return self._by_modules(taps, *inputs, attend)

    def _by_modules(
        self, taps: Sequence[int], tokens: Tensor, positions: Tensor, scored: Tensor, attend: Callable[..., Tensor]
    ) -> list[Tensor]:
        """The logits, and then the taps."""
        states: dict[int, Tensor] = {}
        with self._taps.watching(taps, states.__setitem__), attending_with(attend):
            logits = self._model(
                input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=scored, specloop=attend
            ).logits
        if skipped := [tap for tap in taps if tap not in states]:
            raise refusal(self._model, f"its pass over text skips layer {skipped[0]}, as one of cross-attention does")
        if not self._picks_rows:
            logits = logits[:, scored]
        return [logits, *(states[tap].flatten(0, -2) for tap in taps)]

    def _example(self, count: int) -> tuple[Tensor, ...]:
        """Few tokens are not all scored, so that a trace which took their count for the rows of logits fails."""
        order = torch.arange(count, device=self._model.device)
        known = len(self._model.get_input_embeddings().get_parameter("weight"))
        return (order[None] * 37 + 101) % known, order[None] // 2 + 1, order[::2] if count < 8 else order.flip(0)


def _new_derived(model: PreTrainedModel) -> Derived:
    """A quantised layer's library may keep copies of its own."""
    return Derived(updatable=describe(model) is None)


def _replaced(module: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Only the modules on the way to `old` are copied."""
    if module is old or not any(each is old for each in module.modules()):
        return new if module is old else module
    return with_children(module, {name: _replaced(child, old, new) for name, child in module.named_children()})


def _is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"
