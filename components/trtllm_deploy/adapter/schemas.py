"""The JSON schemas of tools' arguments."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from .api_errors import Json

_TYPES: dict[str, tuple[type, ...]] = {
    "array": (list,),
    "boolean": (bool,),
    "integer": (int,),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
    "string": (str,),
}
# If a schema has any other keyword, only guided decoding can vouch for a value.
_CHECKED = {
    "additionalProperties",
    "anyOf",
    "const",
    "enum",
    "items",
    "properties",
    "required",
    "type",
}
_NOTES = {"$defs", "$schema", "default", "definitions", "description", "examples", "title"}


def of_a_call(tools: Mapping[str, Json]) -> Json:
    """A schema for `{"name": ..., "arguments": ...}`, as a call of any one of these tools."""
    definitions, calls = {}, []
    for number, (name, schema) in enumerate(tools.items()):
        # Its references start from its own root, which is now elsewhere.
        moved = json.loads(
            json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/$defs/tool{number}')
        )
        if moved != schema:
            definitions[f"tool{number}"] = moved
        properties = {"name": {"type": "string", "enum": [name]}, "arguments": moved}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        calls.append(call | {"additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}


def surely_fits(arguments: str, schema: Json) -> bool:
    """False also where this cannot tell."""
    try:
        return _fits(json.loads(arguments), schema, schema)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _fits(value: Any, schema: Json | bool, root: Json) -> bool:
    if isinstance(schema, bool):
        return schema
    fits = functools.partial(_fits, root=root)
    if schema.keys() - _NOTES == {"$ref"}:
        return fits(value, functools.reduce(dict.__getitem__, schema["$ref"].split("/")[1:], root))
    named = schema.get("type", list(_TYPES))
    types = [
        each for name in ([named] if isinstance(named, str) else named) for each in _TYPES[name]
    ]
    if type(value) not in types or schema.keys() - _CHECKED - _NOTES:
        return False
    if value not in schema.get("enum", [schema.get("const", value)]):
        return False
    if not any(fits(value, each) for each in schema.get("anyOf", [True])):
        return False
    if isinstance(value, list):
        return all(fits(each, schema.get("items", True)) for each in value)
    if isinstance(value, dict):
        known, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        complete = all(name in value for name in schema.get("required", []))
        return complete and all(fits(each, known.get(name, others)) for name, each in value.items())
    return True
