"""A caller's JSON schema, narrowed so that an answer under it comes to an end."""

import json
from itertools import product
from typing import Any

from puna.errors import PunaError

Schema = dict[str, Any]

# Unlimited white space would let a model that wants to say something else write it for ever.
_STYLE = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}"}
_BY_NAME = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf")
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}
"""Types that a schema may leave out. Strictly it then allows any other value, such as a string of prose."""
_HARMLESS = {"type", "title", "description", "default", "examples", "$schema", "$defs", "definitions"}


def narrowed(text: str) -> str:
    """As in llama.cpp, an object has only its listed properties, or a model could add more for ever."""
    try:
        schema = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise PunaError(f"the JSON schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise PunaError("the JSON schema should be an object, such as {} for any JSON")
    if not any(map(_combines, parts := _parts(schema))):
        for part in filter(_is_complete, parts):
            part.setdefault("additionalProperties", False)
        for part, (keyword, kind) in product(parts, _IMPLIED.items()):
            if keyword in part:
                part.setdefault("type", kind)
    return json.dumps(schema | {"x-guidance": _STYLE})


def _parts(schema: Schema) -> list[Schema]:
    """It, and the schemas within it. What is malformed is left for llguidance to name."""
    parts = [schema]
    for part in parts:
        within = [each for key in _BY_NAME if isinstance(part.get(key), dict) for each in part[key].values()]
        for value in map(part.get, _NESTED):
            within += value if isinstance(value, list) else [value]
        parts += [each for each in within if isinstance(each, dict)]
    return parts


def _combines(part: Schema) -> bool:
    """Several schemas apply to one value, so that closing one could forbid what another requires."""
    keys = part.keys() - _HARMLESS
    return bool(keys & {"allOf", "oneOf", "patternProperties"}) or (
        len(keys) > 1 and bool(keys & {"$ref", "anyOf", "enum", "const"})
    )


def _is_complete(part: Schema) -> bool:
    """It lists some properties, and needs no others."""
    listed, required = part.get("properties"), part.get("required", [])
    if not listed or not isinstance(listed, dict) or not isinstance(required, list):
        return False
    return "minProperties" not in part and all(isinstance(key, str) and key in listed for key in required)
