"""The state of a draft model that reads another text than the target's: in its own tokens, or only the end of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.tree import EMPTY
from specloop.drafters.caching import DrafterCache, NewTokens
from specloop.drafters.draft_model.translation import TranslatedText
from specloop.drafters.draft_model.weights import DraftWeights
from specloop.drafters.picking import Level
from specloop.errors import SpecloopError

_CHUNK = 128
# A request of n of the target's tokens has room for 2n + 64 of the draft model's.
_STRETCH, _SPARE = 2, 64
# A model leans on a text's first tokens as attention sinks (Xiao et al., 2023), so a window keeps this many.
_SINKS = 4


class _SameText:
    """`TranslatedText` for a model that has the target's token ids."""

    def __init__(self, known_size: int) -> None:
        self._last_known = known_size - 1
        self.tokens: list[int] = []

    @property
    def consumed(self) -> int:
        return len(self.tokens)

    def extend(self, target_tokens: Sequence[int]) -> int:
        kept = len(self.tokens)
        self.tokens += [min(token, self._last_known) for token in target_tokens]
        return kept


@dataclass
class _Row:
    """The model reads its opening tokens, and `text.tokens` less `dropped` after the sinks. It has read `cached`."""

    text: TranslatedText | _SameText
    sinks: int = 0
    dropped: int = 0
    cached: int = 0


