"""What a drafter's weights were trained for and on. It is kept in their file's metadata, so that a copy keeps it."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

import torch
from safetensors import safe_open

from specloop.data import Prompt
from specloop.errors import SpecloopError
from specloop.findings import Finding
from specloop.storage import digest
from specloop.target import Target

_KEY = "specloop_provenance"
_HASH_DIGITS = 12
_SAMPLED = 8  # rows and columns of the embedding
_SAMPLE_TOLERANCE = 0.2  # above what 4-bit quantisation does; unrelated weights differ by about 1.4


@dataclass(frozen=True)
class Provenance:
    """The target that a drafter was trained for, and the prompts that it was trained on.

    target_name    a hub id or a folder, as the trainer was given it.
    target_sample  a few values of that target's embedding, which tell apart models of one name, or of none.
    prompts        the `prompt_hashes` of all that the weights were trained on.
    """

    target_name: str | None = None
    target_sample: tuple[float, ...] = ()
    prompts: frozenset[str] = frozenset()

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    @classmethod
    def read(cls, weights: Path) -> "Provenance":
        """The record in a safetensors file. It is empty if the file has none."""
        with safe_open(weights, framework="pt") as file:
            stored = (file.metadata() or {}).get(_KEY, "{}")
        return cls.from_json(stored, weights)

    @classmethod
    def from_json(cls, stored: str | bytes, file: Path) -> "Provenance":
        try:
            fields = json.loads(stored)
            name, sample = fields.get("target_name"), tuple(map(float, fields.get("target_sample", ())))
            return cls(name and os.fspath(name), sample, frozenset(fields.get("prompts", [])))
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise SpecloopError(f"{file.name} is damaged: its {_KEY} cannot be read") from error

    def as_json(self) -> str:
        return json.dumps(vars(self) | {"prompts": sorted(self.prompts)}, separators=(",", ":"))

    def metadata(self) -> dict[str, str]:
        return {_KEY: self.as_json()}

    def trained(self, target: Target, prompts: Iterable[str] = ()) -> "Provenance":
        """The record after more training. The earlier prompts still count."""
        return Provenance(target.held_model.name_or_path or None, _sample(target), self.prompts.union(prompts))

    def to_export(self, target: Target) -> "Provenance":
        """Saving does not make a head the head of the target that it is attached to."""
        return self if self.is_for_another(target) else self.trained(target)

    def named(self, target_name: str | None) -> "Provenance":
        """The record with the target's name from a config.json, unless it has a name already."""
        return replace(self, target_name=self.target_name or target_name)

    def is_for_another(self, target: Target) -> bool:
        has_weights = target.device.type != "meta"
        if self.target_sample and has_weights and not _close(self.target_sample, _sample(target)):
            return True
        stored, actual = self.target_name, target.held_model.name_or_path
        if not stored or not actual:
            return False
        # Unlike pathlib, os.path takes any text, however long or odd, for a folder that is not there.
        if os.path.isdir(stored) and os.path.isdir(actual):  # noqa: PTH112
            return not Path(stored).samefile(actual)
        if self.target_sample and Path(stored).is_absolute() and not os.path.exists(stored):  # noqa: PTH110
            return False  # the folder has moved
        return _model_name(stored) != _model_name(actual)

    def findings(self, target: Target) -> list[Finding]:
        if not self.is_for_another(target):
            return []
        made_for = self.target_name if self.target_name not in (None, target.name) else "a model with other weights"
        message = (
            f"The drafter was made for {made_for}, and the target is {target.name}. "
            "Unless these are one model, acceptance is lower than with a head of the target's own."
        )
        return [Finding("head_for_another_target", message)]


def prompt_hashes(prompt: Prompt, token_ids: Sequence[int] = ()) -> set[str]:
    """One for each turn of the user's, letter case and spacing aside, and one for the tokens that the target read."""
    asked = [message["content"] for message in prompt.context if message["role"] == "user"]
    wordings = {" ".join(text.casefold().split()) for text in [*asked, *prompt.turns]} - {""}
    tokens = [list(ids) for ids in (prompt.input_ids, token_ids) if ids]
    return {digest(wording)[:_HASH_DIGITS] for wording in wordings} | set(map(tokens_hash, tokens))


def tokens_hash(token_ids: Sequence[int]) -> str:
    return digest(list(token_ids))[:_HASH_DIGITS]


def trained_on_prompts(count: int, total: int) -> Finding:
    message = (
        f"{count} of {total} evaluation prompts are also training prompts of the drafter, "
        "so acceptance and speed-up are higher than on unseen text."
    )
    return Finding("trained_on_prompts", message)


def _sample(target: Target) -> tuple[float, ...]:
    table = target.table(target.held_model.get_input_embeddings())[: target.vocab_size]
    rows = torch.linspace(0, len(table) - 1, _SAMPLED).long().to(table.device)
    return tuple(table[rows, :_SAMPLED].float().flatten().tolist())


def _close(stored: Sequence[float], actual: Sequence[float]) -> bool:
    if len(stored) != len(actual):
        return False
    expected = torch.tensor(stored)
    return bool((torch.tensor(actual) - expected).norm() <= _SAMPLE_TOLERANCE * expected.norm())


def _model_name(name: str) -> str:
    """A model's name without its owner or parent folders, which mirrors and downloads change."""
    path = PurePosixPath(name)
    if path.parent.name == "snapshots":  # the hub's cache: models--owner--name/snapshots/commit
        return path.parent.parent.name.rpartition("--")[2].casefold()
    return path.name.casefold()
