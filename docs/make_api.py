"""Write docs/api.md from the signatures and docstrings of the public names: `make docs`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, get_origin

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "specloop",
    "specloop.audit",
    "specloop.data",
    "specloop.errors",
    "specloop.evaluation",
    "specloop.parallel",
    "specloop.planning",
    "specloop.reporting",
    "specloop.training",
    "specloop_kernels",
]
INTRODUCTION = """\
# API reference

The classes, functions and members that the manual, the examples and the notebooks show, with one line for each. A name
links to its source. `help(specloop.Engine)` prints the whole docstring, with the types. `make docs` writes this page.

In shapes, B is the rows of the batch, N the nodes of a tree, V the vocabulary, H the hidden size and T the tokens.
"""
# Most programs fill in or read the fields of these, so their tables of fields are shown too.
_WITH_FIELDS = ("Engine", "Output", "Delta", "DraftTree", "Verdict", "Budget", "Level")
_ROOT = PAGE.parents[1]
_PROGRAMS = ["examples/*.py", "notebooks/*.ipynb"]


class Entry(NamedTuple):
    """A public class or function, or a member of such a class."""

    name: str
    signature: str
    docstring: str


@cache
def public_names() -> dict[Any, str]:
    """Each public object, under the first name that exports it."""
    found: dict[Any, str] = {}
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            found.setdefault(getattr(module, name), f"{module.__name__}.{name}")
    return found


def entries(public: Any) -> list[Entry]:
    """The object itself, and then its taught members. What a public base class or torch defines is left to it."""
    name = public_names()[public]
    if get_origin(public):
        return [Entry(name, "", "A type alias.")]
    node = _syntax(public)
    docstring = ast.get_docstring(node) or ""
    if isinstance(node, ast.FunctionDef):
        return [Entry(name, _call(node), docstring)]
    ours = [base for base in public.__mro__ if base.__module__.startswith("specloop")]
    documented = {each for base in ours[1:] if base in public_names() for each in base.__mro__}
    methods = [method for base in ours if base not in documented for method in _methods(base)]
    foreign = [base for base in public.__mro__ if base not in ours]
    elsewhere = {member for base in [*documented, *foreign] for member in vars(base)} - {"forward"}
    members: dict[str, Entry] = {}
    for method in methods:
        if method.name in elsewhere or method.name not in _taught().members:
            continue
        if method.name not in members or not members[method.name].docstring:
            members[method.name] = Entry(f"{name}.{method.name}", _call(method), ast.get_docstring(method) or "")
    return [Entry(name, _construction(ours), docstring), *members.values()]


class Taught(NamedTuple):
    names: set[str]
    members: set[str]


@cache
def _taught() -> Taught:
    """What the code of the users' pages, the examples and the notebooks names."""
    pages = [page for page in [_ROOT / "README.md", *_ROOT.glob("docs/*.md")] if page != PAGE]
    spans = [span for page in pages for _, span in re.findall(r"(?s)(`+)(.+?)\1", page.read_text(encoding="utf-8"))]
    programs = [file.read_text(encoding="utf-8") for pattern in _PROGRAMS for file in _ROOT.glob(pattern)]
    code = "\n".join(spans + programs)
    members = re.findall(r"(?:\.|def )([a-z]\w*)", code)
    members += [found[1] for span in spans if (found := re.match(r"([a-z]\w*)(\(|$)", span))]
    return Taught(names=set(re.findall(r"\w+", code)), members={*members, "__call__"})


def render() -> str:
    return "\n\n".join([INTRODUCTION.strip(), *filter(None, map(_section, MODULES))]) + "\n"


def _section(module_name: str) -> str:
    """Empty if the manual shows none of the module's names."""
    lines: list[str] = []
    listed: set[tuple[str, str]] = set()
    for public, name in public_names().items():
        module, _, short_name = name.rpartition(".")
        if module == module_name and short_name in _taught().names and not get_origin(public):
            lines += _lines(public, listed)
    return "\n".join([f"## {module_name}", "", *lines]) if lines else ""


