"""What an audit found."""

from dataclasses import dataclass

from specloop.audit.statistics import POWER


@dataclass(frozen=True, kw_only=True)
class AuditReport:
    """True if the run was lossless, so `assert audit_verifier(...)` is a test. `print` gives the whole report.

    lossless           whether `p_value` is at least `alpha`.
    p_value            the chance that a lossless rule strays this far; 0 if any sample is impossible.
    impossible         samples that the target cannot produce.
    total_variation    between the samples and the exact law of whole sequences.
    sampling_floor     the mean of that for a perfect sampler.
    detectable_bias    the total variation, with rare sequences pooled, that this run flags 95% of the time.
    most_distorted     the sequence whose count, `observed`, is the least likely beside `expected`.
    acceptance_length  tokens emitted by a request's first step, on average; `acceptance_error` is its standard error.
    chain_optimum      the most that any lossless rule could average there, given only each draft's first branch.
    tried              draft tokens that were accepted, or were the first refused in their step.
    notes              what this run did not cover.
    """

    setting: str
    samples: int
    length: int
    alpha: float
    lossless: bool
    p_value: float
    impossible: int
    total_variation: float
    sampling_floor: float
    detectable_bias: float
    most_distorted: tuple[int, ...]
    observed: int
    expected: float
    acceptance_length: float
    acceptance_error: float
    chain_optimum: float
    tried: int
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        return "lossless" if self.lossless else "biased"

    def __bool__(self) -> bool:
        return self.lossless

    def __str__(self) -> str:
        cause = f"{self.impossible:,} sequences were impossible" if self.impossible else f"fails below {self.alpha:g}"
        rows = [
            ("run", f"{self.samples:,} sequences of {self.length} tokens, {self.tried:,} draft tokens tried"),
            ("p-value", f"{self.p_value:.2g} ({cause})"),
            ("total variation", f"{self.total_variation:.4f} (sampling alone gives {self.sampling_floor:.4f})"),
            ("detectable bias", f"{self.detectable_bias:.4f} in total variation, with {POWER:.0%} power"),
            ("most distorted", f"{list(self.most_distorted)}: seen {self.observed:,}, expected {self.expected:,.1f}"),
            ("acceptance length", f"{self.acceptance_length:.3f} +/- {self.acceptance_error:.3f} (standard error)"),
            ("chain optimum", f"{self.chain_optimum:.3f}"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join([f"{self.verdict}: {self.setting}", *(f"  {label:<19}{text}" for label, text in rows)])
