"""One W&B run for each job."""

import io
import json
import logging
import math
import netrc
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from specloop.errors import SpecloopError, require_choice, require_number
from specloop.evaluation import other_tools
from specloop.evaluation.findings import against_speedup, findings_of
from specloop.evaluation.results import Results, task_metrics
from specloop.progress import shortest, wrapped
from specloop.reporting.privacy import without_text
from specloop.reporting.report import Report
from specloop.reporting.verdicts import faster, lossless
from specloop.storage import digest, replacing

_log = logging.getLogger(__name__)
_START_SECONDS = 30
_PROGRESS_SECONDS = 120
_LIVE_FILE = "wandb_run.json"  # the id of an unfinished job's run, and the last training step that it has
_GRACE_SECONDS = 60  # for starting and drawing, on top of the upload's own limit
_TREATMENT = ("peak_concurrency", "eager_share", "kv_budget", "kv_tokens")
_COLUMNS = ["id", "turn", "category", "prompt", "text", "finish_reason", "new_tokens", "steps", "identical", "fidelity"]
_TEXT_COLUMNS = ("id", "prompt", "text")


class WandbLogger:
    """Logs each job as one Weights & Biases run.

    No run is open while anything is timed, so W&B's service never slows the measurement.
    Online, training is logged as it goes, and an evaluation's progress between its rounds, every two minutes.

    `project`, `entity`, `name`, `group` and `tags` default to W&B's environment variables, and the project then to
    "specloop". In a sweep, WANDB_RUN_ID is the prefix of each job's id. What W&B would reject is refused at once.
    `mode="auto"` follows WANDB_MODE or `wandb offline` if set; otherwise it is online exactly when logged in.
    `timeout` is the seconds that the upload may take. Whatever W&B does, `log` returns within a minute more.

    Figures and settings are logged. `upload` may add "text" (prompts, answers, notes, the report and the config's
    own text) and "weights" (a trained head). Code, the git state, the command line and the console are never logged.
    """

    def __init__(
        self,
        *,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] | None = None,
        mode: str = "auto",
        timeout: float = 120,
        upload: Sequence[str] = (),
    ) -> None:
        require_choice("logger.mode", mode, ["auto", "online", "offline"])
        require_number("logger.timeout", timeout, 1, 1e6, "a number of seconds from 1 to 1000000")
        self._upload = list(upload) if isinstance(upload, list | tuple) else [upload]
        for kind in self._upload:
            require_choice("logger.upload", kind, ["text", "weights"])
        self._mode, self._timeout = mode, timeout
        self._run_settings = _run_settings(project=project, entity=entity, name=name, group=group, tags=tags)
        self._job: tuple[Mapping[str, Any], Path, str, str | None] | None = None
        self._live: Any = None
        self._folder, self._paused_at = Path(), time.monotonic()

    def begin(self, config: Mapping[str, Any], *, folder: Path, name: str, group: str | None) -> None:
        """Starts a job, which later calls of `progress` report on."""
        self._folder, self._paused_at = Path(folder), time.monotonic()
        self._job = config, self._folder, name, group

    def progress(self, section: str, values: Mapping[str, float]) -> None:
        """Logs `values` as `<section>/<key>` while the job runs, if W&B is online.

        After the section "train", the run stays open until `pause`.
        """
        is_due = section == "train" or time.monotonic() - self._paused_at >= _PROGRESS_SECONDS
        if self._job is not None and is_due:
            self._while_live(partial(self._send_progress, section, values))
            if section != "train":
                self.pause()

    def pause(self) -> None:
        """Uploads pending values and closes the run. The next `progress` or `log` reopens it."""
        if self._live is not None:
            run, self._live = self._live, None
            self._while_live(run.finish)
        self._paused_at = time.monotonic()

    def _while_live(self, work: Callable[[], None]) -> None:
        """After one failure the job goes on, and is logged when it ends."""
        if not self._attempt(work, self._folder):
            self._job = None

    def _send_progress(self, section: str, values: Mapping[str, float]) -> None:
        import wandb

        assert self._job is not None
        config, folder, *_ = self._job
        if self._live is None:
            if self._resolved_mode(wandb.setup().settings) != "online":
                self._job = None
                return
            self._live = wandb.init(mode="online", resume="allow", **self._options(*self._job))
            self._live.define_metric("train/*", step_metric="train/step")
        sent = _live_state(folder, config).get("step", -1)
        if values.get("step", math.inf) > sent:  # a resumed job repeats the steps since its last save
            self._live.log({f"{section}/{key}": value for key, value in values.items()})
        with replacing(folder / _LIVE_FILE) as scratch:
            scratch.write_text(
                json.dumps(
                    {"format": 1, "job": digest(config), "id": self._live.id, "step": max(sent, values.get("step", -1))}
                )
            )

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
        """Logs a finished job's results, outputs and training history.

        `outputs` are the rows of outputs.jsonl, each with its `prompt` as text.
        Each entry of `history` holds a "step" and other scalars, which are charted as `train/<key>` against it.
        """
        if not all("step" in point for point in history):
            raise SpecloopError('each entry of history needs a "step"')
        self.pause()
        if self._attempt(partial(self._send, results, outputs, Path(folder), name, group, history), folder):
            Path(folder, _LIVE_FILE).unlink(missing_ok=True)

    def _attempt(self, work: Callable[[], None], folder: Path) -> bool:
        done = threading.Event()

        def attempt() -> None:
            try:
                work()
                done.set()
            except Exception as error:
                _log.warning("W&B failed, and the results in %s are unaffected: %r", folder, error)

        # Some of the client's calls retry without a limit, and only a daemon thread can be left behind.
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(self._timeout + _GRACE_SECONDS)
        if thread.is_alive():
            _log.warning("W&B did not answer in time; upload the run later with `wandb sync` in %s", folder)
        return done.is_set()

    def _send(
        self,
        results: Mapping[str, Any],
        outputs: Sequence[Mapping[str, Any]],
        folder: Path,
        name: str,
        group: str | None,
        history: Sequence[Mapping[str, float]],
    ) -> None:
        import wandb

        fidelity, mode = results["fidelity"], self._resolved_mode(wandb.setup().settings)
        if mode == "disabled":
            return
        options = self._options(results["config"], folder, name, group)
        reasons = against_speedup(findings_of(results))
        options["tags"] += [fidelity, *(reason.code for reason in reasons)]
        if fidelity in ("lossy", "unproven"):
            options["name"] = f"[{fidelity}] {options['name']}"
        live = _live_state(folder, results["config"]) if mode == "online" else {}
        try:
            run = wandb.init(mode=mode, resume="allow" if live else None, **options)
            history = [point for point in history if point["step"] > live.get("step", -1)]
        except Exception as error:
            if mode != "online":
                raise
            _log.warning("W&B could not be reached, so the run is kept offline: %.200r", error)
            run = wandb.init(mode="offline", **options)
        sync = _how_to_upload(Path(run.dir).parent)
        place = f"offline. {sync}" if run.offline else run.url
        try:
            with _staging_in(folder), run:
                _fill(run, results, outputs, history, folder, with_text="text" in self._upload)
                if "weights" in self._upload and results.get("training") and (folder / "drafter").is_dir():
                    run.log_artifact(_checkpoint(folder / "drafter", run.id, options["config"]))
        except TimeoutError:
            place = f"not all sent within {self._timeout:g} seconds. {sync}"
        print(wrapped(f"W&B run: {place}"))

    def _options(self, config: Mapping[str, Any], folder: Path, name: str, group: str | None) -> dict[str, Any]:
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            x_disable_stats=True,
            # The metadata has the command line. A W&B account may turn code saving on, which sends the git diff too.
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            disable_git=True,
            disable_code=True,
            save_code=False,
            init_timeout=min(self._timeout, _START_SECONDS),
            finish_timeout=self._timeout,
            finish_timeout_raises=True,
        )
        chosen = self._run_settings
        name, run_id = chosen.run_name or name, chosen.run_id
        if run_id and group is not None:  # by folder, so that a resumed sweep's jobs keep their ids
            run_id = f"{run_id}-{zlib.crc32(bytes(folder.absolute())):08x}"
        return {
            "project": chosen.project or "specloop",
            "entity": chosen.entity,
            "id": _live_state(folder, config).get("id", run_id),
            "tags": list(chosen.run_tags or ()),
            "name": name,
            "group": group if chosen.run_group is None else chosen.run_group,
            "dir": os.environ.get("WANDB_DIR") or folder,
            "config": config if "text" in self._upload else without_text(config),
            "reinit": "create_new",
            "settings": settings,
        }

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


