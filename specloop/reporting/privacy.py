"""The part of a config that may leave the machine unasked: numbers, flags, choices, names and paths, but no text."""

import re
from collections.abc import Mapping
from typing import Any

WITHHELD = "<withheld>"

# Keys whose strings name something. Any other string may be a user's text, under a key of their own too.
_NAMING = re.compile(
    "_target_|fn|head|loss|metrics|name|checkpoint|revision|path|cache_dir|column|categories|answers|backend|bad_rows"
    "|baseline|context_limit|device|dtype|features|kv_dtype|layout|load_format|markov_head_type|matmul|method|mode|objective"
    "|pick|precision|quantization|project|entity|group|tags|upload"
)
# Numbers under these are content too: token ids, a schema's constants, a template's variables.
_CONTENT = ("system", "stop", "span", "regex", "grammar", "json_schema", "template_kwargs", "prompts", "logit_bias")
_SECTIONS = ("data", "optimizer", "schedule")


def without_text(config: Mapping[str, Any]) -> dict[str, Any]:
    """A job's config, with `WITHHELD` in place of every value that is or may be a user's text."""
    return {
        group: _section(options) if isinstance(options, Mapping) else shareable(group, options)
        for group, options in config.items()
    }


def shareable(key: str, value: Any) -> Any:
    """The value of one dotted key, or `WITHHELD`."""
    *parents, name = key.split(".")
    if value is None or isinstance(value, bool) or value in ("auto", [], {}):
        return value
    if name == "template_kwargs" and isinstance(value, Mapping):
        return {variable: each if isinstance(each, bool) else WITHHELD for variable, each in value.items()}
    if name in _CONTENT or any(parent in _CONTENT for parent in parents):
        return WITHHELD
    if isinstance(value, Mapping):
        return _section(value) if name in _SECTIONS or "_target_" in value else WITHHELD
    if isinstance(value, list | tuple):
        return value if all(shareable(key, each) == each for each in value) else WITHHELD
    if isinstance(value, int | float):
        return value
    has_secret = re.search(r"://.*[@?]", str(value))  # a URL's password or signature
    return value if _NAMING.fullmatch(name) and not has_secret else WITHHELD


def _section(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: shareable(str(key), value) for key, value in options.items()}
