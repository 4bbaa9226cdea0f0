"""A researcher's code: loading it with its own helper modules, naming its line when it fails, and hashing it."""

import argparse
import ast
import builtins
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import numbers
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from specloop.errors import SpecloopError

# Never a user's code, even in a checkout. `transformers_modules` holds the remote code of models.
_FRAMEWORK = ("specloop", "specloop_kernels", "torch", "transformers", "transformers_modules", "triton")
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_CONSTANTS = (type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, PurePath, re.Pattern)

_folders: dict[Path, "_Folder"] = {}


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


# Loading


@contextmanager
def isolated_imports() -> Iterator[None]:
    """Around a job of a sweep: the next job imports the user's modules afresh, and shares none of their state."""
    modules, path = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        added = [entry for entry in sys.path if entry not in path]
        roots = {Path.cwd(), *_folders, *(Path(entry).resolve() for entry in added)}
        in_use = set()
        for name in [name for name in sys.modules if "." not in name and name not in modules]:
            spec = getattr(sys.modules[name], "__spec__", None)
            if spec and _is_library(spec):
                in_use.add(_import_root(spec))
            elif spec and _import_root(spec) in roots:
                _unload(name)
        sys.path[:] = [entry for entry in sys.path if entry in path or Path(entry).resolve() in in_use]
        _folders.clear()


def _run_file(key: str, path: Path) -> ModuleType:
    """Run the file afresh. Files of one folder share their helper modules, until one of those is edited."""
    if not path.is_file():
        raise SpecloopError(f"{key}: no such file: {path.absolute()}")
    path = path.resolve()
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


def _unload(package: str) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.startswith(package) and name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}


def _import_root(spec: ModuleSpec | None) -> Path | None:
    """The folder that holds a top-level module or package."""
    places = list(spec.submodule_search_locations or [spec.origin] * spec.has_location) if spec else []
    return Path(str(places[0])).parent.resolve() if places else None


def _is_library(spec: ModuleSpec) -> bool:
    root = _import_root(spec)
    return root is None or spec.name in _FRAMEWORK or _is_installed(root)


def _is_installed(path: Path) -> bool:
    return path.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


# Hashing


def code_digest(obj: object) -> str | None:
    """A hash of the user's code behind a function, a class or an instance, or None if that code cannot be known.

    It covers the object's file and the user modules that it imports, also inside functions. It also covers the
    functions, classes and constants that the object reaches in memory, as those may differ from the files. In a
    notebook there is nothing else, so every global that it reaches counts, and one that cannot be hashed gives None.

    An instance counts as its class and the functions and classes among its attributes; its other state does not count.
    Libraries count by name alone. Moving the files changes nothing.
    """
    hasher = _CodeHasher()
    try:
        if isinstance(obj, type | functools.partial) or inspect.isroutine(obj) or not hasattr(obj, "__dict__"):
            hasher.add(obj if callable(obj) else type(obj))
        else:
            code = (type, FunctionType, functools.partial)
            hasher.add((type(obj), {name: value for name, value in vars(obj).items() if isinstance(value, code)}))
    except (_Unhashable, OSError, RecursionError):
        return None
    return hasher.hexdigest()


class _Unhashable(Exception): ...


