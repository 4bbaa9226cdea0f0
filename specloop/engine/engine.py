"""A target, a drafter, a tree shape and a verifier, put together: `add_request`, `step` and `abort`."""

import copy
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

import specloop_kernels
from specloop.core.memory import require_memory
from specloop.core.sampling import Sampling
from specloop.core.seeding import seeded
from specloop.core.shapes import Chain, TreeShape
from specloop.core.user_code import blamed_on, is_function
from specloop.drafters import Drafter, FunctionDrafter
from specloop.drafters.function import ProposeFunction
from specloop.engine.budget import KVBudget
from specloop.engine.buffers import Buffers, forget_allocation
from specloop.engine.guards import WeightsGuard
from specloop.engine.launcher import Launcher
from specloop.engine.policies import Policy
from specloop.engine.prompts import Prompt, make_requests
from specloop.engine.request import Delta, Output, Request, RequestState
from specloop.engine.scheduler import Limits, Scheduler
from specloop.engine.step import Scorer
from specloop.engine.stopwatch import Stopwatch
from specloop.engine.stream import Stream
from specloop.engine.treatment import Treatment
from specloop.engine.user_parts import user_parts
from specloop.errors import SpecloopError, require_choice, require_instance, require_int
from specloop.findings import Finding, messages
from specloop.target import Target
from specloop.verifiers import FunctionVerifier, Match, Verifier
from specloop.verifiers.function import VerifyFunction

_OPEN_LENGTH = 4096  # what the buffers hold when nothing bounds the requests that may yet arrive
_EVERY_KIND = (
    Sampling(temperature=1),
    Sampling(temperature=1, top_p=0.9),
    Sampling(logprobs=1),
    Sampling(regex="[0-9]{200}"),
)

# A part may serve several engines in turn. This holds the target that it was last attached to.
_attached: Any = WeakIdKeyDictionary()


class Run(NamedTuple):
    """What `Engine.run` returns.

    seconds        by phase; they sum to the wall time.
    steps          of the whole batch.
    decode_tokens  emitted by the steps without prefill.
    treatment      the concurrency, memory and graphs that the run got.
    """

    outputs: list[Output]
    seconds: dict[str, float]
    steps: int
    decode_tokens: int = 0
    treatment: Treatment = Treatment()


