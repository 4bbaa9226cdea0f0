"""Running a command: `hydra.main`, failures as one message, and one visible run under torchrun."""

import functools
import logging
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from specloop.cli.baselines import Compare, run_baselines
from specloop.cli.config import CONFIG_DIR, check_overrides, output_folder, parse_override, swept_keys
from specloop.cli.direction import maximise
from specloop.cli.folders import RESULT_FILES, held, keep_earlier_results
from specloop.cli.method_keys import method_keys
from specloop.cli.placement import require_places
from specloop.cli.sweep import Task, sweep_of
from specloop.compat.hydra import command_line
from specloop.core.user_code import isolated_imports
from specloop.errors import SpecloopError

if TYPE_CHECKING:
    from torch.distributed import Store

_REPORT_TIMEOUT = timedelta(seconds=5)
_RESULTS = ("results.json", "results.previous.json", "audit.json", "plan.json")
_HYDRA_FILES = ("multirun.yaml", "*.log", ".hydra", ".hydra/*", "[0-9]*/", "[0-9]*/*.log", "[0-9]*/.hydra/*")
_store: "Store | None" = None
_swept: list[str] = []
_until_the_end = ExitStack()  # of the command. Not the callback's own, since launchers pickle that


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def command(config_name: str, *, compare: Compare | None = None) -> Callable[[Task], Callable[[], Any]]:
    """`hydra.main` over our configs, with the overrides and the output folder checked first.

    A command that has `compare` can run experiment=baselines, which ends by calling it.
    """

    def decorate(job: Task) -> Callable[[], Any]:
        @functools.wraps(job)
        def checked() -> Any:
            typed = list(sys.argv)
            try:
                return _run_command(config_name, job, compare)
            except Exception as error:  # from a sweep of our own: `hydra.main` turns its errors into exits
                refusal = str(error) if isinstance(error, HydraException) else _refusal(error)
                if wants_traceback() or not refusal:
                    raise
                raise SystemExit(f"Error: {refusal.removeprefix('Error: ')}") from None
            except KeyboardInterrupt:
                if not wants_traceback():  # not an exit: a shell's loop stops only if the signal ends the process
                    sys.excepthook = lambda *_: None
                raise
            finally:
                sys.argv[:] = typed

        return checked

    return decorate


def _run_command(config_name: str, job: Task, compare: Compare | None) -> Any:
    keys = [] if command_line().shell_completion else method_keys(command_line().overrides)
    words = {key.word for key in keys}
    sys.argv[:] = [word for word in sys.argv if word not in words]  # Hydra cannot read them
    given = command_line()
    if not (given.config_path or given.shell_completion or wants_traceback()):
        _check_command(given.config_name or config_name, given)
    # A launcher's workers do not see the command line.
    swept = swept_keys([*given.overrides, *(key.override for key in keys)])

    @functools.wraps(job)
    def isolated(config: DictConfig) -> Any:
        return _run_job(job, config, swept)

    with _prepared(config_name, given):
        sweep = sweep_of(config_name, command_line(), keys)
        has_baselines = sweep is not None and "baselines" in sweep.config
        if sweep is not None and not (has_baselines or sweep.is_multirun):
            sys.argv[:] = _with_overrides(sweep.for_one_run())
        elif sweep is not None and _runs(given):
            if not has_baselines:
                return sweep.run_by_drafter(isolated)
            if compare is None:
                raise SpecloopError("experiment=baselines is for python -m specloop.train_eval")
            return run_baselines(sweep, isolated, compare)
        return hydra.main(config_path=CONFIG_DIR, config_name=config_name, version_base="1.3")(isolated)()


@contextmanager
def _prepared(command: str, given: Namespace) -> Iterator[None]:
    """Adds `Preparation` by an override, so that a user's own primary config has it too."""
    if command in RESULT_FILES and _runs(given) and not (given.shell_completion or given.experimental_rerun):
        callback = f"{{_target_: {__name__}.Preparation, command: {command}}}"
        sys.argv[:] = _with_overrides([f"++hydra.callbacks.preparation={callback}"])
    with _until_the_end:
        yield


