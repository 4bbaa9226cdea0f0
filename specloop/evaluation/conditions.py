"""What a reader needs in order to trust or repeat a run: the machine, a profile, and what qualifies the figures."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from specloop.data import Prompt
from specloop.engine import Engine, Treatment
from specloop.engine.request import Request
from specloop.evaluation.audit_command import audit_command
from specloop.evaluation.findings import INTERPRETED, of_counted_repeats, raised_by
from specloop.evaluation.head_checks import better_readings, seen_prompts
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.rollout import ReplayEvaluation
from specloop.evaluation.rounds import Round, Turn
from specloop.findings import Finding
from specloop.released import unrecorded_treatment
from specloop.rollouts.replay_guards import may_remember
from specloop.storage import digest, replacing
from specloop.target.kv_dtype import name_of
from specloop.version import __version__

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
        "backend": engine.config.backend,
        "matmul": target.matmul,
        "execution": target.execution,
        "graphs": engine.config.graphs,
        "overlap": engine.config.overlap,
        "target": target.name,
        "target_commit": target.revision,
        **({"kv_dtype": name_of(target.kv_dtype)} if target.kv_dtype != target.dtype else {}),
        **({"quantization": target.quantization} if target.quantization else {}),
    }


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """Equal for runs that were asked the same, in the same order, whatever the file or the target."""

    def asked(row: Prompt) -> list[object]:
        # Left out where they are unset, so that stored fingerprints stay equal.
        rare = [row.exchange, dict(row.template_kwargs), row.max_new_tokens, row.input_ids, row.loss_mask]
        if row.sampling:
            rare.append(dict(row.sampling))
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


def timing_findings(engine: Engine, rounds: Sequence[Round]) -> list[Finding]:
    """What qualifies the timings, and is not to be seen in the rounds alone."""
    timed = [round for round in rounds if round.speculative]
    found = []
    if timed and engine.config.backend == "triton" and engine.target.device.type == "cpu":
        found.append(INTERPRETED)
    if unrecorded := sum(round.baseline.treatment == Treatment() for round in timed if round.baseline):
        found.append(unrecorded_treatment(unrecorded, graphs=engine.config.graphs))
    return found


def findings(evaluation: LiveEvaluation | ReplayEvaluation, turns: Sequence[Turn]) -> list[Finding]:
    """What the run's parts have raised, and what its settings and its turns show."""
    engine = evaluation.engine
    found = [
        *evaluation.findings,
        *raised_by(engine),
        *_of_execution(engine),
        *_of_settings(evaluation),
        *evaluation.schedule.findings(),
        *of_turns(engine, turns),
        *seen_prompts(engine.drafter, evaluation.schedule.prompts, turns),
        *better_readings(engine, [turn.baseline for turn in turns]),
    ]
    if isinstance(evaluation, LiveEvaluation):
        for finding in evaluation.baseline.findings:
            if finding not in found:
                found.append(replace(finding, message=f"In plain decoding: {finding.message}"))
        found += _of_timing(evaluation, turns)
    return list(dict.fromkeys(found))


def _of_execution(engine: Engine) -> Iterator[Finding]:
    target, drafter = engine.target, engine.drafter
    if target.runner.slowdown:
        message = f"The target does not run the fastest way, so a speed-up may differ: {target.execution}."
        yield Finding("slow_target", message)
    if drafter is not None and drafter.execution_note:
        message = f"The drafter does not run the fastest way, so the speed-up is understated: {drafter.execution_note}."
        yield Finding("slow_drafter", message)
    if target.kv_dtype != target.dtype and not target.quantization:
        yield Finding(
            "rounded_kv_cache",
            f"The KV cache is rounded to {name_of(target.kv_dtype)}. Lossless means equal to plain decoding with that "
            "cache.",
        )
    if target.quantization:
        strictness = " The check allows no tolerance." if target.integer_blocks else ""
        yield Finding(
            "quantised_target",
            f"The target is quantised, by {target.quantization}. Lossless means equal to that quantised model's plain "
            f"decoding, and not to the original's.{strictness}",
        )