class Engine:
    """Decodes speculatively, with continuous batching. Without a drafter it decodes plainly, by the same code.

    drafter          a `Drafter`, or a function `(history, max_tokens) -> draft or drafts`.
    tree             the shape to draft; by default `Chain(depth=4)`, or a chain as deep as a block drafter's block.
    verifier         a `Verifier`, or a function `(tree, p, q, rng) -> (path, token)`. The default, `Match()`, gives
                     plain decoding's tokens.
    policy           a `Policy` that chooses, at each step, how much of `tree` to draft.
    batch_size       the most requests in flight.
    max_num_tokens   the most tokens in a forward pass of the target. A tree that exceeds it runs alone.
    max_concurrency  with more requests than this in flight, nothing is drafted.
    max_length       the most tokens, prompt and output together, of any request; by default the target's context.
    max_kv_tokens    the most that the lengths of the requests in flight sum to; by default, what memory holds.
    backend          "triton", "native" (C kernels) or "torch". "auto" is triton on a GPU, and native on a CPU.
    graphs           whether to replay each step as a CUDA graph; "auto" does on a GPU.
    overlap          whether to launch a step before the last one's result is read; "auto" does on a GPU.

    `findings` say what ran without a graph or overlap, and what of the prompts or the model's generation_config was not
    applied; `notes` are their messages. `startup_seconds` holds what no timing includes.
    """

    _next_index: int
    _streamed: list[int]  # the last stream's requests

    def __init__(
        self,
        target: Target,
        *,
        drafter: Drafter | ProposeFunction | None = None,
        tree: TreeShape | None = None,
        verifier: Verifier | VerifyFunction | None = None,
        policy: Policy | None = None,
        batch_size: int = 1,
        max_num_tokens: int = 1024,
        max_concurrency: int | None = None,
        max_length: int | None = None,
        max_kv_tokens: int | None = None,
        backend: str = "auto",
        graphs: bool | Literal["auto"] = "auto",
        overlap: bool | Literal["auto"] = "auto",
    ) -> None:
        require_instance("target", target, Target, "wrap a model as specloop.Target(model)")
        require_int("engine.batch_size", batch_size, 1)
        require_int("engine.max_num_tokens", max_num_tokens, 1)
        self.max_concurrency, self.max_length, self.max_kv_tokens = max_concurrency, max_length, max_kv_tokens
        for key, least in (("max_concurrency", 0), ("max_length", 2), ("max_kv_tokens", 2)):
            if getattr(self, key) is not None:
                require_int(f"engine.{key}", getattr(self, key), least)
        require_choice("engine.backend", backend, ["auto", "triton", "native", "torch"])
        if isinstance(drafter, PreTrainedModel | Target):
            raise SpecloopError("a model drafts through a DraftModel: pass drafter=specloop.DraftModel(model)")
        self.target, self.policy, self.batch_size, self.max_num_tokens = target, policy, batch_size, max_num_tokens
        self.drafter: Drafter | None = _as_part(drafter, Drafter, FunctionDrafter)
        self.verifier: Verifier = _as_part(Match() if verifier is None else verifier, Verifier, FunctionVerifier)
        require_instance("verifier", self.verifier, Verifier, "use Match(), for example")
        if self.drafter is not None:
            require_instance("drafter", self.drafter, Drafter, "pass a function, or an instance such as NGram()")
        started = time.perf_counter()
        self.tree = self._default_tree() if tree is None else tree
        loading_seconds = time.perf_counter() - started  # a head is read to learn its depth
        require_instance("tree", self.tree, TreeShape, "use Chain(depth=...) or StaticTree(choices)")
        if policy is not None:
            require_instance("policy", policy, Policy, "use Adaptive(), for example")
            with blamed_on(f"policy {type(policy).__name__}"):
                policy.attach(self.tree)
        try:
            self.backend = specloop_kernels.resolve_backend(backend, target.device)
        except (ImportError, RuntimeError, ValueError) as error:
            raise SpecloopError(f"engine.backend: {error}") from error
        self.static = target.device.type != "cpu"  # whether shapes are padded, and no value is read on the host
        self.graphs, self.overlap = _switch("graphs", graphs, self.static), _switch("overlap", overlap, self.static)
        if self.graphs and not self.static:
            raise SpecloopError("engine.graphs needs a CUDA device, and the target is on a CPU; use auto")
        self.scorer: Scorer | None = None  # what stands in for the target's forward pass
        self._buffers = Buffers(KVBudget(target.device))
        self._warm = self._asleep = self._closed = False
        self._begin_empty()
        self.startup_seconds["drafter"] += loading_seconds
        with ExitStack() as on_error:
            on_error.callback(self._tell_drafter, "close")
            self._attach(again=True)
            on_error.pop_all()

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
        """Queue a request, between any two steps, and return the index that its deltas will carry.

        A prompt is a string (continued as it is), a chat (role/content messages, put through the chat template), token
        ids, a row (a dict or one of `load_prompts`' results), or one of `make_requests`' results. A row's and a
        request's own settings take precedence. `template_kwargs` are the chat template's variables, such as `tools`.
        Requests with the same prompt, seed and `repeat` get the same noise. `trace` keeps each step's tree.
        """
        self._prepare()
        index, request, arrived = self._next_index, prompt, None
        if not isinstance(request, Request):
            require_int("repeat", repeat, 0)
            asked = [request], [max_new_tokens], [sampling or Sampling()], template_kwargs
            (request,), findings = make_requests(self.target, *asked, first_index=index, first_repeat=repeat)
            self._note(*findings)
            request = replace(request, trace=trace)
            arrived = 0.0 if self._stopwatch is None else self._stopwatch.now()
        self._check(request)
        state = RequestState(index, request, self.target, (self.scorer or self.target).eos_ids, arrived)
        self._unfinished[index], self._next_index = state, index + 1
        self._waiting.append(state)
        return index

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        """Run one step of the batch, and return a delta for each request that it added to.

        With overlap, those are the deltas of the step before. An error cancels every request.
        """
        if not self._unfinished:
            return []
        try:
            deltas = [state.delta() for state in dict.fromkeys(self._ready_scheduler().step())]
            self._weights_guard.count_step()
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
        """Cancel a request and free its room. Returns its output so far, or None if it had already ended."""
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
    def length_limits(self) -> dict[str, int]:
        """The settings that bound one request's prompt and output together, by name."""
        return {key: most for key in ("max_length", "max_kv_tokens") if (most := getattr(self, key)) is not None}

    @property
    def treatment(self) -> Treatment:
        """As `Run.treatment`, for streams and steps too: from the last `run`'s start until the engine fell idle."""
        return self._totals.treatment

    def has_unfinished_requests(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._unfinished)

    def output(self, index: int) -> Output:
        """An unfinished request's output, which later steps add to. Its `text` is set when it ends."""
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
        """One output for each prompt, in order. Prompts are as for `add_request`, and repeats of one are numbered.

        `max_new_tokens` and `sampling` are one setting for all, or one for each. The default is greedy.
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
        """As `generate`, but yields each step's tokens. The engine's next call closes it."""
        requests = self.make_requests(
            prompts, max_new_tokens=max_new_tokens, sampling=sampling, template_kwargs=template_kwargs
        )
        self._streamed = self._add_all(requests)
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
        """`generate`'s arguments, checked and tokenised, so that a timed `run` need not do that."""
        requests, findings = make_requests(self.target, prompts, max_new_tokens, sampling, template_kwargs)
        self._note(*findings)
        return [replace(request, trace=trace) for request in requests]

    def run(self, requests: Sequence[Request]) -> Run:
        """Decode these requests to their ends, and time all of it but the start-up."""
        states = [self._unfinished[index] for index in self._add_all(requests)]
        self._totals = Run([], {}, 0)
        try:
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
        most = min(self.max_length or _OPEN_LENGTH, self.max_kv_tokens or _OPEN_LENGTH) - 1
        self.generate([[0]] * self.batch_size, max_new_tokens=min(self.tree.depth + 4, most))

    def reserve(self) -> None:
        """For a server: do now all that would otherwise stall a request.

        On a GPU it sizes the KV pool once, for `batch_size` requests of `max_length` tokens or for what memory holds.
        It captures a bounded set of graphs that serves any mix of requests, and compiles their kernels.
        """
        if self.max_length is None:
            raise SpecloopError("reserve sizes the buffers once, so it needs engine.max_length")
        self._require_idle("reserve")
        self._reserved, self._whole_pool = self.static, True
        self._buffers.free()
        self.warm_up()
        if self._reserved:
            self._warm_up_eager_kernels()

    def variant(self, **changes: Any) -> Self:
        """Another engine with the same parts and settings, but for these attributes. It has its own buffers.

        The two share one memory budget, which whichever of them runs may use in full.
        With the same tree, the parts that both have are not attached again, so a drafter keeps what it remembers.
        """
        if unknown := [name for name in changes if name.startswith("_") or name not in vars(self)]:
            raise SpecloopError(f"an engine has no setting {unknown[0]!r}")
        if changes.get("drafter", self.drafter) is not None:
            self._prepare()
        twin = copy.copy(self)
        vars(twin).update(changes)
        twin._begin_variant(self.tree, self.policy)  # noqa: SLF001
        return twin

    def check_weights(self) -> None:
        """Refuse if a user's part has changed the target's weights. The engine checks a large target only at times."""
        self._weights_guard.check(
            user_parts(drafter=self.drafter, verifier=self.verifier, policy=self.policy, tree=self.tree)
        )

    def release_graphs(self) -> None:
        """Free the graphs and the target's cache. Graphs hold the parts' settings, so call it after changing one."""
        self._require_idle("release_graphs or sleep")
        self._buffers.free()
        self._tell_drafter("release_graphs")

    def sleep(self) -> None:
        """Free every cache and graph, the drafter's too. The weights stay, and the next call wakes the engine."""
        if not self._asleep and not self._closed:
            self._require_idle("sleep")
            self._asleep = True
            self._release_then("sleep")

    def wake(self) -> None:
        """Undo `sleep` now, and not at the next call."""
        if self._asleep and not self._closed:
            self._tell_drafter("wake")
            self._asleep = False

    def close(self) -> None:
        """End the engine, its requests and its drafter. The target stays usable, and a second call does nothing."""
        if not self._closed:
            self._closed = True
            with ExitStack() as stack:
                stack.callback(self._release_then, "close")
                for index in list(self._unfinished):
                    self.abort(index)

    @property
    def notes(self) -> list[str]:
        """The messages of `findings`."""
        return messages(self.findings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    # Before a request

    def _default_tree(self) -> Chain:
        if self.drafter is None:
            return Chain()
        with blamed_on(f"drafter {self.drafter.name}"), seeded(0, self.target.device), torch.inference_mode(False):
            depth = self.drafter.default_depth(self.target)
        return Chain() if depth is None else Chain(depth)

    def _begin_empty(self) -> None:
        self.findings: list[Finding] = []
        self.startup_seconds = {"drafter": 0.0, "graphs": 0.0}
        self._unfinished: dict[int, RequestState] = {}
        self._waiting: deque[RequestState] = deque()
        self._next_index, self._totals = 0, Run([], {}, 0)
        self._all_known = False  # whether no more requests will come until these have ended
        self._reserved = False  # whether new buffers get their whole pool and all their graphs at once
        self._whole_pool = False  # whether they get the pool, on a CPU too: growth would copy it under running requests
        self._streamed = []
        self._weights_guard = WeightsGuard(self.target)
        self._stopwatch: Stopwatch | None = None  # it runs while there are requests
        self._scheduler: Scheduler | None = None

    def _begin_variant(self, tree: TreeShape, policy: Policy | None) -> None:
        """With the original's tree and policy."""
        self._begin_empty()
        self._buffers = Buffers(self._buffers.budget, like=self._buffers)
        if self.policy is not None and self.policy is not policy:
            self.policy.attach(self.tree)
        self._attach(again=self.tree is not tree)

    def _warm_up_eager_kernels(self) -> None:
        """A grammar, or a part that no graph holds, launches kernels of its own. Only real requests reach them."""
        findings = list(self.findings)
        length = min([self.tree.depth + 4, *(most - 1 for most in self.length_limits.values())])
        for sampling in _EVERY_KIND:
            try:
                self.verifier.check_sampling(sampling)
                requests = self.make_requests([[0]], max_new_tokens=length, sampling=sampling)
            except SpecloopError:  # no client's request of this kind will be taken either
                continue
            self.run(requests)
        self.findings = findings
        self._tell_drafter("forget_requests")
        if self.policy is not None:
            self.policy.attach(self.tree)

    def _prepare(self) -> None:
        if self._closed:
            raise SpecloopError("this engine is closed; build a new one")
        self._close_stream()
        if not self._unfinished:
            self.wake()
            self._attach(again=False)
            if self.drafter is not None and not self._warm:
                with self._as_startup():
                    self._tell_drafter("warm_up")
                self._warm = True

    def _attach(self, *, again: bool) -> None:
        """A part may have served another target since, as in an audit. Seeded, so that new layers repeat."""
        for role, part in (("verifier", self.verifier), ("drafter", self.drafter)):
            if part is not None and (again or part not in _attached or _attached[part]() is not self.target):
                with (
                    self._as_startup() if part is self.drafter else nullcontext(),
                    blamed_on(f"{role} {part.name}"),
                    seeded(0, self.target.device),
                    torch.inference_mode(False),
                ):
                    part.attach(self.target, self.tree)
                _attached[part] = weakref.ref(self.target)

    def _check(self, request: Request) -> None:
        self.verifier.check_sampling(request.sampling)
        request.require_within(self.length_limits)
        self._require_memory(request.limit * self.target.kv_bytes_per_token, f"the KV cache of {request.described}")

    def _require_memory(self, size: int, what: str) -> None:
        held = self._buffers.budget.reclaimable(self._buffers)
        require_memory(size, self.target.device, what, "lower max_new_tokens", held=held)

    def _add_all(self, requests: Sequence[Request]) -> list[int]:
        """All or none, in order of arrival, with buffers of just their size."""
        self._require_idle("generate, stream or run")
        self._prepare()
        indices = {}
        with ExitStack() as on_error:
            on_error.callback(self._abandon)
            for place in sorted(range(len(requests)), key=lambda place: requests[place].arrival or 0):
                indices[place] = self.add_request(requests[place])
            on_error.pop_all()
        self._all_known = bool(requests)
        return [indices[place] for place in range(len(requests))]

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

    # Before a step

    def _ready_scheduler(self) -> Scheduler:
        """A drafter sizes its buffers in `allocate`. So a request that outgrows them waits until none is in flight."""
        scheduler, buffers = self._scheduler, self._buffers
        if scheduler is not None and (scheduler.running or buffers.serve(self, 1, self._waiting[0].request.limit)):
            if self.drafter is not None and not buffers.have_drafter:
                raise SpecloopError(f"drafter {self.drafter.name} was taken by another engine during this call")
            return scheduler
        del scheduler
        self._retire_scheduler()
        stopwatch = self._stopwatch = self._stopwatch or Stopwatch(self.target.device)
        slots, length = self.batch_size, max(state.request.limit for state in self._waiting)
        if self._all_known and not self._reserved:
            slots = min(slots, len(self._waiting))
        else:
            length = self.max_length or max(_OPEN_LENGTH, 1 << (length - 1).bit_length())
        is_new = not buffers.serve(self, slots, min(length, self.target.context_limit))
        if is_new:
            with stopwatch.paused() if self.graphs else nullcontext():
                buffers.make(self, slots, length, stopwatch, in_advance=self._reserved)
        launcher = buffers.launcher
        assert launcher is not None
        launcher.stepper.stopwatch = stopwatch
        parts = {"drafter": self.drafter, "verifier": self.verifier}
        on_host = [f"The {role} {part.name}" for role, part in parts.items() if part is not None and part.on_host]
        if self.overlap:
            for name in on_host:
                self._note(Finding("part_on_host", f"{name} runs on the host, so steps did not overlap."))
        kv_budget = buffers.take_up()
        kv_tokens = self.max_kv_tokens or self._kv_tokens_in(kv_budget, launcher)
        if self._whole_pool and is_new:
            buffers.resize_pools(slots * length, kv_tokens)
        if self._reserved:
            if is_new and self.graphs:
                launcher.capture_all(self._shapes())
            kv_tokens = launcher.pool_tokens
        may_grow = self.max_kv_tokens is None and not self._reserved
        self._scheduler = Scheduler(
            launcher,
            self._waiting,
            Limits(self.batch_size, self.max_concurrency, kv_tokens, by_memory=may_grow, kv_budget=kv_budget),
            clock=self._clock(stopwatch),
            resize_pools=buffers.resize_pools,
            overlap=self.overlap and not on_host,
        )
        return self._scheduler

    def _shapes(self) -> list[TreeShape | None]:
        """What a step may draft."""
        if self.drafter is None:
            return [None]
        shapes: list[TreeShape | None] = [self.tree] if self.policy is None else self.policy.choices(self.tree)
        may_pass_limit = (self.drafter.context_limit or math.inf) < (self.max_length or math.inf)
        if None not in shapes and (self.max_concurrency is not None or may_pass_limit):
            shapes.append(None)
        return shapes

    def _kv_tokens_in(self, room: int, launcher: Launcher) -> int:
        stepper = launcher.stepper
        trees = len(stepper.sequences) * max(stepper.shape.nodes, stepper.margin)
        return max(room // max(launcher.token_bytes, 1) - trees, 0)

    def _clock(self, stopwatch: Stopwatch) -> Callable[[], float]:
        """The one by which requests arrive."""
        return stopwatch.now

    # After the last request

    def _retire_scheduler(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is not None:
            before = self._totals
            self._totals = before._replace(
                steps=before.steps + scheduler.steps,
                decode_tokens=before.decode_tokens + scheduler.decode_tokens,
                treatment=before.treatment.followed_by(scheduler.treatment(overlap=self.overlap)),
            )
            self._note(*scheduler.launcher.findings(self.overlap))

    def _finish(self) -> None:
        """The last request has ended. The guards run once the clock has stopped."""
        assert self._scheduler is not None
        stepper = self._scheduler.launcher.stepper
        self._become_idle()
        try:
            stepper.guard.check_when_idle()
        except SpecloopError:
            self._buffers.free()
            raise
        self._weights_guard.check_if_due(stepper.user_parts)

    def _become_idle(self) -> None:
        self._retire_scheduler()
        stopwatch, self._stopwatch, self._all_known = self._stopwatch, None, False
        if stopwatch is not None:
            self._totals = self._totals._replace(seconds=stopwatch.stop())
            self.startup_seconds["graphs"] += stopwatch.paused_seconds
        self._buffers.rest()
        if not self.graphs and not self._reserved:
            self._buffers.free()

    @torch.inference_mode()
    def _abandon(self) -> None:
        """After an error, when a step may be half done."""
        for state in self._unfinished.values():
            state.cancel()
        self._unfinished.clear()
        self._waiting.clear()
        started = self._stopwatch is not None
        try:
            if self._scheduler is not None:
                self._scheduler.release_finished()
        finally:
            self._become_idle()
            if started:
                self._buffers.free()

    def _release_then(self, hook: str) -> None:
        try:
            self.release_graphs()
        finally:
            if self.drafter is not None:
                forget_allocation(self.drafter)
            self._tell_drafter(hook)
            torch.cuda.empty_cache()  # nothing, where CUDA is not in use

    def _note(self, *findings: Finding) -> None:
        self.findings += [finding for finding in findings if finding not in self.findings]

    def _tell_drafter(self, hook: str) -> None:
        if self.drafter is not None:
            with blamed_on(f"drafter {self.drafter.name}"):
                getattr(self.drafter, hook)()

    @contextmanager
    def _as_startup(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.startup_seconds["drafter"] += time.perf_counter() - started


def _switch(name: str, value: object, on_gpu: bool) -> bool:
    if value != "auto" and not isinstance(value, bool):
        raise SpecloopError(f"engine.{name} must be auto, true or false; got {value!r}")
    return on_gpu if value == "auto" else bool(value)


def _as_part(part: Any, kind: type, wrap: Callable[[Any], Any]) -> Any:
    return wrap(part) if is_function(part) and not isinstance(part, kind | type) else part
