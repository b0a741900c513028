"""The values that each component hands to the next, in that order. They begin with `Host`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi import Input, Output

from ..node import protocol
from ..node.protocol.capabilities import Capabilities
from .bookings import Bookings
from .host import Host


@dataclass(frozen=True, eq=False)
class Machine:
    """A GpuHost, as the models on it see it."""

    host: Host
    gpu: str  # the model of its GPUs, or empty
    skip: Sequence[str]  # the checks that are switched off
    hub: Output[protocol.Hub]
    takes_registry_login: bool  # whether pulumi-docker can reach its daemon
    bookings: Bookings

    @property
    def checked(self) -> pulumi.Resource:
        """The step after which preflight has passed, and the host knows its slots."""
        return self.bookings.step


@dataclass(frozen=True)
class Group:
    """The hosts that a container runs on: an MpiGroup, or one GpuHost."""

    machines: Sequence[Machine]  # the first is the head
    members: Output[list[protocol.Peer]]  # empty for one host
    epoch: Output[str]  # changes when a host has drifted, or the fabric has changed
    usable: pulumi.Resource  # the last of its checks
    ring: Input[bool] = False  # whether the settings say that it is cabled in a ring

    @property
    def head(self) -> Machine:
        return self.machines[0]

    @property
    def hosts(self) -> list[Host]:
        return [each.host for each in self.machines]

    @property
    def peers(self) -> Output[list[str]]:
        """The fabric address of each host but the head."""
        return self.members.apply(lambda members: [each.address for each in members[1:]])


@dataclass(frozen=True)
class Runtime:
    """A TrtllmContainer: its image on a group, and what every rank is given."""

    group: Group
    image: Input[str]
    private: bool  # whether its registry needs a login
    fingerprint: Output[str]
    version: Output[str | None]
    env: Input[dict[str, str]]
    mounts: Input[list[Any]]
    on_head: pulumi.Resource  # the step after which the image works on the head
    on_all: Sequence[pulumi.Resource]


@dataclass(frozen=True)
class Replica:
    """A ServedModel, as an Endpoint and Monitoring see it. `measured` and `ready` wait for it."""

    hosts: Sequence[Host]  # the first is the head
    slot: str
    port: Input[int]  # the engine's, on the head's loopback
    name: Input[str]  # what clients ask for
    aliases: Input[Sequence[str]]
    any_name: bool  # like its engine, it also answers to every other name
    engine_model: Input[str]  # what the engine calls it
    running: Input[bool]
    capabilities: Input[Capabilities]  # as far as the settings tell
    measured: Output[Capabilities]  # lowered to the downloaded model's own context
    demand: protocol.Demand | None  # None unless it loads on demand
    members: Input[Sequence[protocol.Peer]]  # of its MPI group, in the order of `hosts`
    ready: Output[Any]  # known once it has generated, or has been stopped
