"""One request as the host sees it: what was asked, how far it has come, and what came back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from specloop.core.sampling import Sampling
from specloop.engine.detokenizer import AnswerText
from specloop.engine.results import RowResult
from specloop.errors import SpecloopError
from specloop.guided import CompiledGrammar, GrammarState, start_grammar
from specloop.target import Target


@dataclass(frozen=True, kw_only=True)
class Request:
    """A prompt that is checked and tokenised, with its settings. `Engine.make_requests` gives them."""

    id: str | int
    category: str
    prompt_ids: list[int]
    limit: int  # on prompt and output together
    sampling: Sampling
    stream: int
    arrival: float | None = None  # seconds into the call; None is whenever a slot is free
    trace: bool = False
    drew_seed: bool = False
    cache_salt: str | None = ""  # requests with the same salt share cached prefixes; None turns the cache off
    caches_answer: bool = True  # if not, only its prompt goes into the prefix cache
    teaches: bool = True  # whether an engine's learner may train on it
    cache_revision: int | None = None  # an earlier output's: a variant without a cache then repeats that output's hit
    compiled: CompiledGrammar | None = field(default=None, compare=False, repr=False)  # keeps its guide ready

    @property
    def described(self) -> str:
        """For error messages."""
        prompt = len(self.prompt_ids)
        return f"request {self.id}, with {prompt} prompt tokens and {self.limit - prompt} new ones,"

    def require_within(self, limits: Mapping[str, int]) -> None:
        """Refuse the request if its length exceeds one of `EngineConfig.length_limits`."""
        for key, most in limits.items():
            if self.limit > most:
                raise SpecloopError(f"{self.described} passes engine.{key}={most}; raise that, or lower max_new_tokens")


@dataclass(kw_only=True)
class Output:
    """One request's tokens, text, per-step counts and latency.

    The `*_per_step` lists have an entry for each verification step.

    token_ids          the new tokens, a final EOS included.
    emitted_per_step   the tokens that each step added. They sum to `len(token_ids) - 1`, since prefill gives the first.
    accepted_per_step  the draft tokens among the emitted tokens.
    proposed_per_step  draft tokens that the target scored.
    tried_per_step     the depths that were tested: those accepted, and one more if a draft token was rejected.
    accepted_past_stop  if the answer ended on a draft token, how many more the verifier accepted. None in a replay.
    cached_tokens      the prompt tokens that came from the prefix cache, and were not prefilled.
    cache_revision     the prefix cache's version at the look-up, so that the lossless check can repeat the same hit.
    error              why `finish_reason` is "error".
    trees              with `trace`, each step's `tokens`, `parents` and kept `path`; node 0 is the root.
    logged             the drafter's values from `Sequences.log`, by name and step; None where a step has no finite one.
    logprobs           with `Sampling.logprobs`, each new token's logprob, from the target's raw logits.
    top_logprobs       with `Sampling.logprobs`, each position's likeliest tokens, by id, best first.
    seed               the seed that was drawn for `Sampling(seed=None)`.
    prompt_logprobs    each prompt token's logprob, if the server scored the prompt. The first is None.
    prompt_top_logprobs  each prompt position's likeliest tokens, as in `top_logprobs`.

    `time_to_first_token` (TTFT) runs from the request's arrival: its `add_request`, its time under an arrival rate, or
    else when it got a slot. `time_per_token` (TPOT) is the mean over the later tokens. Both are in seconds, and None
    without such a token.
    """

    id: str | int
    category: str
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: Literal["stop", "length", "error", "cancelled"] = "length"
    emitted_per_step: list[int] = field(default_factory=list)
    accepted_per_step: list[int] = field(default_factory=list)
    proposed_per_step: list[int] = field(default_factory=list)
    tried_per_step: list[int] = field(default_factory=list)
    error: str | None = None
    trees: list[dict[str, list[int]]] | None = field(default=None, repr=False)
    time_to_first_token: float | None = field(default=None, compare=False)
    time_per_token: float | None = field(default=None, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    cache_revision: int | None = field(default=None, compare=False, repr=False)
    logged: dict[str, list[float | None]] = field(default_factory=dict, repr=False)
    logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    seed: int | None = field(default=None, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)
    accepted_past_stop: int | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The tokens and text that one step added to the request at `index`.

    A request's deltas add up to its output. `text` holds back an incomplete character, and anything that could begin a
    stop string. `output` is set in a request's last delta, unless the request was cancelled. `is_dead_end` says that
    the request failed because its grammar allows no next token.
    """

    index: int
    token_ids: list[int]
    text: str
    output: Output | None
    is_dead_end: bool = False


