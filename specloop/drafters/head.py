"""What the heads share: the token tables at both ends, and the ways in which they are made ready."""

import copy
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig

from specloop.compat.transformers import set_attention_implementation
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.checkpoints.readings import Reading
from specloop.drafters.compaction import Compaction
from specloop.drafters.provenance import Provenance
from specloop.drafters.savings import keep_rows, round_weights
from specloop.errors import SpecloopError
from specloop.target import AttentionSpan, KVSpec, Target
from specloop.target.attention import IMPLEMENTATION, without_cudnn
from specloop.target.experts import ExpertsSwitch
from specloop.target.lowering import Lowered, Untraceable, lower
from specloop.target.matmul import Matmuls
from specloop.target.packed import pack_weights, sharing_tensors
from specloop.target.packed_experts import pack_experts, route_natively
from specloop.target.survey import freeze_rope
from specloop_kernels import resolve_backend

# (query, key, value [b, heads, t, D], mask, **options) -> [b, t, heads, D], called once by each layer in turn
Attend = Callable[..., Tensor]

_PACKING_TOLERANCE = 2**-18  # far below the bf16 rounding of a checkpoint, and a draft is only a guess
_DEFAULT_HEAD_SIZE = 64
_EXPORT_ROUNDING = 2**-7  # the relative error that a bf16 export leaves in a table

KeysAndValues = tuple[Tensor, Tensor]
Lower = Callable[..., Callable[..., Sequence[Tensor]]]  # `Head._lower`, with the matmuls and the back end given


