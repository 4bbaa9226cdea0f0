"""The prefix cache: which of a step's prompt tokens need no forward pass, and what is kept for later requests.

A drafter that can restore its own KV, such as a draft model, gets that KV back from the cache. Any other drafter is
shown the cached prefix through its prompt hooks, with the stored taps. Cached tokens still count towards a step's token
budget.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from specloop.drafters.base import Drafter, overrides_prompt_hooks
from specloop.engine.prefill import Prefill
from specloop.engine.prefix_store import Prefix, PrefixStore, Tokens, shared_length
from specloop.engine.request import RequestState
from specloop.engine.step import Stepper

LEAST_TOKENS = 16  # a shorter prefix costs less to compute than to copy, or to wait for
_LEAST_TURN = 32  # tokens; a snapshot at a turn's end costs one more forward pass


@dataclass(eq=False)
class _Prompt:
    """One running request's progress through its prompt.

    salt           as `Request.cache_salt`.
    computed       the positions that the target's state holds, from the cache or from launched passes.
    cached         those from the cache; None before the look-up.
    drafter_cached those that the drafter's own KV came with. The drafter is shown the rest.
    save_points    the positions at which the state is stored. A hybrid's pass must end there.
    leader         an earlier request that is about to compute the first `shared` tokens.
    """

    state: RequestState
    tokens: Tokens
    salt: str | None
    computed: int = 0
    cached: int | None = None
    drafter_cached: int = 0
    save_points: set[int] = field(default_factory=set)
    leader: "_Prompt | None" = None
    shared: int = 0

    @property
    def awaits_leader(self) -> bool:
        leader = self.leader
        return leader is not None and not leader.state.finished and leader.computed < self.shared


class PrefixCache:
    """Moves prefixes between a `PrefixStore` and one set of buffers.

    The scheduler plans each step as it would without a cache, so requests meet in the same steps, and a policy or a
    drafter that remembers sees the same order of events. `passes` then leaves out the work that is already done.

    capacity  gives the bytes that the store may hold now.
    """

    def __init__(self, store: PrefixStore, stepper: Stepper, capacity: Callable[[], int]) -> None:
        self._store, self._stepper, self._capacity = store, stepper, capacity
        self._prompts: dict[int, _Prompt] = {}
        self._is_hybrid = bool(stepper.state.recurrent)
        drafter = stepper.drafter
        # Each update of a learning drafter would outdate its stored KV. It reads the stored features instead.
        is_frozen = stepper.parts.learner is None
        self._drafter_pools = drafter.prompt_pools() if drafter is not None and is_frozen else ()
        self._replays = drafter is not None and overrides_prompt_hooks(drafter, Drafter)
        # Such a drafter may learn from one request's prompt what it drafts for another.
        self._keeps_order = drafter is not None and self._replays and drafter.remembers is not False

    def drop_stale(self, weights_version: int) -> None:
        """Empty the store if other weights filled it. Another engine may have refreshed the target's since."""
        drafter = self._stepper.drafter
        taps = None if drafter is None or self._stepper.taps is None else self._stepper.parts.taps
        revision = drafter.weights_revision() if drafter is not None and self._drafter_pools else None
        self._store.clear_unless_made_by((weights_version, taps, revision))

    def start(self, row: int, state: RequestState) -> None:
        """A request has taken this row."""
        prompt = _Prompt(state, np.array(state.request.prompt_ids, dtype=np.int64), state.request.cache_salt)
        if prompt.salt is not None:
            self._choose_leader(prompt)
        self._prompts[row] = prompt

    def passes(self, planned: Prefill, *, with_trees: bool) -> Iterator[Prefill]:
        """The forward passes that do a step's planned prefill. Launch each before taking the next.

        With trees there is at least one pass, and the first pass holds the trees.
        """
        pending = dict(planned.spans)
        while pending or with_trees:
            spans = self._take(pending, with_trees=with_trees)
            if spans or with_trees:
                ending = (row for row, span in spans.items() if span.stop == len(self._prompts[row].tokens))
                yield Prefill(spans, frozenset(ending))
            with_trees = False
            for row, span in spans.items():
                self._advance(row, span)

    def end(self, row: int) -> None:
        """The row's request has ended, and its state is still in the pools."""
        prompt = self._prompts.pop(row)
        state, output = prompt.state, prompt.state.output
        if prompt.salt is None:
            return
        if output.error:
            if not state.is_dead_end:  # a NaN reaches the earlier tokens of its chunk, which are stored already
                self._store.clear()
            return
        if not state.request.caches_answer or (self._is_hybrid and not state.is_level_with_device):
            return
        # The last token has not been through the target.
        text = np.array(output.prompt_ids + output.token_ids[:-1], dtype=np.int64)
        self._save(row, prompt.salt, text if output.token_ids else text[: prompt.computed])

    def stop_storing(self) -> None:
        """The running requests' state may be stale, so let them add nothing to the store."""
        for prompt in self._prompts.values():
            prompt.salt = None

    # Before a pass

    def _choose_leader(self, prompt: _Prompt) -> None:
        """Of the requests that are still in prefill, the earliest with the longest common beginning."""
        for other in self._prompts.values():
            if other.salt == prompt.salt and other.computed < len(other.tokens):
                shared = shared_length(other.tokens, prompt.tokens[:-1])
                if shared >= LEAST_TOKENS and shared > prompt.shared:
                    prompt.leader, prompt.shared = other, shared
        if prompt.leader is not None:
            prompt.leader.save_points.add(prompt.shared)

    def _take(self, pending: dict[int, range], *, with_trees: bool) -> dict[int, range]:
        """Remove from `pending` what is cached, and what the next pass computes. Returns the latter."""
        spans: dict[int, range] = {}
        # Without a cache, a drafter is shown packed prompts by row. A leader may then come after its follower.
        by_row = self._keeps_order and self._stepper.most_packed
        for row in sorted(pending) if by_row else list(pending):
            prompt = self._prompts[row]
            is_first = not (with_trees or spans)
            if is_first or not prompt.awaits_leader:
                if prompt.cached is None:
                    self._look_up(row, prompt)
                self._take_row(row, pending, spans, is_first=is_first)
            if self._keeps_order and row in pending:
                break
        return spans

    def _take_row(self, row: int, pending: dict[int, range], spans: dict[int, range], *, is_first: bool) -> None:
        prompt, span = self._prompts[row], pending[row]
        unseen = range(max(span.start, prompt.drafter_cached), min(span.stop, prompt.cached or 0))
        if unseen and self._replays:
            if self._keeps_order and not is_first:
                return
            with self._stepper.stopwatch.phase("prompt"):
                self._stepper.replay_prompt(row, unseen)
        start, stop = max(span.start, prompt.computed), span.stop
        if self._is_hybrid:
            stop = min([stop, *(point for point in prompt.save_points if point > start)])
        if start < stop:
            spans[row] = range(start, stop)
        if stop < span.stop:
            pending[row] = range(stop, span.stop)
        else:
            del pending[row]

    def _look_up(self, row: int, prompt: _Prompt) -> None:
        """Restore the longest stored prefix. The prompt's last token is always computed, for its logits."""
        prompt.cached, prompt.leader = 0, None
        if prompt.salt is None or len(prompt.tokens) < LEAST_TOKENS:
            return
        prefix = self._find(prompt)
        length = prefix.snapshot_length if self._is_hybrid else prefix.length
        if length >= LEAST_TOKENS:
            prompt.cached = prompt.computed = prompt.state.output.cached_tokens = length
            with self._stepper.stopwatch.phase("prompt"):
                prefix.copy_to(self._target_entries(row), length)
                for state, saved in zip(self._stepper.state.recurrent_states(row), prefix.snapshot, strict=True):
                    state.copy_(saved)
                if self._drafter_pools:
                    self._restore_drafter(row, prompt)
        if self._is_hybrid:
            prompt.save_points.update(self._snapshot_points(prompt, prefix.length))
        else:
            prompt.save_points.add(len(prompt.tokens))

    def _find(self, prompt: _Prompt) -> Prefix:
        prompt.state.output.cache_revision = self._store.revision
        return self._store.find(("target", prompt.salt), prompt.tokens[:-1])

    def _restore_drafter(self, row: int, prompt: _Prompt) -> None:
        prefix = self._store.find(("drafter", prompt.salt), prompt.tokens[: prompt.cached])
        if prefix.length:
            prefix.copy_to([pool.row_entries(row) for pool in self._drafter_pools], prefix.length)
            self._stepper.skip_prompt(row, prefix.length)
            prompt.drafter_cached = prefix.length

    def _snapshot_points(self, prompt: _Prompt, branch: int) -> Iterator[int]:
        """A recurrent state cannot go back, so it is stored where later prompts are likely to leave this one.

        That is where this one left the stored texts, after its first and its last turn, and before its last token.
        """
        last = len(prompt.tokens) - 1
        for point in (branch, last):
            if point - prompt.computed >= LEAST_TOKENS:
                yield point
        turn_ends = np.flatnonzero(np.isin(prompt.tokens[:last], self._stepper.eos_ids)) + 1
        previous = prompt.computed
        for point in turn_ends[:1].tolist() + turn_ends[-1:].tolist():
            if point - previous >= _LEAST_TURN:
                yield point
                previous = point

    # After a pass

    def _advance(self, row: int, span: range) -> None:
        prompt = self._prompts[row]
        prompt.computed = span.stop
        if prompt.salt is None or not any(span.start < point <= span.stop for point in prompt.save_points):
            return
        text = prompt.tokens[: span.stop]
        self._save(row, prompt.salt, text)
        drafter = self._stepper.drafter
        if drafter is not None and self._drafter_pools and len(text) < (drafter.context_limit or np.inf):
            entries = [pool.row_entries(row) for pool in self._drafter_pools]
            with self._stepper.stopwatch.phase("prompt"):
                self._store.add(("drafter", prompt.salt), text, entries, capacity=self._capacity())

    def _save(self, row: int, salt: str, text: Tokens) -> None:
        """`text` is all that the row's recurrent state has read."""
        if len(text) < LEAST_TOKENS:
            return
        snapshot = self._stepper.state.recurrent_states(row)
        with self._stepper.stopwatch.phase("prompt"):
            self._store.add(("target", salt), text, self._target_entries(row), snapshot, capacity=self._capacity())

    def _target_entries(self, row: int) -> list[Tensor]:
        pools = self._stepper.state.kv, self._stepper.taps
        return [pool.row_entries(row) for pool in pools if pool is not None]


class PastPrefixCache(PrefixCache):
    """Gives each request the hit that it had in an earlier run, by `Request.cache_revision`, and changes no store.

    A rerun then has that run's forward passes, and its cached KV bit for bit.
    """

    def __init__(self, store: PrefixStore, stepper: Stepper) -> None:
        super().__init__(store, stepper, lambda: 0)

    def end(self, row: int) -> None:
        del self._prompts[row]

    def _find(self, prompt: _Prompt) -> Prefix:
        revision = prompt.state.request.cache_revision or 0
        return self._store.find_as_of(("target", prompt.salt), prompt.tokens[:-1], revision)

    def _advance(self, row: int, span: range) -> None:
        self._prompts[row].computed = span.stop
