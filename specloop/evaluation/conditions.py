"""What a reader needs in order to trust or repeat a run: the machine, a profile, and what qualifies the figures."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import torch
from torch.profiler import ProfilerActivity, profile

from specloop import __version__
from specloop.data import Prompt
from specloop.engine import Engine, Treatment
from specloop.engine.request import Request
from specloop.evaluation.findings import INTERPRETED, Finding
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.rollout import ReplayEvaluation
from specloop.evaluation.rounds import Round, Turn
from specloop.rollouts.replay_guards import may_remember
from specloop.storage import digest, replacing

_PROFILED_TOKENS = 24  # a step adds about a megabyte to the trace


def environment(engine: Engine) -> dict[str, Any]:
    target = engine.target
    versions = {"specloop": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "versions": versions,
        "platform": platform.platform(),
        "device": device_name(target.device),
        "cpu_count": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "dtype": str(target.dtype).removeprefix("torch."),
        "backend": engine.backend,
        "matmul": target.matmul,
        "execution": target.execution,
        "graphs": engine.graphs,
        "overlap": engine.overlap,
        "target": target.name,
        "target_commit": target.revision,
        **({"quantization": target.quantization} if target.quantization else {}),
    }


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """Equal for runs that were asked the same, in the same order, whatever the file or the target."""

    def asked(row: Prompt) -> list[object]:
        # Left out where they are unset, so that stored fingerprints stay equal.
        rare = [row.exchange, dict(row.template_kwargs), row.max_new_tokens, row.input_ids, row.loss_mask]
        return [row.id, row.category, row.context, row.turns, row.chat, *(rare if any(rare) else ())]

    return digest(list(map(asked, prompts)))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def findings(engine: Engine, rounds: Sequence[Round]) -> list[Finding]:
    """What qualifies the timings, and is not to be seen in the rounds alone."""
    timed = [round for round in rounds if round.speculative]
    found = []
    if timed and engine.backend == "triton" and engine.target.device.type == "cpu":
        found.append(INTERPRETED)
    if unrecorded := sum(round.baseline.treatment == Treatment() for round in timed if round.baseline):
        message = f"An earlier release timed {unrecorded} of the rounds, and did not record how it treated each side."
        # With graphs that release kept the first side's KV pools, and left the second side what memory remained.
        if engine.graphs:
            message += " It could give one side less memory than the other: repeat the command to time them anew."
        invalidates: Literal["speedup"] | None = "speedup" if engine.graphs else None
        found.append(Finding(code="unrecorded_treatment", message=message, invalidates=invalidates))
    return found


def notes(evaluation: LiveEvaluation | ReplayEvaluation, turns: Sequence[Turn]) -> list[str]:
    engine, schedule = evaluation.engine, evaluation.schedule
    target, drafter = engine.target, engine.drafter
    found = [*evaluation.notes, *engine.notes]
    if target.runner.slowdown:
        found.append(f"The target does not run the fastest way, so a speed-up may differ: {target.execution}.")
    if drafter is not None and drafter.execution_note:
        found.append(
            f"The drafter does not run the fastest way, so the speed-up is understated: {drafter.execution_note}."
        )
    if target.quantization:
        found.append(
            f"The target is quantised, by {target.quantization}. Lossless means equal to that quantised model's plain "
            "decoding, and not to the original's."
        )
    if engine.tree.pruned and engine.verifier.wants == "sampled" and schedule.sampling.temperature > 0:
        found.append(
            f"{type(engine.tree).__name__} keeps nodes by their scores, so its drafts are argmaxes, not samples, and "
            f"{engine.verifier.name} accepts them less often than a chain's; try verifier=match or tree=chain."
        )
    if evaluation.fidelity == "lossy":
        found.append(f"The verifier {engine.verifier.name} is lossy: the output lacks the target's distribution.")
    if evaluation.fidelity == "unproven":
        found.append(
            f"The verifier {engine.verifier.name} is unproven, and a biased rule looks faster. "
            "Test it with `python -m specloop.audit` and the same verifier, tree and sampling overrides."
        )
    found += schedule.notes()
    for turn in turns:
        if turn.output.error:
            found.append(f"Prompt {turn.output.id} failed: {turn.output.error}")
        elif turn.baseline.error:
            found.append(f"Prompt {turn.output.id} failed in plain decoding: {turn.baseline.error}")
    sampling = schedule.sampling
    if sampling.temperature == 0 and (sampling.top_k, sampling.top_p, sampling.min_p) != (0, 1, 0):
        found.append("At temperature 0, sampling.top_k, top_p and min_p have no effect.")
    if sampling.penalises and drafter is not None:
        found.append("Drafters do not apply the penalties, so a model's drafts are accepted less than they could be.")
    lengths = [len(turn.output.prompt_ids) + len(turn.output.token_ids) for turn in turns]
    if cut := sum(length >= target.context_limit for length in lengths):
        found.append(f"{cut} outputs ended at the target's context limit of {target.context_limit} tokens.")
    limit = None if drafter is None else drafter.context_limit
    if limit is not None and (past := sum(length > limit for length in lengths)):
        found.append(f"{past} outputs passed the drafter's context limit of {limit} tokens and went on without drafts.")
    copies = evaluation.copies.size
    if copies > 1 and drafter is not None and may_remember(drafter):
        found.append(
            f"Drafter {drafter.name} may remember earlier requests, and each of its {copies} copies saw only a share "
            "of them, so acceptance may differ from one process's."
        )
    if isinstance(evaluation, ReplayEvaluation):
        return found
    found += [f"In plain decoding: {note}" for note in evaluation.baseline.notes if note not in found]
    if copies > 1:
        found.append(
            f"{copies} copies of the target shared the rounds. Tokens/s are per copy: all tokens over the sum "
            "of the copies' decoding times. Copies that share cores or memory disturb each other's timing."
        )
        if engine.policy is not None:
            found.append("Each copy had a policy of its own, which saw only that copy's steps.")
    if drafter is None:
        found.append("No drafter: the tree has no effect, and the speed-up shows this machine's timing noise.")
    elif engine.policy is not None or engine.max_concurrency is not None:
        proposed = [count for turn in turns for count in turn.output.proposed_per_step]
        found.append(f"Under the policy, {proposed.count(0)} of {len(proposed)} steps had no draft.")
    return found


def write_trace(engine: Engine, requests: Sequence[Request], path: Path | None) -> None:
    """A profiler's trace, apart from the timed rounds. A rank that writes nothing has no path, and only decodes."""
    requests = [replace(each, limit=min(each.limit, len(each.prompt_ids) + _PROFILED_TOKENS)) for each in requests]
    devices = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (engine.target.device.type == "cuda")]
    with profile(activities=devices) as profiler:
        engine.run(requests)
    if path is not None:
        with replacing(path) as scratch:
            profiler.export_chrome_trace(str(scratch))
