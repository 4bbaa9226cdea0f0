"""What the heads share: the token tables at both ends, and the ways in which they are made ready."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from specloop.core.vocabulary import DraftVocabulary
from specloop.target import AttentionSpan, KVSpec, Target
from specloop.target.attention import IMPLEMENTATION
from specloop.target.lowering import Lowered, Untraceable, lower
from specloop.target.matmul import Matmuls
from specloop.target.packed import pack_weights, sharing_tensors
from specloop.target.survey import ShapeRecorder, freeze_rope

# (query, key, value [b, heads, t, D], mask, **options) -> [b, t, heads, D], called once by each layer in turn
Attend = Callable[..., Tensor]

_PACKING_TOLERANCE = 2**-18  # far below the bf16 rounding of a checkpoint, and a draft is only a guess


Lower = Callable[..., Callable[..., Sequence[Tensor]]]  # `Head._lower`, with the matmuls and the back end given


class Head(nn.Module, ABC):
    """config         describes the head's own layers.
    taps           the target's hidden states that it reads, as indices into transformers' `hidden_states`.
    embed_tokens   frozen, as `lm_head` is. Both are set by `set_tables`.
    borrowed       those of the two whose rows are the target's.
    vocabulary     None if `lm_head` covers the target's whole vocabulary.
    feature_scale  while a fresh head trains, a factor for each input channel of `fc`; `tensors` folds it in.
    slowdown       how a copy from `for_decoding` runs, if it could not be lowered.
    """

    embed_tokens: nn.Embedding
    lm_head: nn.Linear
    feature_scale: Tensor | None
    slowdown = ""
    _lowered: Sequence[Lowered] = ()

    def __init__(self, config: PreTrainedConfig, taps: Sequence[int]) -> None:
        super().__init__()
        self.config = copy.deepcopy(config)
        self.config._attn_implementation = IMPLEMENTATION
        self.taps = tuple(taps)
        self.vocabulary: DraftVocabulary | None = None
        self.borrowed: set[str] = set()
        self.register_buffer("feature_scale", None)

    def set_tables(
        self,
        target: Target,
        *,
        vocabulary: DraftVocabulary | None = None,
        embedding: Tensor | None = None,
        lm_head: Tensor | None = None,
    ) -> Self:
        """Move to the target's device, and take from the target each table that is not given."""
        self.to(target.device)
        self.borrowed = {name for name, own in [("embed_tokens", embedding), ("lm_head", lm_head)] if own is None}
        self.vocabulary = vocabulary and DraftVocabulary(vocabulary.d2t.to(target.device), vocabulary.target_size)
        model = target.held_model
        if embedding is None:
            embedding = target.table(model.get_input_embeddings())
        if lm_head is None:
            lm_head = target.table(model.get_output_embeddings())[: target.vocab_size]
            lm_head = lm_head[self.vocabulary.ids] if self.vocabulary else lm_head
        self.embed_tokens = nn.Embedding.from_pretrained(embedding.to(target.device, target.dtype))
        self.lm_head = nn.Linear(lm_head.shape[1], lm_head.shape[0], bias=False, device="meta")
        self.lm_head.weight = nn.Parameter(lm_head.to(target.device, target.dtype), requires_grad=False)
        return self.cast(torch.promote_types(target.dtype, torch.float32))

    def cast(self, dtype: torch.dtype) -> Self:
        """The trained weights alone: `to` would also round the rotary frequencies, and copy the borrowed tables."""
        for module in self.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.requires_grad and weight.dtype != dtype:
                    setattr(module, name, nn.Parameter(weight.detach().to(dtype)))
        return self

    @torch.no_grad()
    def randomise(self) -> Self:
        for weight in self.parameters():
            if weight.requires_grad and weight.ndim > 1:
                weight.copy_(torch.randn(weight.shape) * 0.5 * weight.shape[-1] ** -0.5)
        return self

    def for_decoding(self, target: Target, backend: str = "torch") -> Self:
        """A copy in the target's type, lowered as the target is. Its methods may take only one row: b is 1."""
        twin = sharing_tensors(self).cast(target.dtype).eval()
        if twin.feature_scale is not None:
            twin.get_submodule("fc").weight = nn.Parameter(self.tensors()["fc.weight"].to(target.dtype))
            twin.feature_scale = None
        twin.apply(freeze_rope)
        if target.runner.matmuls is None:
            return twin
        matmuls = Matmuls(target.runner.matmuls.names, tolerance=_PACKING_TOLERANCE)
        if matmuls.native:
            pack_weights(twin)
        try:
            methods = twin._lowered_methods(partial(twin._lower, matmuls, backend))
        except Untraceable as reason:
            twin.slowdown = f"modules, because {reason}"
            matmuls.serve_modules([twin])
        else:
            matmuls.serve_modules(module for lowered in twin._lowered for module in lowered.opaque)
            vars(twin).update(methods)
        return twin

    def reserve(self, positions: int) -> None:
        """Before a copy from `for_decoding` meets positions up to this."""
        for lowered in self._lowered:
            lowered.reserve(positions)

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        """By name, what decoding calls in place of this class's methods."""
        logits = lower(self.logits, self.config.hidden_size)
        return {"logits": lambda x: logits(x.reshape(1, -1, x.shape[-1]))[0].view(*x.shape[:-1], -1)}

    def _lower(
        self, matmuls: Matmuls, backend: str, method: Callable[..., Any], *arguments: str | int
    ) -> Callable[..., Sequence[Tensor]]:
        """Each of the method's `arguments` is "tokens", "positions", the width of a state or, last, "attend"."""
        table = self.embed_tokens.weight

        def example(count: int) -> Iterator[Tensor]:
            order, generator = torch.arange(count, device=table.device)[None], torch.Generator().manual_seed(0)
            for argument in arguments:
                if isinstance(argument, int):
                    yield torch.randn(1, count, argument, generator=generator).to(table)
                elif argument != "attend":
                    yield order % len(table) if argument == "tokens" else order + 1

        def function(*given: Any) -> Sequence[Tensor]:
            results = method(*given)
            return [results] if isinstance(results, Tensor) else results

        lowered = lower(
            self,
            function,
            example,
            matmuls,
            table.dtype,
            positions=arguments.index("positions") if "positions" in arguments else None,
            attends="attend" in arguments,
        )
        self._lowered = [*self._lowered, lowered]
        return lowered.function(backend)

    def tensors(self) -> dict[str, Tensor]:
        """The weights as a checkpoint holds them, both tables included."""
        tensors = dict(self.state_dict())
        if (scale := tensors.pop("feature_scale", None)) is not None:
            tensors["fc.weight"] = tensors["fc.weight"] * scale
        return tensors

    @property
    def output_norms(self) -> list[nn.Module]:
        """The norms whose output goes to `lm_head`."""
        return [self.get_submodule("norm")]

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(states.to(self.lm_head.weight.dtype))

    def _scaled(self, features: Tensor) -> Tensor:
        return features if self.feature_scale is None else features * self.feature_scale


