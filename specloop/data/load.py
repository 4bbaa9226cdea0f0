"""Loads a list of prompts from a path."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any
from unicodedata import normalize

from specloop.data import limits
from specloop.data.fields import Rows, field_name
from specloop.data.files import file_rows
from specloop.data.hugging_face import hub_rows, saved_rows
from specloop.data.layouts import PROMPT_FIELDS, to_prompt
from specloop.data.prompt import BadRows, Prompt, Prompts, check_chat_options, with_defaults
from specloop.errors import SpecloopError, require_choice

log = logging.getLogger(__name__)


def load_prompts(
    path: str | Path | None = None,
    *,
    limit: int | None = None,
    categories: Sequence[str] | None = None,
    column: str | None = None,
    chat: bool | None = None,
    seed: int = 0,
    system: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    bad_rows: str = "refuse",
    row_settings: bool | None = None,
) -> Prompts:
    """Load prompts from a file or a Hugging Face data set. Without `path`, load the bundled prompts.

    The prompts keep their input order. Every row is checked, even if it is not sampled.

    categories       keep only these categories, in any letter case, before `limit` applies.
    limit, seed      sample this many rows, evenly across categories.
    column           the field that holds the prompt.
    chat             whether the chat template applies. None decides for each row.
    system           a system message for chats that have none.
    template_kwargs  variables for the chat template. A row's own variables take precedence.
    bad_rows         "skip" leaves out empty and unreadable rows, and lists them in the result's `skipped_rows`.
    row_settings     False says that columns such as `temperature` and `regex` are data, not settings.
    """
    if limit is not None and (type(limit) is not int or limit < 1):
        raise SpecloopError(f"data.limit must be a positive integer or null, not {limit!r}")
    names = _category_names(categories)
    if column is not None and not (isinstance(column, str) and column.strip()):
        raise SpecloopError(f"data.column must be a field name or null, not {column!r}")
    if chat is not None and not isinstance(chat, bool):
        raise SpecloopError(f"data.chat must be true, false or null, not {chat!r}")
    if row_settings is not None and not isinstance(row_settings, bool):
        raise SpecloopError(f"data.row_settings must be true, false or null, not {row_settings!r}")
    if type(seed) is not int:
        raise SpecloopError(f"data.seed must be an integer, not {seed!r}")
    check_chat_options("data.", system, template_kwargs)
    bad = BadRows(bad_rows)
    arguments: dict[str, Any] = dict(path=path, limit=limit, categories=categories, column=column, chat=chat, seed=seed)
    arguments |= dict(system=system, template_kwargs=template_kwargs, bad_rows=bad_rows, row_settings=row_settings)
    if path is None:
        path = str(resources.files("specloop.data") / "prompts" / "evaluation.jsonl")
    if not isinstance(path, str | Path) or not str(path).strip():
        raise SpecloopError(f"data.path must name one file or data set, not {path!r}")

    prompts = []
    spellings: dict[str, str] = {}
    for index, (source, row) in enumerate(_rows(str(path), {field_name(column)} if column else set(PROMPT_FIELDS))):
        limits.check_size(source, rows=index + 1)
        try:
            prompt = to_prompt(row, index=index, source=source, column=column, chat=chat, row_settings=row_settings)
        except SpecloopError as error:
            bad.add(source, error)
            continue
        # "Code" and "code" are one category: as two, they would get a double share of a sample.
        category = spellings.setdefault(_folded(prompt.category), prompt.category)
        prompts.append(prompt if category == prompt.category else replace(prompt, category=category))
    bad.require_some(prompts)
    if not prompts:
        raise SpecloopError(f"{path}: the file is empty: it holds no prompts")
    if names:
        wanted = [spellings.get(_folded(name), name) for name in names]
        for name in wanted:
            require_choice("each of data.categories", name, spellings.values())
        prompts = [prompt for prompt in prompts if prompt.category in wanted]
    if limit is not None:
        prompts = sample_evenly(prompts, limit, seed)
    for finding in bad.findings():
        log.warning("%s", finding.message)
    return Prompts((with_defaults(prompt, system, template_kwargs) for prompt in prompts), bad.skipped, arguments)


def sample_evenly(prompts: Sequence[Prompt], limit: int, seed: int) -> list[Prompt]:
    """Deal one prompt from each shuffled category in turn until `limit` are dealt; return them in input order.

    The deal does not depend on `limit`, so a larger limit extends a smaller one.
    """
    shuffled = sorted(range(len(prompts)), key=lambda index: _draw(seed, "row", index))
    dealt: Counter[str] = Counter()
    deal = []
    for index in shuffled:
        category = prompts[index].category
        # Categories have a draw of their own: going by their rows' draws would put the large ones first.
        deal.append((dealt[category], _draw(seed, "category", category), index))
        dealt[category] += 1
    return [prompts[index] for index in sorted(index for *_, index in sorted(deal)[:limit])]


def _draw(seed: int, kind: str, key: int | str) -> bytes:
    # A hash, because `random` does not promise the same shuffle from one Python version to the next.
    return hashlib.sha256(f"{seed}:{kind}:{key}".encode()).digest()


def _rows(name: str, prompt_fields: set[str]) -> Rows:
    if name.startswith("hf://"):
        return hub_rows(name, prompt_fields)
    if "://" in name:
        raise SpecloopError(f"{name}: only hf:// addresses are read; download the file, and give its path")
    # Unlike pathlib's, these two do not raise for an unknown user or a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    return saved_rows(name, path) if os.path.isdir(path) else file_rows(name, path, prompt_fields)  # noqa: PTH112


def _category_names(categories: object) -> list[str]:
    """`data.categories` as strings. Hydra reads a name such as 2024 as a number, and a sweep gives a single name."""
    if categories is None:
        return []
    names = categories if isinstance(categories, list | tuple) else [categories]
    if not names or not all(type(name) in (str, int) for name in names):
        raise SpecloopError(f"data.categories must be a list of one or more names, or null, not {categories!r}")
    return list(map(str, names))


def _folded(category: str) -> str:
    return normalize("NFKC", category).casefold()
