"""The engine over a split target: the same loop, with its parts relayed from the leader."""

from collections.abc import Sequence
from typing import Any

from specloop.core.sequences import Sequences
from specloop.engine import Delta, Engine, Request
from specloop.engine.parts import as_drafter, as_policy, as_verifier
from specloop.engine.step import Scorer
from specloop.errors import SpecloopError
from specloop.parallel.parts import Relay, RelayedDrafter, RelayedPolicy, RelayedVerifier
from specloop.parallel.target import SplitTarget
from specloop.target import Block, ModelState, TargetOutput


class _LeaderScorer:
    """Only the leader verifies, so the logits need not travel."""

    reads_packed_prompts = False  # no graph holds a split target, so padding would gain nothing

    def __init__(self, target: SplitTarget) -> None:
        self._target, self.vocab_size, self.eos_ids = target, target.vocab_size, target.eos_ids

    def new_state(self, sequences: Sequences, *, margin: int) -> ModelState:
        return self._target.new_state(sequences, margin=margin)

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        return self._target.forward(cache, blocks, taps, share=False)


class SplitEngine(Engine):
    """Every rank makes the same calls. The leader runs the parts, and the other ranks learn their answers."""

    def __init__(
        self,
        target: SplitTarget,
        *,
        drafter: Any = None,
        verifier: Any = None,
        policy: Any = None,
        scorer: Scorer | None = None,
        **options: Any,
    ) -> None:
        for name in ("graphs", "overlap"):
            if options.get(name) is True:
                raise SpecloopError(f"engine.{name} cannot serve a split target, whose ranks meet at every step")
            if options.get(name, "auto") == "auto":
                options[name] = False
        replica = target.replica
        drafter, verifier, policy = as_drafter(drafter), as_verifier(verifier), as_policy(policy)
        replica.require_same(parts=(drafter is None, policy is None, options.get("tree") is None))
        if not isinstance(verifier, Relay):
            verifier = RelayedVerifier(verifier, replica, target.vocab_size)
        if drafter is not None and not isinstance(drafter, Relay):
            drafter = RelayedDrafter(drafter, replica, target.vocab_size)
        if policy is not None and not isinstance(policy, RelayedPolicy):
            policy = RelayedPolicy.of(policy, replica)
        scorer = scorer or _LeaderScorer(target)
        super().__init__(target, drafter=drafter, verifier=verifier, policy=policy, scorer=scorer, **options)
        replica.require_same(options=(self.config, self.tree.nodes, self.tree.depth))
        self._synchronise()

    def check_requests(self, requests: Sequence[Request]) -> None:
        if any(request.sampling.logprobs is not None or request.drew_seed for request in requests):
            raise SpecloopError("a split target needs sampling.seed, and its ranks do not share sampling.logprobs")
        # A stage that was given other prompts of the same lengths would go wrong in silence.
        self.target.replica.require_same(
            prompts=[request.prompt_ids for request in requests],
            sampling=[(each.sampling, each.stream, each.limit, each.arrival) for each in requests],
        )
        if not self.has_unfinished_requests():
            self._synchronise()
        super().check_requests(requests)

    def step(self) -> list[Delta]:
        deltas = super().step()
        if deltas and not self.has_unfinished_requests():
            self._synchronise()  # which raises what the drafter's last `end_request` did
        return deltas

    def _synchronise(self) -> None:
        for part in (self.verifier, self.drafter):
            if isinstance(part, Relay):
                part.synchronise()
