"""A target, a drafter, a tree shape and a verifier, put together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

import specloop_kernels
from specloop.core.sampling import Sampling, Streams
from specloop.core.seeding import seeded
from specloop.core.sequences import Sequences
from specloop.core.shapes import Chain, TreeShape
from specloop.core.user_code import blamed_on
from specloop.drafters import Drafter, FunctionDrafter
from specloop.drafters.function import ProposeFunction
from specloop.engine.prompts import Prompt, make_request
from specloop.engine.request import Output, Request
from specloop.engine.scheduler import Scheduler
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch
from specloop.errors import SpecloopError, require_choice, require_int
from specloop.target import Target
from specloop.verifiers import FunctionVerifier, Match, Verifier
from specloop.verifiers.function import VerifyFunction


class Run(NamedTuple):
    outputs: list[Output]
    seconds: dict[str, float]  # by phase; they sum to the wall time
    steps: int  # of the whole batch


class Engine:
    """Decodes speculatively. Without a drafter it decodes plainly, by the same code.

    drafter         a `Drafter`, or a function `(history, max_tokens) -> guess or guesses`.
    tree            the shape to draft; by default `Chain(depth=4)`.
    verifier        a `Verifier`, or a function `(tree, p, q, rng) -> (path, token)`. The default, `Match()`, gives
                    plain decoding's tokens.
    batch_size      the most requests in flight. A finished request's slot is refilled at once.
    max_num_tokens  the most prompt tokens in one forward pass.
    backend         "auto" (Triton on a GPU, else torch), "triton" (on a CPU, its interpreter) or "torch".
    """

    def __init__(
        self,
        target: Target,
        *,
        drafter: Drafter | ProposeFunction | None = None,
        tree: TreeShape | None = None,
        verifier: Verifier | VerifyFunction | None = None,
        batch_size: int = 1,
        max_num_tokens: int = 1024,
        backend: str = "auto",
    ) -> None:
        _require_instance("target", target, Target, "wrap a model as specloop.Target(model)")
        require_int("engine.batch_size", batch_size, 1)
        require_int("engine.max_num_tokens", max_num_tokens, 1)
        require_choice("engine.backend", backend, ["auto", "triton", "torch"])
        if isinstance(drafter, PreTrainedModel | Target):
            raise SpecloopError("a model drafts through a DraftModel: pass drafter=specloop.DraftModel(model)")
        self.target = target
        self.drafter: Drafter | None = _as_part(drafter, Drafter, FunctionDrafter)
        self.tree = Chain() if tree is None else tree
        self.verifier: Verifier = _as_part(Match() if verifier is None else verifier, Verifier, FunctionVerifier)
        _require_instance("tree", self.tree, TreeShape, "use Chain(depth=...) or StaticTree(choices)")
        _require_instance("verifier", self.verifier, Verifier, "use Match(), for example")
        self.batch_size, self.max_num_tokens = batch_size, max_num_tokens
        try:
            self.backend = specloop_kernels.resolve_backend(backend, target.device)
        except (ImportError, RuntimeError, ValueError) as error:
            raise SpecloopError(f"engine.backend: {error}") from error
        self._static = target.device.type != "cpu"
        if self.drafter is not None:
            _require_instance("drafter", self.drafter, Drafter, "pass a function, or an instance such as NGram()")
        self._attach(again=True)

    def _attach(self, *, again: bool) -> None:
        """A part may have served another target since, as in an audit. Seeded, so that new layers repeat."""
        for role, part in (("verifier", self.verifier), ("drafter", self.drafter)):
            if part is not None and (again or vars(part).get("_attached_to") is not self.target):
                with blamed_on(f"{role} {part.name}"), seeded(0, self.target.device), torch.inference_mode(False):
                    part.attach(self.target, self.tree)
                vars(part)["_attached_to"] = self.target

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | Sequence[Sampling] | None = None,
    ) -> list[Output]:
        """One output for each prompt, in order.

        A prompt is a string (continued as it is), a chat (role/content messages, put through the chat template) or
        token ids. `sampling` is one setting for all, or one for each; the default is greedy.
        """
        requests = self._requests(prompts, max_new_tokens, sampling)
        return self._run(requests).outputs if requests else []

    def _requests(
        self, prompts: Sequence[Prompt], max_new_tokens: int, sampling: Sampling | Sequence[Sampling] | None
    ) -> list[Request]:
        if isinstance(prompts, str | Mapping):
            raise SpecloopError("prompts must be a list; for a single prompt, pass [prompt]")
        require_int("max_new_tokens", max_new_tokens, 1)
        prompts = list(prompts)
        settings = sampling if isinstance(sampling, Sequence) else [sampling or Sampling()] * len(prompts)
        if len(settings) != len(prompts):
            raise SpecloopError(f"sampling has {len(settings)} entries for {len(prompts)} prompts")
        streams, requests = Streams(), []
        for index, (prompt, setting) in enumerate(zip(prompts, settings, strict=True)):
            _require_instance("sampling", setting, Sampling, "use Sampling(temperature=...)")
            requests.append(
                make_request(
                    self.target,
                    prompt,
                    source=f"prompt {index}",
                    id=index,
                    max_new_tokens=max_new_tokens,
                    sampling=setting,
                    streams=streams,
                )
            )
        return requests

    @torch.inference_mode()
    def _run(self, requests: Sequence[Request]) -> Run:
        """Decode with buffers sized for these requests alone, and time all of it."""
        self._attach(again=False)
        for request in requests:
            self.verifier.check_sampling(request.sampling)
        stopwatch = Stopwatch(self.target.device)
        sequences = self._sequences_for(requests)
        stepper = Stepper(self.target, self.drafter, self.tree, self.verifier, sequences, stopwatch)
        scheduler = Scheduler(stepper, max_num_tokens=self.max_num_tokens)
        outputs = scheduler.run(requests)
        return Run(outputs, stopwatch.stop(), scheduler.steps)

    def _sequences_for(self, requests: Sequence[Request]) -> Sequences:
        return Sequences(
            slots=min(self.batch_size, len(requests)),
            max_length=max(request.limit for request in requests),
            eos_ids=self.target.eos_ids,
            device=self.target.device,
            backend=self.backend,
            static=self._static,
        )


def _as_part(part: Any, kind: type, wrap: Callable[[Any], Any]) -> Any:
    return wrap(part) if callable(part) and not isinstance(part, kind | type) else part


def _require_instance(name: str, value: object, kind: type, advice: str) -> None:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise SpecloopError(f"{name} must be a {kind.__name__}, got {found}; {advice}")