def _lines(public: Any, listed: set[tuple[str, str]]) -> Iterator[str]:
    """A member that several classes inherit is described under the first of them. `listed` holds those so far."""
    first, *members = entries(public)
    source = Path(inspect.getfile(import_module(public.__module__))).relative_to(_ROOT).as_posix()
    signature = f"`{first.signature}`" if first.signature else ""
    yield f"- [**{public.__name__}**](../{source}){signature}: {_summary(first.docstring)}"
    if public.__name__ in _WITH_FIELDS:
        tables = [paragraph for paragraph in first.docstring.split("\n\n") if "  " in paragraph]
        yield from (textwrap.indent(f"```text\n{table}\n```", "  ") for table in tables)
    repeated = []
    for member in members:
        name = member.name.rpartition(".")[2]
        if (name, member.docstring) in listed:
            repeated.append(f"`{name}`")
        else:
            yield f"  - `{name}{member.signature}`: {_summary(member.docstring)}"
        listed.add((name, member.docstring))
    if repeated:
        yield f"  - As above: {', '.join(repeated)}."


@cache
def _syntax(definition: Any) -> ast.ClassDef | ast.FunctionDef:
    """Read from the source, so that annotations and defaults appear as written, with any version of Python or torch."""
    module = _module_syntax(definition.__module__)
    kinds = (ast.ClassDef, ast.FunctionDef)
    return next(node for node in reversed(module.body) if isinstance(node, kinds) and node.name == definition.__name__)


@cache
def _module_syntax(name: str) -> ast.Module:
    return ast.parse(inspect.getsource(import_module(name)))


def _methods(cls: type) -> list[ast.FunctionDef]:
    return [node for node in _syntax(cls).body if isinstance(node, ast.FunctionDef)]


def _construction(classes: list[type]) -> str:
    """The constructor's parameters, or the fields of a dataclass or a named tuple."""
    for method in (method for cls in classes for method in _methods(cls)):
        if method.name == "__init__":
            return _call(method)
    if not is_dataclass(classes[0]) and not issubclass(classes[0], tuple):
        return ""
    fields = [node for node in _syntax(classes[0]).body if isinstance(node, ast.AnnAssign)]
    written = [_parameter(ast.unparse(field.target), field.value) for field in fields]
    return f"({', '.join(field for field in written if not field.startswith('_'))})"


def _call(node: ast.FunctionDef) -> str:
    """The parameters and their defaults, in brackets. A property has none."""
    if {"property", "cached_property"} & set(map(ast.unparse, node.decorator_list)):
        return ""
    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults]
    written = [_parameter(each.arg, default) for each, default in zip(positional, defaults, strict=True)]
    if arguments.vararg:
        written.append(f"*{arguments.vararg.arg}")
    elif arguments.kwonlyargs:
        written.append("*")
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        written.append(_parameter(each.arg, default))
    if arguments.kwarg:
        written.append(f"**{arguments.kwarg.arg}")
    return f"({', '.join(each for each in written if each not in ('self', 'cls'))})"


def _parameter(name: str, default: ast.expr | None) -> str:
    if default is None:
        return name
    text = re.sub(r"field\(default=(.*?)(, \w+=False)+\)$", r"\1", ast.unparse(default))
    text = re.sub(r"field\(default_factory=(\w+).*", r"\1()", text)
    text = text.replace("list()", "[]").replace("dict()", "{}")
    return f"{name}={text}"


def _summary(docstring: str) -> str:
    """The first paragraph, on one line. Outside code, `*` and `<` are plain text."""
    paragraph = " ".join(docstring.partition("\n\n")[0].split())
    return re.sub(r"(`[^`]*`)|([*<])", lambda match: match[1] or f"\\{match[2]}", paragraph)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
