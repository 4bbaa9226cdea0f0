"""Classic speculation: a smaller model that shares the target's tokenizer."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.drafters.base import Drafter, overrides_prompt_hooks
from specloop.drafters.picking import Level, draft_tree
from specloop.errors import SpecloopError, require_flag
from specloop.target import Block, KVCache, Target
from specloop.target.quantization import Quantization

_CATCH_UP_CHUNK = 64


class DraftModel(Drafter):
    """`name` is a hub id or a folder, loaded with the target's device and dtype; or a model, or a `Target`.

    For a sampled request it samples in the way that suits the verifier, unless `greedy` makes it always draft its
    likeliest tokens. Its cache keeps committed text only. Each step feeds it the tokens emitted since the last one,
    then one level of the tree at a time. `quantization` is as for `Target.from_pretrained`.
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
    ) -> None:
        self._source, self._revision, self._load_format = name, revision, load_format
        require_flag("drafter.greedy", greedy)
        if quantization is not None and not isinstance(name, str | os.PathLike):
            raise SpecloopError("drafter.quantization acts at load, so it needs a hub id or a folder")
        self._greedy, self._trust_remote_code, self._quantization = greedy, trust_remote_code, quantization

    def attach(self, target: Target, shape: TreeShape) -> None:
        model = self._source
        if isinstance(model, str | os.PathLike):
            model = Target.from_pretrained(
                model,
                revision=self._revision,
                load_format=self._load_format,
                device=target.device,
                dtype=target.dtype,
                trust_remote_code=self._trust_remote_code,
                quantization=self._quantization,
            )
        self._model = self._source = model if isinstance(model, Target) else Target(model)
        if self._model.device != target.device:
            raise SpecloopError(f"the draft model is on {self._model.device}, and the target on {target.device}")
        _require_same_tokenizer(self._model, target)
        self.execution_note = self._model.runner.slowdown and self._model.execution
        self._vocab_size = target.vocab_size
        exact = self._model.exact_length
        self.context_limit = min(self._model.context_limit, exact[0]) if exact else self._model.context_limit

    def follow_weights(self) -> None:
        if self._model.is_stale():
            self._model.refresh_weights()

    def weights_revision(self) -> object:
        return self._model.weights_version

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
                block = replace(Block.level(sequences, level.tree, level.nodes, level.wanted), root_is_text=True)
            else:
                block = self._unread(sequences, level.wanted, self._step, root=True)
            return self._model.forward(self._cache, [block])[0].logits[..., : self._vocab_size]

        return draft_tree(sequences, budget, score, greedy=self._greedy)

    def _unread(self, sequences: Sequences, wanted: Tensor, width: int, *, root: bool) -> Block:
        """The next tokens that the cache lacks, which from now on count as read."""
        block = Block.uncached(sequences, self._cached[: len(sequences)], wanted, width, root=root)
        return block if self._model.vocab_size >= self._vocab_size else replace(block, tokens=self._known(block.tokens))

    def _known(self, tokens: Tensor) -> Tensor:
        """A target with a padded head can emit ids that this model lacks. Any stand-in keeps the output right."""
        return tokens.clamp(max=self._model.vocab_size - 1)


def _require_same_tokenizer(draft: Target, target: Target) -> None:
    if draft.tokenizer is None or target.tokenizer is None:
        return
    ours, theirs = draft.tokenizer.get_vocab(), target.tokenizer.get_vocab()
    # One may have extra tokens past the other's end, as the sizes of one family often do.
    fewer, more = sorted([ours, theirs], key=len)
    if clashes := [token for token, index in fewer.items() if more.get(token) != index]:
        token = min(clashes, key=fewer.__getitem__)
        raise SpecloopError(
            f"the draft model {draft.name} and the target {target.name} have different tokenizers: {len(clashes)} "
            f"tokens differ, such as {token!r} (id {ours.get(token, 'missing')} against {theirs.get(token, 'missing')})"
        )
