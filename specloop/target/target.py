"""The model whose output must be kept."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from specloop.compat.transformers import set_attention_implementation, set_experts_implementation
from specloop.core.agreement import Agreement
from specloop.core.sequences import Sequences
from specloop.core.tree import DraftTree
from specloop.data.template import end_of_turn_ids
from specloop.errors import SpecloopError, require_flag
from specloop.findings import Finding
from specloop.target import survey
from specloop.target.adapters import is_adapted, merged_weight, require_no_pending_unmerge, unwrapped
from specloop.target.attention import IMPLEMENTATION, CachedAttention
from specloop.target.block import Block
from specloop.target.fingerprint import stale_weights, unknown_code, weights_digest
from specloop.target.flat_block import FlatBlock
from specloop.target.kv_cache import KVCache, KVSpec, token_bytes
from specloop.target.kv_dtype import half_type_for, name_of, requested, require_known
from specloop.target.loading import load_model, load_tokenizer, loaded_commit, resolve_device
from specloop.target.matmul import require_integer_kernels
from specloop.target.mixers import MixerRecorder, mixing_by
from specloop.target.offload import LayerOffload
from specloop.target.packed import (
    PackedWeight,
    describe_blocks,
    is_packed_in_floats,
    repack_weights,
    sharing_tensors,
    unpacked,
    with_unpacked_weights,
)
from specloop.target.packed_experts import route_natively
from specloop.target.quantization import (
    Quantization,
    dense_weight,
    describe,
    has_packed_weight,
    is_quantized,
    rounds_activations,
)
from specloop.target.recurrent import CachedRecurrence, new_layers
from specloop.target.rounding import HEADROOM, layers_agree
from specloop.target.runner import Runner
from specloop.target.snapshot import Snapshot
from specloop.target.state import ModelState
from specloop.target.taps import Taps
from specloop_kernels.native.blocks import ROUNDED_TYPES

if TYPE_CHECKING:
    from specloop.drafters import Level

_READ_CHUNK = 1024
_DEPENDS_ON_SHAPES = "integer blocks need the same bits in every pass, and a tree's logits differ from single tokens'"


class TargetOutput(NamedTuple):
    """The target's logits and hidden states for a batch of trees. Entries at empty nodes mean nothing.

    logits    [B, N, V]: the next-token logits after each node.
    features  [B, N, taps * hidden]: the tapped hidden states side by side, or None without taps.
    """

    logits: Tensor
    features: Tensor | None


@dataclass(eq=False)
class _LayerSubset:
    """Some of a target's decoder layers, and the pass that runs them alone."""

    layers: tuple[int, ...]
    runner: Runner


