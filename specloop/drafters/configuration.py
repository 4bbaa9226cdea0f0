"""The saved config of a user's trainable drafter, and the `checkpoint` argument that its class gets."""

import copy
import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from specloop.errors import SpecloopError
from specloop.storage import replacing

CONFIG_FILE = "specloop_config.json"
_FORMAT = 1
_JSON_TYPES: dict[str, Any] = {
    "drafter": str,
    "arguments": dict,
    "tuple_arguments": list,
    "other_arguments": list,
    "depth": int | None,
    "taps": list,
    "target_kv_layers": list,
}
Method = Callable[..., Any]


@dataclass(frozen=True)
class SavedConfig:
    """The contents of `CONFIG_FILE`.

    arguments        the constructor's, defaults included, where JSON can hold them.
    tuple_arguments  those of them that were tuples.
    other_arguments  the names of those that were given and that JSON cannot hold. They must be given again.
    depth            of the tree that the layers were created for.
    """

    drafter: str
    arguments: dict[str, Any]
    tuple_arguments: list[str]
    other_arguments: list[str]
    depth: int | None
    taps: list[int]
    target_kv_layers: list[int]

    @staticmethod
    def read(folder: Path) -> "SavedConfig | None":
        """The folder's saved config, or None if it has only weights, as earlier releases wrote it."""
        path = folder / CONFIG_FILE
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise SpecloopError(f"cannot read {path}: {error}") from error
        found = stored.get("format") if isinstance(stored, dict) else None
        if found != _FORMAT:
            raise SpecloopError(f"{path} has format {found!r}, and this release of specloop reads format {_FORMAT}")
        for key, kind in _JSON_TYPES.items():
            if not isinstance(stored.get(key), kind):
                raise SpecloopError(f"{path} is damaged: its {key} is {stored.get(key)!r}")
        return SavedConfig(**{key: stored.get(key) for key in _JSON_TYPES})


