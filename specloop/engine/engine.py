"""A target, a drafter, a tree shape and a verifier, put together: `add_request`, `step` and `abort`."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import torch

from specloop.core.sampling import Sampling
from specloop.core.shapes import TreeShape
from specloop.drafters import Drafter
from specloop.drafters.function import ProposeFunction
from specloop.engine.config import EngineConfig, Switch
from specloop.engine.guards import WeightsGuard
from specloop.engine.learner import Learner
from specloop.engine.parts import Parts, as_drafter, as_learner, as_policy, as_tree, as_verifier
from specloop.engine.policies import Policy
from specloop.engine.prompts import Prompt, make_requests
from specloop.engine.request import Delta, Output, Request, RequestState
from specloop.engine.runner import OPEN_LENGTH, BatchRunner
from specloop.engine.scheduler import Scheduler
from specloop.engine.step import Scorer
from specloop.engine.stream import Stream
from specloop.engine.treatment import Treatment
from specloop.errors import SpecloopError, require_instance, require_int
from specloop.findings import Finding, messages
from specloop.target import Target
from specloop.target.experts_read import ExpertsRead
from specloop.verifiers import Verifier
from specloop.verifiers.function import VerifyFunction

_EVERY_KIND = (
    Sampling(temperature=1),
    Sampling(temperature=1, top_p=0.9),
    Sampling(logprobs=1),
    Sampling(regex="[0-9]{200}"),
)


class Run(NamedTuple):
    """What `Engine.run` returns.

    seconds        the time of each phase. They sum to the wall time.
    steps          the decoding steps of the whole batch.
    decode_tokens  the tokens emitted by steps without prefill.
    treatment      the concurrency, memory and graphs that the run got.
    experts        the experts that the target read in passes without prefill. Only a CPU's native kernels count them.
    """

    outputs: list[Output]
    seconds: dict[str, float]
    steps: int
    decode_tokens: int = 0
    treatment: Treatment = Treatment()
    experts: ExpertsRead = ExpertsRead()


class Engine:
    """A speculative decoding engine with continuous batching. Without a drafter, it runs plain decoding.

    drafter          a `Drafter`, or a function `(history, max_tokens) -> draft or drafts`.
    tree             the shape to draft; by default `Chain(depth=4)`, or a chain as deep as a block drafter's block.
    verifier         a `Verifier`, or a function `(tree, p, q, rng) -> (path, token)`. The default, `Match()`, gives
                     plain decoding's tokens.
    policy           a `Policy` that chooses, at each step, how much of `tree` to draft.
    learner          an `OnlineTraining`, which trains the drafter on the requests that the engine serves.
    batch_size       the most requests in flight.
    max_num_tokens   the most tokens in a forward pass of the target. A tree that exceeds it runs alone.
    max_concurrency  with more requests than this in flight, nothing is drafted.
    max_length       the most tokens, prompt and output together, of any request; by default the target's context.
    max_kv_tokens    the limit on the total length of the running requests; by default, what memory holds.
    prefix_cache     whether a request reuses the KV of a prefix that it shares with an earlier request.
    prefix_cache_bytes  the prefix cache's size; by default a fifth of the KV budget, and at most 4 GiB on a CPU.
    backend          "triton", "native" (C kernels) or "torch". "auto" is triton on a GPU, and native on a CPU.
    static           whether to pad tensors to fixed shapes, as CUDA graphs need; "auto" does on a GPU.
    graphs           whether to replay each step as a CUDA graph; "auto" does on a GPU.
    overlap          whether to launch a step before the last one's result is read; "auto" does on a GPU.
    scorer           a stand-in for the target's forward pass, as in a replay.
    beside           an engine whose memory budget this one shares. `variant` sets it.

    `config` holds the settings, and is frozen. `findings` report steps that ran without a graph or overlap, and any
    ignored settings of the prompts or of the model's generation_config. `startup_seconds` is the time spent loading the
    drafter and capturing graphs, which no timing includes.
    """

    def __init__(
        self,
        target: Target,
        *,
        drafter: Drafter | ProposeFunction | None = None,
        tree: TreeShape | None = None,
        verifier: Verifier | VerifyFunction | None = None,
        policy: Policy | None = None,
        learner: Learner | None = None,
        batch_size: int = 1,
        max_num_tokens: int = 1024,
        max_concurrency: int | None = None,
        max_length: int | None = None,
        max_kv_tokens: int | None = None,
        prefix_cache: bool = True,
        prefix_cache_bytes: int | None = None,
        backend: str = "auto",
        static: Switch = "auto",
        graphs: Switch = "auto",
        overlap: Switch = "auto",
        scorer: Scorer | None = None,
        beside: "Engine | None" = None,
    ) -> None:
        require_instance("target", target, Target, "wrap a model as specloop.Target(model)")
        self.target = target
        self.config = EngineConfig.resolve(
            target.device,
            batch_size=batch_size,
            max_num_tokens=max_num_tokens,
            max_concurrency=max_concurrency,
            max_length=max_length,
            max_kv_tokens=max_kv_tokens,
            prefix_cache=prefix_cache,
            prefix_cache_bytes=prefix_cache_bytes,
            backend=backend,
            static=static,
            graphs=graphs,
            overlap=overlap,
        )
        self.findings: list[Finding] = []
        self.startup_seconds = {"drafter": 0.0, "graphs": 0.0}
        drafter, verifier, policy = as_drafter(drafter), as_verifier(verifier), as_policy(policy)
        with self._as_startup():  # a head is read to learn its depth
            self._parts = Parts(drafter, as_tree(tree, drafter, target), verifier, policy, as_learner(learner))
        shared = None if beside is None else beside._runner  # noqa: SLF001
        self._runner: BatchRunner = BatchRunner(target, scorer or target, self._parts, self.config, shared)
        self._scheduler: Scheduler | None = None
        self._weights_guard = WeightsGuard(target, self._parts)
        self._unfinished: dict[int, RequestState] = {}
        self._waiting: deque[RequestState] = deque()
        self._streamed: list[int] = []  # the last stream's requests
        self._next_index = 0
        self._totals = Run([], {}, 0)
        self._all_known = False  # whether no more requests will come until these have ended
        self._warm = beside is not None and drafter is beside.drafter
        self._asleep = self._closed = False
        self._attach_parts(beside)

    def __setattr__(self, name: str, value: object) -> None:
        if name in EngineConfig.__dataclass_fields__:
            raise SpecloopError(f"an engine's settings are frozen; use engine.variant({name}={value!r})")
        super().__setattr__(name, value)

    @property
    def drafter(self) -> Drafter | None:
        """The drafter, or None for plain decoding."""
        return self._parts.drafter

    @property
    def tree(self) -> TreeShape:
        """The largest tree shape that a step drafts."""
        return self._parts.tree

    @property
    def verifier(self) -> Verifier:
        """The rule that accepts draft tokens."""
        return self._parts.verifier

    @property
    def policy(self) -> Policy | None:
        """The policy, or None if every step drafts the whole tree."""
        return self._parts.policy

    @property
    def learner(self) -> Learner | None:
        """The online learner, or None if the drafter's weights are frozen."""
        return self._parts.learner

    @property
    def scorer(self) -> Scorer:
        """The target, or the stand-in for its forward pass."""
        return self._runner.scorer

    def add_request(
        self,
        prompt: Prompt | Request,
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        repeat: int = 0,
        trace: bool = False,
    ) -> int:
        """Queue a request, and return its index. It can be called between any two steps.

        A prompt is a string (continued as it is), a chat (role/content messages, put through the chat template), token
        ids, a row (a dict or one of `load_prompts`' results), or one of `make_requests`' results. A row's and a
        request's own settings take precedence. `template_kwargs` are the chat template's variables, such as `tools`.
        Requests with the same prompt, seed and `repeat` get the same noise. `trace` keeps each step's tree.
        """
        self._prepare()
        if isinstance(prompt, Request):
            return self._queue([prompt])[0]
        require_int("repeat", repeat, 0)
        (request,), findings = make_requests(
            self.target,
            [prompt],
            [max_new_tokens],
            [sampling or Sampling()],
            template_kwargs,
            first_index=self._next_index,
            first_repeat=repeat,
        )
        self._note(*findings)
        stopwatch = self._runner.stopwatch
        arrived = stopwatch.now() if stopwatch.running else 0.0
        return self._queue([replace(request, trace=trace)], arrived)[0]

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        """Run one step of the batch, and return a `Delta` for each request that advanced.

        With overlap, the deltas are those of the previous step. An error cancels every request.
        """
        if not self._unfinished:
            return []
        try:
            self._weights_guard.before_step()
            deltas = [state.delta() for state in dict.fromkeys(self._ready_scheduler().step())]
        except BaseException:
            self._abandon()
            raise
        for delta in deltas:
            if delta.output is not None:
                state = self._unfinished.pop(delta.index)
                if not self._all_known:
                    state.write_trees()
        if not self._unfinished:
            self._finish()
        return deltas

    @torch.inference_mode()
    def abort(self, index: int) -> Output | None:
        """Cancel a request and free its KV cache. Returns its output so far, or None if it had already ended."""
        if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < self._next_index:
            raise SpecloopError(f"there is no request {index!r} to abort; this engine has had {self._next_index}")
        if (state := self._unfinished.pop(index, None)) is None:
            return None
        state.cancel()
        try:
            if self._scheduler is not None and state in self._scheduler.running.values():
                self._scheduler.release_finished()
            else:
                self._waiting.remove(state)
        except BaseException:
            self._abandon()
            raise
        if not self._unfinished:
            self._become_idle()
        return state.output

    @property
    def treatment(self) -> Treatment:
        """The concurrency, memory and CUDA graphs that recent requests got.

        It covers streams and steps too, from the start of the last `run` until the engine last fell idle.
        """
        return self._totals.treatment

    def has_unfinished_requests(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._unfinished)

    def output(self, index: int) -> Output:
        """The output so far of an unfinished request.

        Later steps add tokens to it. Its `text` is set when the request ends.
        """
        if index not in self._unfinished:
            raise SpecloopError(f"request {index!r} is not running or waiting; a request's last delta has its output")
        return self._unfinished[index].output

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | Sequence[int] = 128,
        sampling: Sampling | Sequence[Sampling] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        trace: bool = False,
    ) -> list[Output]:
        """Decode the prompts, and return one `Output` for each, in order.

        Prompts are as for `add_request`. Repeats of a prompt get different noise. `max_new_tokens` and `sampling` take
        one value for all prompts, or one for each. The default is greedy decoding.
        """
        requests = self.make_requests(
            prompts, max_new_tokens=max_new_tokens, sampling=sampling, template_kwargs=template_kwargs, trace=trace
        )
        return self.run(requests).outputs

    def stream(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | Sequence[int] = 128,
        sampling: Sampling | Sequence[Sampling] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Decode the prompts as `generate` does, but yield each step's new tokens.

        The engine's next call closes the stream, and cancels its unfinished requests.
        """
        requests = self.make_requests(
            prompts, max_new_tokens=max_new_tokens, sampling=sampling, template_kwargs=template_kwargs
        )
        self._streamed = self._queue_all(requests)
        return Stream(self, self._streamed)

    def make_requests(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | Sequence[int] = 128,
        sampling: Sampling | Sequence[Sampling] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        trace: bool = False,
    ) -> list[Request]:
        """Check and tokenise prompts for `run`, so that this work is not timed. The arguments are `generate`'s."""
        requests, findings = make_requests(self.target, prompts, max_new_tokens, sampling, template_kwargs)
        self._note(*findings)
        return [replace(request, trace=trace) for request in requests]

    def run(self, requests: Sequence[Request]) -> Run:
        """Decode these requests to the end, and return their outputs and timings. Start-up work is not timed."""
        states = [self._unfinished[index] for index in self._queue_all(requests)]
        self._totals = Run([], {}, 0)
        try:
            with self._weights_guard.uninterrupted():
                while self.has_unfinished_requests():
                    self.step()
        except KeyboardInterrupt:  # between two steps
            self._abandon()
            raise
        for state in states:
            state.write_trees()
        return self._totals._replace(outputs=[state.output for state in states])

    def warm_up(self) -> None:
        """Decode a few tokens now, so that the first real call finds its kernels compiled."""
        self.run(self._warm_up_requests(self.config.batch_size, Sampling()))

    def reserve(self) -> None:
        """Size the KV pool and capture the CUDA graphs now, so that no request of a server stalls later.

        On a GPU it sizes the KV pool once, for `batch_size` requests of `max_length` tokens or for what memory holds.
        It captures a bounded set of graphs that serves any mix of requests, and compiles their kernels.
        """
        if self.config.max_length is None:
            raise SpecloopError("reserve sizes the buffers once, so it needs engine.max_length")
        self._require_idle("reserve")
        self._runner.reserve()
        self.warm_up()
        if self.config.static:
            self._warm_up_eager_kernels()

    def variant(self, **changes: Any) -> Self:
        """A new engine with this engine's parts and settings, except for the constructor arguments in `changes`.

        The two engines share one memory budget, and whichever is running may use all of it. If the tree is unchanged,
        their shared parts are not attached again, so a drafter keeps what it remembers. The learner is left out if
        `changes` has a `drafter` or a `scorer`.
        """
        arguments: dict[str, Any] = vars(self._parts) | asdict(self.config) | {"scorer": self.scorer}
        if unknown := changes.keys() - arguments.keys():
            raise SpecloopError(f"an engine has no setting {min(unknown)!r}")
        if changes.keys() & {"drafter", "scorer"}:
            arguments["learner"] = None
        arguments |= changes
        if arguments["drafter"] is not None:  # it may stand in for this engine's, which must then be ready
            self._prepare()
        return type(self)(self.target, **arguments, beside=self)

    def check_requests(self, requests: Sequence[Request]) -> None:
        """Refuse unless the engine can serve each of these. It is called before any request is queued."""
        for request in requests:
            self.verifier.check_sampling(request.sampling)
            request.require_within(self.config.length_limits)
            self._runner.require_room(request)

    def check_weights(self) -> None:
        """Hash all of the target's weights now, and raise an error if they have changed."""
        self._weights_guard.hash_weights()

    def refresh_weights(self) -> None:
        """Pick up the model's changed weights, and empty the prefix cache. Drafters keep what they have learned."""
        self._require_idle("refresh_weights")
        self.clear_prefix_cache()
        self.target.refresh_weights()
        self._follow_weights()

    def clear_prefix_cache(self) -> None:
        """Drop every cached prefix, so that the next requests are prefilled in full."""
        self._runner.clear_prefix_cache()

    def release_graphs(self) -> None:
        """Free the CUDA graphs and the KV cache. Call it after changing a setting of the drafter or verifier.

        A captured graph would otherwise keep the old setting.
        """
        self._require_idle("release_graphs or sleep")
        self.clear_prefix_cache()
        self._runner.free()
        with self._parts.calling_drafter() as drafter:
            drafter.release_graphs()

    def sleep(self) -> None:
        """Free every cache and graph, the drafter's too. The weights stay, and the next call wakes the engine."""
        if not self._asleep and not self._closed:
            self._require_idle("sleep")
            self._asleep = True
            self._release_then(lambda drafter: drafter.sleep())

    def wake(self) -> None:
        """Wake a sleeping engine now. Otherwise its next call wakes it."""
        if self._asleep and not self._closed:
            with self._parts.calling_drafter() as drafter:
                drafter.wake()
            self._asleep = False

    def close(self) -> None:
        """Cancel all requests, and close the engine and its drafter. The target stays usable.

        A second call does nothing.
        """
        if self._closed:
            return
        self._closed = True
        try:
            for index in list(self._unfinished):
                self.abort(index)
        finally:
            self._release_then(lambda drafter: drafter.close())

    @property
    def notes(self) -> list[str]:
        """Messages about what ran without a CUDA graph or overlap, and about settings that were ignored."""
        return messages(self.findings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    # Before a request

    def _attach_parts(self, beside: "Engine | None") -> None:
        new_tree = beside is None or self.tree is not beside.tree
        if beside is None or new_tree or self.policy is not beside.policy:
            self._parts.attach_policy()
        try:
            with self._as_startup():
                self._parts.attach(self.target, again=new_tree)
                self._attach_learner()
        except BaseException:
            if beside is None:  # otherwise the other engine still needs the drafter
                with self._parts.calling_drafter() as drafter:
                    drafter.close()
            raise

    def _attach_learner(self) -> None:
        if self.learner is None:
            return
        if self.scorer is not self.target:
            raise SpecloopError("online training needs the whole target's own passes: not a replay, nor a split target")
        with torch.inference_mode(False):
            self.learner.attach(self.target, self.drafter, self.config.backend)

    def _warm_up_requests(self, count: int, sampling: Sampling) -> list[Request]:
        longest = min([OPEN_LENGTH, *self.config.length_limits.values()])
        length = min(self.tree.depth + 4, longest - 1)
        requests = self.make_requests([[0]] * count, max_new_tokens=length, sampling=sampling)
        return [replace(request, teaches=False) for request in requests]

    def _warm_up_eager_kernels(self) -> None:
        """Compile the kernels that a grammar or an uncaptured part launches. Only real requests reach those kernels."""
        findings = list(self.findings)
        for sampling in _EVERY_KIND:
            try:
                self.verifier.check_sampling(sampling)
                requests = self._warm_up_requests(1, sampling)
            except SpecloopError:  # no client's request of this kind will be taken either
                continue
            self.run(requests)
        self.findings = findings
        with self._parts.calling_drafter() as drafter:
            drafter.forget_requests()
        self._parts.attach_policy()

    def _prepare(self) -> None:
        if self._closed:
            raise SpecloopError("this engine is closed; build a new one")
        self._close_stream()
        if self._unfinished:
            return
        self.wake()
        self._parts.attach(self.target)
        self._follow_weights()
        if not self._warm:
            with self._as_startup(), self._parts.calling_drafter() as drafter:
                drafter.warm_up()
            self._warm = True

    def _follow_weights(self) -> None:
        """Refuse stale weights, and catch up with a refresh, which may have come through another engine."""
        self._weights_guard.begin_call()
        with self._parts.calling_drafter() as drafter:
            drafter.follow_weights()

    def _queue(self, requests: Sequence[Request], arrived: float | None = None) -> list[int]:
        """Queue all or none, in order of arrival. Returns their indices, in the order given."""
        self.check_requests(requests)
        order = sorted(range(len(requests)), key=lambda place: requests[place].arrival or 0)
        states = {
            place: RequestState(index, requests[place], self.target, self.scorer.eos_ids, arrived)
            for index, place in enumerate(order, self._next_index)
        }
        self._next_index += len(states)
        self._waiting += states.values()
        self._unfinished |= {state.index: state for state in states.values()}
        return [states[place].index for place in range(len(requests))]

    def _queue_all(self, requests: Sequence[Request]) -> list[int]:
        """Queue one call's requests. No other request can come before they end, so the buffers can fit them exactly."""
        self._require_idle("generate, stream or run")
        self._prepare()
        indices = self._queue(requests)
        self._all_known = bool(requests)
        return indices

    def _require_idle(self, call: str) -> None:
        self._close_stream()
        if self._unfinished:
            raise SpecloopError(
                f"{len(self._unfinished)} requests of add_request are unfinished; step to their ends, or abort them, "
                f"before {call}"
            )

    def _close_stream(self) -> None:
        while self._streamed:
            self.abort(self._streamed.pop(0))

    def _ready_scheduler(self) -> Scheduler:
        """The scheduler for the next step. A request that outgrows the drafter's buffers waits until none runs."""
        if self._scheduler is not None and self._scheduler.can_go_on():
            self._runner.require_drafter()
            return self._scheduler
        self._retire_scheduler()
        self._runner.begin([state.request for state in self._waiting], all_known=self._all_known)
        self._scheduler = Scheduler(self._runner, self._waiting)
        return self._scheduler

    # After the last request

    def _retire_scheduler(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is None:
            return
        before = self._totals
        self._totals = before._replace(
            steps=before.steps + scheduler.steps,
            decode_tokens=before.decode_tokens + scheduler.decode_tokens,
            treatment=before.treatment.followed_by(scheduler.treatment()),
            experts=ExpertsRead.total([before.experts, scheduler.take_experts_read()]),
        )
        self._note(*scheduler.findings())

    def _finish(self) -> None:
        """The last request has ended. The guards run once the clock has stopped."""
        stepper = self._runner.launcher.stepper
        self._become_idle()
        try:
            stepper.guard.check_when_idle()
        except SpecloopError:
            self._runner.free()
            raise
        self._weights_guard.end_call()

    def _become_idle(self) -> None:
        self._retire_scheduler()
        self._all_known = False
        stopwatch = self._runner.stopwatch
        if stopwatch.running:
            self._totals = self._totals._replace(seconds=stopwatch.stop())
            self.startup_seconds["graphs"] += stopwatch.paused_seconds
        self._runner.rest()

    @torch.inference_mode()
    def _abandon(self) -> None:
        """Cancel every request after an error, when a step may be half done."""
        for state in self._unfinished.values():
            state.cancel()
        self._unfinished.clear()
        self._waiting.clear()
        self.clear_prefix_cache()
        started = self._runner.stopwatch.running
        try:
            if self._scheduler is not None:
                self._scheduler.release_finished()
        finally:
            self._become_idle()
            if started:
                self._runner.free()

    def _release_then(self, hook: Callable[[Drafter], None]) -> None:
        try:
            self.release_graphs()
        finally:
            self._runner.forget_drafter()
            with self._parts.calling_drafter() as drafter:
                hook(drafter)
            torch.cuda.empty_cache()  # nothing, where CUDA is not in use

    def _note(self, *findings: Finding) -> None:
        self.findings += [finding for finding in findings if finding not in self.findings]

    @contextmanager
    def _as_startup(self) -> Iterator[None]:
        """Times the drafter's loading."""
        started = time.perf_counter()
        yield
        self.startup_seconds["drafter"] += time.perf_counter() - started
