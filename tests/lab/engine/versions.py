"""The first version of TensorRT-LLM with each behaviour that the stand-in copies.

Where only the date of a change is known, this has the later of the versions that it may be in.
"""

import math
import re

TRANSFORMERS = {"1.2.1": "4.57.3", "1.3.0rc15": "5.5.4"}  # from each release's metadata on PyPI
FIRST = {
    "short validation errors": "1.3.0rc4",
    "reads its own iteration records": "1.3.0rc4",
    "token and load metrics": "1.3.0rc13",
    "records only after a request ends": "1.3.0rc14",
    "unwraps json_schema": "1.3.0rc14",
    "flags win": "1.3.0rc22",
    "embeddings": "1.3.0rc22",
    "NVFP4 on Hopper": "1.3.0rc22",
    "short iteration log": "1.3.0rc22",
    "takes null content": "1.3.0rc26",
    "messages": "1.3.0rc26",
    "responses keep roles": "1.3.0rc26",
}


def order(version: str) -> tuple[float, ...]:
    """Sorts a release after its candidates."""
    return (*map(int, re.findall(r"\d+", version)), math.inf)[:4]


def has(version: str, behaviour: str) -> bool:
    return order(version) >= order(FIRST[behaviour])


def transformers(version: str) -> str:
    return [pin for first, pin in TRANSFORMERS.items() if order(first) <= order(version)][-1]
