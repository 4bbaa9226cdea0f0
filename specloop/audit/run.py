"""Decode one prompt many times, and compare the outputs with the exact distribution."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specloop.audit.exact import (
    LONG_TAIL,
    PROMPT,
    VOCAB_SIZE,
    Table,
    chain_optimum,
    draft_model,
    letter_tokenizer,
    next_token_tables,
    sequence_probabilities,
    target_model,
)
from specloop.audit.long_tail import long_tail_p_value
from specloop.audit.statistics import POWER, SequenceTest
from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.core.shapes import Chain, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter, DraftModel, TrainableDrafter
from specloop.drafters.function import ProposeFunction
from specloop.drafters.merged import Merged
from specloop.engine import Engine, Output, Policy
from specloop.engine.user_parts import runs_user_code
from specloop.errors import SpecloopError, require_int, require_number
from specloop.reporting.fitted import wrapped
from specloop.target import Target
from specloop.verifiers import FunctionVerifier, Verifier
from specloop.verifiers.function import VerifyFunction, draft_probabilities
from specloop.verifiers.rejection import most_siblings

# A rule that ignores either setting is caught, and top-p puts zeros in both p and q.
DEFAULT_SAMPLING = Sampling(temperature=0.8, top_p=0.9)
DEFAULT_SAMPLES = 30_000
DEFAULT_LENGTH = 6

_LABEL_WIDTH = 21
_MAX_LENGTH = 9
_MIN_SAMPLES = 100
_NODES_PER_PASS = 16_384

_TAIL_SHARE = 0.1  # of alpha, for the long-tailed test
_SAMPLES_PER_TAIL_SAMPLE = 20  # every token counts there, and costs more
_MIN_TAIL_SAMPLES = 50
_TAIL_NODES_PER_PASS = 4096


@dataclass(frozen=True, kw_only=True)
class AuditReport:
    """The result of an audit. It is true if no bias was found, so `assert audit_verifier(...)` is a test.

    `print` gives the whole report.

    lossless           whether `p_value` is at least `alpha`.
    p_value            the chance that a lossless rule strays this far in either test; 0 if any sample is impossible.
    sequence_p_value   that of whole sequences over four tokens alone, which the figures below describe.
    tail_p_value       that of the `tail_tokens` drawn from a long-tailed vocabulary; None at temperature 0.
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
    sequence_p_value: float | None = None
    tail_p_value: float | None = None
    tail_tokens: int = 0

    @property
    def verdict(self) -> str:
        """The word "lossless" or "biased"."""
        return "lossless" if self.lossless else "biased"

    def __bool__(self) -> bool:
        return self.lossless

    def __str__(self) -> str:
        cause = f"{self.impossible:,} sequences were impossible" if self.impossible else f"fails below {self.alpha:g}"
        rows = [
            ("run", f"{self.samples:,} sequences of {self.length} tokens, {self.tried:,} draft tokens tried"),
            ("p-value", f"{self.p_value:.2g} ({cause})"),
            *self._long_tail_row(),
            ("total variation", f"{self.total_variation:.4f} (sampling alone gives {self.sampling_floor:.4f})"),
            ("detectable bias", f"{self.detectable_bias:.4f} in total variation, with {POWER:.0%} power"),
            ("most distorted", f"{list(self.most_distorted)}: seen {self.observed:,}, expected {self.expected:,.1f}"),
            ("acceptance length", f"{self.acceptance_length:.3f} +/- {self.acceptance_error:.3f} (standard error)"),
            ("chain optimum", f"{self.chain_optimum:.3f}"),
            *(("note", note) for note in self.notes),
        ]
        lines = wrapped(f"{self.verdict}: {self.setting}")
        for label, text in rows:
            lines += wrapped(f"  {label}".ljust(_LABEL_WIDTH) + text, indent=" " * _LABEL_WIDTH)
        return "\n".join(lines)

    def _long_tail_row(self) -> Iterator[tuple[str, str]]:
        if self.tail_p_value is not None:
            drawn = f"{self.tail_tokens:,} tokens of a vocabulary of {LONG_TAIL}"
            yield "long tail", f"p-value {self.tail_p_value:.2g}, from {drawn}"


