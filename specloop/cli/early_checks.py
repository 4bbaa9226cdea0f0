"""The checks of a sweep's jobs that can be made before any job runs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specloop.cli.config import job_part, resolved
from specloop.cli.settings import Settings
from specloop.cli.sweep import Job
from specloop.core.user_code import isolated_imports
from specloop.errors import SpecloopError


def check_early(jobs: Sequence[Job]) -> None:
    """Make the checks that need no target, so that the last method's typo does not wait for the other methods."""
    from specloop.cli.engine import build_parts  # which imports the command that calls this

    for job in jobs:
        try:
            with isolated_imports(Path.cwd(), in_sweep=True):
                config = resolved(job_part(job.config))
                Settings(config, ranks=True)
                build_parts(config)
                _require_weights("drafter", config["drafter"])
        except SpecloopError as error:
            raise SpecloopError(f"{job.name}: {error}") from error


def _require_weights(key: str, drafter: dict[str, Any]) -> None:
    """A job reads a head or a draft model only after it has loaded the target. Look for them now."""
    from specloop.drafters.checkpoints.files import opened  # imported late, for --help's sake

    for name, part in drafter.items():
        if isinstance(part, dict) and "_target_" in part:  # of a merged drafter
            _require_weights(f"{key}.{name}", part)
    if "load_format" not in drafter or not str(drafter["_target_"]).startswith("specloop."):
        return
    if checkpoint := drafter.get("checkpoint"):
        source = os.path.expanduser(str(checkpoint))  # noqa: PTH111 - pathlib would rewrite a hub id
        with opened(source, drafter.get("revision"), f"{key}.checkpoint", drafter.get("config_overrides")):
            return  # opening reads config.json alone
    model = str(drafter.get("name") or "")
    has_many_parts = model.rstrip("/").count("/") > 1 and not model.endswith(".gguf")
    is_path = model.startswith(("/", ".", "~")) or has_many_parts
    if is_path and not Path(model).expanduser().exists():
        raise SpecloopError(f"{key}.name: no such file or folder: {model}")
