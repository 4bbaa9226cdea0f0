"""llguidance skips the schema keywords that it does not know, so a misspelt one would constrain nothing."""

import difflib

from specloop.errors import SpecloopError

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_VALUES = (
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_ANNOTATIONS = (
    *("$schema", "$id", "$anchor", "$comment"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
)
_KNOWN = (*_NAMED_SCHEMAS, *_SCHEMAS, *_VALUES, *_ANNOTATIONS)


def check_keywords(schema: object, where: str = "#") -> None:
    """Refuse each keyword that is neither enforced nor a mere annotation. llguidance checks their values."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            check_keywords(each, f"{where}/{index}")
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword not in _KNOWN and (where, keyword) != ("#", "x-guidance"):  # llguidance's options, at the top only
            nearest = difflib.get_close_matches(keyword, _KNOWN, n=1, cutoff=0.8)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the supported ones are {', '.join(_KNOWN)}"
            raise SpecloopError(f"the keyword {keyword!r} at {where} is not supported; {advice}")
        if keyword in _SCHEMAS:
            check_keywords(value, f"{where}/{keyword}")
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for name, each in value.items():
                check_keywords(each, f"{where}/{keyword}/{name}")