class Preparation(Callback):
    """Runs once the config is composed, and before Hydra writes in the output folder or builds the sweeper."""

    def __init__(self, command: str) -> None:
        self._command = command

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with _ending_the_command():
            self._take(config.hydra.run.dir, sweep=False)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with _ending_the_command():
            maximise(config.hydra)
            require_places(config)
            self._take(config.hydra.sweep.dir, sweep=True)

    def _take(self, name: object, *, sweep: bool) -> None:
        folder = Path(str(name))
        _until_the_end.enter_context(held(folder.absolute(), self._command))
        if copy := keep_earlier_results(folder, self._command, sweep=sweep):
            print(f"This folder's earlier results are kept in {copy}", file=sys.stderr, flush=True)


@contextmanager
def _ending_the_command() -> Iterator[None]:
    """Hydra would turn a callback's exception into a warning, and go on."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"Error: {_refusal(error) or repr(error)}") from error


def _runs(given: Namespace) -> bool:
    return not (given.help or given.hydra_help or given.cfg or given.info)


def _run_job(job: Callable[[DictConfig], Any], config: DictConfig, swept: list[str]) -> Any:
    _swept[:] = swept
    setup = HydraConfig.get()
    with isolated_imports(Path(setup.runtime.cwd), in_sweep=setup.mode is RunMode.MULTIRUN):
        return job(config)


def is_swept(override: str) -> bool:
    """Whether one of the running job's overrides takes other values in other jobs of its sweep."""
    sweeper = HydraConfig.get().sweeper
    keys = [*_swept, *(sweeper.get("params") or ()), *(sweeper.get("search_space") or ())]
    return override.partition("=")[0].lstrip("+") in {key.lstrip("+") for key in keys}


def shareable_overrides() -> list[str]:
    """The running job's overrides, without the values that may be a user's text."""
    from specloop.reporting.privacy import WITHHELD, shareable

    setup, lines = HydraConfig.get(), []
    for line in setup.overrides.task:
        override = parse_override(line)
        key, value = override.key_or_group, override.value()
        is_choice = any(key == group.partition("@")[0] for group in setup.runtime.choices)
        is_safe = (is_choice and isinstance(value, str)) or shareable(key, value) == value
        lines.append(line if is_safe else f"{override.get_key_element()}={WITHHELD}")
    return lines


def _check_command(config_name: str, given: Namespace) -> None:
    runs = _runs(given)
    folder = output_folder(config_name, given.overrides, given.config_dir, sweep=given.multirun) if runs else None
    try:
        if given.overrides:
            check_overrides(config_name, given.overrides, given.config_dir)
        if folder is not None:
            _require_writable(folder)
    except SpecloopError as error:
        raise SystemExit(f"Error: {error}{'' if folder is None else _EarlierResults(folder).note()}") from None


def _require_writable(folder: Path) -> None:
    """Hydra writes there before any job starts, and would fail with a traceback."""
    advice = "set hydra.run.dir, or hydra.sweep.dir for a sweep, to a folder that you can write in"
    try:
        TemporaryFile(dir=next(filter(os.path.lexists, (folder, *folder.parents)))).close()
    except OSError as error:
        raise SpecloopError(f"cannot write in {folder}: {error.strerror}; {advice}") from None
    for path in (path for pattern in _HYDRA_FILES for path in folder.glob(pattern)):
        if not os.access(path, os.W_OK):
            raise SpecloopError(f"cannot write {path}: it is read-only; {advice}")


