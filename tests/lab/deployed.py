"""A stack and its hosts, with what they were like before its first `up`."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .core import Lab
from .host import Host
from .snapshot import snapshot
from .spec import STACKS, HostSpec
from .stack import Stack


@dataclass(frozen=True)
class FirstUp:
    """What the `up` on cold hosts printed and downloaded."""

    stdout: str
    hub_requests: list[dict[str, Any]]
    uplink_bytes: int

    def copies_of_the_image(self, host: Host) -> float:
        """The downloads other than the hub's, with their headers, over the size of its image."""
        (image,) = json.loads(host.ssh("docker images -q | xargs docker inspect").stdout)
        from_the_hub = sum(each["sent"] for each in self.hub_requests)
        return float((self.uplink_bytes - from_the_hub) / image["Size"])


@dataclass(frozen=True)
class Deployed:
    stack: Stack
    hosts: list[Host]
    before: Mapping[str, frozenset[str]]
    first_up: FirstUp | None = None

    @property
    def head(self) -> Host:
        return self.hosts[0]

    @property
    def port(self) -> int:
        return int(self.stack.settings().get("serve", {}).get("port", 8000))

    def left_behind(self, host: Host) -> frozenset[str]:
        """How the host's `snapshot` differs from the one before the first `up`."""
        return snapshot(host) ^ self.before[host.name]


def begin(lab: Lab, name: str, *hosts: HostSpec) -> Deployed:
    """New hosts and their stack, before its first `up`. The default is the stack's own hosts."""
    lab.boot(*hosts or STACKS[name])
    return Deployed(lab.stack(name), lab.hosts, {host.name: snapshot(host) for host in lab.hosts})


def serve(lab: Lab, name: str, *hosts: HostSpec) -> Deployed:
    """The same, after that `up`."""
    new = begin(lab, name, *hosts)
    return replace(new, first_up=downloads(lab, new.stack.up().stdout))


def downloads(lab: Lab, stdout: str = "") -> FirstUp:
    return FirstUp(stdout, lab.internet.hub_requests(), lab.internet.uplink_bytes())


@contextlib.contextmanager
def mended(lab: Lab) -> Iterator[None]:
    """Ends all faults after the context."""
    try:
        yield
    finally:
        lab.internet.restore()
        for host in lab.hosts:
            host.power_on()
            host.clear()


def logs_in_without_a_restart(stack: Stack, host: Host) -> bool:
    """Makes a Command log in, which an `up` with nothing to do would not."""
    starts = len(host.starts())
    stack.configure(stallSeconds=int(stack.settings().get("stallSeconds", 100)) + 1)
    return stack.up().changes["model-activate"] == "update" and len(host.starts()) == starts