def _how_to_upload(run_folder: Path) -> str:
    """The run is in <folder>/wandb/<run>. One command with that whole path would not fit a line."""
    folder = run_folder.parents[1]
    return f"To upload it, go to {shortest(folder)} and run `wandb sync {run_folder.relative_to(folder)}`"


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """W&B keeps a copy of each table until it is uploaded, by default in the home folder. Only a variable moves it."""
    before = os.environ.get("WANDB_DATA_DIR")
    os.environ["WANDB_DATA_DIR"] = str(folder.absolute() / "wandb")
    try:
        yield
    finally:
        if before is None:
            del os.environ["WANDB_DATA_DIR"]
        else:
            os.environ["WANDB_DATA_DIR"] = before


def _live_state(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless this very job began a run in the folder."""
    path = folder / _LIVE_FILE
    state = json.loads(path.read_bytes()) if path.exists() else {}
    return state if state.get("job") == digest(config) else {}


def _run_settings(**given: Any) -> Any:
    """W&B's variables, overridden by the logger's keys. W&B's own validators check each, with no service started."""
    # The service reports its own errors even when the run is offline, and starts before the mode is known.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # slow to import, and not needed with logger=none

    settings, source = wandb.Settings(), ""
    try:
        for source, value in os.environ.items():
            settings.update_from_env_vars({source: value})
        for key, value in given.items():
            source, field = f"logger.{key}", key if key in ("project", "entity") else f"run_{key}"
            if value is not None:
                listed = value if isinstance(value, list | tuple) else [value]
                settings.update_from_dict({field: tuple(map(str, listed)) if key == "tags" else str(value)})
    except (ValueError, wandb.Error) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        if source.lower().endswith("project") and "/" in str(value):
            cause = f"{cause}; a team goes in logger.entity"
        raise SpecloopError(f"{source}: {cause}") from error
    return settings


def _in_netrc(url: str) -> bool:
    """`wandb login` keeps its key there."""
    for path in [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]:
        try:
            entry = netrc.netrc(Path(path).expanduser()).hosts.get(urlsplit(url).netloc)
            return bool(entry and entry[2])
        except (OSError, netrc.NetrcParseError):
            continue
    return False


def _fill(
    run: Any,
    results: Mapping[str, Any],
    outputs: Sequence[Mapping[str, Any]],
    history: Sequence[Mapping[str, float]],
    folder: Path,
    *,
    with_text: bool,
) -> None:
    """The figures go first, so that they survive a failure in what follows."""
    import wandb

    if history:
        run.define_metric("train/*", step_metric="train/step")
    for point in history:
        run.log({f"train/{key}": value for key, value in point.items()})
    run.summary.update({key: results[key] for key in ("fidelity", "environment")})
    findings = results.get("findings", [])
    if with_text:
        run.summary["notes"] = results["notes"]
    else:  # a message may quote a prompt, or an error of the user's code
        findings = [{key: finding.get(key) for key in ("code", "invalidates")} for finding in findings]
    run.summary["findings"] = findings
    with suppress(ValidationError):  # from Python, the figures may come without a config
        whole = Results.model_validate(results)
        run.summary.update({"lossless": lossless(whole).word, "faster": faster(whole).word})
    run.log(dict(_scalars(results)), commit=False)
    replayed = results["mode"] == "replay"
    columns = [column for column in _COLUMNS if with_text or column not in _TEXT_COLUMNS]
    table = wandb.Table(columns=[*columns], data=[_table_row(output, replayed, columns) for output in outputs])
    media = {"outputs": table, **dict(_plots(folder))}
    if with_text and (folder / "report.html").exists():
        media["report"] = wandb.Html((folder / "report.html").read_text(encoding="utf-8"), inject=False)
    run.log(media)


def _checkpoint(folder: Path, run_id: str, config: Mapping[str, Any]) -> Any:
    import wandb

    artifact = wandb.Artifact(f"drafter-{run_id}", type="model", metadata={"config": config})
    artifact.add_dir(str(folder), skip_cache=True, policy="immutable")  # no copies of the weights
    return artifact


def _plots(folder: Path) -> Iterator[tuple[str, Any]]:
    import wandb
    from PIL import Image

    if (folder / "results.json").exists():
        for name, figure in Report(folder).figures().items():
            figure.savefig(png := io.BytesIO(), format="png")
            yield f"plots/{name}", wandb.Image(Image.open(png))


def _scalars(results: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    named, scores = dict(results["metrics"]), task_metrics(results["metrics"])
    for key, bounds in results["intervals"].items():
        named |= zip((f"intervals/{key}_low", f"intervals/{key}_high"), bounds or (), strict=False)
    named |= {f"counts/{key}": count for key, count in results["counts"].items()}
    for row in results["by_depth"]:
        named |= {f"by_depth/{key}_{row['depth']}": row[key] for key in ("rate", "conditional_rate")}
    for breakdown in ("by_category", "by_turn", "by_context_length"):
        for group, row in results.get(breakdown, {}).items():
            named |= {
                f"{breakdown}/{group}/{key}": row.get(key)
                for key in ("acceptance_length", "acceptance_rate", "log_likelihood_difference", "speedup", *scores)
            }
    for task, row in results.get("by_task", {}).items():
        named |= {f"by_task/{task}/{key}": row.get(key) for key in other_tools.LABELS}
    for side, phases in results["seconds"].items():
        named |= {f"seconds/{side}_{phase}": seconds for phase, seconds in phases.items()}
    for side, figures in results.get("treatment", {}).items():
        named |= {f"treatment/{side}_{key}": figures[key] for key in _TREATMENT}
    return ((key, value) for key, value in named.items() if isinstance(value, int | float))


def _table_row(output: Mapping[str, Any], replayed: bool, columns: Sequence[str]) -> list[Any]:
    cells = {
        **output,
        "id": str(output["id"]),  # a column has one type, and a file's ids may not
        "new_tokens": len(output["token_ids"]),
        "steps": len(output["emitted_per_step"]),
        "identical": None if replayed else "baseline_token_ids" not in output,  # a replay compares nothing
    }
    return [cells.get(column) for column in columns]