class _EarlierResults:
    """The results that a folder held before this command, which must not pass for its own if it fails."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._times = set(self._files().values())

    def note(self) -> str:
        earlier = [(time, file) for file, time in self._files().items() if time in self._times]
        if not earlier:
            return ""
        time, file = max(earlier)  # a rename keeps the time
        when = f"{datetime.fromtimestamp(time / 1e9):%Y-%m-%d %H:%M:%S}"
        others = "" if file.parent == self._folder else " So are the other jobs' results."
        return f"\n{file} is from an earlier command, which finished at {when}, and not from this one.{others}"

    def _files(self) -> dict[Path, int]:
        with suppress(OSError):
            files = (file for name in _RESULTS for each in (name, f"[0-9]*/{name}") for file in self._folder.glob(each))
            return {file: file.stat().st_mtime_ns for file in files}
        return {}


def wants_traceback() -> bool:
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


def _refusal(error: BaseException) -> str | None:
    """The message for a failure that the user can mend. None for a bug, which keeps its traceback."""
    if isinstance(error, SpecloopError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    # torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError) or any(text in str(error) for text in ("out of memory", "can't allocate memory")):
        cause = str(error).partition("\n")[0] or "MemoryError"
        return f"out of memory ({cause}); lower engine.batch_size, engine.max_num_tokens or data.max_new_tokens"
    return None


@contextmanager
def refusals_without_traceback() -> Iterator[None]:
    """A refusal is one message. In a sweep, any failure ends its own job alone."""
    earlier = _EarlierResults(Path(HydraConfig.get().runtime.output_dir))
    try:
        yield
    except (Exception, SystemExit) as error:
        refusal, sweep = _refusal(error), HydraConfig.get().mode is RunMode.MULTIRUN
        if not sweep and refusal and not wants_traceback():
            raise SystemExit(f"Error: {refusal}{earlier.note()}") from None
        if note := earlier.note():
            error.add_note(note.lstrip())
        if not sweep:
            raise
        # An exit would end the whole sweep. Hydra reports only its first failure, and only at the end.
        cause = (refusal or repr(error)) + note
        logging.getLogger(__name__).error("This job failed: %s", cause, exc_info=wants_traceback() or not refusal)
        traceback.clear_frames(error.__traceback__)  # Hydra keeps the error, and its frames would keep the job's memory
        raise CompactHydraException(f"Error: {cause}") from None


@contextmanager
def as_one_run() -> Iterator[None]:
    """Around Hydra. It makes its folders before a job starts, so every rank but the first gives it a scratch one."""
    global _store
    if world_size() == 1:
        yield
        return
    import torch.distributed as dist

    try:
        store, rank, _ = next(dist.rendezvous("env://"))
    except (ValueError, dist.DistError) as error:
        raise SystemExit(f"Error: WORLD_SIZE is {world_size()}, but the ranks cannot meet: {error}") from None
    _store = dist.PrefixStore(f"specloop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    with TemporaryDirectory(prefix="specloop-") as scratch:
        if rank:
            folders = [f"hydra.{mode}.dir='{scratch}'" for mode in ("run", "sweep")]
            sys.argv[:] = _with_overrides([*folders, "++hydra.hydra_logging.root.level=ERROR"])
        yield
    if dist.is_initialized():  # not after a failure, when it may wait for ranks that are elsewhere
        dist.destroy_process_group()


@contextmanager
def failures_reported() -> Iterator[None]:
    """Around a job. Under torchrun a failure ends a sweep too, because the ranks may no longer be in step."""
    if world_size() == 1:
        with refusals_without_traceback():
            yield
        return
    setup = HydraConfig.get()
    earlier = _EarlierResults(Path(setup.runtime.output_dir))
    try:
        if not setup.launcher["_target_"].endswith(".BasicLauncher"):
            raise SpecloopError("a launcher starts processes of its own; under torchrun, sweep with -m alone")
        if setup.job.chdir:
            raise SpecloopError("hydra.job.chdir would give each rank another working directory; leave it unset")
        yield
    except Exception as error:
        refusal = None if wants_traceback() else _refusal(error)
        with _first_to_fail() as first:
            if first or not refusal:
                message = f"Error: {refusal}" if refusal else traceback.format_exc()
                print(message + earlier.note(), file=sys.stderr, flush=True)
        raise SystemExit(1) from None


@contextmanager
def _first_to_fail() -> Iterator[bool]:
    """Later failures repeat the first, or follow from it. They wait for its message: one exit stops every rank."""
    first = True
    with suppress(RuntimeError):  # the store may have gone with its machine
        first = _store is None or _store.add("failures", 1) == 1
    yield first
    with suppress(RuntimeError):
        if _store is not None and first:
            _store.set("reported", "")
        elif _store is not None:
            _store.wait(["reported"], _REPORT_TIMEOUT)


def _with_overrides(overrides: list[str]) -> list[str]:
    """The command line with these straight after the user's: the last one wins, and no flag may come between two."""
    given = command_line().overrides
    end = max((index + 1 for index, word in enumerate(sys.argv) if index and word in given), default=len(sys.argv))
    return [*sys.argv[:end], *overrides, *sys.argv[end:]]
