"""A target, a drafter, a tree shape and a verifier, put together."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from transformers import PreTrainedModel

import specloop_kernels
from specloop.core.sampling import Sampling
from specloop.core.seeding import seeded
from specloop.core.sequences import Sequences
from specloop.core.shapes import Chain, TreeShape
from specloop.core.user_code import blamed_on, is_function
from specloop.drafters import Drafter, FunctionDrafter
from specloop.drafters.function import ProposeFunction
from specloop.engine.graphs import CudaRecorder, Recorder
from specloop.engine.launcher import Launcher
from specloop.engine.lifecycle import Lifecycle
from specloop.engine.policies import Governor, Policy
from specloop.engine.prompts import Prompt, make_requests
from specloop.engine.request import Output, Request
from specloop.engine.scheduler import Scheduler
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch
from specloop.engine.stream import Stream
from specloop.engine.transcript import Transcript
from specloop.errors import SpecloopError, require_choice, require_instance, require_int
from specloop.target import Target
from specloop.verifiers import FunctionVerifier, Match, Verifier
from specloop.verifiers.function import VerifyFunction
from specloop_kernels import native


class Run(NamedTuple):
    outputs: list[Output]
    seconds: dict[str, float]  # by phase; they sum to the wall time
    steps: int  # of the whole batch
    decode_tokens: int = 0  # emitted by the steps that read no prompt


class Engine(Lifecycle):
    """Decodes speculatively. Without a drafter it decodes plainly, by the same code.

    drafter          a `Drafter`, or a function `(history, max_tokens) -> guess or guesses`.
    tree             the shape to draft; by default `Chain(depth=4)`.
    verifier         a `Verifier`, or a function `(tree, p, q, rng) -> (path, token)`. The default, `Match()`, gives
                     plain decoding's tokens.
    policy           a `Policy` that chooses, at each step, how much of `tree` to draft.
    batch_size       the most requests in flight. A finished request's slot is refilled at once.
    max_num_tokens   the token budget of a forward pass. Prompts are cut to fit what the trees leave of it.
    max_concurrency  with more requests than this in flight, nothing is drafted.
    backend          "auto" (Triton on a GPU, else C kernels and torch), "triton" (on a CPU, interpreted) or "torch".
    graphs           whether to replay each step as a CUDA graph; "auto" does on a GPU.
    overlap          whether to launch a step before the last one's result is read; "auto" does on a GPU.

    `notes` says what ran without a graph or overlap, and why. `startup_seconds` holds what no timing includes.
    """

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
        backend: str = "auto",
        graphs: bool | Literal["auto"] = "auto",
        overlap: bool | Literal["auto"] = "auto",
    ) -> None:
        require_instance("target", target, Target, "wrap a model as specloop.Target(model)")
        require_int("engine.batch_size", batch_size, 1)
        require_int("engine.max_num_tokens", max_num_tokens, 1)
        if max_concurrency is not None:
            require_int("engine.max_concurrency", max_concurrency, 0)
        require_choice("engine.backend", backend, ["auto", "triton", "torch"])
        if isinstance(drafter, PreTrainedModel | Target):
            raise SpecloopError("a model drafts through a DraftModel: pass drafter=specloop.DraftModel(model)")
        self.target, self.policy = target, policy
        super().__init__(_as_part(drafter, Drafter, FunctionDrafter))
        self.tree = Chain() if tree is None else tree
        self.verifier: Verifier = _as_part(Match() if verifier is None else verifier, Verifier, FunctionVerifier)
        require_instance("tree", self.tree, TreeShape, "use Chain(depth=...) or StaticTree(choices)")
        require_instance("verifier", self.verifier, Verifier, "use Match(), for example")
        if self.drafter is not None:
            require_instance("drafter", self.drafter, Drafter, "pass a function, or an instance such as NGram()")
        if policy is not None:
            require_instance("policy", policy, Policy, "use Adaptive(), for example")
            with blamed_on(f"policy {type(policy).__name__}"):
                policy.attach(self.tree)
        self.batch_size, self.max_num_tokens, self.max_concurrency = batch_size, max_num_tokens, max_concurrency
        try:
            self.backend = specloop_kernels.resolve_backend(backend, target.device)
        except (ImportError, RuntimeError, ValueError) as error:
            raise SpecloopError(f"engine.backend: {error}") from error
        self.requested_backend = backend  # for a copy of this engine: `backend` would lose the C kernels
        self._static = target.device.type != "cpu"
        self.graphs, self.overlap = _switch("graphs", graphs, self._static), _switch("overlap", overlap, self._static)
        if self.graphs and not self._static:
            raise SpecloopError("engine.graphs needs a CUDA device, and the target is on a CPU; use auto")
        self._recorder: Callable[[torch.device], Recorder] | None = CudaRecorder if self.graphs else None
        self.notes: list[str] = []
        with ExitStack() as on_error:
            on_error.callback(self._tell_drafter, "close")
            self._attach(again=True)
            on_error.pop_all()

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | Sequence[Sampling] | None = None,
        trace: bool = False,
    ) -> list[Output]:
        """One output for each prompt, in order.

        A prompt is a string (continued as it is), a chat (role/content messages, put through the chat template) or
        token ids. `sampling` is one setting for all, or one for each; the default is greedy. `trace` keeps the trees.
        """
        requests = [replace(request, trace=trace) for request in self._requests(prompts, max_new_tokens, sampling)]
        return self._run(requests).outputs if requests else []

    def stream(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | Sequence[Sampling] | None = None,
    ) -> Stream:
        """As `generate`, but yields each step's tokens. The engine's next call closes it."""
        requests = self._requests(prompts, max_new_tokens, sampling)
        self._make_ready(requests)
        transcripts = Transcript.of(requests, self.target)

        @torch.inference_mode()
        def steps() -> Generator[list[Transcript], None, None]:
            if requests:
                with self._scheduling(requests, Stopwatch(self.target.device)) as scheduler:
                    yield from scheduler.advance(transcripts)

        self._stream = Stream(transcripts, steps())
        return self._stream

    def warm_up(self) -> None:
        """Decode a few tokens now, so that the first real call finds its kernels compiled."""
        self.generate([[0]] * self.batch_size, max_new_tokens=self.tree.depth + 4)

    def _attach(self, *, again: bool) -> None:
        """A part may have served another target since, as in an audit. Seeded, so that new layers repeat."""
        for role, part in (("verifier", self.verifier), ("drafter", self.drafter)):
            if part is not None and (again or vars(part).get("_attached_to") is not self.target):
                with (
                    self._as_startup() if part is self.drafter else nullcontext(),
                    blamed_on(f"{role} {part.name}"),
                    seeded(0, self.target.device),
                    torch.inference_mode(False),
                ):
                    part.attach(self.target, self.tree)
                vars(part)["_attached_to"] = self.target

    def _make_ready(self, requests: Sequence[Request]) -> None:
        self._begin_call()
        self._attach(again=False)
        for request in requests:
            self.verifier.check_sampling(request.sampling)
        self._warm_drafter()

    def _requests(
        self, prompts: Sequence[Prompt], max_new_tokens: int, sampling: Sampling | Sequence[Sampling] | None
    ) -> list[Request]:
        return make_requests(self.target, prompts, max_new_tokens, sampling)

    @torch.inference_mode()
    def _run(self, requests: Sequence[Request]) -> Run:
        """Decode, and time all of it but the start-up."""
        self._make_ready(requests)
        stopwatch = Stopwatch(self.target.device)
        with self._scheduling(requests, stopwatch) as scheduler:
            outputs = scheduler.run(requests)
        return Run(outputs, stopwatch.stop(), scheduler.steps, scheduler.decode_tokens)

    @contextmanager
    def _scheduling(self, requests: Sequence[Request], stopwatch: Stopwatch) -> Iterator[Scheduler]:
        launcher = self._launcher(requests, stopwatch)
        governor = Governor(self.tree, self.policy, self.max_concurrency, self.batch_size, self.max_num_tokens)
        parts = {"drafter": self.drafter, "verifier": self.verifier}
        on_host = [f"The {role} {part.name}" for role, part in parts.items() if part and part.on_host]
        notes = [f"{part} runs on the host, so steps did not overlap." for part in on_host if self.overlap]
        if (self.overlap or self.graphs) and any(request.sampling.guide for request in requests):
            notes.append("A grammar runs on the host, so its steps did not overlap, and a graph held the target alone.")
        overlap = self.overlap and not on_host
        try:
            yield Scheduler(launcher, max_num_tokens=self.max_num_tokens, governor=governor, overlap=overlap)
        except (Exception, KeyboardInterrupt):
            self._workspace.release()  # a step may be half done
            raise
        finally:
            self.startup_seconds["graphs"] += stopwatch.paused_seconds
            self.notes += [note for note in (*notes, *launcher.notes()) if note not in self.notes]

    def _launcher(self, requests: Sequence[Request], stopwatch: Stopwatch) -> Launcher:
        def new_stepper(slots: int, length: int) -> Stepper:
            sequences = self._new_sequences(slots, min(length, self.target.context_limit))
            return Stepper(self.target, self.drafter, self.tree, self.verifier, sequences, stopwatch)

        size = min(self.batch_size, len(requests)), max(request.limit for request in requests)
        if self._recorder is None:
            return Launcher(new_stepper(*size))
        recorder, parts = partial(self._recorder, self.target.device), (self.drafter, self.tree, self.verifier)
        return self._workspace.launcher(new_stepper, recorder, *size, stopwatch, parts)

    def _new_sequences(self, slots: int, max_length: int) -> Sequences:
        in_c = self.requested_backend == "auto" and not self._static and native.available()
        return Sequences(
            slots=slots,
            max_length=max_length,
            eos_ids=self.target.eos_ids,
            device=self.target.device,
            backend=self.backend,
            static=self._static,
            kernels="native" if in_c else self.backend,
        )


def _switch(name: str, value: object, on_gpu: bool) -> bool:
    if value != "auto" and not isinstance(value, bool):
        raise SpecloopError(f"engine.{name} must be auto, true or false; got {value!r}")
    return on_gpu if value == "auto" else bool(value)


def _as_part(part: Any, kind: type, wrap: Callable[[Any], Any]) -> Any:
    return wrap(part) if is_function(part) and not isinstance(part, kind | type) else part
