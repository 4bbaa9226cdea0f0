"""Cutting prompts into forward passes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Piece(NamedTuple):
    """`sequences.tokens[rows, span]`, and whether that ends these rows' prompts."""

    rows: slice
    span: slice
    last: bool


def plan_prompt_passes(prompt_lengths: Mapping[int, int], max_num_tokens: int) -> Iterator[list[Piece]]:
    """Fill each pass with `max_num_tokens` tokens. Neighbouring rows with the same span share a piece."""
    pieces: list[Piece] = []
    room = max_num_tokens
    for row, length in prompt_lengths.items():
        start = 0
        while start < length:
            stop = min(length, start + room)
            piece = Piece(slice(row, row + 1), slice(start, stop), stop == length)
            if pieces and pieces[-1].rows.stop == row and pieces[-1][1:] == piece[1:]:
                piece = piece._replace(rows=slice(pieces.pop().rows.start, row + 1))
            pieces.append(piece)
            room, start = room - (stop - start), stop
            if room == 0:
                yield pieces
                pieces, room = [], max_num_tokens
    if pieces:
        yield pieces