def audit_verifier(
    verifier: Verifier | VerifyFunction,
    *,
    drafter: Drafter | ProposeFunction | None = None,
    tree: TreeShape | None = None,
    policy: Policy | None = None,
    sampling: Sampling = DEFAULT_SAMPLING,
    samples: int = DEFAULT_SAMPLES,
    length: int | None = None,
    alpha: float = 1e-4,
    backend: str = "auto",
    device: str = "cpu",
) -> AuditReport:
    """Test whether a verifier keeps the target's distribution, by running the engine on a tiny target.

    That target has four tokens. A second, shorter run has 800, for the faults that four tokens cannot show.

    verifier, drafter, tree, policy and backend are as for `Engine`, but the default drafter is its own draft model.
    samples  outputs to draw. Four times as many halve the detectable bias.
    length   tokens in each, at most 9. By default 6, or as many as the tree's full depth needs.
    alpha    the level of the test: about how often a lossless rule is called biased.

    A run that proves nothing, because a request failed or no draft token was tried, raises `SpecloopError`.
    """
    require_int("audit.samples", samples, _MIN_SAMPLES)
    require_number("audit.alpha", alpha, 1e-12, 0.5, "between 1e-12 and 0.5")
    if length is not None and (type(length) is not int or not 3 <= length <= _MAX_LENGTH):
        raise SpecloopError(f"audit.length must be an integer from 3 to {_MAX_LENGTH}, got {length!r}")
    if not isinstance(sampling, Sampling):
        raise SpecloopError(f"an audit's sampling must be one Sampling, got {type(sampling).__name__}")

    # Decoding every sample to text takes time, so the target has a tokenizer only where a draft model may need it.
    tokenizer = letter_tokenizer() if _holds_draft_model(drafter) else None
    engine = Engine(
        Target(target_model(device=device), tokenizer=tokenizer),
        drafter=DraftModel(draft_model(device=device)) if drafter is None else drafter,
        tree=tree,
        verifier=verifier,
        policy=policy,
        max_num_tokens=_NODES_PER_PASS,
        backend=backend,
        prefix_cache=False,
    )
    # Prefill gives the first token, and a step ends with the bonus token.
    length = length or min(max(DEFAULT_LENGTH, engine.tree.depth + 2), _MAX_LENGTH)
    rule = engine.verifier
    recorder = _DraftRecorder(rule, depth=length - 2)
    engine = engine.variant(verifier=recorder)
    outputs = _decode(engine, samples, length, sampling)
    tried = _require_evidence(outputs, engine)

    tables = next_token_tables(sampling, length)
    law = sequence_probabilities(tables)
    drawn = np.ravel_multi_index(tuple(np.array([output.token_ids for output in outputs]).T), law.shape)
    counts = np.bincount(drawn, minlength=law.size)
    test = SequenceTest(law, samples)
    sequence_p_value, worst = float(test.p_value(counts)), test.most_distorted(counts)
    tail = _audit_long_tail(engine, rule, recorder, samples, length, sampling)
    p_value = min(sequence_p_value / (1 - _TAIL_SHARE), 1)
    if tail.p_value is not None:
        p_value = min(p_value, tail.p_value / _TAIL_SHARE)
    notes = _gaps(recorder, engine.tree, int(np.count_nonzero(law)), biased=sequence_p_value < alpha)
    # First steps are independent, and all have the same room; the length limit cuts later ones short.
    first_steps = np.array([output.emitted_per_step[0] for output in outputs])
    return AuditReport(
        setting=_describe(engine, sampling),
        samples=samples,
        length=length,
        alpha=alpha,
        lossless=p_value >= alpha,
        p_value=p_value,
        impossible=int(counts[law.ravel() == 0].sum()),
        total_variation=test.total_variation(counts),
        sampling_floor=test.sampling_floor(),
        detectable_bias=test.detectable_bias(alpha * (1 - _TAIL_SHARE)),
        most_distorted=tuple(map(int, np.unravel_index(worst, law.shape))),
        observed=int(counts[worst]),
        expected=float(samples * law.flat[worst]),
        acceptance_length=float(first_steps.mean()),
        acceptance_error=float(first_steps.std(ddof=1) / math.sqrt(samples)),
        chain_optimum=chain_optimum(tables, recorder.first_branches.tables()),
        tried=tried,
        notes=(*notes, *tail.notes),
        sequence_p_value=sequence_p_value,
        tail_p_value=tail.p_value,
        tail_tokens=tail.tokens,
    )


