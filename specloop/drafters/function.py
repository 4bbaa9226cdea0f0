"""A plain Python function as a drafter."""

import reprlib
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

import torch

from specloop.core.code_identity import state_digest
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Chain, TreeShape
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.core.user_code import function_name, load_function
from specloop.drafters.base import Drafter, refusal_to_isolate
from specloop.errors import SpecloopError
from specloop.target import Target

ProposeFunction = Callable[[list[int], int], list[int] | list[list[int]]]
_PROBE = [*range(10, 42), *range(10, 18)]


class FunctionDrafter(Drafter):
    """A drafter made from a function `fn(history, max_tokens)`, which returns one draft or several, best first.

    `fn` is the function or "file.py:name". It is called once per request and step. Drafts with a common prefix share
    nodes. A `Chain` limits only their length, while a `StaticTree` also drops the branches that do not fit.
    """

    on_host = needs_static_tree = True

    def __init__(self, fn: str | ProposeFunction) -> None:
        self._function = load_function("drafter.fn", fn)

    @property
    def name(self) -> str:
        return function_name(self._function)

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._fixed(shape)
        self._vocab_size = target.vocab_size

    def isolate_requests(self) -> None:
        """Raise if a trial call changes the function's own state, since a function cannot be isolated."""
        before = state_digest(self._function)
        for length in range(1, len(_PROBE) + 1):
            with suppress(Exception):  # its errors will show where they do harm
                self._function([token % self._vocab_size for token in _PROBE[:length]], 1)
        if state_digest(self._function) != before:
            raise refusal_to_isolate(self)
        super().isolate_requests()

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        room = None if isinstance(budget.shape, Chain) else set(self._fixed(budget.shape).paths)
        trees = []
        for row, (root, depth) in enumerate(zip(sequences.roots.tolist(), budget.depth.tolist(), strict=True)):
            guesses = self._checked(self._function(sequences.history(row), depth), depth) if depth else []
            trees.append(_merged(root, guesses, room))
        width = max(map(len, trees))
        if width > MAX_NODES:
            raise self._refusal(f"guesses that make {width} nodes; a tree has at most {MAX_NODES}, the root included")
        padded = [nodes + [(EMPTY, EMPTY)] * (width - len(nodes)) for nodes in trees]
        tokens, parents = torch.tensor(padded, device=sequences.tokens.device).permute(2, 0, 1).contiguous()
        return DraftTree(tokens, parents)

    def _checked(self, result: Any, depth: int) -> list[list[int]]:
        result = _plain(result)
        guesses = result if isinstance(result, list) and result and isinstance(result[0], list) else [result]
        for guess in guesses:
            if not isinstance(guess, list) or not all(isinstance(t, Integral) and type(t) is not bool for t in guess):
                raise self._refusal(f"{reprlib.repr(result)}; expected a list of token ids, or a list of such lists")
            if len(guess) > depth:
                raise self._refusal(f"a guess of {len(guess)} tokens, but max_tokens was {depth}")
            for token in guess:
                if not 0 <= token < self._vocab_size:
                    raise self._refusal(f"token id {token}, outside the vocabulary (0 to {self._vocab_size - 1})")
        return guesses

    def _refusal(self, what: str) -> SpecloopError:
        return SpecloopError(f"drafter {self.name} returned {what}")


def _plain(value: Any) -> Any:
    """Tuples, arrays and tensors as lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _merged(root: int, guesses: list[list[int]], room: set[tuple[int, ...]] | None) -> list[tuple[int, int]]:
    """The (token, parent) nodes of the guesses' trie, without the branches whose ranks are not in `room`."""
    nodes = [(root, EMPTY)]
    ranks: list[tuple[int, ...]] = [()]
    children: list[dict[int, int]] = [{}]
    for guess in guesses:
        node = 0
        for token in guess:
            if token not in children[node]:
                rank = (*ranks[node], len(children[node]))
                if room is not None and rank not in room:
                    break
                children[node][token] = len(nodes)
                nodes.append((token, node))
                ranks.append(rank)
                children.append({})
            node = children[node][token]
    return nodes
