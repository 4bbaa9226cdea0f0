"""The hooks that keep a drafter's cache level with the text."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from specloop.compat.torch import version_of
from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.verdict import Verdict
from specloop.drafters.base import TrainableDrafter, overrides_prompt_hooks
from specloop.drafters.caching.backlog import BACKLOG_STEPS
from specloop.drafters.caching.cache import DrafterCache
from specloop.drafters.caching.new_tokens import NewTokens
from specloop.errors import SpecloopError
from specloop.target import KVCache, TargetOutput


class CachingDrafter(TrainableDrafter):
    """A drafter with its own KV cache. Set `cache` in `allocate`, and define `read`, `propose` and `loss`.

    The class handles prefill, packed prefill, the prefix cache, and the steps that a policy skips.
    """

    cache: DrafterCache
    backlog: int | None = BACKLOG_STEPS
    observes_packed, reads_logits = True, False
    _allocated: tuple[str, ...] = ("cache",)
    _mode_changes = 0

    @abstractmethod
    def read(self, new: NewTokens) -> object:
        """Run the head over committed text, to cache that text's keys and values.

        If the drafter keeps any other state, override `prompt_pools` to return no pools.
        """

    def start_request(self, sequences: Sequences, row: int) -> None:
        self._made_cache().start(row)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        for new in self.cache.prompt(sequences, rows, span, features, self.context_limit):
            self.read(new)

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        for new in self.cache.packed(prompts, features, self.context_limit):
            self.read(new)

    def prompt_pools(self) -> Sequence[KVCache]:
        return () if overrides_prompt_hooks(self, CachingDrafter) else self._made_cache().prompt_pools()

    def skip_prompt(self, sequences: Sequences, row: int, length: int, features: Tensor | None) -> None:
        self.cache.start(row, length, features)

    def catch_up(self, sequences: Sequences, missed: int) -> None:
        for new in self.cache.missed(sequences, self._within_limit(sequences), missed):
            self.read(new)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        self.cache.commit(sequences, output.features, verdict)

    def train(self, mode: bool = True) -> Self:
        self._mode_changes += 1  # a fused optimiser changes weights without a new version
        return super().train(mode)

    def weights_revision(self) -> object:
        """Changes with the weights, so that the prefix cache drops the keys and values of earlier weights."""
        return self._mode_changes, [(id(weight), version_of(weight)) for weight in self.parameters()]

    def _made_cache(self) -> DrafterCache:
        if not isinstance(getattr(self, "cache", None), DrafterCache):
            raise SpecloopError(f"drafter {self.name} must set self.cache to a specloop.DrafterCache in `allocate`")
        return self.cache
