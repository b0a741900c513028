"""The adapter's reading of tools' schemas, against the `jsonschema` library's."""

import itertools
import json

import jsonschema

from trtllm_deploy.adapter import schemas

VALUES = [None, True, 0, 1, 2.5, "a", "b", [], [1], ["a"], {}, {"n": 1}, {"n": "a"}, {"m": 1}]
KNOWN = [
    {"type": "integer"},
    {"type": ["number", "null"], "description": "d"},
    {"type": "string", "enum": ["a"]},
    {"const": "b"},
    {"type": "array", "items": {"type": "string"}},
    {"anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/N"}]},
    {"type": "object", "properties": {"n": {"$ref": "#/$defs/N"}}, "required": ["n"]},
    {"type": "object", "properties": {"n": {}}, "additionalProperties": False},
]
UNKNOWN = [{"minimum": 1}, {"pattern": "a"}, {"$ref": "#/$defs/N", "maximum": 0}, {"$ref": "#/x"}]


def arguments(schema):
    return {"type": "object", "properties": {"x": schema}, "$defs": {"N": {"type": "integer"}}}


def test_arguments_surely_fit_only_a_schema_that_is_understood():
    for schema, value in itertools.product(KNOWN + UNKNOWN, VALUES):
        whole, given = arguments(schema), {"x": value}
        fits = schema in KNOWN and jsonschema.Draft202012Validator(whole).is_valid(given)
        assert schemas.surely_fits(json.dumps(given), whole) == fits, (schema, value)
    assert not schemas.surely_fits('{"x":', arguments({}))


def test_the_schema_of_a_call_allows_what_the_named_tool_does():
    tools = {f"tool {number}": arguments(each) for number, each in enumerate(KNOWN)}
    call = jsonschema.Draft202012Validator(schemas.of_a_call(tools))
    for (name, schema), value in itertools.product(tools.items(), VALUES):
        fits = jsonschema.Draft202012Validator(schema).is_valid({"x": value})
        assert call.is_valid({"name": name, "arguments": {"x": value}}) == fits
    assert not call.is_valid({"name": "another", "arguments": {}})
