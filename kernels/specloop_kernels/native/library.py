"""Builds the C files beside this one into a library, caches it, and calls into it.

`CC` names the compiler, and `SPECLOOP_CFLAGS` replaces `-march=native`.

The library is cached in `specloop/kernels` under `XDG_CACHE_HOME`, and is built again if it is damaged. If the cache
cannot be written, each process builds its own copy.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

SOURCES = Path(__file__).parent
# No fast math, and no contraction but the explicit FMAs: a sum then rounds alike in every copy of an unrolled loop.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fopenmp", "-fPIC", "-shared"]
_INSTRUCTION_SETS = ("generic", "AVX-512", "AVX2", "NEON")
_SOFT_PAUSE = 1  # omp_pause_soft: idle threads end, and start again when they are needed

_functions: dict[str, Callable[..., int]] = {}


def available() -> bool:
    return failure() is None


def failure() -> str | None:
    """Why there are no native kernels, if there are none."""
    return library if isinstance(library := _library(), str) else None


def instruction_set() -> str:
    return _INSTRUCTION_SETS[call("instruction_set")]


def call(name: str, *arguments: Tensor | float | None) -> int:
    """A tensor is passed as its address, None as NULL, an int as int64_t and a float as double."""
    function = _functions.get(name) or _bind(name, arguments)
    return function(*[each.data_ptr() if isinstance(each, Tensor) else each for each in arguments])


def _bind(name: str, arguments: tuple[object, ...]) -> Callable[..., int]:
    if isinstance(library := _library(), str):
        raise RuntimeError(f"there are no native kernels: {library}")
    function = library[name]
    function.argtypes = [ctypes.c_double if isinstance(each, float) else ctypes.c_void_p for each in arguments]
    function.restype = ctypes.c_int64
    _functions[name] = function
    return function


@cache
def _library() -> ctypes.CDLL | str:
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    try:
        compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        command = [*compiler, *FLAGS, *shlex.split(os.environ.get("SPECLOOP_CFLAGS", native))]
    except ValueError as error:
        return f"CC or SPECLOOP_CFLAGS cannot be read ({error})"
    try:
        name = f"{_fingerprint(command)}.so"
        with suppress(OSError):  # the cache cannot be written, or code cannot be run from it
            folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
            return _load(command, folder / "specloop" / "kernels" / name)
        with TemporaryDirectory() as scratch:
            return _load(command, Path(scratch) / name)
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
        return f"{compiler[0]} could not build them ({next((line for line in lines if 'error' in line), lines[0])})"
    except FileNotFoundError:
        return f"there is no C compiler ({compiler[0]} was not found)"
    except OSError as error:
        return f"they could not be built and loaded ({error})"


def _fingerprint(command: list[str]) -> str:
    """The compiler's macros name its version and this CPU's features, so machines can share a home folder."""
    macros = _compile(*command, "-dM", "-E", "-x", "c", os.devnull)
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode()).hexdigest()[:24]


def _load(command: list[str], path: Path) -> ctypes.CDLL:
    """Jobs that start together may each build it. A rename publishes it, so none loads half a file."""
    if not _is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            logging.getLogger(__name__).info("Building the native CPU kernels, once")
            built = Path(scratch) / path.name
            _compile(*command, *sorted(SOURCES.glob("*.c")), "-o", built, "-lm")
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
            built.replace(path)
    library = ctypes.CDLL(str(path))
    with suppress(AttributeError):  # before OpenMP 5
        # A forked child has none of its parent's OpenMP threads, and would wait for them for ever.
        os.register_at_fork(before=partial(library.omp_pause_resource_all, _SOFT_PAUSE))
    return library


def _is_intact(path: Path) -> bool:
    """A library ends with its own hash: loading a truncated one would kill the process."""
    stored = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(stored[:-32]).digest() == stored[-32:]


def _compile(*command: str | Path) -> str:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=True).stdout
