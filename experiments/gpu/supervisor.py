"""Runs a part's sections in a worker process, and holds that process to its deadline."""

import faulthandler
import os
import signal
import subprocess
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.gpu.findings import Section, read_section

ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 10


def run_part(worker: Sequence[str], names: Sequence[str], seconds: float, log: Path) -> Iterator[tuple[str, Section]]:
    """Yields a section whenever it has changed. The worker's arguments are a scratch folder and the sections' names.

    A section may take half of the time that is left, and the last all of it. After one that went wrong, the rest get a
    new process.
    """
    end, waiting = time.monotonic() + seconds, list(names)
    with TemporaryDirectory(prefix="specloop-gpu-", ignore_cleanup_errors=True) as scratch:
        while waiting:
            with _process_group([*worker, scratch, *waiting], log) as process:
                while waiting:
                    name = waiting.pop(0)
                    deadline = (time.monotonic() + end) / 2 if waiting else end
                    section = yield from _follow(process, Path(scratch), name, deadline)
                    if section.went_wrong:
                        break


def _follow(
    process: subprocess.Popen[bytes], scratch: Path, name: str, deadline: float
) -> Generator[tuple[str, Section], None, Section]:
    started, shown = time.monotonic(), None
    while True:
        code = process.poll()  # before the read, so that a worker's last words are not missed
        section = read_section(scratch, name)
        if section.status == "running" and code is not None:
            section.end("failed", f"its process ended with status {code}")
        elif section.status == "running" and time.monotonic() >= deadline:
            section.end("stopped", f"its time ran out after {time.monotonic() - started:.0f} s")
            process.send_signal(signal.SIGUSR1)  # for its stack, in the log
            time.sleep(_POLL_SECONDS)
        if section != shown:
            shown = section
            yield name, section
        if section.status != "running":
            return section
        time.sleep(_POLL_SECONDS)


@contextmanager
def _process_group(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """At the exit the whole group is killed: pytest's workers and the compilers would go on holding the GPU."""
    paths = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]  # the checkout need not be installed
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that hangs in the driver may not die
            process.communicate(timeout=_SECONDS_TO_DIE)


def obey_supervisor() -> None:
    """For a worker: print its stack when it is stopped or crashes, and end its group if the supervisor is killed."""

    def end_with_supervisor() -> None:
        os.read(0, 1)  # returns when the supervisor's end of the pipe closes
        os.killpg(os.getpid(), signal.SIGKILL)

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if os.getpgrp() == os.getpid() == os.getsid(0):
        threading.Thread(target=end_with_supervisor, daemon=True).start()