class RecurrentHead(Head):
    """A head that drafts one depth at a time.

    The row at position s joins token s with the state of the row before it, and predicts token s + 1. On committed text
    that state comes from the target's features; in a draft, it is the head's own output at the parent.

    stages  1 if one module serves every depth; otherwise depth d has module d, which reads module d - 1's states.
    """

    stages = 1

    def fuse(self, features: Tensor) -> Tensor:
        """The target's taps, side by side -> a state."""
        return features

    @abstractmethod
    def spans(self, stage: int) -> list[AttentionSpan]:
        """One for each layer of the stage."""

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
        """[b, t], [b, t, H] and [b, t] -> the next states, which `logits` reads."""

    def layer_shapes(self) -> list[KVSpec]:
        """Of one stage's cache."""
        recorder, zero = ShapeRecorder(), self.embed_tokens.weight.new_zeros(1, 1, self.config.hidden_size)
        type(self).forward(self, zero[..., 0].long(), zero, zero[..., 0].long(), recorder)
        return recorder.shapes

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        arguments = "tokens", self.config.hidden_size, "positions", "attend"
        stages = [lower(partial(self.forward, stage=stage), *arguments) for stage in range(self.stages)]

        def forward(tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
            return stages[stage](tokens, states, positions, attend)[0]

        return {**super()._lowered_methods(lower), "forward": forward}


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