def _holds_draft_model(drafter: object) -> bool:
    if isinstance(drafter, Merged):
        return any(map(_holds_draft_model, drafter.parts))
    return isinstance(drafter, DraftModel)


class _Tail(NamedTuple):
    p_value: float | None = None
    tokens: int = 0
    notes: tuple[str, ...] = ()


def _audit_long_tail(
    first: Engine, verifier: Verifier, recorder: "_DraftRecorder", samples: int, length: int, sampling: Sampling
) -> _Tail:
    """The audit's own draft model draws as the `first` run's drafter did. A user's that states its q gets a run too."""
    if sampling.temperature == 0:
        return _Tail()
    device = first.target.device.type
    target = Target(target_model(device=device, vocab_size=LONG_TAIL))
    samples = max(samples // _SAMPLES_PER_TAIL_SAMPLE, _MIN_TAIL_SAMPLES)

    def p_value_with(drafter: Drafter, tree: TreeShape) -> float:
        settings: dict[str, Any] = {"max_num_tokens": _TAIL_NODES_PER_PASS, "backend": first.config.backend}
        engine = Engine(target, drafter=drafter, tree=tree, verifier=verifier, prefix_cache=False, **settings)
        outputs = _decode(engine, samples, length, sampling)
        _require_evidence(outputs, engine)
        return long_tail_p_value(torch.tensor([output.token_ids for output in outputs]), sampling)

    greedy = verifier.wants == "sampled" and not recorder.saw_samples
    model = DraftModel(draft_model(device=device, vocab_size=LONG_TAIL), greedy=greedy)
    # The model draws siblings without replacement, and a rule may rightly count on the other way.
    p_values = [p_value_with(model, Chain(depth=first.tree.depth) if recorder.saw_replacement else first.tree)]
    notes: tuple[str, ...] = ()
    own = first.drafter
    if own is not None and recorder.saw_samples and runs_user_code(own):
        notes = (f"drafter {own.name} did not run on {LONG_TAIL} tokens, so its q is tested on four alone",)
        # A trainable drafter's layers are sized once. On a GPU, an index past a table of four would end the process.
        is_sized_once = isinstance(own, TrainableDrafter) and not isinstance(own, DraftModel)
        if not is_sized_once and device == "cpu":
            with suppress(SpecloopError):
                p_values.append(p_value_with(own, first.tree))
                notes = ()
    return _Tail(min(len(p_values) * min(p_values), 1), len(p_values) * samples * length, notes)


class _FirstBranches:
    """The law of the first branch of each request's first draft, taken from the run so that it suits any drafter.

    Each draft adds the q that it was drawn from, so the law is exact wherever the drafter states its q or is certain.
    """

    def __init__(self, depth: int) -> None:
        shapes = [[VOCAB_SIZE] * (level + 1) for level in range(depth)]
        self._visits = [np.zeros(shape) for shape in shapes]
        self._mass = [np.zeros([*shape, VOCAB_SIZE]) for shape in shapes]

    def add(self, tree: DraftTree, sequences: Sequences) -> None:
        first = tree.live[:, 0] & (sequences.lengths == sequences.prompt_lengths + 1)
        if not first.any():
            return
        q = draft_probabilities(tree, sequences, VOCAB_SIZE, torch.float64).cpu().numpy()
        tokens, parents = tree.tokens.cpu().numpy(), tree.parents.cpu().numpy()
        rows = first.cpu().numpy().nonzero()[0]
        nodes, texts = np.zeros_like(rows), tokens[rows, :1]
        for visits, mass in zip(self._visits, self._mass, strict=True):
            np.add.at(visits, tuple(texts.T), 1)
            children = parents[rows] == nodes[:, None]
            rows, nodes, texts = (part[children.any(1)] for part in (rows, children.argmax(1), texts))
            np.add.at(mass, tuple(texts.T), q[rows, nodes])
            texts = np.column_stack([texts, tokens[rows, nodes]])

    def tables(self) -> list[Table]:
        return [mass / visits.clip(min=1)[..., None] for visits, mass in zip(self._visits, self._mass, strict=True)]


class _DraftRecorder(Verifier):
    """A verifier, and a record of the drafts that it is given."""

    def __init__(self, verifier: Verifier, *, depth: int) -> None:
        self._verifier, self.wants = verifier, verifier.wants
        self.first_branches = _FirstBranches(depth)
        self.deepest, self.most_siblings, self.saw_samples = 0, 0, False
        self.saw_replacement = False
        self.takes_q = isinstance(verifier, FunctionVerifier)

    @property
    def name(self) -> str:
        return self._verifier.name

    def check_sampling(self, sampling: Sampling) -> None:
        self._verifier.check_sampling(sampling)

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        self.first_branches.add(tree, sequences)
        self.saw_samples |= tree.proposal is not None
        self.saw_replacement |= tree.proposal is not None and tree.proposal.replacement
        self.deepest = max(self.deepest, int((depths * tree.live).max()))
        self.most_siblings = max(self.most_siblings, most_siblings(tree))
        return self._verifier(logits, tree, sequences, depths)


def _decode(engine: Engine, samples: int, length: int, sampling: Sampling) -> list[Output]:
    """One full batch after another: refilling scattered slots would cut prefill into thousands of pieces."""
    requests = engine.make_requests([PROMPT] * samples, max_new_tokens=length, sampling=sampling)
    size = engine.config.max_num_tokens // engine.tree.nodes
    engine = engine.variant(batch_size=size)
    return [
        output for start in range(0, samples, size) for output in engine.run(requests[start : start + size]).outputs
    ]


def _require_evidence(outputs: list[Output], engine: Engine) -> int:
    """The number of draft tokens that were tried."""
    if failed := [output for output in outputs if output.finish_reason == "error"]:
        raise SpecloopError(
            f"verifier {engine.verifier.name} gave no token for {len(failed)} of {len(outputs)} requests, although "
            "every row of the audit's logits allows one"
        )
    tried = sum(sum(output.tried_per_step) for output in outputs)
    if not tried:
        raise SpecloopError(
            "no draft token was ever tried, so this run says nothing about the verifier; use a drafter that guesses "
            f"after the prompt {list(PROMPT)}, such as the default or drafter=ngram"
        )
    return tried


def _describe(engine: Engine, sampling: Sampling) -> str:
    assert engine.drafter is not None
    defaults = asdict(Sampling())
    settings = [f"{key}={value}" for key, value in asdict(sampling).items() if value != defaults[key]]
    settings += [] if engine.policy is None else [f"policy {type(engine.policy).__name__}"]
    return ", ".join([f"{engine.verifier.name} with {engine.drafter.name} on {engine.tree!r}", *settings])


def _gaps(recorder: _DraftRecorder, shape: TreeShape, possible: int, *, biased: bool) -> Iterator[str]:
    if biased and recorder.takes_q:
        yield "a rule judges child c, with token x, by p[tree.parents[c], x] against q[c, x], the child's own row of q"
    if recorder.wants == "sampled" and not recorder.saw_samples:
        yield "no draft was sampled, so the use of q is untested"
    if possible == 1:
        yield "these settings allow one sequence only, so sampling is untested"
    if recorder.most_siblings < 2:
        yield "no draft branched, so siblings are untested"
    if recorder.deepest < shape.depth:
        yield f"drafts reached depth {recorder.deepest} of the tree's {shape.depth}"