@dataclass(frozen=True)
class Configuration:
    """How one drafter was built.

    arguments        a copy of those of its constructor that JSON can hold, by name.
    other_arguments  the names of the others that were given.
    checkpoint       the folder that it takes its weights from, and `saved` that folder's config.
    depth            of the first tree that it was attached with; None until then.
    """

    arguments: Mapping[str, Any] = field(default_factory=dict)
    other_arguments: tuple[str, ...] = ()
    checkpoint: Path | None = None
    saved: SavedConfig | None = None
    depth: int | None = None

    @classmethod
    def of_checkpoint(cls, checkpoint: str | os.PathLike[str] | None) -> "Configuration":
        if checkpoint is None:
            return cls()
        folder = Path(str(checkpoint)).expanduser().absolute()
        if not folder.is_dir():
            raise SpecloopError(f"drafter.checkpoint: no such folder: {folder}; name a training run's drafter/ folder")
        return cls(checkpoint=folder, saved=SavedConfig.read(folder))

    def write(self, drafter: Any, folder: Path) -> None:
        config = SavedConfig(
            drafter=type(drafter).__name__,
            arguments=dict(self.arguments),
            tuple_arguments=[name for name, value in self.arguments.items() if isinstance(value, tuple)],
            other_arguments=list(self.other_arguments),
            depth=self.depth,
            taps=list(map(int, drafter.taps)),
            target_kv_layers=list(map(int, drafter.target_kv_layers)),
        )
        with replacing(folder / CONFIG_FILE) as scratch:
            scratch.write_text(json.dumps({"format": _FORMAT, **asdict(config)}, indent=2) + "\n", encoding="utf-8")

    def saved_arguments(self, given: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
        """The checkpoint's values for the arguments that are not `given`."""
        if self.saved is None:
            return {}
        origin = f"{self.checkpoint} was saved by a {self.saved.drafter} with the argument"
        if missing := [name for name in self.saved.other_arguments if str(name) not in given]:
            raise SpecloopError(f"{origin} {missing[0]}, which a config cannot hold; give it again")
        arguments = {}
        for name, value in self.saved.arguments.items():
            if name not in signature.parameters and not _takes_any_keyword(signature):
                raise SpecloopError(f"{origin} {name}, which this class does not take")
            if name not in given:
                arguments[name] = tuple(value) if name in self.saved.tuple_arguments else value
        return arguments

    def require_same_inputs(self, drafter: Any) -> None:
        """Weights for other layers of the target have the same shapes, so loading them would not fail."""
        for name in ("taps", "target_kv_layers") if self.saved else ():
            stored, found = getattr(self.saved, name), list(getattr(drafter, name))
            if stored != found:
                raise SpecloopError(f"{self.checkpoint} was trained with {name} {stored}, but this drafter has {found}")


def configuring(kind: type) -> dict[str, Method]:
    """What takes the place of a user's `__init__` and `attach`. A class with its own `checkpoint` keeps its meaning.

    An engine could load the weights itself, but a user's wrapper calls `attach` too, and would draft with random ones.
    """
    methods = {}
    constructor, attach = (inspect.getattr_static(kind, name) for name in ("__init__", "attach"))
    if is_users(constructor) and not _has_own_checkpoint(kind):
        methods["__init__"] = _taking_checkpoint(constructor)
    if inspect.isfunction(attach) and attach.__globals__ is not globals():
        methods["attach"] = _loading_checkpoint(attach)
    return methods


def _has_own_checkpoint(kind: type) -> bool:
    """Whether a user's constructor names that argument: the class's own, or one that its `**options` can reach."""
    for each in kind.__mro__:
        if "__init__" not in vars(each):
            continue
        constructor = vars(each)["__init__"]
        if not is_users(constructor):
            return False
        signature = inspect.signature(constructor)
        if "checkpoint" in signature.parameters:
            return True
        if not _takes_any_keyword(signature):
            return False
    return False


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def is_users(method: object) -> bool:
    return inspect.isfunction(method) and not method.__globals__.get("__name__", "").startswith("specloop.")


def _taking_checkpoint(constructor: Method) -> Method:
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def constructing(drafter: Any, /, *arguments: Any, checkpoint: Any = None, **options: Any) -> None:
        configuration = Configuration.of_checkpoint(checkpoint)
        given = _by_name(signature.bind_partial(drafter, *arguments, **options))
        options |= configuration.saved_arguments(given, signature)
        storable, others = _split_arguments(signature.bind_partial(drafter, *arguments, **options))
        constructor(drafter, *arguments, **options)
        if checkpoint is not None:
            drafter.specloop_configuration = configuration
        if type(drafter).__init__ is constructing:  # a base class's arguments are the subclass's business
            recorded = replace(drafter.specloop_configuration, arguments=storable, other_arguments=others)
            drafter.specloop_configuration = recorded

    added = inspect.Parameter("checkpoint", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    vars(constructing)["__signature__"] = signature.replace(parameters=parameters)
    return constructing


def _loading_checkpoint(attach: Method) -> Method:
    @functools.wraps(attach)
    def attaching(drafter: Any, target: Any, shape: Any, *more: Any, **options: Any) -> None:
        configuration = drafter.specloop_configuration
        is_loaded = configuration.checkpoint is not None and configuration.depth is not None
        loaded = set(drafter.parameters()) if is_loaded else set()
        attach(drafter, target, shape, *more, **options)
        if not loaded <= set(drafter.parameters()):
            raise SpecloopError(
                f"a second call of `attach` has replaced the weights from {configuration.checkpoint}; "
                "let the drafter create its layers only once"
            )
        # The layers are complete only once the subclass's own `attach` has returned.
        if type(drafter).attach is not attaching or configuration.depth is not None:
            return
        if configuration.checkpoint is not None:
            _load(drafter, configuration, shape.depth)
            drafter.findings = drafter.findings or drafter.provenance.findings(target)
        drafter.specloop_configuration = replace(configuration, depth=shape.depth)

    return attaching


def _load(drafter: Any, configuration: Configuration, depth: int) -> None:
    try:
        drafter.load(configuration.checkpoint)
    except SpecloopError as error:
        if configuration.saved is None or configuration.saved.depth in (None, depth):
            raise
        hint = f"It was trained with a tree of depth {configuration.saved.depth}, and this one has depth {depth}"
        raise SpecloopError(f"{str(error).rstrip('.')}. {hint}") from error
    configuration.require_same_inputs(drafter)
    drafter.needs_training = False
    drafter.eval()


def _split_arguments(bound: inspect.BoundArguments) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A copy of the arguments and defaults that JSON can hold, and the names of the other arguments."""
    given = _by_name(bound)
    defaults = {name: parameter.default for name, parameter in bound.signature.parameters.items()}
    storable = {name: value for name, value in (defaults | given).items() if _fits_json(value)}
    return copy.deepcopy(storable), tuple(name for name in given if name not in storable)


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    """The arguments that could be passed by keyword, less `self`."""
    named = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named.update(value)
        elif kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY):
            named[name] = value
    return named


def _fits_json(value: object) -> bool:
    """Whether JSON gives the same value back, but for a tuple, which comes back as a list."""
    plain = list(value) if type(value) is tuple else value
    try:
        restored = json.loads(json.dumps(plain))
    except (TypeError, ValueError):
        return False
    return type(restored) is type(plain) and restored == plain