class Head(nn.Module, ABC):
    """The base class of a head's network.

    config          describes the head's own layers.
    taps            the target's hidden states that it reads, as indices into transformers' `hidden_states`.
    embed_tokens, lm_head  the two frozen tables, which `set_tables` sets.
    borrowed        the names of the tables whose rows are the target's.
    vocabulary      the reduced vocabulary, or None if `lm_head` covers the target's whole vocabulary.
    feature_scale   while a fresh head trains, a factor for each input channel of `fc`. `tensors` folds it into `fc`.
    provenance      the target and the prompts that the checkpoint was trained for and on.
    other_readings  other meanings that the checkpoint may have, where trainers and engines disagree.
    slowdown        how a copy from `for_decoding` runs, if it could not be lowered.
    family          the drafter's name in configs and checkpoints. A subclass that sets none is a changed head.

    A subclass may add layers in its `__init__`. They keep the initial values that it gives them.
    """

    family: ClassVar[str]
    stores_window: ClassVar[bool] = False  # whether its checkpoints can state a sliding window
    embed_tokens: nn.Embedding
    lm_head: nn.Linear
    feature_scale: Tensor | None
    slowdown = ""
    provenance = Provenance()
    other_readings: Sequence[Reading] = ()
    _lowered: Sequence[Lowered] = ()
    _compaction: Compaction | None = None

    def __init__(self, config: PreTrainedConfig, taps: Sequence[int]) -> None:
        super().__init__()
        self.config = copy.deepcopy(config)
        set_attention_implementation(self.config, IMPLEMENTATION)
        self.taps = tuple(taps)
        self.vocabulary: DraftVocabulary | None = None
        self.borrowed: set[str] = set()
        self.register_buffer("feature_scale", None)
        self.stock_weights: set[str] = set()

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Whether a config.json that does not state its drafter describes this family."""
        return False

    @classmethod
    def is_changed(cls) -> bool:
        """Whether the head is a user's own subclass, which no other program can run."""
        return "family" not in vars(cls)

    @property
    def table_widths(self) -> tuple[int, int]:
        """The widths of `embed_tokens` and `lm_head`."""
        return self.config.hidden_size, self.config.hidden_size

    def _mark_stock_weights(self) -> None:
        self.stock_weights = {name for name, _ in self.named_parameters()}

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
        if embedding is None:
            embedding = self._table_of(target, "embed_tokens")
        if lm_head is None:
            lm_head = self._table_of(target, "lm_head")
        self.embed_tokens = nn.Embedding.from_pretrained(embedding.to(target.device, target.dtype))
        self.lm_head = nn.Linear(lm_head.shape[1], lm_head.shape[0], bias=False, device="meta")
        self.lm_head.weight = nn.Parameter(lm_head.to(target.device, target.dtype), requires_grad=False)
        return self.cast(torch.promote_types(target.dtype, torch.float32))

    @torch.no_grad()
    def adapt_vocabulary(self, target: Target, token_counts: Tensor) -> None:
        """Refill the reduced vocabulary with the commonest tokens in `token_counts` [V], keeping its size.

        Ties keep the present tokens.

        It does nothing if any output row is the head's own, since a new token would have no such row.
        """
        rows = self.lm_head.weight
        if self.vocabulary is None or rows.requires_grad or len(self.output_layers()) > 1:
            return
        theirs = self._table_of(target, "lm_head")
        if theirs.shape != rows.shape or (theirs - rows).norm() > _EXPORT_ROUNDING * rows.norm():
            return
        present_first = self.vocabulary.t2d.int().argsort(descending=True, stable=True)
        ranking = token_counts.to(rows.device)[present_first].argsort(descending=True, stable=True)
        self.vocabulary = DraftVocabulary.of(present_first[ranking[: len(rows)]], target.vocab_size)
        self.lm_head.weight = nn.Parameter(self._table_of(target, "lm_head").to(rows.dtype), requires_grad=False)
        self.borrowed.add("lm_head")

    def update_borrowed_tables(self, target: Target) -> None:
        """Copy the target's new values into the tables. A copy from `for_decoding` that packs nothing follows."""
        for name, weight in self._frozen_borrowed_tables().items():
            table = self._table_of(target, name)
            if table.data_ptr() != weight.data_ptr():
                weight.copy_(table)

    def borrow_tables_again(self, target: Target) -> None:
        """Replace the tables of a head that is not compact, after the target has replaced its own."""
        for name, weight in self._frozen_borrowed_tables().items():
            weight.data = self._table_of(target, name)
        for table in (self.embed_tokens.weight, self.lm_head.weight):
            if not table.requires_grad:
                table.data = table.detach().to(target.dtype)

    def _frozen_borrowed_tables(self) -> dict[str, Tensor]:
        """A subclass may train a table that began as the target's. That one is the head's own."""
        weights = {name: self.get_parameter(f"{name}.weight") for name in self.borrowed}
        return {name: weight for name, weight in weights.items() if not weight.requires_grad}

    def _table_of(self, target: Target, name: str) -> Tensor:
        """The target's rows for `embed_tokens` or `lm_head`."""
        model = target.held_model
        if name == "embed_tokens":
            return target.table(model.get_input_embeddings())
        lm_head = target.table(model.get_output_embeddings())[: target.vocab_size]
        return lm_head[self.vocabulary.ids] if self.vocabulary else lm_head

    def set_window(self, window: int | None) -> None:
        """Make every layer a sliding-window layer, in training and in the export."""
        layer_types = ["sliding_attention"] * self.config.num_hidden_layers
        self.config.update({"use_sliding_window": True, "sliding_window": window, "layer_types": layer_types})

    def set_origin(self, provenance: Provenance, other_readings: Sequence[Reading] = ()) -> Self:
        """Record what its checkpoint says besides the weights."""
        self.provenance, self.other_readings = provenance, other_readings
        return self

    def cast(self, dtype: torch.dtype) -> Self:
        """Cast only the trained weights.

        `to` would also round the rotary frequencies, and copy the borrowed tables.
        """
        for module in self.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.requires_grad and weight.dtype != dtype:
                    setattr(module, name, nn.Parameter(weight.detach().to(dtype)))
        return self

    def compact(self, target: Target) -> None:
        """Convert the weights to the form that decoding uses, so that `for_decoding` need not copy them.

        A second copy remains in a few cases. If the target's dtype rounds the checkpoint's, the exact values stay in
        host memory. On a CPU, reading `drafter.head` or `drafter.parameters()` unpacks the matrices, a borrowed whole
        `lm_head` is packed again, and so are all matrices if the native kernels are missing.
        """
        if self._compaction is None:
            packs = target.runner.matmuls is not None and target.runner.matmuls.native
            shares_lm_head = "lm_head" in self.borrowed and self.vocabulary is None
            own = [child for child in self.children() if not (child is self.lm_head and shares_lm_head)]
            self._compaction = Compaction(self, target.dtype, to_pack=own if packs else [])

    def unpack(self) -> None:
        """Make a compact head's weights writable. They stay in the target's type."""
        if self._compaction is not None:
            self._compaction.unpack(self)

    def widen(self) -> None:
        """Undo `compact`, to train. An earlier copy from `for_decoding` is then unusable."""
        if self._compaction is not None:
            self._compaction.undo(self)
            self._compaction = None

    @property
    def is_compact(self) -> bool:
        """Whether it holds its weights only as decoding reads them."""
        return self._compaction is not None

    def train(self, mode: bool = True) -> Self:
        """Set training mode, which also widens a compact head."""
        if mode:
            self.widen()
        return super().train(mode)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Load weights. Tables that are shared with the target keep their values."""
        with self.loading():
            return super().load_state_dict(*arguments, **options)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A context for loading weights into the head without overwriting the target's embedding or `lm_head`.

        It widens the head, and puts stand-ins in place of the tables that the head shares with the target.
        """
        self.widen()
        shared = self._frozen_borrowed_tables()
        if self.vocabulary is not None:
            shared.pop("lm_head", None)  # its rows are a copy
        for name, weight in shared.items():
            scratch = torch.empty_like(weight, device="cpu")  # the GPU may be full
            self.get_submodule(name).weight = nn.Parameter(scratch, requires_grad=False)
        try:
            yield
        finally:
            for name, weight in shared.items():
                self.get_submodule(name).weight = weight

    def state_dict(self, *arguments: Any, prefix: str = "", **options: Any) -> Any:
        """The weights. A compact head gives the values and dtypes that it had before it was compacted."""
        state = super().state_dict(*arguments, prefix=prefix, **options)
        if self._compaction is not None:
            for name in [name for name in state if name.startswith(prefix)]:
                state[name] = self._compaction.trainable_values(name.removeprefix(prefix), state[name])
        return state

    @torch.no_grad()
    def randomise(self) -> Self:
        """Draw the family's own matrices afresh."""
        for name, weight in self.named_parameters():
            if name in self.stock_weights and weight.requires_grad and weight.ndim > 1:
                weight.copy_(torch.randn(weight.shape) * 0.5 * weight.shape[-1] ** -0.5)
        return self

    def for_decoding(
        self, target: Target, backend: str = "auto", *, rows: Tensor | None = None, quantization: str | None = None
    ) -> Self:
        """A copy for decoding, in the target's dtype and lowered as the target is.

        Its methods may take only one row: b is 1.

        `rows` are the draft ids that the copy keeps, and `quantization` is the block type that it is rounded to.
        """
        twin = sharing_tensors(self).cast(target.dtype).eval()
        if rows is not None:
            twin.trim_in_place(rows, target)
        if twin.feature_scale is not None and self.is_changed():
            twin.feature_scale = twin.feature_scale.to(target.dtype)
        elif twin.feature_scale is not None:
            twin.get_submodule("fc").weight = nn.Parameter(self.tensors()["fc.weight"].to(target.dtype))
            twin.feature_scale = None
        twin.apply(freeze_rope)
        ExpertsSwitch(twin).for_good()
        if quantization is not None:
            round_weights(twin, quantization)
        if target.runner.matmuls is not None:
            owns = self._compaction is not None  # this head's weights then become views of the merged matrices too
            matmuls = Matmuls(target.runner.matmuls.names, owns=owns, tolerance=_PACKING_TOLERANCE)
            twin.lower_in_place(matmuls, resolve_backend(backend, target.device))
        return twin

    def output_layers(self) -> list[nn.Linear]:
        """The layers with one output per draft token, all of which `drafter.vocab_size` trims."""
        return [self.lm_head]

    def target_ids(self) -> Tensor:
        """The target's id for each draft id."""
        if self.vocabulary is not None:
            return self.vocabulary.ids
        return torch.arange(self.lm_head.out_features, device=self.lm_head.weight.device)

    def trim_in_place(self, rows: Tensor, target: Target) -> None:
        """For `for_decoding`: predict these draft ids alone."""
        ids = self.target_ids()[rows.to(target.device)]
        self.vocabulary = DraftVocabulary(ids - torch.arange(len(ids), device=ids.device), target.vocab_size)
        for layer in self.output_layers():
            keep_rows(layer, rows)

    def lower_in_place(self, matmuls: Matmuls, backend: str) -> None:
        """For `for_decoding`: put fused ops in place of its methods."""
        if matmuls.native:
            pack_weights(self)
            pack_experts(self)
            route_natively(self)
        try:
            methods = self._lowered_methods(partial(self._lower, matmuls, backend))
        except Untraceable as reason:
            self.slowdown = f"modules, because {reason}"
            matmuls.serve_modules([self])
        else:
            matmuls.serve_modules(module for lowered in self._lowered for module in lowered.opaque)
            vars(self).update(methods)

    def reserve(self, positions: int) -> None:
        """Extend the RoPE tables of a head from `for_decoding` to this many positions."""
        for lowered in self._lowered:
            lowered.reserve(positions)

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        """The functions that decoding calls in place of this class's methods, by method name."""
        logits = lower(self.logits, self.config.hidden_size)
        return {"logits": lambda x: logits(x.reshape(1, -1, x.shape[-1]))[0].view(*x.shape[:-1], -1)}

    def _lower(
        self, matmuls: Matmuls, backend: str, method: Callable[..., Any], *arguments: str | int, reuses: bool = False
    ) -> Callable[..., Sequence[Tensor]]:
        """Each of the method's `arguments` is "tokens", "positions", the width of a state or, last, "attend".

        `reuses` says that an earlier method has merged its layers with others. A second merge would copy them.
        """
        table = self.embed_tokens.weight
        if reuses and not matmuls.names:
            matmuls = replace(matmuls, merges=False)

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
        # A changed head may call `fc` on something else, so its scale cannot be folded in.
        if not self.is_changed() and (scale := tensors.pop("feature_scale", None)) is not None:
            tensors["fc.weight"] = tensors["fc.weight"] * scale
        return tensors

    def set_output_size(self, rms: Tensor) -> None:
        """Make the states that go to the frozen `lm_head` as large as the target's own, channel by channel."""
        self.get_parameter("norm.weight").copy_(rms)

    def logits(self, states: Tensor) -> Tensor:
        """The draft logits of hidden states: [..., H] -> [..., draft vocabulary]."""
        return self.lm_head(states.to(self.lm_head.weight.dtype))

    def scaled(self, features: Tensor) -> Tensor:
        """Scale each channel of the taps to about unit size. Only a head trained from scratch has these scales."""
        return features if self.feature_scale is None else features * self.feature_scale


