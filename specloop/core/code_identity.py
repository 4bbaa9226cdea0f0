"""A hash of a researcher's code, so that stored work is never taken for that of an edited version."""

import argparse
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from specloop.core.user_code import FRAMEWORK, imported_files, is_installed, is_kernel, module_files, user_path

_CONSTANTS = (type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, PurePath, re.Pattern)
_MOST_PLACES = 1000  # of one container; a larger one is a single place

# Where a value is held: a function or a class, then a global's name, then keys and indices within it.
Place = tuple[str, ...]
SOURCE_FILES: Place = ("source files",)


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
        hasher.add(_code_of(obj))
        return hasher.hexdigest()
    except (_Unhashable, OSError, RecursionError):
        return None


def digests_by_place(objects: Sequence[object]) -> dict[Place, str] | None:
    """What `code_digest` covers, with a hash for each place, so that two moments can be compared value by value."""
    hasher = _CodeHasher()
    try:
        hasher.add(list(map(_code_of, objects)))
        return hasher.by_place()
    except (_Unhashable, OSError, RecursionError):
        return None


def state_digest(function: object) -> str | None:
    """A hash of the values that a user's function reaches, its module's tables among them, as far as they are known."""
    hasher = _CodeHasher(with_state=True)
    try:
        hasher.add([function, function.__self__] if isinstance(function, MethodType) else function)
        return hasher.hexdigest()
    except (_Unhashable, OSError, RecursionError):
        return None


def members_as_written(kind: type) -> dict[str, Any]:
    """`vars(kind)` without the wrappers that a base class added. `__as_written__` has None for an inherited member."""
    replaced = vars(kind).get("__as_written__", {})
    members = {**vars(kind), **replaced}
    return {name: member for name, member in members.items() if name not in replaced or member is not None}


def _code_of(obj: object) -> object:
    if isinstance(obj, type | functools.partial) or inspect.isroutine(obj) or not hasattr(obj, "__dict__"):
        return obj if callable(obj) else type(obj)
    code = (type, FunctionType, functools.partial)
    return type(obj), {name: value for name, value in vars(obj).items() if isinstance(value, code)}


class _Unhashable(Exception): ...


class _CodeHasher:
    def __init__(self, *, with_state: bool = False) -> None:
        self._with_state = with_state
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no id is reused
        self._files: set[Path] = set()
        self._place: Place = ()
        self._places: dict[Place, Any] = defaultdict(hashlib.sha256)

    def hexdigest(self) -> str:
        self._write_files()
        return self._hash.hexdigest()[:24]

    def by_place(self) -> dict[Place, str]:
        self._write_files()
        return {place: hashed.hexdigest()[:24] for place, hashed in self._places.items()}

    def add(self, value: Any) -> None:
        import numpy
        import torch  # here, so that --help does not wait for it

        if isinstance(value, (*_CONSTANTS, torch.dtype, torch.device, itertools.count)):
            return self._write(value)
        if isinstance(value, list | tuple | set | frozenset | deque | Mapping):
            return self._add_container(value)
        if isinstance(value, type | FunctionType):
            self._places[self._place].update(value.__qualname__.encode())
        if id(value) in self._seen:  # its number shifts as a list before it grows, so no place holds that
            return self._hash.update(repr(("again", self._seen[id(value)][0])).encode())
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, torch.Tensor):
            self._write(value.dtype, value.shape)
            self._update(value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(value, numpy.ndarray):
            self.add((value.shape, value.tolist() if value.dtype.hasobject else (str(value.dtype), value.tobytes())))
        elif isinstance(value, CodeType):
            self.add((value.co_code, value.co_names, value.co_varnames, value.co_consts))
        elif isinstance(value, ModuleType):
            if not self._add_source(vars(value)):
                self._write(value.__name__)
        elif isinstance(value, type):
            with self._at(str(value.__module__), value.__qualname__):
                self._add_class(value)
        elif isinstance(value, FunctionType):
            with self._at(str(value.__module__), value.__qualname__):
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

    def _add_container(self, container: Any) -> None:
        self._write(type(container).__name__, len(container))
        items = sorted(container, key=repr) if isinstance(container, set | frozenset) else container
        for index, item in enumerate(items):
            label, entry = str(index), item
            if isinstance(container, Mapping):
                label, entry = repr(item), (item, container[item])
            with self._at(*self._place, label) if len(container) <= _MOST_PLACES else nullcontext():
                self.add(entry)

    def _add_class(self, kind: type) -> None:
        self._write(kind.__qualname__)
        if self._add_source(namespace := _namespace_of(kind)):
            self.add(kind.__bases__)
            for name, member in members_as_written(kind).items():
                if _is_code(member) or not (name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(member)):
                    self._add_global(name, member, namespace)

    def _add_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if not self._add_source(namespace):
            self._write(function.__qualname__)
            return self.add(_wrapped(function))  # a library's decorator may hold a user's function
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError), self._at(*self._place, name):  # a cell may be empty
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
        used = read | written if self._with_state else read - written
        for name in sorted(used & namespace.keys()):
            self._add_global(name, value := namespace[name], namespace)
            if isinstance(value, ModuleType) and _is_users(vars(value)):
                for attribute in sorted(attributes & vars(value).keys()):
                    self._add_global(attribute, vars(value)[attribute], vars(value))
        if not _has_source(namespace):
            for name in filter(None, imported):
                for file in module_files(name, user_path(), whole_package=True):
                    self._add_file(file)
        return None

    def _add_global(self, name: str, value: object, namespace: Mapping[str, Any]) -> None:
        """A module's source stands for its mutable globals, which are often caches. A script's is the last resort."""
        if name.startswith("__") and not _is_code(value):
            return
        is_state = not (_is_code(value) or isinstance(value, (*_CONSTANTS, ModuleType)))
        if is_state and _has_source(namespace) and not self._with_state:
            return
        try:
            with self._at(*self._place, name):
                self._write(name)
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
        if file.resolve() not in self._files:
            self._files |= imported_files(file)

    @contextmanager
    def _at(self, *place: str) -> Iterator[None]:
        outer, self._place = self._place, place
        try:
            yield
        finally:
            self._place = outer

    def _write_files(self) -> None:
        with self._at(*SOURCE_FILES):
            self._write(sorted(hashlib.sha256(file.read_bytes()).digest() for file in self._files))

    def _write(self, *values: object) -> None:
        self._update(repr(values).encode())

    def _update(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._places[self._place].update(data)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _wrapped(value: object) -> object:
    """The function inside a decorator, a Triton kernel or a `cached_property`."""
    if is_kernel(value):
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
    if package in FRAMEWORK:
        return False
    return not is_installed(Path(file)) if file else package not in sys.stdlib_module_names - {"__main__"}


def _has_source(namespace: Mapping[str, Any]) -> bool:
    """A script counts as a notebook does, so that an edit to what it does after training changes nothing."""
    return bool(namespace.get("__file__")) and namespace.get("__name__") != "__main__"
