"""From a composed config to objects, with one clear error for each kind of mistake."""

import inspect
import logging
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specloop.core.user_code import blamed_on, load_function
from specloop.errors import SpecloopError, require_choice

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout keeps them at its top.
CONFIG_DIR = str(_PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf")


def resolved(config: DictConfig) -> dict[str, Any]:
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise SpecloopError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return plain


def require_keys(group: str, options: Mapping[str, Any], known: Iterable[str]) -> None:
    """Hydra lets `+key=value` add anything, and a key that nothing reads would make a sweep of identical runs."""
    known = list(known)
    for key in options:
        require_choice(f"a key of {group}", key, known)


def build(group: str, config: Mapping[str, Any], *arguments: Any, **parts: Any) -> Any:
    """Call a group's `_target_`, a dotted name or "file.py:name", with its other keys. A null key is left out."""
    options = dict(config)
    name = options.pop("_target_", None)
    if name is None:
        if options:
            raise SpecloopError(f"{group}=none takes no keys, got {', '.join(options)}")
        return None
    with blamed_on(f"{group}._target_={name}"):
        factory = load_function(f"{group}._target_", name) if ":" in name else get_object(name)
        options = {key: _nested(f"{group}.{key}", value) for key, value in options.items() if value is not None}
        _check_signature(group, factory, options, given=len(arguments), supplied=parts)
        return factory(*arguments, **options, **parts)


def _nested(key: str, value: Any) -> Any:
    if not isinstance(value, dict) or "_target_" not in value:
        return value
    return build(key, value) if ":" in value["_target_"] else instantiate(value, _convert_="all")


def _check_signature(
    group: str, factory: Callable[..., Any], options: Mapping[str, Any], *, given: int, supplied: Mapping[str, Any]
) -> None:
    parameters = [p for p in list(inspect.signature(factory).parameters.values())[given:] if p.name not in supplied]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        require_keys(group, options, [p.name for p in named] or ["_target_"])
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in options:
            raise SpecloopError(f"this {group} needs {group}.{parameter.name} to be set")


def wants_traceback() -> bool:
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


@contextmanager
def refusals_without_traceback() -> Iterator[None]:
    """A refusal is one message. In a sweep, any failure ends its own job alone."""
    try:
        yield
    except (Exception, SystemExit) as error:
        refusal, sweep = isinstance(error, SpecloopError), HydraConfig.get().mode is RunMode.MULTIRUN
        if not sweep and refusal and not wants_traceback():
            raise SystemExit(f"Error: {error}") from None
        if not sweep:
            raise
        # An exit would end the whole sweep. Hydra reports only its first failure, and only at the end.
        cause = str(error) if refusal else repr(error)
        logging.getLogger(__name__).error("This job failed: %s", cause, exc_info=wants_traceback() or not refusal)
        traceback.clear_frames(error.__traceback__)  # Hydra keeps the error, and its frames would keep the job's memory
        raise CompactHydraException(f"Error: {cause}") from None
