"""Progress lines on stderr. It imports nothing of the project, so any part may say what it is doing.

Parts name their work with `doing`, which prints nothing. Inside `narrating`, as in a command, that work is named
whenever the output has been silent for some seconds, and every line is wrapped to 80 columns.
"""

import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

WIDTH = 80
_LEAST_PATIENCE, _MOST_PATIENCE = 5.0, 15.0  # seconds of silence
_COMMANDS_FILE = "serving.txt"
_STARTED_IN = Path.cwd()  # hydra.job.chdir moves the process, and not the user's shell

Detail = str | Callable[[], str]


class _Narrator:
    """Breaks silences from a thread. The thread sleeps until a line is due, so it leaves timed code alone."""

    def __init__(self, folder: Path | None, job: str) -> None:
        self.folder, self.job = folder, job
        self._started = self._last_output = time.monotonic()
        self._work: tuple[str, Detail, float] = ("Working", "", self._started)
        self._commands: list[str] = []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="specloop-progress", daemon=True)
        self._thread.start()

    def doing(self, activity: str, detail: Detail) -> None:
        current, _, since = self._work
        self._work = activity, detail, since if activity == current else time.monotonic()

    def heard(self) -> None:
        self._last_output = time.monotonic()

    def seconds_to_next_line(self) -> float:
        """A long job gets fewer lines."""
        now = time.monotonic()
        patience = min(max(_LEAST_PATIENCE, (now - self._started) / 10), _MOST_PATIENCE)
        return self._last_output + patience - now

    def keep_commands(self, text: str, path: Path) -> None:
        self._commands.append(text)
        path.write_text("\n\n".join(self._commands) + "\n", encoding="utf-8")

    def end(self) -> None:
        self._ended.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._ended.wait(max(self.seconds_to_next_line(), 0)):
            if self.seconds_to_next_line() <= 0:
                self.heard()
                with suppress(OSError):  # a closed pipe is for the job itself to meet
                    self._name_the_work()

    def _name_the_work(self) -> None:
        activity, detail, since = self._work
        detail = detail if isinstance(detail, str) else detail()
        doing = f"{activity}: {detail}" if detail else activity
        say(of_job(f"{doing} ({time.monotonic() - since:.0f} s)"))


_narrators: list[_Narrator] = []


@contextmanager
def narrating(folder: Path | None = None, job: str = "") -> Iterator[None]:
    """Break every silence with the present activity.

    `folder` is the run's, which takes the commands of `advise`. In a sweep, `job` starts each line of progress.
    """
    narrator = _Narrator(folder, job)
    _narrators.append(narrator)
    try:
        yield
    finally:
        narrator.end()
        _narrators.remove(narrator)


def doing(activity: str, detail: Detail = "") -> None:
    """Name the work that starts now. A function as `detail` is called only when a line is due."""
    for narrator in _narrators:
        narrator.doing(activity, detail)


def begin(activity: str, detail: Detail = "") -> None:
    """As `doing`, for work that is usually long: a command says it at once."""
    doing(activity, detail)
    if _narrators:
        say(of_job(activity))


def of_job(line: str) -> str:
    """In a sweep, the line with its job's name before it."""
    job = next((narrator.job for narrator in _narrators if narrator.job), "")
    return f"[{job}] {line}" if job else line


def heard() -> None:
    """Note that progress has just been shown in another way, such as by a bar."""
    for narrator in _narrators:
        narrator.heard()


def is_narrating() -> bool:
    return bool(_narrators)


def is_line_due(within: float) -> bool:
    """Whether a silence would have to be broken within so many seconds."""
    return any(narrator.seconds_to_next_line() <= within for narrator in _narrators)


def say(message: str) -> None:
    heard()
    text = "\n".join(map(wrapped, message.split("\n"))) if _narrators else message
    sys.stderr.write(f"{text}\n")  # in one piece, since two threads write
    sys.stderr.flush()


def advise(text: str) -> None:
    """Say a text whose indented lines are commands, each under a heading. A run keeps those in a file instead."""
    lines = text.split("\n")
    prose = [line for line in lines if not line.startswith(" ")]
    if len(prose) < len(lines) and _narrators and (folder := _narrators[-1].folder):
        path = folder / _COMMANDS_FILE
        with suppress(OSError):  # then they are printed
            _narrators[-1].keep_commands(text, path)
            remarks = [line for line in prose if not line.endswith(":")]
            text = "\n".join([*remarks, f"The commands that serve it are in {shortest(path)}"])
    say(text)


def wrapped(line: str, indent: int = 2) -> str:
    """Wrap at 80 columns. A word, a `quoted command` and an indented line, which is a command too, stay whole."""
    if line.startswith(" "):
        return line
    glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), line)
    text = textwrap.fill(glued, WIDTH, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)
    return text.replace("\0", " ")


def shortest(path: Path) -> Path:
    """The path from the folder that the command was started in, if it lies inside."""
    return path.relative_to(_STARTED_IN) if path.is_relative_to(_STARTED_IN) else path
