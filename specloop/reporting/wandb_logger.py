"""One W&B run for each job."""

import logging
import netrc
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specloop.errors import SpecloopError, require_choice, require_number
from specloop.reporting.wandb_content import fill

_log = logging.getLogger(__name__)
_START_SECONDS = 30
_GRACE_SECONDS = 60  # for starting and drawing, on top of the upload's own limit


class WandbLogger:
    """Logs a finished job. W&B starts only then, so that its service never competes with the code being timed.

    `mode="auto"` follows WANDB_MODE or `wandb offline` if set; otherwise it is online exactly when logged in.
    `timeout` is the seconds that the upload may take. Whatever W&B does, `log` returns within a minute more.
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
        timeout: float = 120,
    ) -> None:
        require_choice("logger.mode", mode, ["auto", "online", "offline"])
        require_number("logger.timeout", timeout, 1, 1e6, "a number of seconds from 1 to 1000000")
        self._project, self._entity = str(project), None if entity is None else str(entity)
        self._tags = list(map(str, tags if isinstance(tags, list | tuple) else [tags]))
        self._name, self._group, self._mode, self._timeout = name, group, mode, timeout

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

        def attempt() -> None:
            try:
                self._send(results, outputs, Path(folder), str(self._name or name), group, history)
            except Exception as error:  # the job's own files are already whole
                _log.warning("W&B failed, and the results in %s are unaffected: %r", folder, error)

        # Some of the client's calls retry without a limit, and only a daemon thread can be left behind.
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(self._timeout + _GRACE_SECONDS)
        if thread.is_alive():
            _log.warning("W&B did not answer in time; upload the run later with `wandb sync` in %s", folder)

    def _send(
        self,
        results: Mapping[str, Any],
        outputs: Sequence[Mapping[str, Any]],
        folder: Path,
        name: str,
        group: str | None,
        history: Sequence[Mapping[str, float]],
    ) -> None:
        # W&B's service reports its own errors even when the run is offline, and starts before the mode is known.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb  # slow to import, and not needed with logger=none

        fidelity, mode = results["fidelity"], self._resolved_mode(wandb.setup().settings)
        if mode == "disabled":
            return
        settings = wandb.Settings(
            silent=True,
            console="off",
            x_disable_stats=True,
            init_timeout=min(self._timeout, _START_SECONDS),
            finish_timeout=self._timeout,
            finish_timeout_raises=True,
        )
        options: dict[str, Any] = {
            "project": self._project,
            "entity": self._entity,
            "tags": [*self._tags, fidelity],
            "name": f"[{fidelity}] {name}" if fidelity in ("lossy", "unproven") else name,
            "group": group if self._group is None else str(self._group),
            "dir": folder,
            "config": results["config"],
            "reinit": "create_new",
            "settings": settings,
        }
        try:
            run = wandb.init(mode=mode, **options)
        except Exception as error:
            if mode != "online":
                raise
            _log.warning("W&B could not be reached, so the run is kept offline: %.200r", error)
            run = wandb.init(mode="offline", **options)
        sync = f"upload it with `wandb sync {Path(run.dir).parent}`"
        place = f"offline; {sync}" if run.offline else run.url
        try:
            with run:
                fill(run, results, outputs, history, folder)
        except TimeoutError:
            place = f"not all sent within {self._timeout:g} seconds; {sync}"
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
