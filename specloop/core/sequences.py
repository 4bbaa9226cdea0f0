"""The committed text of every request in flight."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from specloop.core.masks import upload
from specloop.core.memory import require_memory
from specloop.core.sampling import MOST_LOGPROBS, Sampling
from specloop.core.traits import Traits
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop_kernels import SamplingParams, apply_penalties, truncation_threshold
from specloop_kernels.bookkeeping.text import commit_tokens, step_bounds

if TYPE_CHECKING:
    from specloop.target import ModelState, StatePool

_NO_TOKEN = -2  # -1 is a verdict's padding


class Penalties(NamedTuple):
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor


class Sequences:
    """The batch's state on the device, with one row per request. Drafters, verifiers and policies only read it.

    tokens          [B, C] int64: prompt and output so far; entries past `lengths` mean nothing.
    lengths         [B] int64, the root included.
    prompt_lengths  [B] int64.
    limits          [B] int64: the most tokens of each request, prompt included.
    max_length      the highest limit that these buffers can hold.
    active          [B] bool: the rows that are decoding. Every other row is idle.
    steps           [B] int64: the verdicts committed for the request so far.
    static          true on a GPU: shapes may not depend on values, and no value may be read on the host.
    params          each row's sampling settings and noise stream, as the kernels take them.
    backend         the engine's backend, to pass to the kernels' ops: "triton", "native" or "torch".
    target_state    the target's own state, by layer: `target_state[3].read(rows, length)` gives layer 3's KV.
    pools           the target's and the drafter's state pools, in which each admitted request gets its room.
    first_row       the slot of row 0, where these are only some of the rows.
    vocab_size      the target's.
    tree            the trees that the target last scored, for `observe`. After a step without a draft, the roots alone.
    """

    def __init__(
        self,
        *,
        slots: int,
        max_length: int,
        vocab_size: int,
        eos_ids: Sequence[int],
        device: torch.device,
        backend: str,
        static: bool,
        new_state: Callable[["Sequences"], "ModelState"],
    ) -> None:
        def column(value: float, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.full((slots,), value, dtype=dtype, device=device)

        def setting(value: float, dtype: torch.dtype = torch.int64) -> Tensor:
            """Where its values may not be read, a version counter shows a write. An inference tensor has none."""
            with torch.inference_mode(False) if static else nullcontext():
                return column(value, dtype)

        what = f"the text of {slots} requests of {max_length} tokens"
        remedy = "lower engine.batch_size or max_new_tokens"
        require_memory(slots * max_length * 8, device, what, remedy)
        self.max_length, self.first_row = max_length, 0
        self.vocab_size = vocab_size
        self.backend = backend
        self.static = static
        self.logged: dict[str, Tensor] = {}
        self.longest = 1  # the host's upper bound on `lengths`
        self.sampling: dict[int, Sampling] = {}
        self.traits = self._used_traits = Traits()
        # The margin lets a whole padded verdict be written at any length.
        self.tokens = torch.full((slots, max_length + MAX_NODES), EMPTY, device=device)
        self.lengths, self.prompt_lengths, self.limits, self.steps = column(1), setting(1), setting(1), column(0)
        self.active = column(False, torch.bool)
        self.params = SamplingParams(
            temperature=setting(0, torch.float64),
            top_k=setting(0),
            top_p=setting(1, torch.float64),
            min_p=setting(0, torch.float64),
            stream=setting(0),
        )
        self.penalties = Penalties(*(setting(value, torch.float64) for value in (1, 0, 0)))
        self._eos_ids = torch.tensor(eos_ids, dtype=torch.int64, device=device)
        self._device_eos_ids = self._eos_ids.clone()  # those at which the device itself ends a request
        self._ignores_eos = False
        self.tree = DraftTree.from_roots(column(EMPTY))
        self.target_state = new_state(self)
        self.pools: list[StatePool] = list(self.target_state.pools)

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def first(self, rows: int) -> Self:
        """A view of the first `rows` rows."""
        return self.of_rows(0, rows)

    def of_rows(self, start: int, stop: int) -> Self:
        """A view of these rows. Its `traits` are still those of the whole batch."""
        if start == 0 and stop >= len(self):
            return self
        view, rows = copy.copy(self), slice(start, stop)
        for name in ("tokens", "lengths", "prompt_lengths", "limits", "steps", "active"):
            setattr(view, name, getattr(self, name)[rows])
        view.params = SamplingParams(*(field[rows] for field in self.params))
        view.penalties = Penalties(*(field[rows] for field in self.penalties))
        if start:
            view.first_row = self.first_row + start
            view.sampling = {row - start: sampling for row, sampling in self.sampling.items()}
        return view

    @property
    def settings(self) -> dict[str, Tensor]:
        """For the engine: the columns that stay as they were admitted, by name."""
        lengths = {"limits": self.limits, "prompt_lengths": self.prompt_lengths}
        return self.params._asdict() | self.penalties._asdict() | lengths

    @property
    def used_traits(self) -> Traits:
        """The kinds of sampling that the requests in flight use."""
        return self._used_traits

    def assume(self, traits: Traits) -> None:
        """For the engine: run the ops of these traits, which cover those in use, until the batch next changes."""
        self.traits = traits

    def add_pool(self, pool: "StatePool") -> None:
        """Register a drafter's state pool, so that each admitted request gets room in it. Call it from `allocate`."""
        self.pools.append(pool)

    def remove_pool(self, pool: "StatePool") -> None:
        """For the engine: undo `add_pool`, and free the pool's memory."""
        self.pools.remove(pool)
        for row in self.sampling:
            pool.close(row)
        pool.resize(0)

    def bound_lengths(self, longest: int) -> None:
        """For the engine: no row is longer than this in the next step."""
        self.longest = min(longest, self.max_length)

    def begin_scoring(self, tree: DraftTree) -> None:
        """For the engine: the target is about to score these trees."""
        self.tree = tree

    @property
    def most_logprobs(self) -> int | None:
        """How many `top_logprobs` to find, or None if no request wants logprobs.

        One CUDA graph serves every count.
        """
        if not self.traits.logprobs:
            return None
        return MOST_LOGPROBS if self.static else max(each.logprobs or 0 for each in self.sampling.values())

    @property
    def roots(self) -> Tensor:
        """[B]: each row's last committed token, or -1 for an idle row."""
        return self.bounds()[0]

    def bounds(self, depth: int = 0, context_limit: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's root, the root's position, and its room for draft tokens, at most `depth`. All are [B]."""
        state = self.tokens, self.lengths, self.limits, self.active
        return step_bounds(*state, depth=depth, context_limit=context_limit, backend=self.backend)

    @property
    def any_sampled(self) -> bool:
        """Whether any request may have a temperature above 0."""
        return self.traits.sampled

    @property
    def any_truncated(self) -> bool:
        """Whether any request may sample with top-k, top-p or min-p."""
        return self.traits.truncated

    def log(self, name: str, values: Tensor) -> None:
        """Append one value per row, [B], to `Output.logged[name]`. Call it from `propose` or `observe`."""
        if not isinstance(values, Tensor) or values.shape != self.lengths.shape:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise SpecloopError(f"the log {name!r} takes a tensor of [{len(self)}], a value for each row; got {found}")
        self.logged[str(name)] = values.detach().to(self.lengths.device, torch.float64, copy=True)

    def history(self, row: int) -> list[int]:
        """One row's prompt and output so far.

        It waits for the device, so it is for drafters that are `on_host`.
        """
        return self.tokens[row, : int(self.lengths[row])].tolist()

    def admit(
        self,
        rows: Sequence[int],
        prompts: Sequence[Sequence[int]],
        *,
        limits: Sequence[int],
        samplings: Sequence[Sampling],
        streams: Sequence[int],
    ) -> None:
        """For the engine: put requests in free rows, which stay idle until their prefill ends."""
        lengths = [len(prompt) for prompt in prompts]
        starts = [row * self.tokens.shape[1] for row in rows]
        cells = [cell for start, length in zip(starts, lengths, strict=True) for cell in range(start, start + length)]
        text = [token for prompt in prompts for token in prompt]
        self.tokens.view(-1).index_copy_(0, *self._upload([cells, text]))
        # One upload for each type, since each costs the host more than the copy that follows it.
        top_ks = [each.top_k for each in samplings]
        index, *integers = self._upload([list(rows), lengths, lengths, list(limits), list(streams), top_ks])
        buffers = self.lengths, self.prompt_lengths, self.limits, self.params.stream, self.params.top_k
        for buffer, values in zip(buffers, integers, strict=True):
            buffer.index_copy_(0, index, values)
        settings = {name: buffer for name, buffer in self.settings.items() if buffer.is_floating_point()}
        floats = self._upload([[getattr(each, name) for each in samplings] for name in settings], torch.float64)
        for buffer, values in zip(settings.values(), floats, strict=True):
            buffer.index_copy_(0, index, values)
        self.steps.index_fill_(0, index, 0)
        self.sampling.update(zip(rows, samplings, strict=True))
        self._follow_samplings()
        for pool in self.pools:
            for row, limit in zip(rows, limits, strict=True):
                pool.open(row, limit)

    def release(self, rows: Sequence[int]) -> None:
        """For the engine: free these rows, and their room in every pool."""
        index = self._upload(rows)
        self.active.index_fill_(0, index, False)
        self.lengths.index_fill_(0, index, 1)
        for row in rows:
            del self.sampling[row]
            for pool in self.pools:
                pool.close(row)
        self._follow_samplings()

    def _upload(self, values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(torch.tensor(values, dtype=dtype), self.tokens.device)

    def _follow_samplings(self) -> None:
        self.traits = self._used_traits = Traits.of(self.sampling.values())
        # While any request ignores EOS, the host ends the others at theirs, as it does at a stop string.
        ignores_eos = any(each.ignore_eos for each in self.sampling.values())
        if ignores_eos and not self._ignores_eos:
            self._device_eos_ids.fill_(_NO_TOKEN)
        elif self._ignores_eos and not ignores_eos:
            self._device_eos_ids.copy_(self._eos_ids)
        self._ignores_eos = ignores_eos

    def penalise(self, logits: Tensor, tree: DraftTree) -> Tensor:
        """Apply each request's penalties to logits [B, N, V].

        A node counts only the draft tokens on its own path.
        """
        if not self.traits.penalised:
            return logits
        text = (self.tokens[:, : self.max_length if self.static else self.longest], self.lengths, self.prompt_lengths)
        return apply_penalties(logits, *text, tree.tokens, tree.parents, *self.penalties, backend=self.backend)

    def thresholds(self, logits: Tensor, params: SamplingParams | None = None) -> Tensor | None:
        """The lowest logit that top-k, top-p and min-p keep at each node.

        Logits [B, n, V] give [B, n]. It is None if no request uses those filters.

        `params` is for logits that hold only some of the rows.
        """
        if not self.any_truncated:
            return None
        return truncation_threshold(
            logits,
            self.params if params is None else params,
            use_top_k=self.traits.top_k,
            use_top_p=self.traits.top_p,
            backend=self.backend,
        )

    def commit(self, verdict: Verdict) -> Verdict:
        """Append the emitted tokens up to an EOS, the length limit or a failure. Only the engine calls this.

        It returns the verdict, cut to the tokens that were kept.
        """
        state = self.tokens, self.lengths, self.limits, self.steps, self.active
        return Verdict(*commit_tokens(*state, self._device_eos_ids, *verdict, backend=self.backend))
