"""Showing a job's results, once they are safe in its folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from specloop.cli.config import wants_traceback
from specloop.errors import SpecloopError
from specloop.reporting.terminal import print_results


def publish(results: dict[str, Any], outputs: list[dict[str, Any]], folder: Path, logger: Any, *, report: bool) -> None:
    print_results(results)
    print(f"Results: {folder}")
    if report:
        with _as_warning("report.html was not written", folder):
            from specloop.reporting.report import Report

            Report(folder).save()
    if logger is not None:
        job, training = HydraConfig.get(), results["training"]
        with _as_warning("The logger failed", folder):
            logger.log(
                results,
                outputs,
                folder=folder,
                name=" ".join(job.overrides.task)[:120] or "defaults",
                group=Path(job.sweep.dir).name if job.mode is RunMode.MULTIRUN else None,
                history=training["history"] if training else (),
            )


def require_success(results: dict[str, Any]) -> None:
    if any(divergence["kind"] == "fault" for divergence in results["divergences"]):
        raise SpecloopError("the output differs from plain decoding by more than rounding explains")
    if failed := results["counts"]["failed_turns"]:
        raise SpecloopError(f"{failed} of {results['counts']['turns']} turns failed; the notes give each one's error")


@contextmanager
def _as_warning(what: str, folder: Path) -> Iterator[None]:
    """The figures stand without a page or an upload, and a sweep still needs its objective."""
    try:
        yield
    except Exception as error:
        if wants_traceback():
            raise
        logging.getLogger(__name__).warning("%s: %r. The results are whole, in %s", what, error, folder)
