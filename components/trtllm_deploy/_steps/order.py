"""What goes first in an `up`: the API keys, and then the routes.

Pulumi starts no new step once one has failed. So a key is revoked before anything else can fail.
An Endpoint is declared after its hosts and models, so they learn of its steps through Outputs,
which resolve once the program has declared everything.
"""

from collections.abc import Callable
from typing import Literal

import pulumi

from .inputs import once_declared, shared

Stage = Literal["keys", "routes"]
Steps = list[tuple[str, pulumi.Resource]]  # each with the name of a host


def goes_first(stage: Stage, host: str, step: pulumi.Resource) -> None:
    _steps(stage).append((host, step))


def keys(unless: str = "") -> pulumi.Output[list[pulumi.Resource]]:
    """For `depends_on`. It is empty if the host named `unless` has a gateway of its own."""
    return _later("keys", lambda steps: [] if unless in dict(steps) else [*dict(steps).values()])


def routes(head: str) -> pulumi.Output[list[pulumi.Resource]]:
    """For `depends_on`: the steps after which the gateway can reach a replica on `head`."""
    return _later("routes", lambda steps: [step for host, step in steps if host == head])


def _steps(stage: Stage) -> Steps:
    return shared(f"first {stage}", [])


def _later(
    stage: Stage, choose: Callable[[Steps], list[pulumi.Resource]]
) -> pulumi.Output[list[pulumi.Resource]]:
    steps = _steps(stage)
    return once_declared(lambda: choose(steps))
