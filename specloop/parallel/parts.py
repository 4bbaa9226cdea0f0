"""The drafter and the verifier as each rank sees them. The leader runs the real part; the rest learn its answers.

Every hook is answered, even those that return nothing, so that an error in one is raised on all ranks at that point.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import screening
from specloop.parallel.replica import Replica
from specloop.target import Target
from specloop.verifiers import Verifier


class Relay:
    """`part` is the real one on the leader, and None elsewhere."""

    _role: str
    _declared: tuple[str, ...]

    def __init__(self, part: Any, target: Target, replica: Replica) -> None:
        self.part = part if replica.leads else None
        self._name: str = part.name
        self._replica, self._vocab_size = replica, target.vocab_size

    @property
    def name(self) -> str:
        return self._name

    def learn_declarations(self) -> None:
        """A part may settle them only when it is attached, or when it loads a checkpoint."""
        vars(self).update(self._decide(lambda: {name: getattr(self.part, name) for name in self._declared}))

    def _decide(self, work: Callable[[], Any]) -> Any:
        return self._replica.decide(f"{self._role} {self.name}", work)


def _relayed(hook: str) -> Callable[..., None]:
    def call(relay: Relay, *arguments: object) -> None:
        def work() -> None:
            getattr(relay.part, hook)(*arguments)

        relay._decide(work)

    return call


class RelayedDrafter(Relay, Drafter):
    _role, _declared = "drafter", ("taps", "context_limit")
    on_host = True

    attach = _relayed("attach")
    allocate = _relayed("allocate")
    start_request = _relayed("start_request")
    observe_prompt = _relayed("observe_prompt")
    observe = _relayed("observe")
    end_request = _relayed("end_request")

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        """The proposal's logits stay with the leader, which alone verifies. So it alone can screen them."""
        own: list[DraftTree] = []

        def work() -> list[Any]:
            roots = sequences.roots
            tree = screening.check_layout(self.part.propose(sequences, budget), roots, self._vocab_size, self.name)
            if (flaws := screening.find_flaws(tree, roots, self._vocab_size)).any():
                raise screening.describe_flaw(tree, flaws, self._vocab_size, self.name)
            own.append(tree)
            return [tree.tokens.tolist(), tree.parents.tolist()]

        tokens, parents = torch.tensor(self._decide(work), device=sequences.tokens.device)
        return own[0] if own else DraftTree(tokens, parents)


class RelayedVerifier(Relay, Verifier):
    _role, _declared = "verifier", ("lossless", "identical", "wants")
    on_host = True

    attach = _relayed("attach")
    check_sampling = _relayed("check_sampling")

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        def work() -> list[Any]:
            result = self.part(logits, tree, sequences, depths)
            verdict = screening.check_verdict(result, tree, self._vocab_size, self.name, sequences.static)
            return [field.tolist() for field in verdict]

        return Verdict(*map(tree.tokens.new_tensor, self._decide(work)))
