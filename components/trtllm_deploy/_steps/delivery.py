"""The steps that put a model's weights on every host of a container."""

from collections.abc import Sequence
from dataclasses import dataclass

import pulumi

from ..node import protocol
from .step import Host, Step, combine


@dataclass(frozen=True)
class Delivered:
    weights: pulumi.Output[protocol.Weights]
    copies: list[list[Step]]  # for each host, the steps that copy the weights to it


@dataclass(frozen=True)
class Delivery:
    """The head downloads once, and copies to its peers."""

    prefix: str
    parent: pulumi.Resource
    slot: protocol.Slot
    head: Host
    peer_names: Sequence[str]
    peers: pulumi.Output[list[str]]
    image: pulumi.Input[str]
    hub: pulumi.Output[protocol.Hub]
    epoch: pulumi.Output[str]
    waits_for: Sequence[pulumi.Resource]

    def bring(self, role: str, source: pulumi.Input[protocol.Source], turn: object) -> Delivered:
        """Declares the download and the copies. They wait until the value of `turn` is known."""
        request = combine(
            lambda source, image, hub, peers, _: protocol.Fetch(
                source, protocol.local_name(image), hub, peers
            ),
            *(source, self.image, self.hub, self.peers, turn),
        )
        fetch = self._step(f"fetch-{role}", "fetch", request, f"fetch-{role}")
        weights = fetch.result.apply(lambda result: protocol.decode(protocol.Weights, result))
        copies: list[list[Step]] = [[] for _ in range(len(self.peer_names) + 1)]
        return Delivered(weights, copies)

    def _step(self, name: str, verb: str, request: pulumi.Input[object], job: str) -> Step:
        return Step(
            f"{self.prefix}-{name}",
            self.head,
            verb,
            request,
            parent=self.parent,
            waits_for=self.waits_for,
            after=[self.epoch],
            job=self.slot.job(job),
        )
