"""The steps that put a model's weights on every host of a replica.

The first head that needs a revision pins it and downloads it. Every other head gets the same
commit from that one, and the files too if the two are near. Each head copies to its own peers.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, Output

from ..node import protocol
from . import linking
from .handles import Group, Runtime
from .host import Host
from .inputs import shared
from .step import Step, combine


@dataclass
class _Origin:
    """The first fetch of a revision."""

    group: Group
    request: Output[protocol.Fetch]
    waits_for: list[pulumi.Resource]
    links: list[pulumi.Resource] = field(default_factory=list)  # to the other heads
    commits: dict[Host, Input[str]] = field(default_factory=dict)  # known once a host may fetch

    def once_linked(self, waits_for: list[pulumi.Resource]) -> Output[list[pulumi.Resource]]:
        """For a step that may pin: any linked head may have pinned the revision before.

        It also waits for the links that are declared after it, without an edge for each.
        """

        async def linked(_: None) -> list[pulumi.Resource]:
            for each in self.links:
                await each.urn.future()
            return waits_for

        return Output.from_input(None).apply(linked)


@dataclass(frozen=True)
class Delivery:
    """For one replica. `checked` are the steps after which its hosts are known to take it."""

    name: str
    parent: pulumi.Resource
    served_as: str
    slot: protocol.Slot
    runtime: Runtime
    checked: Sequence[pulumi.Resource]

    def bring(
        self, role: str, source: Input[protocol.Source], turn: object
    ) -> Output[protocol.Weights]:
        """Known once every host has the weights. Nothing is fetched until `turn` is known."""
        group = self.runtime.group
        request = combine(_request, source, self.runtime.image, group.head.hub, group.peers, turn)
        origin = own = _Origin(group, request, [group.usable, *self.checked])
        own.commits[group.head.host] = ""
        if isinstance(source, protocol.Source) and not source.is_folder:
            origin = shared("origins", dict[protocol.Source, _Origin]()).setdefault(source, own)
        if group.head.host not in origin.commits:
            origin.commits[group.head.host] = self._share(role, origin, own)
        commit = origin.commits[group.head.host]

        # A model that is given as an Output has no origin, and goes by its name's first replica.
        firsts: dict[tuple[str, str], tuple[Input[protocol.Source], Output[protocol.Weights]]]
        firsts, key = shared("first replicas", {}), (self.served_as or self.name, role)
        if key in firsts and Output in (type(source), type(firsts[key][0])):
            commit = combine(_same_commit, source, *firsts[key])

        fetch = Step(
            f"{self.name}-fetch-{role}",
            group.head.host,
            "fetch",
            combine(lambda asked, known: dataclasses.replace(asked, commit=known), request, commit),
            parent=self.parent,
            waits_for=own.once_linked(own.waits_for),
            after=[_places(group)],
            job=self.slot.job(f"fetch-{role}"),
        )
        weights = fetch.result.apply(lambda result: protocol.decode(protocol.Weights, result))
        firsts.setdefault(key, (source, weights))
        for peer in group.hosts[1:]:
            origin.commits.setdefault(peer, weights.commit)
        return weights

    def _share(self, role: str, origin: _Origin, own: _Origin) -> Output[str]:
        first, head = origin.group.head.host, own.group.head.host
        origin.links.append(linking.between(first, head))
        step = Step(
            f"{self.name}-share-{role}",
            first,
            "share-weights",
            combine(protocol.Share, origin.request, head.name),
            parent=self.parent,
            waits_for=origin.once_linked([*origin.waits_for, *own.waits_for]),
            after=[_places(own.group)],
            job=self.slot.job(f"share-{role}-{protocol.digest(head.name)}"),
        )
        return step.result.apply(lambda result: str(result["commit"]))


def _request(
    source: protocol.Source, image: str, hub: protocol.Hub, peers: list[str], _turn: object
) -> protocol.Fetch:
    return protocol.Fetch(source, protocol.local_name(image), hub, peers)


def _same_commit(own: protocol.Source, first: protocol.Source, pinned: protocol.Weights) -> str:
    return pinned.commit if own == first else ""


def _places(group: Group) -> Output[str]:
    """Changes when a host has drifted, or is to keep its weights somewhere else."""
    folders = [Output.unsecret(each.hub.cache) for each in group.machines]
    return combine(protocol.digest, group.epoch, *folders)
