"""What a run was given: two runs' speeds can be compared only if they were given the same."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Treatment:
    """The concurrency, memory and CUDA graphs that a run got.

    peak_concurrency   the most requests that ran at once.
    launches           every step that was launched, those of prefill alone included.
    eager_launches     the steps whose target pass ran outside a CUDA graph. On a CPU, that is every step.
    graphs, overlap    what the engine was set to.
    kv_budget          the bytes that the engine's KV pools could take.
    kv_tokens          the tokens that there was room for: what the budget holds, or `max_kv_tokens`.
    waited_for_memory  whether a request that had a free slot waited for room in the KV pool.
    capture_failure    why a CUDA graph could not be captured, after which its steps ran eagerly.
    """

    peak_concurrency: int = 0
    launches: int = 0
    eager_launches: int = 0
    graphs: bool = False
    overlap: bool = False
    kv_budget: int = 0
    kv_tokens: int = 0
    waited_for_memory: bool = False
    capture_failure: str | None = None

    def followed_by(self, later: "Treatment") -> "Treatment":
        """One record for two stretches of the same engine's work."""
        return replace(
            later,
            peak_concurrency=max(self.peak_concurrency, later.peak_concurrency),
            launches=self.launches + later.launches,
            eager_launches=self.eager_launches + later.eager_launches,
            waited_for_memory=self.waited_for_memory or later.waited_for_memory,
            capture_failure=self.capture_failure or later.capture_failure,
        )
