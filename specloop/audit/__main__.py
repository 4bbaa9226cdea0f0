"""python -m specloop.audit: exits with 0 for lossless, 1 for biased, and 2 if the audit could not run."""

import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from specloop import audit, progress
from specloop.cli.command import command, is_swept, refusals_without_traceback
from specloop.cli.config import build, job_config, require_keys
from specloop.cli.narration import announced, job_name, narrated
from specloop.errors import SpecloopError

LOSSLESS, BIASED, COULD_NOT_RUN = 0, 1, 2


def main() -> int:
    """A sweep's status is the highest of its jobs'."""
    statuses = []

    @command("audit")
    def job(config: DictConfig) -> None:
        statuses.append(COULD_NOT_RUN)
        with refusals_without_traceback(), narrated(aloud=True, job=job_name(is_swept)):
            progress.doing("Importing PyTorch and building the drafter")
            statuses[-1] = LOSSLESS if _job(job_config(config)) else BIASED

    # Hydra and Python both exit with 1 on any failure, which here would read as a verdict.
    try:
        with announced():
            job()
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        if exit.code:
            return COULD_NOT_RUN
    except Exception:
        traceback.print_exc()
        return COULD_NOT_RUN
    return max(statuses, default=0)  # --help runs no job


def _job(config: dict[str, Any]) -> "audit.AuditReport":
    from specloop.reporting.fitted import paragraphs  # imported late, so that --help does not wait

    job = HydraConfig.get()
    if job.runtime.choices["hydra/launcher"] != "basic":
        raise SpecloopError("an audit needs Hydra's basic launcher: its exit status is decided in this process")
    require_keys("the config", config, ["verifier", "drafter", "tree", "policy", "sampling", "audit"])
    require_keys("audit", config["audit"], ["samples", "length", "alpha", "backend", "device"])
    overridden = {override.lstrip("+").partition("=")[0] for override in job.overrides.task}
    drafter = build("drafter", _for_audit_target(config["drafter"], overridden, config["audit"]["device"]))
    if drafter is None:
        raise SpecloopError("with drafter=none no draft token is tried, which says nothing about the verifier")
    verifier, tree, sampling = (build(group, config[group]) for group in ("verifier", "tree", "sampling"))

    policy = build("policy", config.get("policy", {}))
    progress.begin("Decoding, and testing the outputs against the exact distribution")
    report = audit.audit_verifier(
        verifier, drafter=drafter, tree=tree, policy=policy, sampling=sampling, **config["audit"]
    )
    result = {"format": 1, "config": config, "verdict": report.verdict, **asdict(report)}
    Path(job.runtime.output_dir, "audit.json").write_text(json.dumps(result, indent=2) + "\n")
    print(report, end="\n\n")
    print(paragraphs(f"Results: {progress.shortest(Path(job.runtime.output_dir))}", _answer(report)), flush=True)
    return report


def _answer(report: "audit.AuditReport") -> str:
    if report.impossible:
        return f"Lossless: no. {report.impossible:,} of {report.samples:,} outputs are impossible for the target."
    if not report:
        return f"Lossless: no. The outputs do not follow the target's distribution (p-value {report.p_value:.2g})."
    untested = " The notes say what was not tested." if report.notes else ""
    return (
        f"Lossless: yes. {report.samples:,} outputs show no bias (p-value {report.p_value:.2g}). "
        f"A bias below {report.detectable_bias:.2g} in total variation may go unseen.{untested}"
    )


def _for_audit_target(drafter: dict[str, Any], overridden: set[str], device: str) -> dict[str, Any]:
    """A draft model is the audit's own unless one is named. No published head fits this target, so it is random."""
    if drafter.get("_target_") == "specloop.DraftModel":
        return drafter if "drafter.name" in overridden else {**drafter, "name": audit.draft_model(device=device)}
    drafter = {
        key: _for_audit_target(value, set(), device) if isinstance(value, dict) else value
        for key, value in drafter.items()
    }
    if "load_format" in drafter and "drafter.load_format" not in overridden:
        return {**drafter, "load_format": "dummy"}
    return drafter


if __name__ == "__main__":
    sys.exit(main())
