"""Records as JSON, and their ids.

A changed id restarts a model. So a field is left out of an id, and of a request, for as long as it
has its default, and a new field changes nothing for those who do not use it. A field with
`compare=False` is never part of an id.
"""

import dataclasses
import hashlib
import json
import types
import typing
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
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if isinstance(kind, types.UnionType):
        return _decode(typing.get_args(kind)[0], data)
    if typing.get_origin(kind) is list:
        return [_decode(typing.get_args(kind)[0], item) for item in data]
    if typing.get_origin(kind) is dict:
        return {key: _decode(typing.get_args(kind)[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        known = (each for each in dataclasses.fields(kind) if each.name in data)
        return kind(**{each.name: _decode(each.type, data[each.name]) for each in known})
    return int(data) if kind is int else data