class TrainingAttention:
    """The attention function for training, as `NewTokens.attention` is for decoding.

    `masks` has a boolean mask for each layer.

    It serves the layers in turn. Each attends to its `earlier` keys and then its own, and `seen` keeps both.
    """

    def __init__(self, masks: Sequence[Tensor], earlier: Sequence[KeysAndValues]) -> None:
        self._masks, self._earlier = masks, earlier
        self.seen: list[KeysAndValues] = []

    @classmethod
    def unrolled(
        cls, batch: TrainingBatch, layers: Sequence[KVSpec | AttentionSpan], depths: int, *, first: int = 0
    ) -> Iterator[tuple[Tensor, Self]]:
        """Yield each draft depth's positions, [1, T], and an attention function that sees what drafting would.

        The positions are those of `batch.ahead(depth)`, for depths from 1.

        Depth 1 stands for committed text. A later depth sees that text up to its row, and its row's earlier depths.
        So the later depths can leave out the rows before `first`, and then have T - `first` positions.
        """
        text = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
        rows = text[first:]
        related, key_positions = rows[:, None] >= text, text + 1
        attend = cls.causal(key_positions, layers)
        yield key_positions[None], attend
        for depth in range(2, depths + 1):
            positions = rows + depth
            related = torch.cat([related, rows[:, None] == rows], dim=1)
            key_positions = torch.cat([key_positions, positions])
            attend = cls(_within_spans(related, layers, positions, key_positions), attend.seen)
            yield positions[None], attend

    @classmethod
    def causal(cls, positions: Tensor, layers: Sequence[KVSpec | AttentionSpan]) -> Self:
        """Causal attention for one forward pass over the rising `positions` [T]."""
        return cls(_within_spans(positions[:, None] >= positions, layers, positions, positions), [])

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, _: None = None, *, scaling: float | None = None, **_rest: Any
    ) -> Tensor:
        """Attend with a query, key and value of [B, heads, T, D] each, and return [B, T, heads, D]."""
        layer = len(self.seen)
        if self._earlier:
            key, value = (torch.cat(pair, dim=2) for pair in zip(self._earlier[layer], (key, value), strict=True))
        self.seen.append((key, value))
        # Repeated, because with a mask a GPU serves grouped heads only by its slowest kernel.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        with without_cudnn(query):
            return scaled_dot_product_attention(query, key, value, self._masks[layer], scale=scaling).transpose(1, 2)