class RereadingCache(DrafterCache):
    """Holds the target's text as the draft model's tokenizer encodes it, and rolls back where that encoding changes.

    A text that outgrows the `window`, the model's context or its room loses its older half, and the rest is read again
    from position 0. That suits any position encoding. The host decides when, so no CUDA graph can hold a draft.
    """

    def __init__(self, weights: DraftWeights, sequences: Sequences, shape: TreeShape, window: int | None) -> None:
        self._weights, self._translation, self._columns = weights, weights.translation, weights.columns
        self._opening = [] if weights.translation is None else weights.translation.draft.opening
        self._longest = weights.context_limit - shape.depth - len(self._opening)
        if self._longest < 2:
            raise SpecloopError(f"the context of the draft model {weights.model.name} is too short for {shape!r}")
        self._longest = min(self._longest, window or self._longest)
        stretch = 1 if weights.translation is None else _STRETCH
        max_length = min(stretch * sequences.max_length, self._longest)
        nodes = len(self._opening) + _SPARE + max(shape.scratch_nodes, _CHUNK)
        super().__init__(sequences, shape, weights.model, nodes=nodes, stretch=stretch, max_length=max_length)
        self._rows: dict[int, _Row] = {}
        self._draft_ids = self._ids_of_targets(sequences.vocab_size).to(weights.model.device)

    def _ids_of_targets(self, vocab_size: int) -> Tensor:
        """The model's id for each of the target's. The last entry is that of EMPTY."""
        draft_ids = torch.full((vocab_size + 1,), EMPTY, device="cpu")
        if self._translation is None:
            draft_ids[:-1] = torch.arange(vocab_size, device="cpu").clamp(max=self._weights.known_size - 1)
        else:
            shared = self._translation.shared
            draft_ids[list(shared)] = draft_ids.new_tensor(list(shared.values()))
        return draft_ids

    def start(self, row: int, cached: int = 0, features: Tensor | None = None) -> None:
        if self._translation is None:
            self._rows[row] = _Row(_SameText(self._weights.known_size), sinks=min(_SINKS, self._longest // 2))
        else:
            self._rows[row] = _Row(TranslatedText(self._translation))

    def prompt(
        self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None, limit: int | None
    ) -> Iterable[NewTokens]:
        """A prompt is read once it is whole."""
        lengths = sequences.prompt_lengths[rows].tolist()
        ended = {row: length for row, length in enumerate(lengths, rows.start) if length == span.stop}
        if ended:
            self._follow(sequences, ended)
            self._read(range(rows.start, rows.stop), ended, score=False)
        return ()

    def packed(self, prompts: PackedPrompts, features: Tensor | None, limit: int | None) -> Iterable[NewTokens]:
        """No passes are needed, because `score` reads all new text, however long."""
        return ()

    def missed(self, sequences: Sequences, wanted: Tensor, steps: int) -> Iterable[NewTokens]:
        """No passes are needed, as for `packed`."""
        return ()

    def score(self, sequences: Sequences, level: Level) -> Tensor:
        logits = self._score_level(sequences, level) if level.depth else self._score_roots(sequences, level.wanted)
        return logits if self._columns is None else logits.index_select(2, self._columns)

    def _score_roots(self, sequences: Sequences, wanted: Tensor) -> Tensor:
        pairs = zip(sequences.lengths.tolist(), wanted.tolist(), strict=True)
        lengths = {row: length for row, (length, is_wanted) in enumerate(pairs) if is_wanted}
        self._follow(sequences, lengths)
        logits = self._read(range(len(sequences)), lengths, score=True)
        # The model's last token stands for the root, which may be only a part of it, or several tokens.
        starts = [self._rows[row].cached - 1 if row in lengths else 0 for row in range(len(sequences))]
        self._starts = sequences.lengths.new_tensor(starts)
        return logits

    def _score_level(self, sequences: Sequences, level: Level) -> Tensor:
        tokens = self._draft_ids[level.tree.tokens[:, level.nodes]].masked_fill(~level.wanted[:, None], EMPTY)
        model = self._weights.model
        if sequences.static and (tokens == EMPTY).all():  # with static shapes, a level that no row needs is asked too
            return tokens.new_zeros(*tokens.shape, model.vocab_size, dtype=model.dtype)
        return self.level_at(sequences, level, tokens, self._starts).run(model)

    def _follow(self, sequences: Sequences, lengths: dict[int, int]) -> None:
        """Encode these rows up to these lengths of the target's, and forget the cached tokens that have changed."""
        for index, tokens in zip(lengths, self._new_tokens(sequences, lengths), strict=True):
            row = self._rows[index]
            kept = row.text.extend(tokens)
            room = min(self.room(index) + _SPARE, self._longest)
            excess, stride = len(row.text.tokens) - room, room // 2
            dropped = max(-(-excess // stride) * stride, 0)
            is_usable = dropped == row.dropped and kept >= dropped
            row.cached = min(row.cached, len(self._opening) + kept - dropped) if is_usable else 0
            row.dropped = dropped

    def _new_tokens(self, sequences: Sequences, lengths: dict[int, int]) -> list[list[int]]:
        """Each row's new tokens, fetched in one read from the device."""
        spans = [range(self._rows[row].text.consumed, length) for row, length in lengths.items()]
        width = sequences.tokens.shape[1]
        cells = [row * width + position for row, span in zip(lengths, spans, strict=True) for position in span]
        tokens = iter(sequences.tokens.view(-1)[sequences.tokens.new_tensor(cells)].tolist())
        return [[next(tokens) for _ in span] for span in spans]

    def _read(self, rows: range, wanted: dict[int, int], *, score: bool) -> Tensor:
        """Read the `wanted` rows to their ends. With `score`, give the logits there, [rows, 1, V]."""
        unread = {row: self._unread_tokens(self._rows[row], score=score) for row in wanted}
        longest = max(map(len, unread.values()), default=0)
        # Every row's last chunk is in the last pass, so that one pass is scored.
        for later in reversed(range(0, max(longest, 1), _CHUNK)):
            chunks, starts = [], []
            for row in rows:
                tokens = unread.get(row, [])
                stop = max(len(tokens) - later, 0)
                chunks.append(tokens[max(stop - _CHUNK, 0) : stop])
                starts.append(self._rows[row].cached if chunks[-1] else 0)
                if chunks[-1]:
                    self._rows[row].cached += len(chunks[-1])
            logits = self._forward(chunks, starts, rows.start, score=score and not later)
        return logits

    def _unread_tokens(self, row: _Row, *, score: bool) -> list[int]:
        if score:  # logits need a token, even if the target's last one added no bytes
            length = len(self._opening) + len(row.text.tokens) - row.dropped
            row.cached = max(min(row.cached, length - 1), 0)
        opening = self._opening + row.text.tokens[: row.sinks]
        first = row.sinks + row.dropped + max(row.cached - len(opening), 0)
        tokens = opening[row.cached :] + row.text.tokens[first:]
        if score and not tokens:  # there is no text yet, and any stand-in keeps the output right
            return [0]
        return tokens

    def _forward(self, chunks: list[list[int]], starts: list[int], first_row: int, *, score: bool) -> Tensor:
        width = max(1, *map(len, chunks))
        tensor = self._draft_ids.new_tensor
        tokens = tensor([chunk + [EMPTY] * (width - len(chunk)) for chunk in chunks])
        model = self._weights.model
        if not any(chunks):
            return tokens.new_zeros(len(chunks), int(score), model.vocab_size, dtype=model.dtype)
        return self.text_at(tokens, tensor(starts), first_row).run(model, score=score)
