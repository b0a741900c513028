"""The whole lab. Its state is on disk, so any process can pick up one that is running."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cgroups, network, recorded_pip
from .host import HOSTS, Host
from .internet import Internet
from .prepare import prepare
from .spec import STACKS, HostSpec
from .stack import Stack
from .system import NAME, STATE, LabError, Result, locked, run
from .user import PROJECT, User, create_project


def exclusive() -> contextlib.AbstractContextManager[None]:
    """Wait until no other process is using this checkout's lab."""
    return locked(NAME, "waiting for another run to finish with the lab")


class Lab:
    """A `lean` lab saves the tests time: docs/testing.md says how. It is not for measuring."""

    def __init__(self, *, lean: bool = False) -> None:
        self.lean = lean
        self.internet = Internet(lean)
        self.user = User("you")
        self.project = PROJECT
        self.run = self.user.run
        self.popen = self.user.popen

    def __getitem__(self, name: str) -> Host:
        names = [host.name for host in self.hosts]
        if name not in names:
            raise LabError(f"The lab has no host {name}. It has: {', '.join(names) or 'none'}")
        return Host(name)

    @property
    def hosts(self) -> list[Host]:
        return [Host(spec.parent.name) for spec in sorted(HOSTS.glob("*/spec.json"))]

    @property
    def is_up(self) -> bool:
        return network.namespace("controller").exists() and PROJECT.exists()

    def boot(self, *specs: HostSpec) -> list[Host]:
        """Start afresh with these hosts: nothing is left of earlier hosts, homes or stacks."""
        self.down()
        prepare()
        STATE.mkdir()
        # In memory, Docker's many syncs and the removal of the hosts cost nothing.
        run("mount", "-t", "tmpfs", "-o", "size=500g,mode=755", NAME, STATE)
        network.create()
        create_project()
        self.user.create()
        if self.lean:
            recorded_pip.install(PROJECT)
            self.user.prefer_a_quick_key_exchange()
        with ThreadPoolExecutor() as pool:
            internet = pool.submit(self.internet.start)
            hosts = self.add(*specs)
            internet.result()
        return hosts

    def up(self, name: str) -> Stack:
        """Boot the hosts of a shipped stack, and create it. Nothing is deployed yet."""
        self.boot(*STACKS[name])
        return self.stack(name)

    def down(self) -> None:
        """Remove the lab, or whatever a killed run left of it."""
        cgroups.remove()
        network.remove()
        mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        for mount in reversed(mounts):
            if Path(mount).is_relative_to(STATE):
                run("umount", "--lazy", mount)
        run("rm", "-rf", "--one-file-system", STATE)

    def add(self, *specs: HostSpec, introduce: bool = True) -> list[Host]:
        """Boot more hosts. Without `introduce`, the user has no alias, login or known key there."""
        taken = {host.address for host in self.hosts} | {spec.address for spec in specs}
        addresses = (f"{network.LAN}.{number}" for number in range(11, 100))
        free = (address for address in addresses if address not in taken)
        placed = [dataclasses.replace(spec, address=spec.address or next(free)) for spec in specs]
        with ThreadPoolExecutor() as pool:
            hosts = list(pool.map(_start, placed))
        for host in hosts if introduce else ():
            self.user.introduce(host)
        return hosts

    def replace(self, name: str, spec: HostSpec | None = None, *, trust: bool = True) -> Host:
        """Put a new machine at a host's address. Without `trust`, known_hosts keeps the old key."""
        old = self[name].spec
        self[name].remove()
        (host,) = self.add(dataclasses.replace(spec or old, address=old.address), introduce=False)
        host.authorize(self.user.public_key)
        self.user.alias(host)
        if trust:
            self.user.trust(host)
        return host

    def teammate(self, name: str = "teammate") -> User:
        """Another person, with their own home and key, who can log in to the running hosts."""
        user = User(name)
        if not user.home.exists():
            user.create()
            for host in self.hosts:
                if host.running:
                    user.introduce(host)
        return user

    def stack(self, name: str) -> Stack:
        """Create a stack in the lab's backend, from the lab's copy of its file if there is one."""
        self.run("pulumi", "stack", "init", "--non-interactive", name)
        return Stack(name, self.user)

    def ssh(self, host: str, script: str, *arguments: str, check: bool = True) -> Result:
        return self[host].ssh(script, *arguments, check=check)

    def network(self) -> contextlib.AbstractContextManager[None]:
        """Within this context, this thread's sockets are on the controller's network."""
        return network.entered("controller")


def _start(spec: HostSpec) -> Host:
    host = Host(spec.name)
    host.create(spec)
    host.power_on()
    return host
