"""The engine's side of online training: what it gives a learner, and when it lets the learner change the drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import Tensor

from specloop.drafters import Drafter
from specloop.engine.request import Output
from specloop.findings import Finding
from specloop.target import ModelState, Target


class Served(NamedTuple):
    """A request that has ended well. The tensors are views of the engine's pools: copy what you keep.

    features      [tokens - 1, width]: the drafter's taps and then the learner's, at every token but the last.
    target_state  the target's state, which still holds the request in `row`.
    """

    output: Output
    features: Tensor
    target_state: ModelState
    row: int


class Progress(NamedTuple):
    """A learner's counts so far.

    tokens            of the served answers, less each one's first, which comes from prefill.
    draftable_tokens  those of them that were in the drafter's vocabulary when their request ended.
    """

    requests: int = 0
    updates: int = 0
    tokens: int = 0
    draftable_tokens: int = 0


class Learner(ABC):
    """Trains an engine's drafter on the requests that the engine serves. `OnlineTraining` is the built-in one.

    taps         the target's hidden states that it needs besides the drafter's.
    began_fresh  whether the drafter had no weights of its own.
    """

    taps: tuple[int, ...] = ()
    began_fresh = False
    progress = Progress()
    findings: Sequence[Finding] = ()

    @property
    @abstractmethod
    def trained_prompts(self) -> frozenset[str]:
        """Hashes of the prompts that it has taken, as in `Drafter.trained_prompts`."""

    @abstractmethod
    def attach(self, target: Target, drafter: Drafter | None, backend: str) -> None:
        """Called when an engine is built. It refuses a drafter that cannot learn."""

    @abstractmethod
    def add(self, served: Served) -> None:
        """Keep what is to be learned from this request. It must not read a device value on the host."""

    @property
    @abstractmethod
    def is_due(self) -> bool:
        """Whether the engine should call `update` before its next step."""

    @abstractmethod
    def update(self) -> None:
        """Change the drafter's weights. No step is in flight, and the drafter then reads the running requests anew."""

    @abstractmethod
    def original_weights(self) -> AbstractContextManager[None]:
        """A context in which the drafter has its original weights. Decode in it with `engine.variant(learner=None)`."""
