"""A shipped stack that is already serving, for tests that are not about its first `up`."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from . import saved
from .core import Lab
from .host import Host
from .observe import chat, supervisor
from .snapshot import snapshot
from .spec import STACKS, HostSpec
from .stack import Stack
from .system import wait_until, write

BEFORE, FIRST_UP = "before.json", "first-up.json"


@dataclass(frozen=True)
class FirstUp:
    """What the `up` on cold hosts printed and downloaded, before they were saved."""

    stdout: str
    hub_requests: list[dict[str, Any]]
    uplink_bytes: int


@dataclass(frozen=True)
class Deployed:
    stack: Stack
    hosts: list[Host]

    @property
    def head(self) -> Host:
        return self.hosts[0]

    @property
    def port(self) -> int:
        return int(self.stack.settings().get("serve", {}).get("port", 8000))

    @property
    def first_up(self) -> FirstUp:
        return FirstUp(**json.loads((self.stack.user.home / FIRST_UP).read_text()))

    def left_behind(self, host: Host) -> frozenset[str]:
        """How the host's `snapshot` differs from the one before the first `up`."""
        before = json.loads((self.stack.user.home / BEFORE).read_text())
        return snapshot(host) ^ frozenset(before[host.name])

    def wait_until_serving(self) -> None:
        head = self.head
        wait_until(lambda: head.starts() and chat(head, self.port), "the model to answer", 120)
        wait_until(lambda: supervisor(head)["phase"] == "serving", "the supervisor to agree")


def first_up(lab: Lab, name: str) -> Deployed:
    """New hosts after the stack's first `up`."""
    new = begin(lab, name)
    up = new.stack.up()
    record = FirstUp(up.stdout, lab.internet.hub_requests(), lab.internet.uplink_bytes())
    write(lab.user.home / FIRST_UP, json.dumps(asdict(record)))
    return new


def fresh(lab: Lab, name: str) -> Deployed:
    """The same, booted from a copy of their disks. The engine has started once since."""
    saved.restore(lab, name, lambda: first_up(lab, name))
    deployed = Deployed(Stack(name, lab.user), lab.hosts)
    deployed.wait_until_serving()
    return deployed


def begin(lab: Lab, name: str, *hosts: HostSpec) -> Deployed:
    """New hosts and their stack, before its first `up`. The default is the stack's own hosts."""
    lab.boot(*hosts or STACKS[name])
    stack = lab.stack(name)
    before = {host.name: sorted(snapshot(host)) for host in lab.hosts}
    write(lab.user.home / BEFORE, json.dumps(before))
    return Deployed(stack, lab.hosts)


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
