"""A package's exports, imported on first use. torch and transformers take seconds, which `--help` should not cost."""

import ast
import inspect
import sys
from importlib import import_module
from typing import Any


class LazyExports:
    """The names that `package` imports under `if TYPE_CHECKING:`, so that type checkers and users see one list."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._homes: dict[str, str] = {}
        source = ast.parse(inspect.getsource(sys.modules[package]))
        block = next(node for node in source.body if isinstance(node, ast.If))
        for statement in block.body:
            assert isinstance(statement, ast.ImportFrom) and statement.module
            for alias in statement.names:
                self._homes[alias.name] = statement.module

    def names(self) -> list[str]:
        return sorted(self._homes)

    def load(self, name: str) -> Any:
        if name not in self._homes:
            raise AttributeError(f"module {self._package!r} has no attribute {name!r}")
        return getattr(import_module(self._homes[name]), name)
