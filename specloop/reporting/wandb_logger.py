"""One W&B run for each job."""

import logging
import netrc
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specloop.errors import SpecloopError, require_choice

_log = logging.getLogger(__name__)
_COLUMNS = ["id", "turn", "category", "prompt", "text", "finish_reason", "new_tokens", "steps", "identical", "fidelity"]


class WandbLogger:
    """Logs a finished job. W&B starts only then, so that its service never competes with the code being timed.

    `mode="auto"` follows WANDB_MODE or `wandb offline` if set; otherwise it is online exactly when logged in.
    """

    def __init__(
        self,
        *,
        project: str = "specloop",
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: str = "auto",
    ) -> None:
        require_choice("logger.mode", mode, ["auto", "online", "offline"])
        self._project, self._entity = str(project), None if entity is None else str(entity)
        self._tags = list(map(str, tags if isinstance(tags, list | tuple) else [tags]))
        self._name, self._group, self._mode = name, group, mode

    def log(
        self,
        results: Mapping[str, Any],
        outputs: Sequence[Mapping[str, Any]],
        *,
        folder: Path,
        name: str,
        group: str | None,
        history: Sequence[Mapping[str, float]] = (),
    ) -> None:
        """`outputs` are the rows of outputs.jsonl, each with its `prompt` as text.

        Each entry of `history` holds a "step" and other scalars, which are charted as `train/<key>` against it.
        """
        if not all("step" in point for point in history):
            raise SpecloopError('each entry of history needs a "step"')
        # W&B's service reports its own errors even when the run is offline, and starts before the mode is known.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb  # slow to import, and not needed with logger=none

        fidelity, name = results["fidelity"], str(self._name or name)
        options: dict[str, Any] = {
            "project": self._project,
            "entity": self._entity,
            "tags": [*self._tags, fidelity],
            "name": f"[{fidelity}] {name}" if fidelity in ("lossy", "unproven") else name,
            "group": group if self._group is None else str(self._group),
            "dir": folder,
            "config": results["config"],
            "reinit": "create_new",
            "settings": wandb.Settings(silent=True, console="off", x_disable_stats=True, init_timeout=30),
        }
        mode = self._resolved_mode(wandb.setup().settings)
        try:
            run = wandb.init(mode=mode, **options)
        except wandb.Error as error:
            if mode != "online":
                raise
            _log.warning("W&B could not be reached, so the run is kept offline: %s", error)
            run = wandb.init(mode="offline", **options)
        with run:
            if history:
                run.define_metric("train/*", step_metric="train/step")
            for point in history:
                run.log({f"train/{key}": value for key, value in point.items()})
            table = wandb.Table(columns=[*_COLUMNS], data=[_table_row(output) for output in outputs])
            run.log({**dict(_scalars(results)), "outputs": table})
            run.summary.update({key: results[key] for key in ("fidelity", "environment", "notes")})
            place = f"offline; upload it with `wandb sync {Path(run.dir).parent}`" if run.offline else run.url
        if mode != "disabled":
            print(f"W&B run: {place}")

    def _resolved_mode(self, settings: Any) -> Any:
        """Never "online" without credentials, because W&B would then prompt for them."""
        wanted = settings.mode if self._mode == "auto" else self._mode
        if wanted in ("offline", "dryrun", "disabled"):
            return wanted
        if settings.api_key or settings.identity_token_file or _in_netrc(settings.base_url):
            return "online"
        if self._mode == "online":
            _log.warning("logger.mode=online needs `wandb login`; the run is kept offline")
        return "offline"


def _in_netrc(url: str) -> bool:
    """`wandb login` keeps its key there."""
    for path in [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]:
        try:
            entry = netrc.netrc(Path(path).expanduser()).hosts.get(urlsplit(url).netloc)
            return bool(entry and entry[2])
        except (OSError, netrc.NetrcParseError):
            continue
    return False


def _scalars(results: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    named = dict(results["metrics"])
    for key, bounds in results["intervals"].items():
        named |= zip((f"intervals/{key}_low", f"intervals/{key}_high"), bounds or (), strict=False)
    named |= {f"counts/{key}": count for key, count in results["counts"].items()}
    for row in results["by_depth"]:
        named |= {f"by_depth/{key}_{row['depth']}": row[key] for key in ("rate", "conditional_rate")}
    for category, row in results["by_category"].items():
        named |= {
            f"by_category/{category}/{key}": row[key]
            for key in ("acceptance_length", "acceptance_rate", "log_likelihood_difference")
        }
    for side, phases in results["seconds"].items():
        named |= {f"seconds/{side}_{phase}": seconds for phase, seconds in phases.items()}
    return ((key, value) for key, value in named.items() if isinstance(value, int | float))


def _table_row(output: Mapping[str, Any]) -> list[Any]:
    cells = {
        **output,
        "id": str(output["id"]),  # a column has one type, and a file's ids may not
        "new_tokens": len(output["token_ids"]),
        "steps": len(output["emitted_per_step"]),
        "identical": "baseline_token_ids" not in output,
    }
    return [cells[column] for column in _COLUMNS]
