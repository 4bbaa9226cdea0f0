"""`project`: would this drafter pay for that model, on that GPU, under that engine?"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

from specloop.core.shapes import TreeShape
from specloop.drafters.base import Drafter
from specloop.engine import Engine
from specloop.errors import SpecloopError, require_flag, require_instance, require_int, require_number
from specloop.evaluation.rollout import Rollout
from specloop.findings import Finding
from specloop.planning.files import label
from specloop.planning.planner import replayed
from specloop.planning.projection import caveats
from specloop.planning.projection.calibration import stored_calibration
from specloop.planning.projection.deployment import BatchTooLargeError, Deployment
from specloop.planning.projection.models import ModelSizes, read_model
from specloop.planning.projection.named import named_drafter, trace_named, tree_of
from specloop.planning.projection.result import Projection
from specloop.planning.projection.serving import kernel_times
from specloop.planning.projection.tracing import DraftWork, trace
from specloop.planning.projection.workload import Workload


@dataclass(frozen=True)
class Question:
    """The part of a projection that no device or batch size changes. `kind` names the drafter."""

    model: ModelSizes
    kind: str
    draft: DraftWork
    workload: Workload
    acceptance_length: float | None
    findings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        if self.acceptance_length is not None:
            most = self.draft.tree.depth + 1
            expected = f"from 1 to {most}, the most tokens that {label(self.draft.tree)} gives in a step"
            require_number("planning.acceptance_length", self.acceptance_length, 1, most, expected)

    def following(self, engine: Engine, rollout: Rollout) -> Self:
        """With the steps of a replay, and its acceptance length if none was given and it is of this very model."""
        works = replayed(engine, rollout)
        followed = replace(self, workload=Workload.of_replay(works))
        if self.acceptance_length is not None:
            return followed
        length = fmean(count for work in works for count in work.output.emitted_per_step)
        if _is_same_model(rollout.target.name, self.model.name):
            return replace(followed, acceptance_length=length)
        message = (
            f"The acceptance length of {length:.2f} was replayed on {rollout.target.name}. It does not carry over to "
            f"{self.model.name}, so no speed-up is given."
        )
        return replace(followed, findings=(Finding("acceptance_of_another_model", message),))

    def curves(self, deployments: Sequence[Deployment], sizes: Sequence[int], *, overlap: bool) -> list[Projection]:
        """For each deployment, the batch sizes that fit in its memory. Its last projection says if others do not."""
        projections = []
        for deployment in deployments:
            smallest, *larger = sorted(set(sizes))
            projections.append(self.answer(deployment, smallest, overlap=overlap))
            try:
                for batch_size in larger:
                    projections.append(self.answer(deployment, batch_size, overlap=overlap))
            except BatchTooLargeError as refusal:
                finding = Finding("larger_batches_do_not_fit", f"The curve ends early: {refusal}.")
                projections[-1] = replace(projections[-1], findings=(*projections[-1].findings, finding))
        return projections

    def answer(self, deployment: Deployment, batch_size: int, *, overlap: bool) -> Projection:
        require_int("a batch size", batch_size, 1)
        require_flag("planning.overlap", overlap)
        batch_size = int(batch_size)
        deployment.require_servable(self.model)
        deployment.require_room(self.model, batch_size, self.workload.context)
        kernels = kernel_times(deployment, self.model, self.draft, self.workload, batch_size)
        times = kernels.with_host(stored_calibration().host, overlap=overlap)
        length = None if self.acceptance_length is None else float(self.acceptance_length)
        token_ms = None if length is None else times.speculative_token(length)

        findings = [
            *caveats.validation_findings(deployment, self.model, self.kind, batch_size=batch_size, overlap=overlap),
            *caveats.engine_findings(deployment.engine, self.kind, self.draft.tree),
            *self.draft.findings,
            *self.findings,
        ]
        if times.break_even_acceptance_length > self.draft.tree.depth + 1:
            place = f"at batch size {batch_size} on {deployment.device}"
            findings.append(Finding("cannot_break_even", f"Even a draft that is always right would lose {place}."))
        check = caveats.speedup_check(deployment, self.kind)
        return Projection(
            model=self.model.name,
            device=deployment.device,
            engine=deployment.engine,
            engine_version=deployment.tables.version,
            tensor_parallel=int(deployment.gpus),
            precision=self.model.precision,
            kv_dtype=deployment.kv_dtype,
            overlap=overlap,
            drafter=self.kind,
            tree=label(self.draft.tree),
            batch_size=batch_size,
            prompt_tokens=fmean(self.workload.prompts),
            new_tokens=self.workload.new_tokens,
            acceptance_length=length,
            break_even_acceptance_length=times.break_even_acceptance_length,
            predicted_speedup=None if token_ms is None else times.plain_token / token_ms,
            predicted_tokens_per_second=None if token_ms is None else 1000 * batch_size / token_ms,
            predicted_baseline_tokens_per_second=1000 * batch_size / times.plain_token,
            predicted_plain_step_ms=times.plain_step,
            predicted_speculative_step_ms=times.speculative_step,
            predicted_draft_kernels_ms=kernels.draft,
            validation=None if check is None else check.errors,
            findings=tuple(findings),
        )


def project(
    model: str | os.PathLike[str],
    *,
    device: str,
    engine: str,
    drafter: str | Drafter,
    batch_size: int = 1,
    overlap: bool = True,
    layers: int | None = None,
    nodes: int | None = None,
    depth: int | None = None,
    top_k: int | None = None,
    tree: TreeShape | None = None,
    acceptance_length: float | None = None,
    rollout: Rollout | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    tensor_parallel: int = 1,
    quantization: str | None = None,
    kv_dtype: str = "bfloat16",
) -> Projection:
    """Predict a drafter's break-even acceptance length for a model on a named GPU, from its config.json alone.

    model                a hub id, or a folder that has config.json.
    drafter              a built-in drafter's name, with `layers` for a head; or a `Drafter`, traced at that size.
    nodes, depth, top_k  a chain, or a dynamic tree if `top_k` is above 1. `nodes` counts the root. Or give a `tree`.
    overlap              whether the engine's host work overlaps the GPU's in a speculative step.
    acceptance_length    one that holds for this model. It gives the speed-up.
    rollout              replay the drafter on it, and follow its lengths and trees. If its target is `model`, the
                         replay gives the acceptance length too.
    prompt_tokens, new_tokens  without a rollout, each request's lengths: 128 and 512.
    quantization         "fp8", "fp8_static", "fp8_block" or "bfloat16", in place of the config's precision.

    Matmuls, attention and all-reduces take their times from NVIDIA's measured tables, and norms from their memory
    traffic. Verification reads the KV cache once for all nodes, and its nodes choose experts as unrelated tokens do.
    Requests are prefilled one at a time, in a server whose batch is always full.
    """
    deployment = Deployment(device, engine, tensor_parallel, kv_dtype)
    sizes = read_model(model, quantization)
    deployment.require_servable(sizes)
    workload = Workload.of_lengths(prompt_tokens, new_tokens)
    drafter, draft = _traced(drafter, layers, _tree(tree, nodes, depth, top_k), sizes)
    question = Question(sizes, caveats.kind_of(drafter), draft, workload, acceptance_length)
    if rollout is not None:
        require_instance("rollout", rollout, Rollout, "make one with specloop.evaluation.Rollout")
        require_no_lengths(prompt_tokens, new_tokens)
        question = question.following(Engine(rollout.target, drafter=drafter, tree=draft.tree), rollout)
    return question.answer(deployment, batch_size, overlap=overlap)


def require_no_lengths(prompt_tokens: int | None, new_tokens: int | None) -> None:
    if prompt_tokens is not None or new_tokens is not None:
        raise SpecloopError("a replay has lengths of its own; leave planning.prompt_tokens and new_tokens unset")


def _tree(tree: TreeShape | None, nodes: int | None, depth: int | None, top_k: int | None) -> TreeShape | None:
    if tree is None:
        return tree_of(nodes, depth, top_k)
    require_instance("tree", tree, TreeShape, "use specloop.Chain, StaticTree or DynamicTree")
    if (nodes, depth, top_k) != (None, None, None):
        raise SpecloopError("give either tree, or nodes, depth and top_k")
    return tree


def _traced(
    drafter: str | Drafter, layers: int | None, tree: TreeShape | None, model: ModelSizes
) -> tuple[Drafter, DraftWork]:
    if isinstance(drafter, str):
        return named_drafter(drafter, layers, tree, model), trace_named(drafter, layers, tree, model)
    require_instance(
        "drafter", drafter, Drafter, "give a built-in drafter's name, or wrap a function in FunctionDrafter"
    )
    if layers is not None:
        raise SpecloopError(f"layers goes with a drafter's name; this {drafter.name} has its own")
    return drafter, trace(drafter, model, tree)


def _is_same_model(first: str, second: str) -> bool:
    """Equal sizes would not do: a fine-tune accepts other drafts."""
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
