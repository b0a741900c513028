"""The steps that put an image on every host of a group.

The first head that needs an image pulls it. Every other head gets it from that one if the two are
near, and otherwise pulls it too. Each head copies to its own peers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, Output

from ..node import protocol
from . import linking
from .handles import Group
from .host import Host
from .inputs import shared
from .step import Step, combine

EARLY_PEERS = 3  # each costs a step, so a larger group does without the early pull
# Declares a pull that needs a login, after the given resources.
LoginPull = Callable[[Sequence[pulumi.Resource]], pulumi.Resource]


@dataclass(frozen=True)
class Pulled:
    fingerprint: Output[str]
    on_head: pulumi.Resource
    on_peers: Sequence[pulumi.Resource]


@dataclass
class _Origin:
    """The first pull of an image."""

    host: Host
    request: Output[protocol.Pull]
    waits_for: list[pulumi.Resource]
    arrivals: dict[Host, list[pulumi.Resource]] = field(default_factory=dict)


def deliver_image(
    name: str,
    group: Group,
    image: Input[str],
    accepted: Input[str],
    *,
    parent: pulumi.Resource,
    with_login: LoginPull | None = None,
) -> Pulled:
    """`accepted` is the image too, known once it has been checked against the fabric."""
    head, *workers = group.hosts
    request = combine(protocol.Pull, accepted, group.peers)
    origin = own = _Origin(head, request, [group.usable], {head: []})
    if isinstance(image, str):
        origin = shared("image origins", dict[str, _Origin]()).setdefault(image, own)

    def step(
        suffix: str,
        host: Host,
        verb: str,
        request: object,
        waits_for: Sequence[pulumi.Resource],
        *after: Input[object],
    ) -> Step:
        return Step(
            f"{name}-{suffix}",
            host,
            verb,
            request,
            parent=parent,
            waits_for=waits_for,
            after=[group.epoch, *after],
            job=f"{verb}-{protocol.digest(name)[:8]}",  # jobs on one host need different names
        )

    if 0 < len(workers) <= EARLY_PEERS and origin is own and not with_login:
        _begin_pull(name, group, image, parent)
    if head not in origin.arrivals:
        share = combine(protocol.ShareImage, origin.request, head.name)
        earlier = [*origin.waits_for, group.usable, linking.between(origin.host, head)]
        origin.arrivals[head] = [step("share-image", origin.host, "share-image", share, earlier)]
    own.waits_for += origin.arrivals[head]
    if with_login:
        own.waits_for.append(with_login([*own.waits_for]))
    pull = step("pull", head, "pull", request, [*own.waits_for])
    fingerprint: Output[str] = pull.result["fingerprint"]
    sent = [step("send-image", head, "send-image", request, [], fingerprint)] if workers else []
    for peer in workers:
        origin.arrivals.setdefault(peer, [*sent])
    return Pulled(fingerprint, pull, sent)


def _begin_pull(name: str, group: Group, image: Input[str], parent: pulumi.Resource) -> None:
    """Pulls while the fabric is checked, unless a peer has the image. It ends if a check fails."""
    head, *workers = group.hosts
    asked = combine(protocol.Pull, image)
    answers = [
        Step(
            f"{name}-find-image-{each.name}",
            each,
            "find-image",
            asked,
            parent=parent,
            waits_for=[each.installed],
            after=[head.epoch],
        ).result["lacking"]
        for each in workers
    ]

    def request(image: str, *lacking: bool) -> protocol.Pull:
        return protocol.Pull(
            image, [h.name for h, no in zip(workers, lacking, strict=True) if not no]
        )

    early, checked = combine(request, image, *answers), [group.head.checked]
    Step(f"{name}-begin-pull", head, "begin-pull", early, parent=parent, waits_for=checked)
