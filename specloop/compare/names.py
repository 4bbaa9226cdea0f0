"""A short name for each run's method: its drafter, and the fewest settings that tell it from the others."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from specloop import released
from specloop.reporting.stored import printable

PLAIN = "plain decoding"
_Settings = dict[str, Any]
_WITHOUT_EFFECT = ("logger", "cache_dir")
# As the `drafter` config group spells them. Any other built-in's is its class name in lower case.
_CONFIG_NAMES = {
    "DraftModel": "draft_model",
    "Gemma4Assistant": "gemma4_assistant",
    "LayerSkip": "layer_skip",
    "SuffixDecoding": "suffix",
    "TokenRecycling": "token_recycling",
}


def is_plain(settings: _Settings) -> bool:
    return "drafter" in settings and settings["drafter"] is None


def drafter_name(settings: _Settings) -> str:
    """Such as `ngram`, or `successors.py:propose` for a user's code. The setting `method` gives any other name."""
    if is_plain(settings):
        return PLAIN
    if settings.get("method"):
        return printable(settings["method"])
    kind = str(settings.get("drafter", "unnamed drafter"))
    if kind == "FunctionDrafter" and settings.get("drafter.fn"):
        kind = str(settings["drafter.fn"])
    elif kind.isidentifier():
        return _CONFIG_NAMES.get(kind, kind.lower())
    return printable(kind.rpartition("/")[2])


def method_names(configs: Sequence[_Settings], ignored: Collection[str] = ()) -> list[str]:
    """Runs of different drafters need no more than the drafters' names, whatever else differs."""
    by_drafter = defaultdict(list)
    for config in configs:
        by_drafter[drafter_name(config)].append(config)
    keys = {name: _telling_keys(alike, ignored) for name, alike in by_drafter.items()}
    names = []
    for config in configs:
        name = drafter_name(config)
        pairs = [f"{printable(key)}={setting_text(config[key])}" for key in keys[name] if key in config]
        names.append(" ".join([name, *pairs]))
    return names


def _telling_keys(configs: Sequence[_Settings], ignored: Collection[str]) -> list[str]:
    """Each separates some runs that the keys before it do not."""

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(setting_text(released.setting(config, key)) for key in keys) for config in configs})

    chosen: list[str] = []
    for key in differing(configs):
        if key not in ignored and kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def with_flag(name: str, flag: str) -> str:
    return f"{name} [{flag}]" if flag else name


def setting_text(value: Any) -> str:
    if value is None:
        return "none"
    return f"{value:.15g}" if isinstance(value, float) else printable(value)


def differing(configs: Sequence[_Settings]) -> list[str]:
    """The settings that differ. An option that only one kind of part has does not count: the part's name says it."""

    def differs(key: str) -> bool:
        part = key.split(".")[0]
        kinds = [config.get(part) for config in configs if key in config]
        alike = [config for config in configs if key in config or part == key or config.get(part) in kinds]
        values = [released.setting(config, key) for config in alike]
        return any(value != values[0] for value in values)

    keys = dict.fromkeys(key for config in configs for key in config)
    parts = list(dict.fromkeys(key.split(".")[0] for key in keys))
    found = [key for key in keys if key.split(".")[0] not in _WITHOUT_EFFECT and differs(key)]
    return sorted(found, key=lambda key: parts.index(key.split(".")[0]))
