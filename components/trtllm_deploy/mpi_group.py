"""Hosts that are joined by a fabric, so that one MPI job can span them."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi

from ._steps import console
from ._steps.handles import Group
from ._steps.inputs import report, when_known
from ._steps.provided import Provided
from ._steps.step import Cleanup, Step, combine, stamp
from .gpu_host import GpuHost
from .node import protocol
from .node.protocol.errors import Failure
from .plan.addressing import Wiring
from .providers.wiring import WiringProvider
from .settings import Host, check_hosts
from .settings.hosts import MAX_HOSTS, check_fabric
from .settings.ring_checks import check_ring, is_ring

Addresses = pulumi.Input[Mapping[str, pulumi.Input[str]]]
# Raise this when the `survey` verb reports more, so that the next `up` surveys the hosts again.
SURVEY_VERSION = 3


class _Wiring(Provided):
    layout: pulumi.Output[str]
    epoch: pulumi.Output[str]


class MpiGroup(pulumi.ComponentResource):
    """Gives the cabled ports their addresses, and the head restricted SSH keys for its peers.

    Args:
        hosts: Two or more. The first is the head.
        fabric: Addresses such as `192.168.200.12/24`, by host name and then by port. Default: the
            ports that have a cable, as they are if they already share a subnet.
        ring: Says that these are three hosts with a cable between each two, and no switch. `up`
            finds that out anyway, but the first preview then checks the image too.
        host_numbers: For groups that share a switch: a number for each host, from 0 to 63, that
            no host of another group has. It is added to the default addresses.
    """

    members: pulumi.Output[list[protocol.Peer]]

    def __init__(
        self,
        name: str,
        *,
        hosts: Sequence[GpuHost],
        fabric: pulumi.Input[Mapping[str, Addresses]] | None = None,
        ring: bool = False,
        host_numbers: Sequence[int] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("trtllm:index:MpiGroup", name, None, opts)
        self.hosts, machines = list(hosts), [each.machine for each in hosts]
        names = [host.name for host in hosts]
        numbers = _numbers(names, host_numbers)
        described = when_known(_checked, names, {} if fabric is None else fabric, ring)
        wanted = when_known(lambda known: {each.name: each.fabric for each in known}, described)
        stated_ring = when_known(functools.partial(is_ring, declared=ring), described)
        head, intent = hosts[0].host, stamp(wanted)
        cleanups = [
            Cleanup(f"{name}-cleanup-{h.name}", h.host, "group", name, parent=self, intent=intent)
            for h in hosts
        ]
        props = {
            "hosts": [h.host.access for h in hosts],
            "wanted": when_known(protocol.encode, wanted),
            "ring": ring,
            "numbers": json.dumps(numbers),
            "survey": SURVEY_VERSION,
            "epoch": stamp(*(each.serial for each in cleanups), *(h.host.epoch for h in hosts)),
            "layout": None,
        }
        child = pulumi.ResourceOptions(parent=self, depends_on=[each.checked for each in machines])
        resource = _Wiring(WiringProvider, f"{name}-wiring", props, child)
        wiring = resource.layout.apply(lambda text: protocol.decode(Wiring, json.loads(text)))
        # The epoch passes through one resource, or each later step would depend on every host.
        self.members, epoch = wiring.members, resource.epoch

        step = functools.partial(Step, parent=self, after=[epoch])
        keygen = step(
            f"{name}-keygen",
            head,
            "keygen",
            waits_for=[head.installed],
            after=[cleanups[0].serial],
        )
        keys = keygen.result.apply(lambda result: protocol.Keys(**result))
        requests = [combine(Wiring.join, wiring, name, h.name, keys) for h in hosts]
        joins = [
            step(f"{name}-join-{h.name}", h.host, "join", request, job="join")
            for h, request in zip(hosts, requests, strict=True)
        ]
        linking = self.members.apply(
            lambda members: protocol.Link(members, "link" not in machines[0].skip)
        )
        linked = step(f"{name}-link", head, "link", linking, waits_for=joins)
        self.group = Group(machines, self.members, epoch, linked, stated_ring)
        self.register_outputs({})


def _numbers(names: list[str], numbers: Sequence[int] | None) -> dict[str, int]:
    if len(names) < 2:
        raise console.refusal(
            "An MpiGroup needs two hosts or more. For one, use TrtllmContainer(on=host)."
        )
    if numbers and not len(numbers) == len(set(numbers) & set(range(MAX_HOSTS))) == len(names):
        raise console.refusal("`host_numbers` needs a different number, 0 to 63, for each host.")
    return dict(zip(names, numbers or [], strict=False))


def _checked(names: list[str], fabric: Mapping[str, Any], ring: bool) -> list[Host]:
    """Describes the hosts as a stack file would, and gives them the same checks."""
    if not isinstance(fabric, Mapping):
        raise Failure("`fabric` must map each host's name to its ports and their addresses.")
    if strangers := fabric.keys() - set(names):
        raise Failure(f"`fabric` names {', '.join(strangers)}, which is not in `hosts`.")
    hosts = [Host(name=name, fabric=fabric.get(name, {})) for name in names]
    report(check_hosts(hosts) + check_fabric(hosts) + check_ring(hosts, declared=ring))
    return hosts
