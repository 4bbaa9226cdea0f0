"""The engine over a split target: the same loop, with its parts relayed from the leader."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from specloop.core.sequences import Sequences
from specloop.core.shapes import Chain
from specloop.engine import Delta, Engine, Request
from specloop.engine.launcher import Launcher
from specloop.engine.stopwatch import Stopwatch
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
    """Every rank makes the same calls. What may differ between ranks, such as the time, is agreed on first."""

    target: SplitTarget

    def __init__(self, target: SplitTarget, **options: Any) -> None:
        for name in ("graphs", "overlap"):
            if options.get(name) is True:
                raise SpecloopError(f"engine.{name} cannot serve a split target, whose ranks meet at every step")
            if options.get(name, "auto") == "auto":
                options[name] = False
        super().__init__(target, **options)

    def step(self) -> list[Delta]:
        deltas = super().step()
        if deltas and not self.has_unfinished_requests():
            self._synchronise()  # which raises what the drafter's last `end_request` did
        return deltas

    def _default_tree(self) -> Chain:
        """Only the leader loads the drafter."""
        on_leader = super()._default_tree
        return Chain(self.target.replica.decide("the default tree", lambda: on_leader().depth))

    def _attach(self, *, again: bool) -> None:
        replica, vocab_size = self.target.replica, self.target.vocab_size
        limits = (self.batch_size, self.max_num_tokens, self.max_concurrency, self.max_length, self.max_kv_tokens)
        replica.require_same(
            options=(*limits, self.tree.nodes, self.tree.depth), parts=(self.drafter is None, self.policy is None)
        )
        self.scorer = self.scorer or _LeaderScorer(self.target)
        if not isinstance(self.verifier, Relay):
            self.verifier = RelayedVerifier(self.verifier, replica, vocab_size)
        if self.drafter is not None and not isinstance(self.drafter, Relay):
            self.drafter = RelayedDrafter(self.drafter, replica, vocab_size)
        if self.policy is not None and not isinstance(self.policy, RelayedPolicy):
            self.policy = RelayedPolicy.of(self.policy, self.tree, replica)
        super()._attach(again=again)
        self._synchronise()

    def _add_all(self, requests: Sequence[Request]) -> list[int]:
        self._require_same(requests)
        return super()._add_all(requests)

    def _check(self, request: Request) -> None:
        if request.sampling.logprobs is not None or request.drew_seed:
            raise SpecloopError("a split target needs sampling.seed, and its ranks do not share sampling.logprobs")
        self._require_same([request])
        super()._check(request)

    def _require_same(self, requests: Sequence[Request]) -> None:
        """A stage given other prompts of the same lengths would go wrong in silence."""
        self.target.replica.require_same(
            prompts=[request.prompt_ids for request in requests],
            sampling=[(each.sampling, each.stream, each.limit, each.arrival) for each in requests],
        )

    def _require_memory(self, size: int, what: str) -> None:
        self.target.replica.together("the KV cache", partial(super()._require_memory, size, what))

    def _kv_tokens_in(self, room: int, launcher: Launcher) -> int:
        return min(self.target.replica.ranks.each(partial(super()._kv_tokens_in, room), launcher))

    def _clock(self, stopwatch: Stopwatch) -> Callable[[], float]:
        return partial(self.target.replica.decide, "the clock", stopwatch.now)

    def _synchronise(self) -> None:
        for part in (self.verifier, self.drafter):
            if isinstance(part, Relay):
                part.synchronise()
