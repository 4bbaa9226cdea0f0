"""Limits on a schema, regex or grammar, checked in linear time before llguidance sees it.

llguidance follows references by recursion, so a long chain overflows its stack and kills the process. Its time and
memory are quadratic in an object's properties and in a regex's length.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any
from urllib.parse import unquote

from specloop.errors import SpecloopError

MAX_NESTING = 64
MAX_CHAIN = 400
MAX_PROPERTIES = 2_000
MAX_PATTERN_PROPERTIES = 32
MAX_REGEX_CHARACTERS = 16_384
MAX_RULE_CHARACTERS = 16_384

_STATEMENT_BREAK = re.compile(r"\n(?![ \t\r]*+[|\n])")
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_DEFINES = re.compile(r"(?<!:):(?!:)")


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise SpecloopError(f"it has {count:,} {what}, and the limit is {limit:,}")


def check_regex(size: int) -> None:
    require_at_most(size, MAX_REGEX_CHARACTERS, "characters of regex")


def check_schema(schema: Any) -> None:
    containers = list(_containers(schema))
    objects = [each for each in containers if isinstance(each, dict)]
    properties = sum(max(_size(each.get("properties")), _size(each.get("required"))) for each in objects)
    require_at_most(properties, MAX_PROPERTIES, "properties")
    patterns = [name for each in objects if _size(each.get("patternProperties")) for name in each["patternProperties"]]
    require_at_most(len(patterns), MAX_PATTERN_PROPERTIES, "patternProperties")
    patterns += [each.get("pattern") for each in objects]
    check_regex(sum(len(pattern) for pattern in patterns if isinstance(pattern, str)))
    if any("$ref" in each for each in objects):
        require_at_most(_schema_chain(schema, containers), MAX_CHAIN, "levels in a chain of $refs")


def check_rules(skeleton: str) -> None:
    """`skeleton` is a Lark grammar whose comments, strings, regexes and JSON are blanked."""
    uses: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
    levels: dict[Hashable, int] = {}
    for index, statement in enumerate(_STATEMENT_BREAK.split(skeleton)):
        require_at_most(len(statement), MAX_RULE_CHARACTERS, "characters in one rule, its strings aside")
        parts = _DEFINES.split(statement)
        for name in _NAME.findall(" ".join(parts[:-1])):
            uses[name].append(index)
        uses[index] += _NAME.findall(" ".join(parts[1:]))
        levels[index] = len(parts) - 1 + _bracket_depth(statement)
    require_at_most(_longest_path(uses, levels), MAX_CHAIN, "levels in a chain of rules")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, dict | list) else 0


def _children(container: Any) -> list[Any]:
    values = container.values() if isinstance(container, dict) else container
    return [value for value in values if isinstance(value, dict | list)]


def _containers(schema: Any) -> Iterator[Any]:
    """Every object and list in a schema."""
    level, depth = [schema], 1
    while level:
        if depth > MAX_NESTING:
            raise SpecloopError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        yield from level
        level = [child for container in level for child in _children(container)]
        depth += 1


def _schema_chain(schema: Any, containers: Sequence[Any]) -> int:
    """The longest chain of `$ref`s. With an `$anchor` reference or an inner `$id`, the schema counts as one cycle."""
    has_own_bases = any(isinstance(each, dict) and isinstance(each.get("$id"), str) for each in containers[1:])
    uses: dict[Hashable, list[Hashable]] = {"anywhere": [id(each) for each in containers]}
    for container in containers:
        uses[id(container)] = [id(child) for child in _children(container)]
        if isinstance(container, dict) and isinstance(reference := container.get("$ref"), str):
            is_pointer = not has_own_bases and (reference == "#" or reference.startswith("#/"))
            uses[id(container)].append(id(_pointed_at(schema, reference)) if is_pointer else "anywhere")
    return _longest_path(uses, {id(each): 1 for each in containers if isinstance(each, dict)})


def _pointed_at(schema: Any, reference: str) -> Any:
    """The part of the schema that a `$ref` points at. None if it is missing, which llguidance reports."""
    for step in unquote(reference).split("/")[1:]:
        try:
            schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return schema


def _bracket_depth(text: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = max(0, depth + (1 if bracket in "([{" else -1))
        deepest = max(deepest, depth)
    return deepest


def _longest_path(uses: Mapping[Hashable, Sequence[Hashable]], levels: Mapping[Hashable, int]) -> int:
    """The most levels on a path that visits no node twice. A path may visit all of a cycle, so that counts whole."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    number = {node: index for index, node in enumerate(uses)}
    edges = [(number[node], number[used]) for node in uses for used in uses[node] if used in number]
    if not edges:
        return max(levels.values(), default=0)
    graph = coo_array(([1] * len(edges), tuple(zip(*edges, strict=True))), shape=(len(number), len(number)))
    count, labels = connected_components(graph, connection="strong")
    component = labels.tolist()
    longest = [0] * count
    for node, own in levels.items():
        longest[component[number[node]]] += own
    below: dict[int, set[int]] = {index: set() for index in range(count)}
    for start, end in edges:
        if component[start] != component[end]:
            below[component[start]].add(component[end])
    for index in TopologicalSorter(below).static_order():
        longest[index] += max((longest[each] for each in below[index]), default=0)
    return max(longest)