class _CodeHasher:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no id is reused
        self._files: dict[Path, bytes] = {}

    def hexdigest(self) -> str:
        self._write(sorted(self._files.values()))
        return self._hash.hexdigest()[:24]

    def add(self, value: Any) -> None:
        import numpy
        import torch  # here, so that --help does not wait for it

        if isinstance(value, (*_CONSTANTS, torch.dtype, torch.device)):
            return self._write(value)
        if isinstance(value, list | tuple | set | frozenset | Mapping):
            items = value.items() if isinstance(value, Mapping) else value
            self._write(type(value).__name__, len(value))
            for item in sorted(items, key=repr) if isinstance(value, set | frozenset) else items:
                self.add(item)
            return None
        if id(value) in self._seen:
            return self._write("again", self._seen[id(value)][0])
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, torch.Tensor):
            self._write(value.dtype, value.shape)
            self._hash.update(value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(value, numpy.ndarray):
            self.add((value.shape, value.tolist() if value.dtype.hasobject else (str(value.dtype), value.tobytes())))
        elif isinstance(value, CodeType):
            self.add((value.co_code, value.co_names, value.co_varnames, value.co_consts))
        elif isinstance(value, ModuleType):
            if not self._add_source(vars(value)):
                self._write(value.__name__)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, MethodType):
            self.add((value.__func__, type(value.__self__)))
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, property):
            self.add((value.fget, value.fset))
        elif wrapped := _wrapped(value):
            self.add(wrapped)
        elif inspect.isroutine(value) or isinstance(value, numpy.ufunc):
            self._write(getattr(value, "__name__", None))
        elif type(value).__module__ in ("typing", "dataclasses", "logging"):  # markers and loggers compute nothing
            pass
        elif hasattr(value, "__dict__") and (
            isinstance(value, torch.nn.Module | SimpleNamespace | argparse.Namespace)
            or dataclasses.is_dataclass(value)
            or _is_users(_namespace_of(type(value)))
        ):
            self.add((type(value), vars(value)))
        else:
            raise _Unhashable
        return None

    def _add_class(self, kind: type) -> None:
        self._write(kind.__qualname__)
        if self._add_source(namespace := _namespace_of(kind)):
            self.add(kind.__bases__)
            for name, member in vars(kind).items():
                if _is_code(member) or not (name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(member)):
                    self._add_global(name, member, namespace)

    def _add_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if not self._add_source(namespace):
            self._write(function.__qualname__)
            return self.add(_wrapped(function))  # a library's decorator may hold a user's function
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                self.add(cell.cell_contents)
        instructions = list(_instructions(function.__code__))
        read, written, attributes, imported = (
            {each.argval for each in instructions if each.opname in opnames}
            for opnames in (
                ("LOAD_GLOBAL", "LOAD_NAME"),
                ("STORE_GLOBAL",),
                ("LOAD_ATTR", "LOAD_METHOD"),
                ("IMPORT_NAME",),
            )
        )
        for name in sorted((read - written) & namespace.keys()):
            self._add_global(name, value := namespace[name], namespace)
            if isinstance(value, ModuleType) and _is_users(vars(value)):
                for attribute in sorted(attributes & vars(value).keys()):
                    self._add_global(attribute, vars(value)[attribute], vars(value))
        if not _has_source(namespace):
            for name in filter(None, imported):
                self._add_import(name, _user_path(), whole_package=True)
        return None

    def _add_global(self, name: str, value: object, namespace: Mapping[str, Any]) -> None:
        """A module's source stands for its mutable globals, which are often caches. A script's is the last resort."""
        if name.startswith("__") and not _is_code(value):
            return
        if _has_source(namespace) and not (_is_code(value) or isinstance(value, (*_CONSTANTS, ModuleType))):
            return
        self._write(name)
        try:
            self.add(value)
        except _Unhashable:
            if not (file := Path(namespace.get("__file__") or "")).is_file():
                raise
            self._add_file(file)

    def _add_source(self, namespace: Mapping[str, Any]) -> bool:
        """Whether these are the globals of a user's module."""
        if (users := _is_users(namespace)) and _has_source(namespace):
            self._add_file(Path(namespace["__file__"]))
        return users

    def _add_file(self, file: Path) -> None:
        if (file := file.resolve()) in self._files:
            return
        self._files[file] = hashlib.sha256(source := file.read_bytes()).digest()
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError):  # compiled code, or a helper that is never imported
            return
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        roots = [root, file.parent, *_user_path()]
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_import(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    name = ".".join(filter(None, (node.module, alias.name)))
                    self._add_import(name, list(file.parents)[node.level - 1 : node.level] if node.level else roots)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
                if node.args and isinstance(named := node.args[0], ast.Constant):
                    self._add_import(str(named.value), roots)
                else:  # it could be any of them
                    for neighbour in [*file.parent.glob("*.py"), *file.parent.glob("*/*.py")]:
                        self._add_file(neighbour)

    def _add_import(self, name: str, roots: Sequence[Path], *, whole_package: bool = False) -> None:
        """Without importing it: an import inside a function may not have run yet."""
        parts = name.split(".")
        for root in () if parts[0] in _FRAMEWORK else roots:
            stems = [root.joinpath(*parts[: end + 1]) for end in range(len(parts))]
            files = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py") if file.is_file()]
            for file in [*files, *(stems[-1].glob("*.py") if whole_package else ())]:
                self._add_file(file)
            if files:
                return

    def _write(self, *values: object) -> None:
        self._hash.update(repr(values).encode())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _wrapped(value: object) -> object:
    """The function inside a decorator, a Triton kernel or a `cached_property`."""
    if type(value).__module__.startswith("triton."):
        return getattr(value, "fn", None)
    if isinstance(value, functools.cached_property):
        return value.func
    return getattr(value, "__wrapped__", None) if callable(value) or isinstance(value, classmethod) else None


def _is_code(value: object) -> bool:
    return isinstance(value, type | FunctionType | functools.partial | property) or _wrapped(value) is not None


def _namespace_of(kind: type) -> Mapping[str, Any]:
    """The globals of its methods, since `sys.modules` may by now hold another module of that name."""
    for member in vars(kind).values():
        function = member.fget if isinstance(member, property) else _wrapped(member) or member
        if isinstance(function, FunctionType) and function.__globals__.get("__name__") == kind.__module__:
            return function.__globals__
    return vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {"__name__": "__main__"}


def _is_users(namespace: Mapping[str, Any]) -> bool:
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if package in _FRAMEWORK:
        return False
    return not _is_installed(Path(file)) if file else package not in sys.stdlib_module_names - {"__main__"}


def _has_source(namespace: Mapping[str, Any]) -> bool:
    """A script counts as a notebook does, so that an edit to what it does after training changes nothing."""
    return bool(namespace.get("__file__")) and namespace.get("__name__") != "__main__"


def _user_path() -> list[Path]:
    """The entries of `sys.path` that hold no installed library, less those that `load_function` added."""
    entries = [Path(entry).resolve() for entry in sys.path]
    return [path for path in entries if not _is_installed(path) and (path not in _folders or path == Path.cwd())]
