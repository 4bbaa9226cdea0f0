"""Loading a researcher's code with its own helper modules, and naming its line when it fails."""

import ast
import builtins
import functools
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from specloop.errors import SpecloopError

# Never a user's code, even in a checkout. `transformers_modules` holds the remote code of models.
FRAMEWORK = ("specloop", "specloop_kernels", "torch", "transformers", "transformers_modules", "triton")
_STANDARD_LIBRARY = Path(traceback.__file__).parent

_folders: dict[Path, "_Folder"] = {}


def load_function(key: str, function: str | Callable[..., Any]) -> Callable[..., Any]:
    """Resolve "file.py:name" or "package.module:name". A callable is returned as it is."""
    if not isinstance(function, str) and is_function(function):
        return function
    source, _, name = str(function).rpartition(":")
    if not source or not name:
        raise SpecloopError(f"{key} must look like file.py:function, got {function!r}")
    with blamed_on(f"{key}: loading {source}"):
        if source.endswith(".py"):
            module = _run_file(key, Path(source).expanduser())
        else:
            claim_for_job(key, source)
            module = importlib.import_module(source)
    found: Any = getattr(module, name, None)
    if not is_function(found):
        defined = [
            label for label, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise SpecloopError(f"{key}: {source} has no function {name!r}; it defines {', '.join(defined) or 'none'}")
    return found


def is_function(value: object) -> bool:
    """A Triton kernel counts. One inside `triton.autotune` is not callable."""
    return callable(value) or is_kernel(value)


def is_kernel(value: object) -> bool:
    return type(value).__module__.startswith("triton.")


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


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
    libraries = (str(Path(__file__).parents[1]), str(_STANDARD_LIBRARY), "<frozen")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename:
            return f" ({frame.filename}, line {frame.lineno})"
    return ""


@dataclass
class _Job:
    """`inherited` holds the modules that were imported before the job, and `named` the packages that it asks for."""

    inherited: set[str]
    in_sweep: bool
    named: set[str] = field(default_factory=set)
    set_aside: dict[str, ModuleType] = field(default_factory=dict)


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def isolated_imports(working_dir: Path, *, in_sweep: bool = False) -> Iterator[None]:
    """Wrap a job, so that the next job imports the user's modules afresh and shares none of their state.

    A sweep's job does not share even the modules that the calling program has imported.
    """
    job, path = _Job(set(sys.modules), in_sweep), list(sys.path)
    token = _job.set(job)
    try:
        yield
    finally:
        _job.reset(token)
        added = [entry for entry in sys.path if entry not in path]
        roots = {working_dir.resolve(), *_folders, *(Path(entry).resolve() for entry in added)}
        in_use = set()
        for name in [name for name in sys.modules if "." not in name and name not in job.inherited]:
            spec = getattr(sys.modules[name], "__spec__", None)
            if spec is None:
                continue
            is_local = not _is_library(spec) and _import_root(spec) in roots
            if is_local or _is_users(spec):
                _unload(name)
            elif name in job.named and _import_root(spec):
                _unload_python(name)
            else:
                in_use.add(_import_root(spec))
        sys.modules.update(job.set_aside)
        sys.path[:] = [entry for entry in sys.path if entry in path or Path(entry).resolve() in in_use]
        _folders.clear()


def claim_for_job(key: str, name: str) -> None:
    """Make a package's state last only for this job. Call it before importing a part by its dotted name."""
    job, package = _job.get(), name.partition(".")[0]
    if job is None or package in FRAMEWORK or package in sys.stdlib_module_names - {"__main__"}:
        return
    if package == "__main__":
        if job.in_sweep:
            raise SpecloopError(
                f"{key}: __main__ cannot be run afresh, so the sweep's jobs would share its globals; "
                "put the part in a file, and name it as file.py:name"
            )
        return
    job.named.add(package)
    if job.in_sweep:
        _set_aside(package, job)
        for file in module_files(name, user_path()):
            _set_aside_imports(file, job)


def _set_aside_imports(file: Path, job: _Job) -> None:
    """The calling program's copies of the user's modules that this file imports, directly or not."""
    files = imported_files(file)
    stems = {each.parent.name if each.stem == "__init__" else each.stem for each in files}
    for name in [name for name in job.inherited - {"__main__"} if name.rpartition(".")[2] in stems]:
        source = getattr(sys.modules.get(name), "__file__", None)
        package = name.partition(".")[0]
        if (
            source
            and Path(source).resolve() in files
            and _is_users(getattr(sys.modules.get(package), "__spec__", None))
        ):
            _set_aside(package, job)


def _set_aside(package: str, job: _Job) -> None:
    """The calling program's copy of a package, which is put back when the job ends."""
    if package in job.inherited and _import_root(getattr(sys.modules.get(package), "__spec__", None)):
        modules = _unload_python(package)
        job.inherited -= modules.keys()
        job.set_aside |= modules


def _is_users(spec: ModuleSpec | None) -> bool:
    """Libraries may lie anywhere, as after `pip install --target`. Their metadata or compiled code gives them away."""
    root = _import_root(spec)
    if spec is None or root is None or _is_library(spec):
        return False
    has_extensions = any(map(_is_extension, _modules_of(spec.name).values()))
    return not has_extensions and not any(root.glob("*.dist-info"))


def _is_extension(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), ExtensionFileLoader)


