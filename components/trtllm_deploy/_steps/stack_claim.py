"""The resource that gives a stack its identity. All GpuHosts of a program share it."""

import functools

import pulumi

from ..providers.claim import ClaimProvider
from . import killed_runs
from .provided import Provided


def of_part(part: str, owner: str, *, purge: bool = False) -> dict[str, pulumi.Input[object]]:
    """What a cleanup stores: the fields of protocol.Claim and protocol.Cleanup."""
    return {
        "stack": f"{pulumi.get_project()}/{pulumi.get_stack()}",
        "id": _claim(pulumi.runtime.get_root_resource()).id,
        "part": part,
        "owner": owner,
        "purge": purge,
    }


@functools.cache
def _claim(_stack: object) -> Provided:
    killed_runs.watch()
    return Provided(ClaimProvider, "trtllm-claim", {})
