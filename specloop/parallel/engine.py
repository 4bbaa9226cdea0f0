"""The engine over a split target: the same loop, with its parts relayed from the leader."""

from collections.abc import Sequence

from specloop.engine import Engine
from specloop.engine.engine import Run
from specloop.engine.request import Request
from specloop.parallel.parts import Relay, RelayedDrafter, RelayedVerifier
from specloop.parallel.target import SplitTarget


class SplitEngine(Engine):
    target: SplitTarget

    def _attach(self, *, again: bool) -> None:
        replica = self.target.replica
        if not isinstance(self.verifier, Relay):
            self.verifier = RelayedVerifier(self.verifier, self.target, replica)
            self.drafter = self.drafter and RelayedDrafter(self.drafter, self.target, replica)
        super()._attach(again=again)
        for part in (self.verifier, self.drafter):
            if isinstance(part, Relay):
                part.learn_declarations()

    def _run(self, requests: Sequence[Request]) -> Run:
        with self.target.unshared():
            return super()._run(requests)
