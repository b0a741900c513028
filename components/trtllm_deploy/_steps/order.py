"""What goes first in an `up`: the API keys, and then the routes.

Pulumi starts no new step once one has failed. So a key is revoked before anything else can fail.
An Endpoint is declared after its hosts and models, so they learn of its steps through Outputs,
which resolve once the program has declared everything.
"""

from typing import Literal

import pulumi

from .inputs import shared

Stage = Literal["keys", "routes"]


def goes_first(stage: Stage, host: str, step: pulumi.Resource) -> None:
    _steps(stage).append((host, step))


def keys(unless: str = "") -> pulumi.Output[list[pulumi.Resource]]:
    """For `depends_on`. It is empty if the host named `unless` has a gateway of its own."""
    return _later("keys", unless)


def routes() -> pulumi.Output[list[pulumi.Resource]]:
    """For `depends_on`: the steps after which a replica gets requests as soon as it is ready."""
    return _later("routes", "")


def _steps(stage: Stage) -> list[tuple[str, pulumi.Resource]]:
    return shared(f"first {stage}", [])


def _later(stage: Stage, unless: str) -> pulumi.Output[list[pulumi.Resource]]:
    steps = _steps(stage)

    def known(_: None) -> list[pulumi.Resource]:
        return [] if unless in dict(steps) else [step for _, step in steps]

    return pulumi.Output.from_input(None).apply(known)
