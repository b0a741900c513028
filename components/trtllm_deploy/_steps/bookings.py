"""The slots that a program's models have on one host, and the step that tells the host of them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import pulumi
from pulumi import Input

from ..node import protocol
from ..plan import placement
from ..plan.placement import Placed
from ..settings import Findings, gpu_named
from . import console, order, rollout
from .host import Host
from .inputs import report, when_known
from .step import Resources, Step, combine


class Bookings:
    """Each ServedModel books here as it is declared. The step's request is made after them all."""

    def __init__(
        self,
        host: Host,
        needs: protocol.Needs | None,
        hub: pulumi.Output[protocol.Hub],
        later: Sequence[str],
        *,
        parent: pulumi.Resource,
    ) -> None:
        """`later` names slots that the host is to keep, whether or not they are booked in time."""
        self._host, self._needs, self._hub = host, needs, hub
        self._booked: dict[str, tuple[str, Input[Placed]]] = {}
        self._servers: list[protocol.Needs] | None = []  # None once the request is made
        self._heads = Counter[str]()
        self._later = [placement.slot_name(each, 0) for each in later]
        self._staged: dict[str, Sequence[pulumi.Resource]] = {}
        self.step = Step(
            f"{host.name}-preflight",
            host,
            "assign",
            hub.apply(self._request),
            parent=parent,
            waits_for=order.keys().apply(lambda keys: [host.installed, *keys]),
        )

    def next_index(self, name: str) -> int:
        """Counts the replicas of this name whose head is this host."""
        self._heads[name] += 1
        return self._heads[name] - 1 if name else 0

    def book(self, owner: str, slot: str, placed: Input[Placed]) -> None:
        self._booked[slot] = owner, placed

    def check(self, owner: str, slot: str, placed: Input[Placed]) -> Input[None]:
        """Refuses a model whose slot, port or GPUs one that is already booked has."""
        if slot in self._booked:
            raise console.refusal(
                f"{self._host.name} cannot serve both {self._booked[slot][0]} and {owner}. Give "
                "each its own `served_as`, or its own hosts."
            )
        # Models given as Outputs are left out: one may depend on this model, which would deadlock.
        others, gpu = self._known(), self._needs.gpu if self._needs else ""

        def check(own: Placed) -> None:
            report(Findings(list(placement.conflicts(self._host.name, gpu, [*others, own]))))

        return when_known(check, placed)

    def require(
        self, name: str, needs: Input[protocol.Needs], *, parent: pulumi.Resource
    ) -> Step | None:
        """Adds a model's needs to preflight. If they are not known in time, returns a new step."""
        if isinstance(needs, protocol.Needs) and self._servers is not None:
            self._servers.append(needs)
            return None
        given = self._needs or protocol.Needs()
        own = protocol.Needs(gpu=given.gpu, gpus=0, skip=given.skip)
        request = combine(_preflight, own, self._hub, [needs])
        return Step(name, self._host, "preflight", request, parent=parent, waits_for=[self.step])

    def note_staging(self, slot: str, steps: Sequence[pulumi.Resource]) -> None:
        self._staged[slot] = steps

    def obstacles(self, slot: str) -> pulumi.Output[list[protocol.Place]]:
        """The slots that the host found to be in this one's way."""
        return self.step.result.apply(
            lambda found: protocol.decode(
                list[protocol.Place], found.get("obstacles", {}).get(slot, [])
            )
        )

    def makes_way(self, obstacle: protocol.Place) -> Resources:
        """What a model waits for before it starts in the room of this slot.

        One that stays has to be staged, as a download has no time limit. One that leaves goes on
        serving until its model has started elsewhere, if it can.
        """
        if obstacle.slot in self._booked:
            return self._staged.get(obstacle.slot, ())
        return rollout.of(obstacle.name).if_unhindered()

    def _known(self) -> list[Placed]:
        return [each for _, each in self._booked.values() if isinstance(each, Placed)]

    def _request(self, hub: protocol.Hub) -> protocol.Assign:
        """Runs in an `apply`, and so after the program has declared its models."""
        servers, self._servers = self._servers or [], None
        places = [
            each.on(self._host.name, len(rollout.of(each.entry.name).replicas) or 1)
            for each in sorted(self._known(), key=lambda each: each.slot)
        ]
        unplaced = {*self._booked, *self._later} - {each.slot for each in places}
        own = self._needs or protocol.Needs(gpus=int(not self._booked))
        return protocol.Assign(
            protocol.Assignment(places, sorted(unplaced)), _preflight(own, hub, servers)
        )


def _preflight(
    own: protocol.Needs, hub: protocol.Hub, servers: list[protocol.Needs]
) -> protocol.Preflight:
    gpu = gpu_named(own.gpu)
    own = dataclasses.replace(own, gpu_pattern=gpu.match) if gpu else own
    return protocol.Preflight(own, hub, servers)