def _unload_python(package: str) -> dict[str, ModuleType]:
    """All but its compiled extensions, which a process initialises once."""
    return {name: sys.modules.pop(name) for name, module in _modules_of(package).items() if not _is_extension(module)}


def _run_file(key: str, path: Path) -> ModuleType:
    """Run the file afresh. Files of one folder share their helper modules, until one of those is edited."""
    if not path.is_file():
        raise SpecloopError(f"{key}: no such file: {path.absolute()}")
    path = path.resolve()
    if (job := _job.get()) and job.in_sweep:
        _set_aside_imports(path, job)
    if path.parent not in _folders or _folders[path.parent].was_edited():
        _folders[path.parent] = _Folder(path.parent)
    folder = _folders[path.parent]
    folder.activate()
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    loader = _Loader(name, str(path), folder)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


class _Folder:
    """The helper modules beside a user's file, which it imports as a script would. Installed libraries come first.

    Two folders may each have a `helper.py`, and `sys.modules` has room for one. So a folder's code runs with an
    `__import__` of its own, which swaps the folder's modules in. They keep their plain names, which pickles need.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.builtins = {**vars(builtins), "__import__": self._import, "__specloop_folder__": self}
        self.sources: dict[Path, bytes] = {}
        self.swapped_out: dict[str, dict[str, ModuleType]] = {}
        self.provides = functools.cache(self._provides)

    def was_edited(self) -> bool:
        return any(not file.is_file() or file.read_bytes() != source for file, source in self.sources.items())

    def activate(self) -> None:
        """Swap in ahead of time, for `importlib.import_module`, which does not call `__import__`."""
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        if str(self.path) not in sys.path:
            sys.path.append(str(self.path))  # for child processes, and for a `_target_` that names a helper
        importlib.invalidate_caches()
        self.provides.cache_clear()
        for name in [name for name, module in sys.modules.items() if "." not in name and _owner(module)]:
            if self.provides(name):
                self._swap_in(name)

    def _provides(self, name: str) -> bool:
        if not (own := PathFinder.find_spec(name, [str(self.path)])):
            return False
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _Finder)
        usual = next(filter(None, specs), own)
        # As in Python, a folder with no __init__.py yields to a real module.
        return not _is_library(usual) and bool(own.origin or not usual.origin or _import_root(usual) in _folders)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = (globals["__package__"] or "" if level else name).partition(".")[0]
        displaced = self._swap_in(top) if self.provides(top) else {}
        try:
            return builtins.__import__(name, globals, locals, fromlist, level)
        finally:
            if displaced:
                self.swapped_out[top] = _unload(top)
                sys.modules.update(displaced)

    def _swap_in(self, name: str) -> dict[str, ModuleType]:
        """Returns the calling program's own modules of that name, which must be put back."""
        displaced = {}
        if (present := sys.modules.get(name)) is not None:
            owner = _owner(present)
            if owner is self or (owner is None and _import_root(present.__spec__) == self.path):
                return {}
            if owner:
                owner.swapped_out[name] = _unload(name)
            else:
                displaced = _unload(name)
        sys.modules.update(self.swapped_out.pop(name, {}))
        return displaced