def _within_spans(
    related: Tensor, layers: Sequence[KVSpec | AttentionSpan], positions: Tensor, key_positions: Tensor
) -> list[Tensor]:
    """For each layer, the mask `related` less the keys that lie outside the layer's span."""
    spans = [layer.span if isinstance(layer, KVSpec) else layer for layer in layers]
    return [related & span.allows(positions[:, None], key_positions) for span in spans]


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def default_taps(target: Target) -> tuple[int, ...]:
    """Eagle3's low, middle and high states. Below 7 layers those would repeat, so: the first, middle and last."""
    layers = target.layer_count
    return (2, layers // 2, layers - 3) if layers >= 7 else (0, layers // 2, layers)


def tap_sizes(target: Target, taps: Sequence[int]) -> list[int]:
    if not isinstance(taps, Sequence) or not taps or not all(type(tap) is int for tap in taps):
        raise SpecloopError(f"drafter.taps must list indices into the target's hidden_states, got {taps!r}")
    return [target.feature_size(tap) for tap in taps]


def layer_sizes(target: Target, layers: int) -> dict[str, Any]:
    """Arguments for a Llama or Qwen3 config: the target's own sizes, where its family has them."""
    config = target.held_model.config.get_text_config()
    width = target.held_model.get_input_embeddings().get_parameter("weight").shape[1]
    heads = getattr(config, "num_attention_heads", None) or max(width // _DEFAULT_HEAD_SIZE, 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if width % (2 * heads):  # Llama's config wants whole heads, and RoPE wants even ones
        heads = kv_heads = width // _DEFAULT_HEAD_SIZE if width % _DEFAULT_HEAD_SIZE == 0 else 1
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # a head attends to the whole text
    return dict(
        vocab_size=target.vocab_size,
        hidden_size=width,
        intermediate_size=getattr(config, "intermediate_size", None) or 4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        rms_norm_eps=getattr(config, "rms_norm_eps", 1e-6),
        max_position_embeddings=min(target.context_limit, 2**31 - 1),
        rope_parameters={"rope_type": "default", "rope_theta": float(rope.get("rope_theta", 10000))},
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
    )
