"""Outputs in a notebook, with no run's folder."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloop.errors import SpecloopError
from specloop.reporting.page import framed, render, save_page
from specloop.reporting.stored import Row

if TYPE_CHECKING:
    from specloop.engine import Output


class Shown:
    """It displays itself as the last value of a notebook's cell."""

    def __init__(self, rows: list[Row]) -> None:
        self._page, self._count = render(rows, title="specloop outputs"), len(rows)

    def save(self, path: str | os.PathLike[str]) -> Path:
        return save_page(self._page, Path(path).expanduser())

    def _repr_html_(self) -> str:
        return framed(self._page)

    def __repr__(self) -> str:
        return f"<a page of {self._count} outputs: display it in a notebook, or call .save(path)>"


def show(outputs: "Output | Iterable[Output]", tokenizer: Any) -> Shown:
    """The text, coloured by who wrote each token, and each step's tree if it was generated with `trace=True`.

    `tokenizer` is the target's; the `Target` or the `Engine` will do too.
    """
    from specloop.engine import Output  # torch, which readers of finished runs do without
    from specloop.reporting.token_text import text_fields

    listed = list(outputs) if isinstance(outputs, Iterable) else [outputs]
    if not listed or not all(isinstance(output, Output) for output in listed):
        raise SpecloopError("show takes what engine.generate returns: an Output, or a list of one or more")
    for holder in ("target", "tokenizer"):
        if not hasattr(tokenizer, "decode"):
            tokenizer = getattr(tokenizer, holder, tokenizer)
    if not hasattr(tokenizer, "decode"):
        raise SpecloopError("show needs the target's tokenizer, or a Target or an Engine that has one")
    return Shown([Row.model_validate(asdict(output) | text_fields(output, tokenizer)) for output in listed])
