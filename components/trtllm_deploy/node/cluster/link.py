"""Writes the head's SSH configuration for its peers, and checks each link of the fabric."""

import contextlib
import dataclasses
import itertools
import random
import socket
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .. import protocol
from ..host import ledger, system
from ..protocol import Peer, paths
from ..protocol.errors import Absent, Failure
from . import network, peers

TCP_SECONDS = 5
TEST_PORTS = range(20_000, 30_000)
PING_HEADERS = 28


@dataclasses.dataclass(frozen=True)
class TcpCheck:
    port: int
    addresses: list[str]


@dataclasses.dataclass(frozen=True)
class MtuCheck:
    address: str
    mtu: int


@dataclasses.dataclass(frozen=True)
class Group:
    """The members of an MPI group, as seen from its head."""

    members: list[Peer]

    def pairs(self) -> list[tuple[Peer, Peer]]:
        """Every cable of a ring. On a switch, the head with each peer covers every cable."""
        head = self.members[0]
        pairs = itertools.combinations(self.members, 2)
        return [(near, far) for near, far in pairs if near is head or head.lan]

    def call(self, member: Peer, function: Callable[[Any], Any], request: object) -> Any:
        """Runs a function on a member. It must be in the forced command's table of RPCs."""
        if member is self.members[0]:
            return function(request)
        return peers.ask(member.address, function.__name__, request, seconds=40)


def link(request: protocol.Link) -> None:
    others = request.members[1:]
    system.save(paths.PEERS, request.members)
    known_hosts = "".join(f"{each.address} {each.host_key}\n" for each in others)
    for folder in (paths.MPI_LOGIN, paths.HOST_LOGIN):
        ledger.write("group", folder / "known_hosts", known_hosts)
        ledger.write("group", folder / "config", _ssh_config(folder, others))
    if request.check and (findings := _check(Group(request.members))):
        raise Failure("\n".join([*findings, "To go on regardless, add `link` to `skipChecks`."]))


def _ssh_config(folder: Path, others: list[Peer]) -> str:
    hosts = "".join(
        f"Host {each.address}\n  HostKeyAlias {each.address}\n"
        f'  User "{each.user}"\n  Port {each.ssh_port}\n'
        for each in others
    )
    return f"""{hosts}Host *
  IdentityFile {folder}/key
  IdentitiesOnly yes
  UserKnownHostsFile {folder}/known_hosts
  StrictHostKeyChecking yes
  UpdateHostKeys no
  BatchMode yes
  KexAlgorithms curve25519-sha256
  Ciphers {peers.CIPHERS}
  ConnectTimeout 3
  ServerAliveInterval 15
  ServerAliveCountMax 8
"""


def _check(group: Group) -> list[str]:
    head, *others = group.members
    found = {head.name: ports()}
    if findings := list(_without_cable(head, found[head.name])):
        return findings
    for peer in others:
        try:
            system.wait(partial(_pings, peer.address), 5)  # the port may just have come up
            answer = peers.ask(peer.address, "ports")
        except Absent as error:
            findings.append(
                f"{error}\nCheck the cable, and that its sshd and firewall admit {head.name}."
            )
        else:
            found[peer.name] = protocol.decode(dict[str, network.Interface], answer)
            findings += _without_cable(peer, found[peer.name])
    return findings or [
        finding
        for near, far in group.pairs()
        for finding in list(_mtus(group, near, far, found)) or _firewalls(group, near, far)
    ]


def _without_cable(member: Peer, found: dict[str, network.Interface]) -> Iterator[str]:
    if dead := [port for port in member.addresses if port not in found or not found[port].carrier]:
        yield f"{', '.join(dead)} on {member.name} has no carrier. Check the cable at both ends."


def _mtus(
    group: Group, near: Peer, far: Peer, found: dict[str, dict[str, network.Interface]]
) -> Iterator[str]:
    for port, their_port in protocol.linked_ports(near.addresses, far.addresses):
        ends = f"{port} on {near.name} and {their_port} on {far.name}"
        mtu, their_mtu = found[near.name][port].mtu, found[far.name][their_port].mtu
        if mtu != their_mtu:
            yield f"{ends} have MTU {mtu} and {their_mtu}. Give both the same MTU."
        elif group.call(near, drops_full_packets, MtuCheck(far.ip(their_port), mtu)):
            yield f"Full-size packets are lost between {ends}. Check the switch's MTU."


def _firewalls(group: Group, near: Peer, far: Peer) -> list[str]:
    """MPI and NCCL open TCP connections in both directions, on any port number."""
    links = protocol.linked_ports(near.addresses | near.lan, far.addresses | far.lan)
    near_ports, far_ports = ([link[end] for link in links] for end in (0, 1))
    directions = [(near, far, far_ports), (far, near, near_ports)]
    number = random.choice(TEST_PORTS)
    answers = peers.together(
        partial(group.call, source, check_tcp, TcpCheck(number, [*map(target.ip, names)]))
        for source, target, names in directions
    )
    return [
        f"{source.name} cannot open a TCP connection to {target.ip(name)} on {target.name}, "
        "as MPI and NCCL must. Check the cable, or open the firewall there: "
        f"`sudo ufw allow in on {name}`."
        for (source, target, names), blocked in zip(directions, answers, strict=True)
        for name in names
        if target.ip(name) in blocked
    ]


def ports() -> dict[str, network.Interface]:
    return network.interfaces()


def drops_full_packets(request: MtuCheck) -> bool:
    full_size = ("-M", "do", "-s", str(request.mtu - PING_HEADERS))
    return _pings(request.address) and not _pings(request.address, *full_size)


def _pings(address: str, *options: str) -> bool:
    return system.attempt("ping", "-c", "1", "-W", "1", *options, "--", address).returncode == 0


def check_tcp(request: TcpCheck) -> list[str]:
    """Runs on both ends at once. Each listens and connects, and returns what it cannot reach."""

    def reaches(address: str) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((address, request.port), 1):
            return True
        return False

    with socket.create_server(("", request.port)) as server:
        reached = peers.together(
            partial(system.wait, partial(reaches, each), TCP_SECONDS) for each in request.addresses
        )
        server.settimeout(TCP_SECONDS)
        with contextlib.suppress(TimeoutError):
            for _ in request.addresses:
                server.accept()[0].close()
    return [each for each, ok in zip(request.addresses, reached, strict=True) if not ok]