class RequestState:
    """An unfinished request, with what only the host can follow: its text, its stop strings and its grammar."""

    def __init__(
        self, index: int, request: Request, target: Target, eos_ids: tuple[int, ...], arrived: float | None
    ) -> None:
        self.output = Output(id=request.id, category=request.category, prompt_ids=request.prompt_ids)
        self._has_fp16_cache = target.kv_dtype == torch.float16 and target.dtype != torch.float16
        self.output.trees = [] if request.trace else None
        self.output.seed = request.sampling.seed if request.drew_seed else None
        if request.sampling.logprobs is not None:
            self.output.logprobs, self.output.top_logprobs = [], []
        self.index, self.request, self._target = index, request, target
        self._eos_ids = () if request.sampling.ignore_eos else eos_ids
        self.finished = False
        self.in_flight = 0  # its steps that are launched and not yet read
        self.grammar: GrammarState | None = None
        self._committed = 0  # the new tokens that the device has committed, in the steps that were read
        self._ended_on_device = False
        self._arrived, self._first_token_at = request.arrival if arrived is None else arrived, 0.0
        self._traced: list[tuple[RowResult, int]] = []
        self._sent, tokenizer = 0, target.tokenizer
        self._text = None if tokenizer is None else AnswerText(tokenizer, request.prompt_ids, request.sampling.stop)

    @property
    def length(self) -> int:
        return len(self.output.prompt_ids) + len(self.output.token_ids)

    @property
    def may_go_on(self) -> bool:
        """Each step in flight gives at least one token, so the length limit can be foreseen. An EOS cannot."""
        return not self.finished and self.length + self.in_flight < self.request.limit

    @property
    def is_level_with_device(self) -> bool:
        """Whether the device has committed just the output's tokens. It may run past a stop string or an abort."""
        may_be_ahead = self.in_flight > 0 and not self._ended_on_device
        return not may_be_ahead and self._committed == len(self.output.token_ids)

    @property
    def is_dead_end(self) -> bool:
        """Whether the request failed because its guide allows no next token."""
        return bool(self.output.error and self.grammar and self.grammar.error)

    def admit(self, now: float) -> None:
        self._arrived = now if self._arrived is None else self._arrived
        self.grammar = start_grammar(self._target, self.request.sampling)

    def record(self, result: RowResult, now: float) -> int:
        """Append one step's tokens, and return how many were kept. Tokens after a stop string are not counted."""
        self.in_flight -= 1
        self._committed += result.count
        self._ended_on_device = not result.active
        output = self.output
        before = len(output.token_ids)
        stopped, forbidden = False, None
        for token in result.emitted:
            if self.grammar:
                if not self.grammar.allows(token):
                    forbidden = token
                    break
                self.grammar = self.grammar.after(token)
            output.token_ids.append(token)
            if stopped := (self._text is not None and self._text.add(token)) or token in self._eos_ids:
                break
        emitted = len(output.token_ids) - before
        if before and emitted:  # prefill is no step
            output.emitted_per_step.append(emitted)
            output.accepted_per_step.append(min(result.accepted, emitted))
            output.tried_per_step.append(min(result.tried, emitted))
            output.proposed_per_step.append(result.proposed)
            if result.accepted >= emitted:
                output.accepted_past_stop = result.accepted - emitted
            if output.trees is not None:
                self._traced.append((result, emitted))
            output.time_per_token = (now - self._first_token_at) / (len(output.token_ids) - 1)
        elif emitted:
            self._first_token_at, output.time_to_first_token = now, now - (self._arrived or 0)
        if stopped:
            self.finished, output.finish_reason = True, "stop"
        elif not result.active or forbidden is not None:
            self.finished = True
            if self.length < self.request.limit:
                self.fail(self._failure(forbidden))
        return emitted

    def log(self, values: Mapping[str, float]) -> None:
        """Store the values that the drafter logged in the step that was just recorded."""
        logged = self.output.logged
        for name in (*logged, *values):
            column, value = logged.setdefault(name, []), values.get(name, math.nan)
            if (missing := len(self.output.emitted_per_step) - len(column)) > 0:
                column += [*[None] * (missing - 1), value if math.isfinite(value) else None]

    def add_logprobs(self, table: Sequence[list[float]]) -> None:
        """Store the logprobs of the tokens that were just recorded."""
        own, tops = self.output.logprobs, self.output.top_logprobs
        if own is not None and tops is not None:
            for chosen, *best in table[: len(self.output.token_ids) - len(own)]:
                own.append(chosen)
                ids = best[len(best) // 2 :][: self.request.sampling.logprobs]
                tops.append(dict(zip(map(int, ids), best, strict=False)))

    def fail(self, cause: str) -> None:
        self.finished, self.output.finish_reason, self.output.error = True, "error", cause

    def cancel(self) -> None:
        if not self.finished:
            self.finished, self.output.finish_reason = True, "cancelled"
        self.write_trees()
        self.delta()

    def delta(self) -> Delta:
        """The tokens and text since the last delta. For a finished request, it also sets the output's text."""
        output, text = self.output, ""
        token_ids, self._sent = output.token_ids[self._sent :], len(output.token_ids)
        if self._text is not None:
            text = self._text.take(final=self.finished)
            if self.finished:
                output.text, self._text = self._text.taken, None
        if not self.finished:
            return Delta(index=self.index, token_ids=token_ids, text=text, output=None)
        return Delta(index=self.index, token_ids=token_ids, text=text, output=output, is_dead_end=self.is_dead_end)

    def write_trees(self) -> None:
        """Add the traced trees to the output. This is not in `record`, so that a timed run can do it off the clock."""
        if self.output.trees is not None:
            self.output.trees += [result.tree(kept) for result, kept in self._traced]
            self._traced.clear()

    def _failure(self, forbidden: int | None) -> str:
        place = f"new token {len(self.output.token_ids)}"
        if self.grammar and self.grammar.error:
            return f"the grammar allows nothing as {place}: {self.grammar.error}"
        if forbidden is not None:
            return f"the verifier chose id {forbidden} as {place}, which the grammar forbids"
        cause = f"the logits for {place} hold NaN or +inf, or allow no token"
        if self._has_fp16_cache:
            return f"{cause}; if keys or values overflowed the float16 KV cache, set target.kv_dtype=bfloat16"
        return cause
