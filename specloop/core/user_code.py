"""Loading a researcher's function, and blaming it precisely when it fails."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from specloop.errors import SpecloopError


def load_function(key: str, function: str | Callable[..., Any]) -> Callable[..., Any]:
    """Resolve "file.py:name" or "package.module:name". A callable is returned as it is."""
    if not isinstance(function, str) and is_function(function):
        return function
    source, _, name = str(function).rpartition(":")
    if not source or not name:
        raise SpecloopError(f"{key} must look like file.py:function, got {function!r}")
    with blamed_on(f"{key}: loading {source}"):
        module = (
            _run_file(key, Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
        )
    found: Any = getattr(module, name, None)
    if not is_function(found):
        defined = [
            label for label, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise SpecloopError(f"{key}: {source} has no function {name!r}; it defines {', '.join(defined) or 'none'}")
    return found


def is_function(value: object) -> bool:
    """A Triton kernel counts. One inside `triton.autotune` is not callable."""
    return callable(value) or type(value).__module__.startswith("triton.")


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _run_file(key: str, path: Path) -> ModuleType:
    """Run the file afresh, so that the jobs of a sweep share none of its state."""
    if not path.is_file():
        raise SpecloopError(f"{key}: no such file: {path.absolute()}")
    path = path.resolve()
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours, as a script can
    # Compiled from source: cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


class blamed_on:
    """Turn an exception from a plug-in into one error that names the plug-in and its line."""

    def __init__(self, culprit: str) -> None:
        self._culprit = culprit

    def __enter__(self) -> None: ...

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, SpecloopError):
            hints = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
            cause = f"{type(error).__name__}: {error}{_location(error)}{hints}"
            raise SpecloopError(f"{self._culprit} raised {cause}") from error


def _location(error: Exception) -> str:
    """The innermost frame outside specloop, Python and installed libraries."""
    libraries = (str(Path(__file__).parents[1]), str(Path(traceback.__file__).parent), "<frozen")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename:
            return f" ({frame.filename}, line {frame.lineno})"
    return ""
