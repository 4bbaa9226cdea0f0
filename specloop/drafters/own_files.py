"""Keeps the provenance and the config of a drafter whose own `save` and `load` use files with no place for them."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from specloop.drafters.configuration import Method, is_users
from specloop.drafters.overwriting import WEIGHTS
from specloop.drafters.provenance import Provenance
from specloop.errors import SpecloopError
from specloop.storage import replacing

_RECORD = "specloop_provenance.json"


def keeping_provenance(kind: type) -> dict[str, Method]:
    """What takes the place of a user's `save` and `load`. Users call `load` themselves, so no caller could do this."""
    methods = {}
    for name, decorator in (("save", _writing_record), ("load", _reading_record)):
        method = inspect.getattr_static(kind, name)
        if is_users(method):
            methods[name] = decorator(method)
    return methods


def _writing_record(save: Method) -> Method:
    @functools.wraps(save)
    def saving(drafter: Any, *arguments: Any, **options: Any) -> Any:
        result = save(drafter, *arguments, **options)
        record = _record_of(*arguments, *options.values())
        if record is None:
            return result
        if record.name == _RECORD and not drafter.has_own_format:  # it was given a folder
            drafter.specloop_configuration.write(drafter, record.parent)
        if drafter.provenance == Provenance() or _weights_hold_one(record.parent):
            record.unlink(missing_ok=True)  # it would describe earlier weights
        else:
            with replacing(record) as scratch:
                scratch.write_text(drafter.provenance.as_json(), encoding="utf-8")
        return result

    return saving


def _reading_record(load: Method) -> Method:
    @functools.wraps(load)
    def loading(drafter: Any, *arguments: Any, **options: Any) -> Any:
        result = load(drafter, *arguments, **options)
        record = _record_of(*arguments, *options.values())
        if record is not None and record.exists():
            drafter.provenance = Provenance.from_json(record.read_bytes(), record)
        return result

    return loading


def _record_of(*arguments: object) -> Path | None:
    """The provenance file's path: in the folder that the first path argument names, or beside it if it is a file."""
    given = next((each for each in arguments if isinstance(each, str | os.PathLike)), None)
    if given is None or not (path := Path(given).expanduser()).exists():
        return None
    return path / _RECORD if path.is_dir() else path.with_name(f"{path.name}.{_RECORD}")


def _weights_hold_one(folder: Path) -> bool:
    """Whether the weights file holds a provenance record, as when the user's `save` called the inherited one."""
    try:
        return Provenance.read(folder / WEIGHTS) != Provenance()
    except (OSError, SafetensorError, SpecloopError):
        return False
