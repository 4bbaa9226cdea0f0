"""Classic speculation: a smaller model that shares the target's tokenizer."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.quantization_config import QuantizationConfigMixin

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.base import Drafter, overrides_prompt_hooks
from specloop.drafters.picking import Level, draft_tree
from specloop.drafters.ranking import commonest_rows
from specloop.drafters.savings import keep_rows, require_integer_drafts, round_weights
from specloop.errors import SpecloopError, require_choice, require_flag, require_int
from specloop.target import Block, KVCache, Target
from specloop.target.adapters import unwrapped
from specloop.target.loading import load_model, load_tokenizer
from specloop.target.packed import sharing_tensors
from specloop.target.quantization import SCHEMES, Quantization
from specloop.target.snapshot import Snapshot
from specloop_kernels.native.blocks import ROUNDED_TYPES

_CATCH_UP_CHUNK = 64


class DraftModel(Drafter):
    """`name` is a hub id, a folder or a GGUF file, loaded with the target's device and dtype; a model; or a `Target`.

    For a sampled request it samples in the way that suits the verifier, unless `greedy` makes it always draft its
    likeliest tokens. Its cache keeps committed text only. Each step feeds it the tokens emitted since the last one,
    then one level of the tree at a time.

    quantization  as for `Target.from_pretrained`. A model or a `Target` takes q8_0 or q4_0, and a copy of it drafts.
    vocab_size    keep this many rows of its `lm_head`: the tokens that the target's own answers use most.
    """

    capturable, observes_packed, remembers = True, True, False
    _allocated = ("_cache", "_cached")

    def __init__(
        self,
        name: str | os.PathLike[str] | PreTrainedModel | Target,
        *,
        revision: str | None = None,
        load_format: str = "auto",
        greedy: bool = False,
        trust_remote_code: bool = False,
        quantization: Quantization = None,
        vocab_size: int | None = None,
    ) -> None:
        require_flag("drafter.greedy", greedy)
        if vocab_size is not None:
            require_int("drafter.vocab_size", vocab_size, 1)
        if not isinstance(quantization, Mapping | QuantizationConfigMixin | None):
            require_choice("drafter.quantization", quantization, [*ROUNDED_TYPES, *SCHEMES])
        if quantization not in (None, *ROUNDED_TYPES) and not isinstance(name, str | os.PathLike):
            raise SpecloopError(
                "this drafter.quantization acts at load, so it needs a hub id or a folder; a model takes q8_0 or q4_0"
            )
        self._source, self._revision, self._load_format = name, revision, load_format
        self._greedy, self._trust_remote_code, self._quantization = greedy, trust_remote_code, quantization
        self._kept_size = vocab_size
        self.ranks_tokens = vocab_size is not None and load_format != "dummy"
        self._vocabulary: DraftVocabulary | None = None
        self._target: Target | None = None
        self._copies = 0  # how many times a cheaper copy of the user's model has been made
        self._copied: Snapshot | int | None = None  # that model then, or its `Target`'s weights version

    @property
    def draftable_tokens(self) -> frozenset[int] | None:
        return None if self._vocabulary is None else frozenset(self._vocabulary.ids.tolist())

    def attach(self, target: Target, shape: TreeShape) -> None:
        if self._target is None or (self._kept_size is not None and self._target is not target):
            self._build(target)
        if self._model.device != target.device:
            raise SpecloopError(f"the draft model is on {self._model.device}, and the target on {target.device}")
        _require_same_tokenizer(self._model.name, self._model.tokenizer, target)
        self.execution_note = self._model.runner.slowdown and self._model.execution
        self._target, self._vocab_size = target, target.vocab_size
        exact = self._model.exact_length
        self.context_limit = min(self._model.context_limit, exact[0]) if exact else self._model.context_limit

    def _build(self, target: Target) -> None:
        source = self._source
        if self._quantization in ROUNDED_TYPES:
            place = target if isinstance(source, str | os.PathLike) else source
            require_integer_drafts(str(self._quantization), place.device, place.dtype)
        if isinstance(source, str | os.PathLike):
            self._model = self._load(source, target)
        elif self._quantization is None and self._kept_size is None:
            self._model = source if isinstance(source, Target) else Target(source)
        else:
            self._model = self._cheaper_copy(source, target)
        if self._vocabulary is None:
            self._known_size = self._model.vocab_size
        elif self._model.vocab_size != len(self._vocabulary):
            raise SpecloopError(f"drafter.vocab_size cannot trim {self._model.name}: its logits are not its lm_head's")

    def _load(self, name: str | os.PathLike[str], target: Target) -> Target:
        hub: dict[str, Any] = {
            "revision": None if self._revision is None else str(self._revision),
            "trust_remote_code": self._trust_remote_code,
        }
        options: dict[str, Any] = {"load_format": self._load_format, "quantization": self._quantization}
        options |= {"device": target.device, "dtype": target.dtype}
        if self._kept_size is None:
            return Target.from_pretrained(name, **options, **hub)
        name = os.path.expanduser(name)  # noqa: PTH111 - pathlib would rewrite a hub id
        model = load_model(name, matmul="auto", **options, **hub)
        tokenizer = load_tokenizer(name, **hub)
        _require_same_tokenizer(name, tokenizer, target)  # before the target spends time on a ranking
        self._trim(model, target)  # before it is lowered, which then happens once
        return _OwnedTarget(model, tokenizer=tokenizer)

    @torch.inference_mode(False)
    def _cheaper_copy(self, source: PreTrainedModel | Target, target: Target) -> Target:
        """New modules around the user's tensors, but for those that are trimmed or rounded."""
        original = source.held_model if isinstance(source, Target) else unwrapped(source)
        model = sharing_tensors(original)
        self._trim(model, target)
        if self._quantization is not None:
            round_weights(model, str(self._quantization))
        cheaper = Target(model, tokenizer=source.tokenizer if isinstance(source, Target) else None)
        self._copied = source.weights_version if isinstance(source, Target) else Snapshot(original)
        self._copies += 1
        return cheaper

    def _trim(self, model: PreTrainedModel, target: Target) -> None:
        self._vocabulary = None
        if self._kept_size is None:
            return
        lm_head = model.get_output_embeddings()
        size = getattr(lm_head, "out_features", target.vocab_size)
        shared = torch.arange(min(size, target.vocab_size), device="cpu")
        if self._kept_size >= len(shared):
            return
        ids = commonest_rows(target, shared, self._kept_size, random=self._load_format == "dummy")
        keep_rows(lm_head, ids)
        self._vocabulary, self._known_size = DraftVocabulary.of(ids.to(target.device), target.vocab_size), size

    def follow_weights(self) -> None:
        if self._copied is None:
            if self._model.is_stale():
                self._model.refresh_weights()
        elif self._original_has_changed():
            assert self._target is not None
            self._build(self._target)

    def _original_has_changed(self) -> bool:
        if isinstance(self._copied, Snapshot):
            return self._copied.differs()
        assert isinstance(self._source, Target)
        if self._source.is_stale():
            self._source.refresh_weights()
        return self._source.weights_version != self._copied

    def weights_revision(self) -> object:
        return self._copies, self._model.weights_version

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        self._step = shape.depth + 1  # the most tokens that one step adds
        self._cache = self._model.new_state(sequences, margin=max(shape.scratch_nodes, self._step, _CATCH_UP_CHUNK))
        for pool in self._cache.pools:
            sequences.add_pool(pool)
        self._cached = torch.zeros_like(sequences.lengths)

    def start_request(self, sequences: Sequences, row: int) -> None:
        self._cached[row : row + 1].zero_()

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        self._cached[rows].fill_(span.stop)
        if self.context_limit is None or span.stop < self.context_limit:
            tokens = self._known(sequences.tokens[rows, span])
            self._model.forward(self._cache, [Block.prompt(tokens, row=rows.start, start=span.start, score_last=False)])

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        torch.where(prompts.present, prompts.stops, self._cached, out=self._cached)
        block = Block.of_packed(prompts.below(self.context_limit))
        self._model.forward(self._cache, [replace(block, tokens=self._known(block.tokens), scored=block.tokens[:, :0])])

    def prompt_pools(self) -> Sequence[KVCache]:
        if self._cache.recurrent or overrides_prompt_hooks(self, DraftModel):
            return ()
        return [self._cache.kv]

    def skip_prompt(self, sequences: Sequences, row: int, length: int, features: Tensor | None) -> None:
        self._cached[row : row + 1].fill_(length)

    def catch_up(self, sequences: Sequences, missed: int) -> None:
        for _ in range(0, min(missed + self._step, sequences.longest), _CATCH_UP_CHUNK):
            block = self._unread(sequences, self._within_limit(sequences), _CATCH_UP_CHUNK, root=False)
            if sequences.static or (block.tokens != EMPTY).any():
                self._model.forward(self._cache, [replace(block, scored=block.tokens[:, :0])])

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        def score(level: Level) -> Tensor:
            if level.depth:
                block = Block.level(sequences, level.tree, level.nodes, level.wanted, root_is_text=True)
            else:
                block = self._unread(sequences, level.wanted, self._step, root=True)
            logits = self._model.forward(self._cache, [block])[0].logits
            return logits if logits.shape[2] <= self._vocab_size else logits[..., : self._vocab_size]

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=self._vocabulary)

    def _unread(self, sequences: Sequences, wanted: Tensor, width: int, *, root: bool) -> Block:
        """The next tokens that the cache lacks, which from now on count as read."""
        block = Block.uncached(sequences, self._cached[: len(sequences)], wanted, width, root=root)
        return block if self._known_size >= self._vocab_size else replace(block, tokens=self._known(block.tokens))

    def _known(self, tokens: Tensor) -> Tensor:
        """A target with a padded head can emit ids that this model lacks. Any stand-in keeps the output right."""
        return tokens.clamp(max=self._known_size - 1)


class _OwnedTarget(Target):
    """Of a model that nobody else holds, as `from_pretrained` gives."""

    _owns_model = True


def _require_same_tokenizer(name: str, tokenizer: PreTrainedTokenizerBase | None, target: Target) -> None:
    if tokenizer is None or target.tokenizer is None:
        return
    ours, theirs = tokenizer.get_vocab(), target.tokenizer.get_vocab()
    # One may have extra tokens past the other's end, as the sizes of one family often do.
    fewer, more = sorted([ours, theirs], key=len)
    if clashes := [token for token, index in fewer.items() if more.get(token) != index]:
        token = min(clashes, key=fewer.__getitem__)
        raise SpecloopError(
            f"the draft model {name} and the target {target.name} have different tokenizers: {len(clashes)} "
            f"tokens differ, such as {token!r} (id {ours.get(token, 'missing')} against {theirs.get(token, 'missing')})"
        )
