"""Overrides for one method of a sweep, written `METHOD:key=value`. Hydra's own keys never hold a colon."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from specloop.cli.config import parse_override
from specloop.errors import SpecloopError, require_choice

_FORM = re.compile(r"([+~]*)([\w-]+):(.*)", re.DOTALL)


@dataclass(frozen=True)
class MethodKey:
    """`override` applies to the jobs of `method` alone. `word` is how the command line spelt it."""

    method: str
    override: str
    word: str


def method_keys(words: Iterable[str]) -> list[MethodKey]:
    """The per-method overrides among a command's overrides. A + or ~ may stand before or after the method's name."""
    keys = []
    for word in words:
        if found := _FORM.fullmatch(word):
            sign, method, rest = found.groups()
            if parse_override(sign + rest).is_hydra_override():
                raise SpecloopError(f"{word}: Hydra's own keys apply to the whole sweep; remove '{method}:'")
            keys.append(MethodKey(method, sign + rest, word))
    return keys


def overrides_of(method: str | None, keys: Iterable[MethodKey]) -> list[str]:
    return [key.override for key in keys if key.method == method]


def require_methods(keys: Iterable[MethodKey], methods: Collection[str]) -> None:
    """Refuse a key that no job would read."""
    for key in keys:
        require_choice(f"the method in {key.word}", key.method, methods)
