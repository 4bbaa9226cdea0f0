"""Choose a subset of prompts, evenly across categories."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from specloop.data.prompt import Prompt


def sample_evenly(prompts: Sequence[Prompt], limit: int, seed: int) -> list[Prompt]:
    """Deal one prompt from each shuffled category in turn until `limit` are dealt; return them in input order.

    The deal does not depend on `limit`, so a larger limit extends a smaller one.
    """
    shuffled = sorted(range(len(prompts)), key=lambda index: _draw(seed, "row", index))
    dealt: Counter[str] = Counter()
    deal = []
    for index in shuffled:
        category = prompts[index].category
        # Categories have a draw of their own: going by their rows' draws would put the large ones first.
        deal.append((dealt[category], _draw(seed, "category", category), index))
        dealt[category] += 1
    return [prompts[index] for index in sorted(index for *_, index in sorted(deal)[:limit])]


def _draw(seed: int, kind: str, key: int | str) -> bytes:
    # A hash, because `random` does not promise the same shuffle from one Python version to the next.
    return hashlib.sha256(f"{seed}:{kind}:{key}".encode()).digest()
