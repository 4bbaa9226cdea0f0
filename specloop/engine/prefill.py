"""Cutting prompts into forward passes."""

from collections.abc import Mapping
from typing import NamedTuple


class Piece(NamedTuple):
    """`sequences.tokens[rows, span]`, and whether that ends these rows' prompts."""

    rows: slice
    span: slice
    last: bool


def next_pieces(unread: Mapping[int, range], room: int) -> list[Piece]:
    """At most `room` of each row's unread positions, first come first. Neighbours with the same span share a piece."""
    pieces: list[Piece] = []
    for row, positions in unread.items():
        if room == 0:
            break
        taken = positions[:room]
        piece = Piece(slice(row, row + 1), slice(taken.start, taken.stop), taken == positions)
        if pieces and pieces[-1].rows.stop == row and pieces[-1][1:] == piece[1:]:
            piece = piece._replace(rows=slice(pieces.pop().rows.start, row + 1))
        pieces.append(piece)
        room -= len(taken)
    return pieces
