"""Calls from the head to its peers. They go through each peer's sshd and forced command."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .. import protocol
from ..host import system
from ..protocol import paths
from ..protocol.errors import Absent, Failure

T = TypeVar("T")
CIPHERS = "aes128-gcm@openssh.com,chacha20-poly1305@openssh.com"  # the fastest first
SSH = ["ssh", "-F", str(paths.HOST_LOGIN / "config")]


@dataclass(frozen=True)
class Remote:
    """Another host's forced command."""

    name: str
    address: str
    routes: list[list[str]]  # an ssh command for each cable to it. The first is the usual one

    def ask(self, rpc: str, request: object = None, seconds: float = 120) -> Any:
        command = [*self.routes[0], "ask", rpc]
        done = system.attempt(*command, stdin=protocol.encode(request), seconds=seconds)
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2]
            raise Absent(f"{self.name} does not answer at {self.address}: {said}")
        answer = json.loads(done.stdout.strip().rpartition("\n")[2])
        if "error" in answer:
            raise (Absent if answer["absent"] else Failure)(f"On {self.name}: {answer['error']}")
        return answer["result"]

    def answer(self, rpc: str, request: object = None, seconds: float = 120) -> Any:
        """As `ask`, but None if it fails or is unreachable."""
        with contextlib.suppress(Failure):
            return self.ask(rpc, request, seconds)
        return None


def member(address: str) -> Remote:
    """A peer in the group that this host heads."""
    members = system.load(list[protocol.Peer], paths.PEERS) or []
    if not (far := next((each for each in members if each.address == address), None)):
        return Remote(address, address, [[*SSH, address]])
    links = protocol.linked_ports(members[0].addresses, far.addresses)
    others = [far.ip(port) for _, port in links if far.ip(port) != address]
    routes = [[*SSH, f"-oHostName={each}", address] for each in others]
    return Remote(far.name, address, [[*SSH, address], *routes])


def name(address: str) -> str:
    return member(address).name


def ask(address: str, rpc: str, request: object = None, seconds: float = 120) -> Any:
    return member(address).ask(rpc, request, seconds)


def together(actions: Iterable[Callable[[], T]]) -> list[T]:
    """Runs the actions in parallel. Raises the first failure once all have finished."""
    with meanwhile(actions) as results:
        return results()


@contextlib.contextmanager
def meanwhile(actions: Iterable[Callable[[], T]]) -> Iterator[Callable[[], list[T]]]:
    """Runs the actions beside the block. Yields a function that waits for their results."""
    with ThreadPoolExecutor(65) as pool:
        futures = [pool.submit(action) for action in actions]
        yield lambda: [future.result() for future in futures]


def ask_all(
    addresses: list[str], rpc: str, request: object = None, seconds: float = 120
) -> list[Any]:
    """Asks every peer in parallel. The answer is None for a peer that fails or is unreachable."""
    return together(partial(member(each).answer, rpc, request, seconds) for each in addresses)
