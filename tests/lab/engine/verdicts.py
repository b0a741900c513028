"""Reads verdicts.yaml: which flags, options and request fields each version accepts."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from . import versions

Table = dict[str, dict[str, list[str]]]  # for each block, the kinds of value that each name takes
TYPES: dict[str, Any] = {
    "any": object,
    "null": type(None),
    "bool": (bool, int),
    "int": int,
    "float": (int, float),
    "str": str,
    "list": list,
    "dict": dict,
}


@dataclass(frozen=True)
class Refused:
    """`kinds` is what the name takes. It is empty if there is no such name."""

    path: tuple[str, ...]
    value: object
    kinds: list[str]

    @property
    def reason(self) -> str:
        """In pydantic's words."""
        if not self.kinds:
            return "Extra inputs are not permitted"
        wanted = [repr(kind[1:]) if kind[0] == "=" else f"a valid {kind}" for kind in self.kinds]
        return f"Input should be {' or '.join(wanted)}"


@functools.cache
def _entries() -> dict[str, Any]:
    text = Path(__file__).with_name("verdicts.yaml").read_text()
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def nearest(version: str) -> str:
    """The latest version with verdicts that is not later than this one."""
    earlier = [each for each in _entries() if versions.order(each) <= versions.order(version)]
    return max(earlier, key=versions.order)


@functools.cache
def table(version: str) -> Table:
    entry = _entries()[nearest(version)]
    blocks = {k: dict(v) for k, v in table(entry["like"]).items()} if "like" in entry else {}
    for block, lines in entry["accepts"].items():
        for kinds, names in lines.items():
            blocks.setdefault(block, {}).update(dict.fromkeys(names.split(), kinds.split()))
    for block, names in entry.get("lacks", {}).items():
        for name in names.split():
            del blocks[block][name]
    return blocks


def refusals(version: str, block: str, given: dict[str, Any]) -> Iterator[Refused]:
    """Each name or value that the version does not take, in a block and in those inside it."""
    blocks = table(version)
    known = blocks[block] | blocks.get(f"{block}.{given.get('decoding_type')}", {})
    for name, value in given.items():
        kinds = known.get(name) or known.get("*", [])
        if not any(fits(value, kind) for kind in kinds):
            yield Refused((*block.split(".")[1:], name), value, kinds)
        elif f"{block}.{name}" in blocks:
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, dict):
                    yield from refusals(version, f"{block}.{name}", inner)


def fits(value: object, kind: str) -> bool:
    return value == kind[1:] if kind[0] == "=" else isinstance(value, TYPES[kind])
