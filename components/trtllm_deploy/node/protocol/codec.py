"""Records as JSON, and their ids.

A changed id restarts a model. So a field is left out of an id, and of a request, for as long as it
has its default, and a new field changes nothing for those who do not use it. A field with
`compare=False` is never part of an id.
"""

import dataclasses
import functools
import hashlib
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def encode(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=dataclasses.asdict, indent=indent)


def encode_request(value: object) -> str:
    """As `encode`, without defaults, so that a new field makes no diff in Pulumi's state."""
    return json.dumps(value, default=_stated)


def digest(*values: object) -> str:
    text = json.dumps(values, default=lambda record: _stated(record, for_id=True))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _stated(record: Any, *, for_id: bool = False) -> dict[str, Any]:
    stated = {}
    for each in dataclasses.fields(record):
        value, make = getattr(record, each.name), each.default_factory
        default = each.default if make is dataclasses.MISSING else make()
        if value != default and (each.compare or not for_id):
            stated[each.name] = value
    return stated


def decode(kind: type[T], data: Any) -> T:
    """Builds a record from parsed JSON, passing over fields that this version does not know."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(data))


@functools.cache  # the gateway's unit reads the same records many times a second
def _decoder(kind: Any) -> Callable[[Any], Any]:
    build = _builder(kind)
    return lambda data: None if data is None else build(data)


def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return _builder(arguments[0])
    if origin is list:
        element = _decoder(arguments[0])
        return lambda data: [element(each) for each in data]
    if origin is dict:
        value = _decoder(arguments[1])
        return lambda data: {key: value(each) for key, each in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        kinds: dict[str, Any] = {each.name: each.type for each in dataclasses.fields(kind)}
        fields = [(name, _decoder(each)) for name, each in kinds.items()]
        return lambda data: kind(**{key: read(data[key]) for key, read in fields if key in data})
    return int if kind is int else lambda data: data
