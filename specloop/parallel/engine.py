"""The engine over a split target: the same loop, with its parts relayed from the leader."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from specloop.engine import Engine
from specloop.engine.request import Request
from specloop.engine.scheduler import Scheduler
from specloop.engine.stopwatch import Stopwatch
from specloop.errors import SpecloopError
from specloop.parallel.parts import Relay, RelayedDrafter, RelayedGovernor, RelayedVerifier
from specloop.parallel.target import SplitTarget


class SplitEngine(Engine):
    target: SplitTarget

    def __init__(self, target: SplitTarget, **options: Any) -> None:
        for name in ("graphs", "overlap"):
            if options.get(name) is True:
                raise SpecloopError(f"engine.{name} cannot serve a split target, whose ranks meet at every step")
            if options.get(name, "auto") == "auto":
                options[name] = False
        super().__init__(target, **options)

    def _attach(self, *, again: bool) -> None:
        if not isinstance(self.verifier, Relay):
            replica, vocab_size = self.target.replica, self.target.vocab_size
            self.verifier = RelayedVerifier(self.verifier, replica, vocab_size)
            if self.drafter is not None:
                self.drafter = RelayedDrafter(self.drafter, replica, vocab_size)
        super()._attach(again=again)
        self._synchronise()

    def _make_ready(self, requests: Sequence[Request]) -> None:
        # A stage given other prompts of the same lengths would go wrong in silence.
        self.target.replica.require_same(
            prompts=[request.prompt_ids for request in requests],
            sampling=[(each.sampling, each.stream, each.limit, each.arrival) for each in requests],
            options=(self.batch_size, self.max_num_tokens, self.max_concurrency, self.tree.nodes, self.tree.depth),
            parts=(self.drafter is None, self.policy is None),
        )
        super()._make_ready(requests)

    @contextmanager
    def _scheduling(self, requests: Sequence[Request], stopwatch: Stopwatch) -> Iterator[Scheduler]:
        replica = self.target.replica
        if any(request.arrival for request in requests):  # all must admit a request at the same step
            vars(stopwatch)["now"] = partial(replica.decide, "the clock", stopwatch.now)
        with super()._scheduling(requests, stopwatch) as scheduler:
            scheduler._stepper.forward = partial(scheduler._stepper.forward, share=False)
            if self.policy is not None and scheduler._governor:
                scheduler._governor = RelayedGovernor(scheduler._governor, replica)
            yield scheduler
        self._synchronise()

    def _synchronise(self) -> None:
        for part in (self.verifier, self.drafter):
            if isinstance(part, Relay):
                part.synchronise()
