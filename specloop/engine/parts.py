"""The drafter, tree shape, verifier and policy of an engine: checked, and attached to its target."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from specloop.core.seeding import seeded
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Chain, TreeShape
from specloop.core.user_code import blamed_on, is_function
from specloop.drafters import Drafter, FunctionDrafter
from specloop.engine.learner import Learner
from specloop.engine.policies import Policy
from specloop.engine.user_parts import user_parts
from specloop.errors import SpecloopError, require_instance
from specloop.target import Target
from specloop.verifiers import FunctionVerifier, Match, Verifier

# A part may serve several engines in turn. This holds the target that it was last attached to.
_attached: Any = WeakIdKeyDictionary()


class _NoDrafter(Drafter):
    """Takes the hook calls of plain decoding."""

    def propose(self, sequences: Sequences, budget: Budget) -> NoReturn:
        raise NotImplementedError("plain decoding drafts nothing")


_NO_DRAFTER = _NoDrafter()


@dataclass(frozen=True)
class Parts:
    drafter: Drafter | None
    tree: TreeShape
    verifier: Verifier
    policy: Policy | None
    learner: Learner | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that a step takes: the drafter's, and then the learner's."""
        drafters = () if self.drafter is None else self.drafter.taps
        learners = () if self.learner is None else self.learner.taps
        return (*drafters, *learners)

    @property
    def of_user(self) -> list[str]:
        """The parts that run a user's code, each as its role and name: "drafter Mine"."""
        return user_parts(drafter=self.drafter, verifier=self.verifier, policy=self.policy, tree=self.tree)

    @property
    def named(self) -> dict[str, Drafter | Verifier]:
        """The verifier and any drafter, by role and name."""
        parts = {"drafter": self.drafter, "verifier": self.verifier}
        return {f"{role} {part.name}": part for role, part in parts.items() if part is not None}

    @contextmanager
    def calling_drafter(self) -> Iterator[Drafter]:
        """The drafter, to call a hook on. An error names it. Without a drafter the hooks do nothing."""
        if self.drafter is None:
            yield _NO_DRAFTER
        else:
            with blamed_on(f"drafter {self.drafter.name}"):
                yield self.drafter

    def attach(self, target: Target, *, again: bool = False) -> None:
        """Attach the parts that are new, or have served another target since. Seeded, so that new layers repeat."""
        for name, part in reversed(self.named.items()):  # a verifier's refusal comes before a head is loaded
            if again or part not in _attached or _attached[part]() is not target:
                with blamed_on(name), seeded(0, target.device), torch.inference_mode(False):
                    part.attach(target, self.tree)
                _attached[part] = weakref.ref(target)

    def attach_policy(self) -> None:
        if self.policy is not None:
            with blamed_on(f"policy {type(self.policy).__name__}"):
                self.policy.attach(self.tree)


def as_drafter(drafter: Any) -> Drafter | None:
    if isinstance(drafter, PreTrainedModel | Target):
        raise SpecloopError("a model drafts through a DraftModel: pass drafter=specloop.DraftModel(model)")
    if is_function(drafter) and not isinstance(drafter, Drafter | type):
        return FunctionDrafter(drafter)
    if drafter is not None:
        require_instance("drafter", drafter, Drafter, "pass a function, or an instance such as NGram()")
    return drafter


def as_verifier(verifier: Any) -> Verifier:
    if verifier is None:
        return Match()
    if is_function(verifier) and not isinstance(verifier, Verifier | type):
        return FunctionVerifier(verifier)
    require_instance("verifier", verifier, Verifier, "use Match(), for example")
    return verifier


def as_policy(policy: Any) -> Policy | None:
    if policy is not None:
        require_instance("policy", policy, Policy, "use Adaptive(), for example")
    return policy


def as_learner(learner: Any) -> Learner | None:
    if learner is not None:
        require_instance("learner", learner, Learner, "use OnlineTraining()")
    return learner


def as_tree(tree: Any, drafter: Drafter | None, target: Target) -> TreeShape:
    """By default, a chain of the depth that the drafter asks for."""
    if tree is not None:
        require_instance("tree", tree, TreeShape, "use Chain(depth=...) or StaticTree(choices)")
        return tree
    if drafter is None:
        return Chain()
    with blamed_on(f"drafter {drafter.name}"), seeded(0, target.device), torch.inference_mode(False):
        depth = drafter.default_depth(target)
    return Chain() if depth is None else Chain(depth)
