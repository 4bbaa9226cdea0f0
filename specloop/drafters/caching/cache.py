"""A drafter's keys and values, and how much of each row's text they cover."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.verdict import Verdict
from specloop.drafters.caching.backlog import Backlog
from specloop.drafters.caching.new_tokens import FeaturesOf, NewTokens
from specloop.drafters.caching.stretched_pool import StretchedPool
from specloop.drafters.picking import Level
from specloop.errors import SpecloopError, require_int
from specloop.target import Block, FlatBlock, KVCache, KVSpec, ModelState, Target

_CATCH_UP_CHUNK = 64


class DrafterCache:
    """A drafter's own KV cache, within the engine's memory budget. Make it in `allocate`.

    It keeps committed text only: a draft's entries are overwritten, and accepted tokens are read again as text.

    model         the target, whose dtype and device it takes. Without `networks`, a draft model, whose state it holds.
    networks      the attention layers of each network that has entries of its own, as a list of `KVSpec`.
    taps          the target's hidden states to give as `NewTokens.features`.
    own_features  give each token its own features, as DFlash wants. The root has none yet, and is then not read as
                  text. By default a token gets those of the token before it, so no layer attends to position 0.
    window        the layers of `networks` attend to at most the last `window` positions.
    nodes         the most tokens that lie after a row's text; by default the shape's scratch nodes.
    stretch, max_length  for a model that reads another text than the target's, by `text_at`: its entries for each of a
                  request's tokens, and the most entries of a request.
    """

    def __init__(
        self,
        sequences: Sequences,
        shape: TreeShape,
        model: Target,
        *networks: Sequence[KVSpec],
        taps: Sequence[int] = (),
        own_features: bool = False,
        window: int | None = None,
        nodes: int | None = None,
        stretch: int | None = None,
        max_length: int | None = None,
    ) -> None:
        if window is not None:
            require_int("drafter.window", window, 1)
        if networks and (stretch or max_length):
            raise SpecloopError("a DrafterCache takes `stretch` and `max_length` only for a draft model")
        if not networks and (taps or window):
            raise SpecloopError("a DrafterCache takes `taps` and `window` only with a list of layers, each a KVSpec")
        self._step = shape.depth + 1  # the most tokens that one step adds
        self._own_features = own_features
        self._cached = torch.zeros_like(sequences.lengths)  # the positions of each row that have been read
        self._backlog: Backlog | None = None
        if taps:
            self._backlog = Backlog(sequences, shape, width=sum(map(model.feature_size, taps)), dtype=model.dtype)
        nodes = nodes or shape.scratch_nodes
        longest_read = max(self._step, _CATCH_UP_CHUNK) if self._backlog is None else self._backlog.size
        if networks:
            margin = max(nodes + 1, longest_read)
            self._states = [self._new_state(sequences, model, layers, window, margin) for layers in networks]
        else:
            self._states = [model.new_state(sequences, margin=max(nodes, longest_read), max_length=max_length)]
        self._is_stretched = bool(stretch or max_length)
        for state in self._states:
            sequences.add_pool(StretchedPool(state.kv, stretch or 1) if self._is_stretched else state.kv)
            for pool in state.pools[1:]:
                sequences.add_pool(pool)
        self._blocks: tuple[Tensor, Tensor] | None = None
        if own_features:
            depths = torch.arange(nodes, device=model.device).expand(len(sequences), -1)
            self._blocks = depths, sequences.active.new_ones(len(sequences), nodes, nodes)

    def _new_state(
        self, sequences: Sequences, target: Target, layers: Sequence[KVSpec], window: int | None, margin: int
    ) -> ModelState:
        if not isinstance(layers, Sequence) or not layers or not all(isinstance(each, KVSpec) for each in layers):
            raise SpecloopError(f"a DrafterCache takes a list with a KVSpec for each attention layer, got {layers!r}")
        specs = []
        for layer in layers:
            span = layer.span.within(window)
            if not self._own_features:
                span = span._replace(first=max(span.first, 1))
            specs.append(replace(layer, span=span))
        cache = KVCache(
            specs,
            slots=len(sequences),
            max_length=sequences.max_length,
            margin=margin,
            dtype=target.dtype,
            device=target.device,
            backend=target.runner.attention_backend(sequences.backend),
        )
        return ModelState(cache)

    @property
    def positions(self) -> int:
        """The most tokens that one row can cache, including its draft."""
        return self._states[0].kv.positions

    def prompt_pools(self) -> Sequence[KVCache]:
        """The pools that the prefix cache may store.

        There are none with several networks or a recurrent layer, whose state the KV entries do not hold.
        """
        first, *others = self._states
        return () if others or first.recurrent or self._is_stretched else [first.kv]

    def start(self, row: int, cached: int = 0, features: Tensor | None = None) -> None:
        """Begin a request whose first `cached` tokens are already in `prompt_pools`.

        `features` are those of the last cached token.
        """
        self._cached[row : row + 1].fill_(cached)
        if self._backlog is None:
            return
        if features is None:
            self._backlog.clear(row)  # a failed request may have left NaN
        else:
            self._backlog.entry(slice(row, row + 1), cached - 1).copy_(features)

    def prompt(
        self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None, limit: int | None
    ) -> Iterable[NewTokens]:
        """The `NewTokens` of a prefill chunk, for `observe_prompt`.

        A text that has reached `limit` is left out, since it gets no drafts.
        """
        self._cached[rows].fill_(span.stop)
        if limit is not None and span.stop >= limit:
            return ()
        if self._backlog is not None and not self._own_features:
            assert features is not None
            last, before = features[:, -1], self._backlog.entry(rows, span.start - 1)[:, None]
            features = torch.cat([before, features[:, :-1]], dim=1)
            self._backlog.entry(rows, span.stop - 1).copy_(last)
        block = Block.prompt(sequences.tokens[rows, span], row=rows.start, start=span.start, score_last=True)
        return [NewTokens(block, self._states, features_of=_given(features))]

    def packed(self, prompts: PackedPrompts, features: Tensor | None, limit: int | None) -> Iterable[NewTokens]:
        """The `NewTokens` of a step's packed prefill chunks, for `observe_packed`."""
        torch.where(prompts.present, prompts.stops, self._cached, out=self._cached)
        if self._backlog is not None and not self._own_features:
            assert features is not None
            features = prompts.previous(features, self._backlog.exchange(prompts, features[prompts.last]))
        return [NewTokens(Block.of_packed(prompts.below(limit)), self._states, features_of=_given(features))]

    def commit(self, sequences: Sequences, features: Tensor | None, verdict: Verdict) -> None:
        """Store the accepted nodes' features for the head to read later. Call it from `observe`."""
        if self._backlog is not None:
            assert features is not None
            self._backlog.add(sequences, features, verdict)

    def missed(self, sequences: Sequences, wanted: Tensor, steps: int) -> Iterable[NewTokens]:
        """The `NewTokens` that the `wanted` [B] rows have missed, up to their roots, for `catch_up`."""
        unread = self._step + steps
        width = _CATCH_UP_CHUNK if self._backlog is None else unread
        for _ in range(0, min(unread, sequences.longest), width):
            if new := self._unread(sequences, wanted, width, root=False):
                yield new

    def level(self, sequences: Sequences, level: Level) -> NewTokens:
        """The `NewTokens` of one tree level. At depth 0, they are the text committed since the last draft."""
        if not level.depth:
            return self._unread(sequences, level.wanted, self._step, root=not self._own_features)
        block = Block.level(sequences, level.tree, level.nodes, level.wanted, root_is_text=True)
        return NewTokens(block, self._states, parents=lambda: level.tree.parents[:, level.nodes])

    def block(self, sequences: Sequences, tokens: Tensor, starts: Tensor) -> NewTokens:
        """The `NewTokens` of a block [B, nodes] whose tokens all attend to each other.

        It needs `own_features`. Each row's block begins at position `starts` [B], and -1 skips the row.
        """
        if self._blocks is None:
            raise SpecloopError("a block follows a text without its root, so its DrafterCache needs own_features=True")
        depths, everything = (each[: len(sequences)] for each in self._blocks)
        return NewTokens(Block.after(sequences, tokens, starts, depths, everything), self._states)

    def room(self, row: int) -> int:
        """How many cache entries the request in this row has for its text."""
        kv = self._states[0].kv
        return len(kv.runs[row]) - kv.margin

    def text_at(self, tokens: Tensor, starts: Tensor, first_row: int = 0) -> NewTokens:
        """The `NewTokens` of an `on_host` drafter's own text.

        The tokens are [b, n], padded with -1. They follow each row's first `starts` [b] entries.
        """
        last = ((tokens >= 0).sum(1, keepdim=True) - 1).clamp(min=0)
        return NewTokens(Block.text(tokens, starts, scored=last, first_row=first_row), self._states)

    def level_at(self, sequences: Sequences, level: Level, tokens: Tensor, roots: Tensor) -> NewTokens:
        """The `NewTokens` of a tree level that follows a text from `text_at`.

        `tokens` [B, n] are the level's nodes, and `roots` [B] are the entries that hold the roots.
        """
        depths, visible = level.tree.ancestry(sequences.backend)
        return NewTokens(Block(tokens, roots, depths, visible[:, level.nodes], root_is_text=True), self._states)

    def _unread(self, sequences: Sequences, wanted: Tensor, width: int, *, root: bool) -> NewTokens:
        """The next tokens that the cache lacks, which from now on count as read."""
        block = Block.uncached(sequences, self._cached[: len(sequences)], wanted, width, root=root)
        return NewTokens(block, self._states, features_of=None if self._backlog is None else self._from_backlog)

    def _from_backlog(self, flat: FlatBlock) -> Tensor:
        assert self._backlog is not None
        return self._backlog.at(flat.rows, flat.positions if self._own_features else flat.positions - 1)


def _given(features: Tensor | None) -> FeaturesOf | None:
    return None if features is None else lambda _: features.flatten(0, -2)