class _Finder:
    """Finds a helper module in the folder of the user's code that is importing it."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        callers = (frame.f_builtins.get("__specloop_folder__") for frame, _ in traceback.walk_stack(None))
        folder, top = next(filter(None, callers), None), name.partition(".")[0]
        if folder is None or not folder.provides(top) or (path and _owner(sys.modules.get(top)) is not folder):
            return None
        if spec := PathFinder.find_spec(name, path or [str(folder.path)]):
            spec.loader_state = folder
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.loader.path, folder)
            elif not spec.origin:  # a plain list, or the package would also take in other folders' of its name
                spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: _Folder) -> None:
        super().__init__(name, path)
        self._folder = folder

    def exec_module(self, module: ModuleType) -> None:
        # Compiled from source: cached bytecode can miss an edit made within the same second.
        source = self._folder.sources[Path(self.path)] = Path(self.path).read_bytes()
        module.__dict__["__builtins__"] = self._folder.builtins
        exec(compile(source, self.path, "exec"), module.__dict__)


def _owner(module: object) -> _Folder | None:
    state = getattr(getattr(module, "__spec__", None), "loader_state", None)
    return state if isinstance(state, _Folder) else None


def _modules_of(package: str) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.startswith(package) and name.partition(".")[0] == package]
    return {name: sys.modules[name] for name in names}


def _unload(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in _modules_of(package)}


def _import_root(spec: ModuleSpec | None) -> Path | None:
    """The folder that holds a top-level module or package."""
    if spec is None or not (spec.submodule_search_locations or spec.has_location):
        return None
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent.resolve()


def _is_library(spec: ModuleSpec) -> bool:
    root = _import_root(spec)
    return root is None or spec.name in FRAMEWORK or is_installed(root)


def is_installed(path: Path) -> bool:
    return path.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def user_path() -> list[Path]:
    """The entries of `sys.path` that hold no installed library, less those that `load_function` added."""
    entries = [Path(entry).resolve() for entry in sys.path]
    return [path for path in entries if not is_installed(path) and (path not in _folders or path == Path.cwd())]


def imported_files(file: Path) -> set[Path]:
    """The file, and the user's modules that it imports, directly or not. Nothing is run, so lazy imports count too."""
    found, waiting = set(), [file]
    while waiting:
        if (file := waiting.pop().resolve()) not in found:
            found.add(file)
            waiting += _direct_imports(file)
    return found


def _direct_imports(file: Path) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # compiled code, or a helper that is never imported
        return
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    roots = [root, file.parent, *user_path()]
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents)[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from module_files(".".join(filter(None, (node.module, alias.name))), places)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            if node.args and isinstance(named := node.args[0], ast.Constant):
                yield from module_files(str(named.value), roots)
            else:  # it could be any neighbour
                yield from (*file.parent.glob("*.py"), *file.parent.glob("*/*.py"))


def module_files(name: str, roots: Sequence[Path], *, whole_package: bool = False) -> list[Path]:
    """The files that importing a dotted name would run, under the first root that has any."""
    parts = name.split(".")
    for root in () if parts[0] in FRAMEWORK else roots:
        stems = [root.joinpath(*parts[: end + 1]) for end in range(len(parts))]
        files = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py") if file.is_file()]
        if files := [*files, *(stems[-1].glob("*.py") if whole_package else ())]:
            return files
    return []