def _of_settings(evaluation: LiveEvaluation | ReplayEvaluation) -> Iterator[Finding]:
    engine, copies = evaluation.engine, evaluation.copies.size
    sampling = max(evaluation.schedule.samplings, key=lambda each: each.temperature)  # rows may set their own
    drafter, verifier = engine.drafter, engine.verifier
    if engine.tree.pruned and verifier.wants == "sampled" and sampling.temperature > 0:
        yield Finding(
            "unsampled_drafts",
            f"{type(engine.tree).__name__} keeps nodes by their scores, so its drafts are argmaxes, not samples, and "
            f"{verifier.name} accepts them less often than a chain's; try verifier=match or tree=chain.",
        )
    if evaluation.fidelity == "lossy":
        yield Finding("lossy", f"The verifier {verifier.name} is lossy: the output lacks the target's distribution.")
    if evaluation.fidelity == "unproven":
        yield Finding(
            "unproven",
            f"The verifier {verifier.name} is unproven with these drafts, and a biased run looks faster. "
            f"Test it with `{audit_command(engine)}`, and this run's other overrides of those groups.",
        )
    if sampling.temperature == 0 and (sampling.top_k, sampling.top_p, sampling.min_p) != (0, 1, 0):
        yield Finding("unused_settings", "At temperature 0, sampling.top_k, top_p and min_p have no effect.")
    if sampling.penalises and drafter is not None:
        message = "Drafters do not apply the penalties, so a model's drafts are accepted less than they could be."
        yield Finding("unpenalised_drafts", message)
    if evaluation.count_repeats and (may_remember(drafter) or engine.learner is not None):
        yield from of_counted_repeats(len(evaluation.schedule.repeats))
    if copies > 1 and drafter is not None and may_remember(drafter):
        yield Finding(
            "split_memory",
            f"Drafter {drafter.name} may remember earlier requests, and each of its {copies} copies saw only a share "
            "of them, so acceptance may differ from one process's.",
        )


def of_turns(engine: Engine, turns: Sequence[Turn]) -> Iterator[Finding]:
    for turn in turns:
        if turn.output.error:
            yield Finding("failed_turn", f"Prompt {turn.output.id} failed: {turn.output.error}")
        elif turn.baseline.error:
            yield Finding("failed_turn", f"Prompt {turn.output.id} failed in plain decoding: {turn.baseline.error}")
    lengths = [len(turn.output.prompt_ids) + len(turn.output.token_ids) for turn in turns]
    context = engine.target.context_limit
    if cut := sum(length >= context for length in lengths):
        yield Finding("target_context_limit", f"{cut} outputs ended at the target's context limit of {context} tokens.")
    limit = None if engine.drafter is None else engine.drafter.context_limit
    if limit is not None and (past := sum(length > limit for length in lengths)):
        message = f"{past} outputs passed the drafter's context limit of {limit} tokens and went on without drafts."
        yield Finding("drafter_context_limit", message)


def _of_timing(evaluation: LiveEvaluation, turns: Sequence[Turn]) -> Iterator[Finding]:
    engine, copies = evaluation.engine, evaluation.copies.size
    if copies > 1:
        yield Finding(
            "several_copies",
            f"{copies} copies of the target shared the rounds. Tokens/s are per copy: all tokens over the sum "
            "of the copies' decoding times. Copies that share cores or memory disturb each other's timing.",
        )
        if engine.policy is not None:
            yield Finding("split_policy", "Each copy had a policy of its own, which saw only that copy's steps.")
    if engine.drafter is None:
        message = "No drafter: the tree has no effect, and the speed-up shows this machine's timing noise."
        yield Finding("no_drafter", message)
    elif engine.policy is not None or engine.config.max_concurrency is not None:
        proposed = [count for turn in turns for count in turn.output.proposed_per_step]
        if undrafted := proposed.count(0):
            yield Finding("undrafted_steps", f"Under the policy, {undrafted} of {len(proposed)} steps had no draft.")


def write_trace(engine: Engine, requests: Sequence[Request], path: Path | None) -> None:
    """A profiler's trace, apart from the timed rounds. A rank that writes nothing has no path, and only decodes."""
    requests = [replace(each, limit=min(each.limit, len(each.prompt_ids) + _PROFILED_TOKENS)) for each in requests]
    devices = [ProfilerActivity.CPU]
    if engine.target.device.type == "cuda":
        devices.append(ProfilerActivity.CUDA)
    if engine.learner is not None:  # the trace is of decoding, with no update in it
        engine = engine.variant(learner=None)
    engine.clear_prefix_cache()  # it holds these very prompts
    with profile(activities=devices) as profiler:
        engine.run(requests)
    if path is not None:
        with replacing(path) as scratch:
            profiler.export_chrome_trace(str(scratch))
