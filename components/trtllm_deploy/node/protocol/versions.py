"""Versions of TensorRT-LLM, as the tags of its images give them."""

import math
import re

_TAGGED = re.compile(r"[^@]*tensorrt-llm[^@]*:v?(\d+\.\d+\.\d+(?:rc\d+)?(?:\.post\d+)?)(?:@.*)?")


def image_version(image: str) -> str | None:
    """The version in the tag, unless the image is someone's own and its tag may mean anything."""
    found = _TAGGED.fullmatch(image)
    return found[1] if found else None


def before(version: str | None, first: str) -> bool:
    """Whether a version is known, and older than `first`."""
    return version is not None and _sortable(version) < _sortable(first)


def since(version: str | None, first: str) -> bool:
    """Whether a version is known, and is `first` or later."""
    return version is not None and not before(version, first)


def _sortable(version: str) -> list[float]:
    candidate = re.search(r"rc(\d+)", version)
    release = map(int, re.findall(r"\d+", version)[:3])
    return [*release, int(candidate[1]) if candidate else math.inf]
