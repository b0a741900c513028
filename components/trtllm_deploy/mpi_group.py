"""Hosts that are joined by a fabric, so that one MPI job can span them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi

from .client.ssh_config import Login
from .gpu_host import GpuHost
from .node import spec
from .node.errors import Failure
from .plan import fabric as plan
from .settings import Host, check_hosts
from .step import Cleanup, Step, combine, plainly, require, stamp


class MpiGroup(pulumi.ComponentResource):
    """Gives the cabled ports their addresses, and the head a narrow way in to its peers.

    Args:
        hosts: Two or more. The first is the head.
        fabric: Addresses such as `192.168.200.12/24`, by host name and then by port. Default: the
            ports that have a cable, as they are if they already share a subnet.
    """

    members: pulumi.Output[list[spec.Peer]]

    def __init__(
        self,
        name: str,
        *,
        hosts: Sequence[GpuHost],
        fabric: Mapping[str, Mapping[str, str]] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("trtllm:index:MpiGroup", name, None, opts)
        self.hosts = list(hosts)
        wanted = _checked(hosts, fabric or {})
        head, intent = hosts[0], spec.digest(wanted)
        cleanups = [
            Cleanup(f"{name}-cleanup-{h.name}", h, "group", name, parent=self, intent=intent)
            for h in hosts
        ]
        self.epoch = stamp(*(each.serial for each in cleanups), *(host.epoch for host in hosts))
        step = functools.partial(Step, parent=self, after=[self.epoch])

        surveys = [
            step(f"{name}-survey-{h.name}", h, "survey", waits_for=[h.installed]) for h in hosts
        ]
        keys = step(f"{name}-keygen", head, "keygen", waits_for=[head.installed]).result
        found = pulumi.Output.all(*(each.result for each in surveys)).apply(
            lambda results: {
                h.name: spec.decode(spec.Survey, r) for h, r in zip(hosts, results, strict=True)
            }
        )
        logins = pulumi.Output.all(*(host.login for host in hosts))
        wiring = combine(self._wire, found, logins, wanted)
        self.members = combine(_members, found, logins, wiring)

        def joining(host: str, wiring: plan.Wiring, keys: dict[str, Any]) -> spec.Join:
            sources = [each.partition("/")[0] for each in wiring.used[head.name].values()]
            return spec.Join(
                name, wiring.ours[host], sources, None if host == head.name else spec.Keys(**keys)
            )

        checked = [host.checked for host in hosts]
        joins = [
            step(
                f"{name}-join-{h.name}",
                h,
                "join",
                combine(joining, h.name, wiring, keys),
                waits_for=checked,
                job="join",
            )
            for h in hosts
        ]
        linking = self.members.apply(
            lambda members: spec.Link(members, "link" not in head.needs.skip)
        )
        self.linked = step(f"{name}-link", head, "link", linking, waits_for=joins)
        self.register_outputs({})

    def _wire(
        self,
        surveys: dict[str, spec.Survey],
        logins: list[Login],
        wanted: dict[str, dict[str, str]],
    ) -> plan.Wiring:
        with plainly():
            first: dict[str, str] = {}
            for login in logins:
                if (twin := first.setdefault(login.machine, login.name)) != login.name:
                    raise Failure(f"{twin} and {login.name} are the same machine. List it once.")
            wiring = plan.wire(surveys, wanted)
        for warning in wiring.warnings:
            pulumi.log.warn(warning, self)
        return wiring


def _checked(
    hosts: Sequence[GpuHost], fabric: Mapping[str, Mapping[str, str]]
) -> dict[str, dict[str, str]]:
    with plainly():
        if len(hosts) < 2:
            raise Failure(
                "An MpiGroup needs two hosts or more. For one, use TrtllmContainer(on=host)."
            )
        if strangers := fabric.keys() - {host.name for host in hosts}:
            raise Failure(f"`fabric` names {', '.join(strangers)}, which is not in `hosts`.")
        described = [Host(name=host.name, fabric=dict(fabric.get(host.name, {}))) for host in hosts]
    require(check_hosts(described))
    return {host.name: host.fabric for host in described}


def _members(
    surveys: dict[str, spec.Survey], logins: list[Login], wiring: plan.Wiring
) -> list[spec.Peer]:
    return [
        spec.Peer(name, survey.user, survey.ssh_port, login.host.host_key, wiring.used[name])
        for (name, survey), login in zip(surveys.items(), logins, strict=True)
    ]