class Target:
    """The model whose output must be kept: a transformers causal model, or a peft model around one.

    The caller's model is not changed and stays trainable. The target shares its weights, but for those that it packs
    or merges: call `refresh_weights` after changing them. `compile` passes each decoder layer to `torch.compile`.
    On a CPU `kv_dtype` can be float16 or bfloat16, which halves the KV cache; "auto" does so for integer blocks.

    execution       how the model runs, and why if that is not the fastest way.
    matmul          its linear layers, counted by the matmul that serves them.
    kv_dtype        the type that its KV cache holds.
    held_model      the model, with weights that may be packed. Unlike `model`, reading it costs no memory.
    quantization    the library and scheme of its quantised layers, or the types of its integer blocks, or None.
    integer_blocks  whether it holds matrices in integer blocks, such as q4_0, which the native kernels multiply. Its
                    logits are then bit-equal in any tree, batch and chunk, and the lossless check has no tolerance.
    unknown_code    a hook, patch or adapter in it whose effect no hash can cover, or None. Nothing is then cached.
    rounding_bound  the largest relative difference that rounding can cause between two passes' logits.
    same_pass_bound that bound for one pass, run again or elsewhere. Nothing measured at load widens it.
    jumps           whether rounding can change a discrete choice inside it: an expert, or a quantised activation. With
                    `integer_blocks` it cannot, since all its passes round alike.
    findings        `Finding`s that qualify the figures of a run with it.
    weights_version rises at each refresh. What was computed under an earlier one, such as KV, is stale.
    layout_version  rises at a refresh that could not work in place. Earlier states and CUDA graphs are then invalid.

    `rounding_bound` starts at the tolerance of the check at load. If each layer passes alone, it rises to three times
    the difference that was measured. It is at least 10% with a 16-bit KV cache, and 30% with quantised activations.
    """

    reads_packed_prompts = True
    findings: tuple[Finding, ...] = ()
    loaded_with: dict[str, Any] | None = None  # the arguments of `from_pretrained`, for a run's config
    _why_nan = "its own logits are NaN or allow no token; check its weights, or use a wider dtype"
    _owns_model = False  # whether nobody else holds its tensors
    _follows_model = True  # whether it watches the model for changes, and can be refreshed
    replica = Agreement()

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        matmul: str = "auto",
        compile: bool = False,
        kv_dtype: str | torch.dtype = "auto",
    ) -> None:
        require_flag("target.compile", compile)
        model = unwrapped(model)
        survey.check_architecture(model)
        self.held_model = model
        self.weights_version = 0
        self.layout_version = 0
        self._matmul_setting = matmul
        self._compiles = compile
        self._kv_setting = kv_dtype
        self._snapshot: Snapshot | None = None  # none while nobody else holds the model
        self._subsets: WeakSet[_LayerSubset] = WeakSet()
        self._tables: dict[int, Tensor] = {}
        self._weights_at_start = self._writable_weights()
        self.name = model.name_or_path or type(model).__name__
        self.revision: str | None = None  # the hub commit, if `from_pretrained` loaded one
        self.device = model.device
        self._interface = _interface(model)
        config = model.config.get_text_config()
        self.layer_count: int = config.num_hidden_layers
        self.context_limit: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self.exact_length = survey.exact_length(config)
        eos = getattr(model.generation_config, "eos_token_id", None)
        self._configured_eos = () if eos is None else (eos,) if isinstance(eos, int) else tuple(eos)
        self._tokenizer, self._tokenizer_source = tokenizer, model.name_or_path if tokenizer is None else ""
        self._build(owns=self._owns_model)
        if not self._owns_model:
            self._take_snapshot()

    def _build(self, *, owns: bool) -> None:
        """Copy the model's structure, lower the copy, and check it against the model's own logits."""
        model = self.held_model
        require_no_pending_unmerge(model)
        self.dtype = model.dtype
        self.kv_dtype = model.dtype  # until the pass is checked, since a rounded cache would hide small faults
        kv_dtype = requested(self._kv_setting, self.dtype, self.device)
        blocks = describe_blocks(model)
        if blocks:
            how: dict[str, Any] = dict(matmul=self._matmul_setting, compile=self._compiles)
            require_integer_kernels(f"a model in {blocks}", self.device, self.dtype, **how)
        self.integer_blocks = blocks is not None
        self.quantization = describe(model) or blocks
        self.unknown_code = unknown_code(model)
        self._model = _structural_copy(model)
        self._taps = Taps(self._model, self.layer_count)
        self._feature_sizes: dict[int, int] = {}
        self.offload = LayerOffload([model, self._model], self.layer_count, self.device, owns=owns)
        try:
            with torch.inference_mode():
                coarse = self.quantization is not None and rounds_activations(self._model)
                precision = torch.bfloat16 if coarse or blocks else self.dtype
                self.rounding_bound = survey.rounding_tolerance(precision, self.device)
                self.same_pass_bound = survey.rounding_tolerance(torch.bfloat16 if coarse else self.dtype, self.device)
                self.rounds_activations = coarse
                has_experts = any("experts" in name for name, _ in self._model.named_modules())
                self.jumps = coarse or (has_experts and not blocks)
                with survey.surveying_mixers(self._model, self._taps.layers) as mixers:
                    self._specs = survey.survey_layers(self._model)
                self._recurrent_specs = mixers.specs
                expected = self._probe_eagerly()
                self.vocab_size: int = expected.shape[-1]
                self.runner = Runner(
                    self._model, self._taps, self._specs, matmul=self._matmul_setting, compile=self._compiles, owns=owns
                )
                self._check("the convolutions and scans differ from its own", partial(self._mixer_error, mixers))
                self._check(survey.why_trees_differ(model), partial(self._probe_error, expected))
                if blocks:
                    self._check(_DEPENDS_ON_SHAPES, self._shape_error, bound=0.0)
                if coarse:  # a code that rounds the other way is a rare and large error, which the probe may not meet
                    self.rounding_bound = max(self.rounding_bound, HEADROOM * survey.COARSE_ROUNDING)
                self._narrow_cache(kv_dtype or self._default_kv_dtype())
                self.kv_bytes_per_token = token_bytes(self._specs, self.kv_dtype)
                self.matmul, self.execution = self.runner.matmul, self.runner.execution
        except (AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise survey.refusal(model, f"a trial forward pass raised {type(error).__name__}: {error}") from error

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        load_format: str = "auto",
        matmul: str = "auto",
        compile: bool = False,
        trust_remote_code: bool = False,
        quantization: Quantization = None,
        kv_dtype: str | torch.dtype = "auto",
    ) -> Self:
        """Load a target from a hub id, a folder or a GGUF file. "tiny" is a built-in random model.

        A hub id or a folder may hold a model or a peft adapter.

        `dtype="auto"` is fp32 on a CPU and the checkpoint's own on a GPU. `load_format="dummy"` reads no weights.
        `quantization` is q8_0 or q4_0, on a CPU's integer kernels; int8, int4, fp8 or w8a8, by torchao; or a
        transformers quantisation config, or its dict.
        """
        name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
        hub: dict[str, Any] = {
            "revision": None if revision is None else str(revision),
            "trust_remote_code": trust_remote_code,
        }
        require_flag("target.compile", compile)
        require_known(kv_dtype)
        packing = "torch" if compile or cls.__init__ is not Target.__init__ else matmul  # a subclass may edit it
        if quantization in ROUNDED_TYPES:
            packing = matmul
            what = f"quantization={quantization}"
            require_integer_kernels(what, resolve_device(device), torch.float32, matmul=matmul, compile=compile)
        model = load_model(
            name, device=device, dtype=dtype, load_format=load_format, matmul=packing, quantization=quantization, **hub
        )
        target = cls.__new__(cls)
        target._owns_model = True  # noqa: SLF001
        options: dict[str, Any] = {"matmul": matmul, "compile": compile}
        if kv_dtype != "auto":  # a subclass's constructor need not take it
            options["kv_dtype"] = kv_dtype
        cls.__init__(target, model, tokenizer=load_tokenizer(name, **hub), **options)
        target.revision, target._tokenizer_source = loaded_commit(name, hub["revision"]), ""  # noqa: SLF001
        target.loaded_with = dict(name=name, device=device, dtype=dtype, kv_dtype=kv_dtype, load_format=load_format)
        target.loaded_with |= dict(matmul=matmul, compile=compile, quantization=quantization, **hub)
        return target

    @cached_property
    def model(self) -> PreTrainedModel:
        """The transformers model. After `from_pretrained` on a CPU, the first access builds it from packed weights.

        Matrices in integer blocks stay packed and read-only, so that it computes what the target does.
        """
        self.offload.share()
        if any(map(is_packed_in_floats, self.held_model.parameters())):
            was_edited = self.edited
            self.held_model = with_unpacked_weights(self.held_model)
            if not was_edited:
                self._weights_at_start = self._writable_weights()
                self._take_snapshot()
        if self._snapshot is None:
            self._take_snapshot()
        return self.held_model

    @property
    def is_shared(self) -> bool:
        """Whether other code holds the model: it came from `Target(model)`, or has been read as `target.model`."""
        return self._snapshot is not None

    def is_stale(self, *, glance: bool = False) -> bool:
        """Whether the model has changed since the last refresh. A `glance` samples fewer values, and none on a GPU."""
        if self._snapshot is None:
            return False
        return self._snapshot.differs_at_a_glance() if glance else self._snapshot.differs()

    def refresh_weights(self) -> None:
        """Pick up the model's changed weights. Every engine on this target then drops its cached prefixes.

        New values are repacked in place. After any other change, such as a new parameter, the model is lowered again.
        """
        if not self._follows_model:
            raise SpecloopError("a split target cannot refresh its weights; load it again")
        self._require_same_interface()
        if self._snapshot is None and not self.edited:
            self.weights_version += 1
            return
        in_place = self._snapshot is not None and self._snapshot.allows_update_in_place()
        self._snapshot = self._snapshot or Snapshot(self.held_model)
        self._snapshot.discard()  # if the refresh fails, the target goes on refusing
        self.weights_version += 1
        self._tables.clear()
        if not (in_place and self._update_in_place()):
            self.layout_version += 1
            self._build(owns=False)
            for subset in self._subsets:
                subset.runner = self.runner.with_layers(subset.layers)
        self._weights_at_start = self._writable_weights()
        self._take_snapshot()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A target with weights of its own: a refresh of either one leaves the other alone."""
        self.offload.restore()
        twin = copy.copy(self)
        twin._adopt(copy.deepcopy(with_unpacked_weights(self.held_model), memo))  # noqa: SLF001
        return twin

    def _adopt(self, model: PreTrainedModel) -> None:
        """Make a shallow copy of a target independent of the original."""
        vars(self).pop("model", None)
        self.held_model = model
        self._tables = {}
        self._subsets = WeakSet()
        self._build(owns=False)
        self._weights_at_start = self._writable_weights()
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        if self._follows_model:
            self._snapshot = Snapshot(self.held_model)

    def _update_in_place(self) -> bool:
        if unknown_code(self.held_model) != self.unknown_code:  # a hook has come or gone
            return False
        runners = [self.runner] + [subset.runner for subset in self._subsets]
        for runner in runners:
            runner.drop_programs()
        repack_weights(self._model, self.held_model)
        return all(runner.update() for runner in runners)

    def _require_same_interface(self) -> None:
        """Engines and drafters were built for the target's device and vocabulary."""
        model = self.held_model
        survey.check_architecture(model)
        if model.device != self.device:
            raise SpecloopError(f"the model has moved from {self.device} to {model.device}; move it back first")
        if _interface(model) != self._interface:
            raise SpecloopError(f"the vocabulary, width or depth of {self.name} has changed; make a new Target")

    def table(self, layer: Any) -> Tensor:
        """The weight of the embedding or `lm_head` as an ordinary tensor, for a drafter to borrow.

        `layer` is that module of `held_model`.
        """
        if is_adapted(layer):
            return merged_weight(layer)
        if is_quantized(layer):
            return dense_weight(layer).detach()
        if isinstance(weight := layer.weight, PackedWeight) and id(weight) not in self._tables:
            with torch.inference_mode(False):
                self._tables[id(weight)] = unpacked(weight)
        return self._tables.get(id(weight), weight).detach()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that was given, else the one stored with the model, else None."""
        if source := self._tokenizer_source:
            self._tokenizer, self._tokenizer_source = load_tokenizer(source, trust_remote_code=False), ""
        return self._tokenizer

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The token ids that end an answer.

        They are generation_config's EOS ids, the tokenizer's EOS, and the chat template's end of turn.
        """
        found = [] if self.tokenizer is None else end_of_turn_ids(self.tokenizer)
        added = (
            token for token in dict.fromkeys(found) if token < self.vocab_size and token not in self._configured_eos
        )
        return (*self._configured_eos, *added)

    def new_state(self, sequences: Sequences, *, margin: int, max_length: int | None = None) -> ModelState:
        """State that follows `sequences`: each request gets room for its own length and `margin` nodes after it."""
        state = self._new_state(len(sequences), max_length or sequences.max_length, margin, sequences.backend)
        self.runner.reserve(state.kv.positions)  # now, so that the KV budget is what the tables leave
        return state

    def new_cache(self, *, slots: int, positions: int, backend: str = "auto") -> ModelState:
        """State for `forward` outside an engine, with room for `positions` tokens in every slot."""
        state = self._new_state(slots, positions, 0, backend)
        for pool in state.pools:
            pool.resize(slots * positions)
            for row in range(slots):
                pool.open(row, positions)
        return state

    def _new_state(self, slots: int, max_length: int, margin: int, backend: str) -> ModelState:
        like: dict[str, Any] = dict(slots=slots, dtype=self.dtype, device=self.device)
        backend = self.runner.attention_backend(backend)
        recurrent = new_layers(self._recurrent_specs, backend=self.runner.recurrent_backend(backend), **like)
        kv = KVCache(
            self._specs, max_length=max_length, margin=margin, backend=backend, stored_as=self.kv_dtype, **like
        )
        return self.offload.serve(ModelState(kv, recurrent))

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        """Score trees and prefill chunks in one forward pass. `cache.keep_path` then commits the accepted nodes."""
        return self._forward(self.runner, cache, blocks, taps)

    @staticmethod
    def _forward(runner: Runner, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int]) -> list[TargetOutput]:
        flats = [FlatBlock(block) for block in blocks]
        counts, scored = [flat.count for flat in flats], [flat.scored_tokens() for flat in flats]
        inputs = flats[0].tokens, flats[0].positions, scored[0]
        if len(flats) > 1:
            inputs = (
                torch.cat([flat.tokens for flat in flats]),
                torch.cat([flat.positions for flat in flats]),
                torch.cat([own + first for own, first in zip(scored, accumulate([0, *counts]), strict=False)]),
            )
        recurrence = CachedRecurrence(cache.recurrent, flats) if cache.recurrent else None
        attention, recurrence = cache.watch(CachedAttention(cache.kv, flats), recurrence)
        mixing = nullcontext() if recurrence is None else mixing_by(recurrence)
        with mixing:
            logits, states = runner(*inputs, attention, taps, scores_all=len(flats) == 1 and flats[0].scores_all)
        if len(flats) == 1:
            return [TargetOutput(flats[0].to_scored(logits), None if states is None else flats[0].to_grid(states))]
        parts = logits.split([len(tokens) for tokens in scored], dim=1)
        features = None if states is None else states.split(counts)
        return [
            TargetOutput(flat.to_scored(parts[index]), flat.to_grid(features[index]) if features else None)
            for index, flat in enumerate(flats)
        ]

    @property
    def kv_specs(self) -> dict[int, KVSpec]:
        """The `KVSpec` of each attention layer, by the layer's index."""
        specs: dict[int, KVSpec] = {}
        for call, spec in enumerate(self._specs):
            specs.setdefault(call if spec.layer is None else spec.layer, spec)
        return specs

    def read(self, tokens: Tensor, taps: Sequence[int] = ()) -> TargetOutput:
        """Run the target over one text, and return the last token's logits and every token's hidden states.

        `tokens` is [n], and the logits are [1, 1, V]. `taps` are indices into transformers' `hidden_states`.
        """
        return self.read_with_state(tokens, taps)[0]

    @torch.inference_mode()
    def read_with_state(self, tokens: Tensor, taps: Sequence[int] = ()) -> tuple[TargetOutput, ModelState]:
        """As `read`, and the state that the text leaves, in row 0."""
        if self.is_stale():
            raise stale_weights(self.name)
        if self.exact_length and len(tokens) > self.exact_length[0]:
            length, cause = self.exact_length
            raise SpecloopError(
                f"a text of {len(tokens)} tokens passes the {length} at which {cause} changes {self.name}"
            )
        cache, outputs = self.new_cache(slots=1, positions=len(tokens)), []
        for index, chunk in enumerate(tokens.to(self.device).split(_READ_CHUNK)):
            block = Block.prompt(chunk[None], row=0, start=index * _READ_CHUNK, score_last=True)
            outputs += self.forward(cache, [block], taps)
        features = [output.features for output in outputs if output.features is not None]
        return TargetOutput(outputs[-1].logits, torch.cat(features, dim=1) if features else None), cache

    @torch.inference_mode()
    def layer_subset(self, layers: Collection[int]) -> "Callable[[Sequences, Level], Tensor]":
        """A scoring function for `draft_tree` that runs only these decoder layers, for layer-skipping drafters.

        The function takes `sequences` and a level, and returns logits [B, nodes, V]. It reads the target's own state,
        and writes only where the next tree will. The drafter must declare `uses_target_state`.
        """
        if unknown := [layer for layer in layers if type(layer) is not int or not 0 <= layer < self.layer_count]:
            raise SpecloopError(f"{self.name} has layers 0 to {self.layer_count - 1}, and no layer {unknown[0]!r}")
        if self.replica.is_split:
            raise SpecloopError("a split target cannot run a subset of its layers; load it whole")
        for spec in self._specs:
            if (
                spec.layer in layers
                and spec.shares is not None
                and (source := self._specs[spec.shares].layer) not in layers
            ):
                raise SpecloopError(f"layer {spec.layer} reads the KV of layer {source}, so keep that one too")
        subset = _LayerSubset(tuple(layers), self.runner.with_layers(layers))
        self._subsets.add(subset)

        def score(sequences: Sequences, level: "Level") -> Tensor:
            block = Block.level(sequences, level.tree, level.nodes, level.wanted)
            return self._forward(subset.runner, sequences.target_state, [block], ())[0].logits

        return score

    def feature_size(self, tap: int) -> int:
        """The width of the hidden state at this tap. The last tap's width may differ from the hidden size."""
        if tap not in self._feature_sizes:
            features = self.read(torch.zeros(1, dtype=torch.int64), [tap]).features
            assert features is not None
            self._feature_sizes[tap] = features.shape[-1]
        return self._feature_sizes[tap]

    @torch.inference_mode()
    def reference_logits(self, texts: Tensor) -> Tensor:
        """[b, n] -> [b, n, V], by transformers' own forward pass and eager attention."""
        return survey.reference_logits(self._model, texts)

    @property
    def edited(self) -> bool:
        """As `is_stale`, but it reads every weight, which costs as much as a dozen steps."""
        self.offload.restore()
        if self.is_stale():
            return True
        edited = self._writable_weights() != self._weights_at_start
        if edited and self._snapshot is not None:
            self._snapshot.note_write()
        return edited

    def _writable_weights(self) -> str:
        tensors = self.held_model.state_dict(keep_vars=True)
        return weights_digest({name: each for name, each in tensors.items() if not isinstance(each, PackedWeight)})

    def _probe(self) -> tuple[Tensor, DraftTree, list[list[int]]]:
        """A short text, a tree after it, and the tree's two paths."""
        embedding: Any = self._model.get_input_embeddings()
        known = len(embedding.weight() if has_packed_weight(embedding) else embedding.weight)
        tokens = (torch.arange(8, device=self.device) * 37 + 101) % known
        parents = torch.tensor([[-1, 0, 0, 1, 2]], device=self.device)
        return tokens[:3], DraftTree(tokens[None, 3:], parents), [[0, 1, 3], [0, 2, 4]]

    def _probe_reference(self) -> Tensor:
        text, tree, paths = self._probe()
        texts = torch.stack([torch.cat([text, tree.tokens[0, path]]) for path in paths])
        return self.reference_logits(texts)[:, len(text) :]

    def _probe_pass(self, taps: Sequence[int] = ()) -> list[Tensor]:
        """The logits along the tree's paths, and then each tap of the text and the tree, [8, H]."""
        text, tree, paths = self._probe()
        cache = self.new_cache(slots=1, positions=len(text))
        outputs = self.forward(cache, [Block.prompt(text[None], row=0, start=0, score_last=False)], taps)
        block = Block(tree.tokens, text.new_full((1,), len(text)), *tree.ancestry("torch"))
        outputs += self.forward(cache, [block], taps)
        logits = torch.stack([outputs[1].logits[0, path] for path in paths])
        features = [output.features[0] for output in outputs if output.features is not None]
        return [logits, *torch.cat(features).chunk(len(taps), dim=1)] if features else [logits]

    def _probe_eagerly(self) -> Tensor:
        logits = self._probe_reference()
        if logits.isnan().any() or not logits.isfinite().any(-1).all():
            raise survey.refusal(self.held_model, self._why_nan)
        return logits

    def _check(self, fault: str, measure: Callable[[], float], bound: float | None = None) -> None:
        """The last line of defence against a faulty kernel, and a family that mixes tokens in an unseen way."""
        while True:
            try:
                error = measure()
            except SpecloopError:
                raise
            except Exception as failure:  # Triton's compiler has errors of its own
                if not self.runner.fall_back(f"{type(failure).__name__}: {failure}"):
                    raise
                continue
            if error <= (self.rounding_bound if bound is None else bound):
                return
            amount = f"{error:.2%}" if bound is None else f"{error:.1e}"
            reason = f"{fault} by {amount}"
            if not self.runner.fall_back(reason):
                raise survey.refusal(self.held_model, reason)

    def _default_kv_dtype(self) -> torch.dtype:
        if not self.integer_blocks:
            return self.dtype
        text, tree, _ = self._probe()
        tokens = torch.cat([text, tree.tokens[0]])
        cache = self.new_cache(slots=1, positions=len(tokens))
        self.forward(cache, [Block.prompt(tokens[None], row=0, start=0, score_last=False)])
        return half_type_for(cache.kv.row_entries(0))

    def _narrow_cache(self, dtype: torch.dtype) -> None:
        """Keep keys and values in `dtype` from now on, if that moves the logits no further than rounding does."""
        if dtype == self.dtype:
            return
        expected = self._probe_pass()[0]
        self.kv_dtype = dtype
        found = self._probe_pass()[0]
        if dtype == torch.float16 and found.isnan().any():
            raise SpecloopError(f"the keys or values of {self.name} overflow float16; set target.kv_dtype=bfloat16")
        self.rounding_bound = max(self.rounding_bound, survey.COARSE_ROUNDING)
        self.same_pass_bound = max(self.same_pass_bound, torch.finfo(dtype).eps)
        found, expected = (x.double().nan_to_num(torch.nan, 0, 0) for x in (found, expected))
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-300)
        error = float(errors.median())  # rounding may send a token or two to other experts
        if not error <= self.rounding_bound:
            raise SpecloopError(
                f"a KV cache in {name_of(dtype)} moves the logits of {self.name} by {error:.0%}; "
                f"set target.kv_dtype={name_of(self.dtype)}"
            )

    def _mixer_error(self, mixers: MixerRecorder) -> float:
        return mixers.error(dtype=self.dtype, device=self.device, backend=self.runner.recurrent_backend("auto"))

    def _probe_error(self, expected: Tensor) -> float:
        """It also widens `rounding_bound`, if the error is near that and each layer shows it to be rounding."""
        error = _relative_error(self._probe_pass()[0], expected)
        if survey.COARSE_ROUNDING <= self.rounding_bound < HEADROOM * error and self._layers_agree():
            self.rounding_bound = HEADROOM * error
        return error

    def _shape_error(self) -> float:
        """How far the logits along a tree's path are from those of its tokens, read one at a time."""
        text, tree, paths = self._probe()
        tokens = torch.cat([text, tree.tokens[0, paths[-1]]])
        cache, singles = self.new_cache(slots=1, positions=len(tokens)), []
        for start, token in enumerate(tokens):
            block = Block.prompt(token[None, None], row=0, start=start, score_last=True)
            singles.append(self.forward(cache, [block])[0].logits[0, 0])
        return _relative_error(self._probe_pass()[0][-1], torch.stack(singles[len(text) :]))

    def _layers_agree(self) -> bool:
        text, _, paths = self._probe()
        tokens = [token for path in paths for token in (*range(len(text)), *(len(text) + node for node in path))]
        checked = partial(self._probe_pass, range(self.layer_count))
        return layers_agree(self._taps.layers, checked, self._probe_reference, tokens)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = (x.double().nan_to_num(0, 0, 0) for x in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-300))


def _interface(model: PreTrainedModel) -> list[int | None]:
    config = model.config.get_text_config()
    return [getattr(config, key, None) for key in ("vocab_size", "hidden_size", "num_hidden_layers")]


def _structural_copy(model: PreTrainedModel) -> PreTrainedModel:
    """New modules and config around the same tensors, attending through specloop."""
    twin = sharing_tensors(model).eval()
    set_attention_implementation(twin.config, IMPLEMENTATION)
    if model.dtype == torch.float64:
        set_experts_implementation(twin.config, "eager")  # the grouped matmuls have no float64 form
    route_natively(twin)
    for module in twin.modules():
        if getattr(module, "attn_temperature_tuning", False):
            # It goes by index in the flat pass, not by position, and is the identity up to `exact_length`.
            vars(module)["attn_temperature_tuning"] = False
        survey.freeze_rope(module)
    return twin
