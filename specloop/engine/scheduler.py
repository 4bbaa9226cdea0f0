"""The host's work: continuous batching. It admits requests, plans each step, and reads its result."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from heapq import nlargest
from typing import NamedTuple

from specloop.core.shapes import TreeShape
from specloop.engine import validation
from specloop.engine.policies import StepReport, choose_shape, concurrency_allows, report_step
from specloop.engine.prefill import NO_PREFILL, Prefill
from specloop.engine.request import RequestState
from specloop.engine.results import RowResult, StepResult
from specloop.engine.runner import BatchRunner
from specloop.engine.stopwatch import profiled
from specloop.engine.treatment import Treatment
from specloop.findings import Finding
from specloop.target.experts_read import ExpertsRead

# A pool that grows under running requests is copied, and graphs are captured again. So it grows by at least this much.
_GROWTH = 1.5


class _Launched(NamedTuple):
    """The requests are those at the launch: by the time of the result, a row may have passed to another."""

    result: StepResult
    decoding: dict[int, RequestState]
    starting: dict[int, RequestState]
    shape: TreeShape | None
    has_prefill: bool
    shapes: Hashable  # all that decides the shapes of its ops
    seconds: Callable[[], float]  # its own: with overlap, the time until it is read holds the next step's launch


class Scheduler:
    """Serves `waiting` in order, on one set of buffers.

    With `overlap`, step n + 1 is launched before step n is read, so the host's view is one step old.

    steps          of the whole batch, but for those that only finished requests took part in.
    decode_tokens  emitted by the steps without prefill.
    """

    def __init__(self, runner: BatchRunner, waiting: deque[RequestState]) -> None:
        self._runner, self._waiting = runner, waiting
        self._parts, self._config, self._stopwatch = runner.parts, runner.config, runner.stopwatch
        self._launcher, self._sequences = runner.launcher, runner.sequences
        self._on_host = [name for name, part in runner.parts.named.items() if part.on_host]
        self.steps = self.decode_tokens = 0
        self._launches = self._eager_launches = self._peak_concurrency = 0
        self._waited_for_memory = False
        self._history = self._emitted = 0  # hashes: `TracedTree.history`, and of the tokens of the last step read
        self._trees_waited = False  # whether the last step was prefill alone
        self.running: dict[int, RequestState] = {}
        self._unread: dict[int, range] = {}  # the prompt positions that no launched step holds
        self._in_flight: deque[list[_Launched]] = deque()  # each step's launches; cache hits change their number

    def take_experts_read(self) -> ExpertsRead:
        return self._launcher.stepper.experts.take()

    def step(self) -> list[RequestState]:
        """Admit requests, launch a step and read a result. Returns the requests that advanced or ended."""
        wants_update = self._runner.update_is_due and self._serves_teaching_request()
        if not wants_update:
            updated = self._admit()
        elif self._unread:
            updated = []  # the update waits for the prefills under way, so no other may begin
        elif self._in_flight:
            return self._read_all_but(0)
        else:
            self._runner.update_drafter(self.running)
            updated = self._admit()
        launched = self._launch()
        if not launched and not self._in_flight:
            self._await_arrival()
        overlaps = self._config.overlap and not self._on_host and not self._launcher.stepper.grammars
        return updated + self._read_all_but(1 if launched and overlaps else 0)

    def _serves_teaching_request(self) -> bool:
        """Warm-ups and uncounted repeats do not teach. An update made among those alone would be off the clock."""
        return any(state.request.teaches for state in (*self.running.values(), *self._waiting))

    def _read_all_but(self, left_unread: int) -> list[RequestState]:
        """Read the steps in flight, and release the requests that they ended."""
        updated = []
        while len(self._in_flight) > left_unread:
            for launch in self._in_flight.popleft():
                updated += self._read(launch)
        self.release_finished()
        return updated

    def can_go_on(self) -> bool:
        """Whether requests are running, or the buffers serve the next one."""
        return bool(self.running) or self._runner.serves(1, self._waiting[0].request.limit)

    def findings(self) -> Iterator[Finding]:
        """What ran without overlap or outside a graph, and why."""
        if self._config.overlap:
            for name in self._on_host:
                yield Finding("part_on_host", f"The {name} runs on the host, so steps did not overlap.")
        yield from self._launcher.findings(self._config.overlap)

    def treatment(self) -> Treatment:
        return Treatment(
            peak_concurrency=self._peak_concurrency,
            launches=self._launches,
            eager_launches=self._eager_launches,
            graphs=self._config.graphs,
            overlap=self._config.overlap,
            kv_budget=self._runner.kv_budget,
            kv_tokens=self._runner.kv_tokens,
            waited_for_memory=self._waited_for_memory,
            capture_failure=self._launcher.failure,
        )

    def release_finished(self) -> None:
        ended = [row for row, state in self.running.items() if state.finished]
        for row in ended:
            self._unread.pop(row, None)
            self._runner.end_request(row, self.running.pop(row))
        if ended:
            self._sequences.release(ended)

    def _admit(self) -> list[RequestState]:
        """Start the waiting requests that fit. Returns those that can never fit, which have failed."""
        sequences, waiting = self._sequences, self._waiting
        if not waiting or len(self.running) == len(sequences):
            return []
        free = (row for row in range(len(sequences)) if row not in self.running)
        tokens = sum(state.request.limit for state in self.running.values())
        now = self._clock() if waiting[-1].request.arrival else self._stopwatch.now()
        most = self._runner.most_tokens(under_requests=bool(self.running))
        admitted: dict[int, RequestState] = {}
        failed = []
        while waiting and (request := waiting[0].request).limit <= sequences.max_length:
            if request.limit > self._runner.kv_tokens:
                failed.append(waiting.popleft())
                failed[-1].fail(
                    f"its {request.limit} tokens do not fit in memory, which holds the target's and the drafter's KV "
                    f"cache for {self._runner.kv_tokens}"
                )
            elif (request.arrival or 0) > now or (row := next(free, None)) is None:
                break
            elif tokens + request.limit > most:
                self._waited_for_memory = True
                break
            else:
                admitted[row] = waiting.popleft()
                tokens += request.limit
        if admitted:
            self._start(admitted, tokens, most, now)
        return failed

    def _clock(self) -> float:
        """The clock that arrival times are measured on. All ranks of a split target read the leader's."""
        return self._runner.target.replica.decide("the clock", self._stopwatch.now)

    def _start(self, admitted: dict[int, RequestState], tokens: int, most: int, now: float) -> None:
        if tokens > self._launcher.pool_tokens:
            known = [*self.running.values(), *admitted.values(), *self._waiting]
            peak = sum(nlargest(len(self._sequences), (state.request.limit for state in known)))
            self._runner.resize_pools(max(peak, int(_GROWTH * self._launcher.pool_tokens)), most)
        self._runner.admit(admitted)
        for row, state in admitted.items():
            state.admit(now)
            self.running[row] = state
            self._unread[row] = range(state.length)
            self._runner.start_request(row, state)
        self._peak_concurrency = max(self._peak_concurrency, len(self.running))

    def _await_arrival(self) -> None:
        if self._waiting and not self.running and (arrival := self._waiting[0].request.arrival):
            with self._stopwatch.phase("idle"):
                time.sleep(max(0.0, arrival - self._clock()))

    def _launch(self) -> bool:
        decoding, shape, prefill = self._plan()
        if not decoding and not prefill.spans:
            return False
        most = self._parts.tree.depth + 1
        longest = max(state.length + state.in_flight * most for state in self.running.values())
        self._sequences.bound_lengths(longest)
        if decoding and not self._are_past_drafter(decoding):
            self._launcher.ready_drafter(shape)
        self._trees_waited = not decoding
        self._mark_prefilled(prefill)
        launches = []
        for part in self._runner.passes(prefill, with_trees=bool(decoding)):
            launches.append(self._launch_pass(decoding, shape, part))
            decoding, shape = {}, None
        self._in_flight.append(launches)
        return True

    def _launch_pass(self, decoding: dict[int, RequestState], shape: TreeShape | None, prefill: Prefill) -> _Launched:
        replays = self._launcher.replays
        end_lap = self._stopwatch.lap()
        with profiled("step"):
            tables = self._launcher.launch(shape, sorted(decoding), prefill)
        self._launches += 1
        if self._launcher.replays == replays:
            self._eager_launches += 1
        seconds = end_lap()
        starting = {row: self.running[row] for row in prefill.spans if row in prefill.ending}
        for state in (*decoding.values(), *starting.values()):
            state.in_flight += 1
        result = StepResult(tables, self._sequences.tokens.device)
        passes = tuple((first, table.shape) for first, table in tables.decoded)
        sizes = len(self._sequences), self._launcher.most_packed, shape.nodes if shape else 1
        shapes = sizes, passes, tuple(decoding), tuple(prefill.spans.items())
        return _Launched(result, decoding, starting, shape, bool(prefill.spans), shapes, seconds)

    def _plan(self) -> tuple[dict[int, RequestState], TreeShape | None, Prefill]:
        decoding = self._decoding()
        shape = self._shape_for(decoding) if decoding and self._parts.drafter is not None else None
        if not self._unread:
            return decoding, shape, NO_PREFILL
        room = self._launcher.room_beside(shape, sorted(decoding))
        if not room and self._launcher.in_advance and self._trees_waited:
            return decoding, shape, NO_PREFILL  # they take turns, so that a server's long prompt holds up no stream
        if not room:
            decoding, shape, room = {}, None, self._config.max_num_tokens
        return decoding, shape, Prefill.take(self._unread, room, self._launcher.most_packed or None)

    def _decoding(self) -> dict[int, RequestState]:
        """The requests that need a tree. With a step in flight, some may have ended unknown to the host."""
        decoding = {row: state for row, state in self.running.items() if row not in self._unread and state.may_go_on}
        if not self._in_flight or not decoding:
            return decoding
        if not self._sequences.static:
            active = self._sequences.active.tolist()  # on a CPU, checking is cheaper than running one extra step
            return {row: state for row, state in decoding.items() if active[row]}
        if not self._unread and self._have_all_ended(decoding):
            return {}
        return decoding

    def _have_all_ended(self, decoding: dict[int, RequestState]) -> bool:
        """Whether the step in flight ends every request.

        A speculative step's token count is unknown, so this waits for a step that may reach every length limit.
        """
        if not self._in_flight[-1]:
            return False
        step = self._in_flight[-1][0]
        most = 1 if step.shape is None else step.shape.depth + 1
        if any(step.decoding.get(row) is not state for row, state in decoding.items()):
            return False
        if any(state.length + most < state.request.limit for state in decoding.values()):
            return False
        decoded = step.result.wait()[0]
        return not any(RowResult(decoded[row]).active for row in decoding)

    def _shape_for(self, decoding: dict[int, RequestState]) -> TreeShape | None:
        config, tree, policy = self._config, self._parts.tree, self._parts.policy
        if self._are_past_drafter(decoding):
            return None
        if config.max_concurrency is not None and not concurrency_allows(
            config.max_concurrency,
            requests=len(self.running),
            batch_size=config.batch_size,
            max_num_tokens=config.max_num_tokens,
            nodes=tree.nodes,
        ):
            return None
        return tree if policy is None else choose_shape(policy, len(decoding), tree)

    def _are_past_drafter(self, decoding: dict[int, RequestState]) -> bool:
        """Whether every request is past the drafter's context. With static shapes, empty trees cost as much as full."""
        drafter = self._parts.drafter
        if not self._sequences.static or drafter is None or drafter.context_limit is None:
            return False
        return all(state.length + state.in_flight >= drafter.context_limit for state in decoding.values())

    def _mark_prefilled(self, prefill: Prefill) -> None:
        for row, span in prefill.spans.items():
            self._unread[row] = range(span.stop, self._unread[row].stop)
            if row in prefill.ending:
                del self._unread[row]

    def _read(self, step: _Launched) -> list[RequestState]:
        with profiled("read"):
            decoded, started, logged, logprobs = step.result.wait()
            now = self._stopwatch.now()
            self._history = hash((self._history, step.shapes, self._emitted))
            self._emitted = 0
            decoding = {row: state for row, state in step.decoding.items() if not state.finished}
            starting = {row: state for row, state in step.starting.items() if not state.finished}
            counts = [self._record(row, state, decoded[row], now) for row, state in decoding.items()]
            for row, state in decoding.items():
                state.log({name: values[row] for name, values in logged.items()})
                state.add_logprobs(logprobs.get((False, row), ()))
            for row, state in starting.items():
                self._record(row, state, started[row], now)
                state.add_logprobs(logprobs.get((True, row), ()))
        if counts:
            emitted, accepted, proposed = map(sum, zip(*counts, strict=True))
            self.steps += 1
            self.decode_tokens += 0 if step.has_prefill else emitted
            if (policy := self._parts.policy) is not None:
                seconds = None if step.has_prefill else step.seconds()
                report_step(policy, StepReport(step.shape, len(counts), emitted, accepted, proposed, seconds))
        return [*decoding.values(), *starting.values()]

    def _record(self, row: int, state: RequestState, values: list[int], now: float) -> tuple[int, int, int]:
        """Returns the tokens emitted, accepted and proposed."""
        result = RowResult(values, self._history)
        drafter = self._parts.drafter
        self._emitted = hash((self._emitted, row, *result.emitted))
        if result.flaw >= 0 and drafter is not None:
            raise validation.describe_flaw(
                result.tokens, result.parents, row, result.flaw, self._sequences.vocab_size, drafter.name
            )
        emitted = state.record(result, now)
        self._launcher.stepper.constrain(row, state.grammar)
        return emitted, min(result.accepted, emitted), result.proposed
