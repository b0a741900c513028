"""The hosts of an MPI group, their ports and their keys."""

import re
from dataclasses import dataclass, field
from ipaddress import IPv4Interface

# A DGX Spark has two QSFP sockets, np0 and np1. Each shows as two ports, one on each PCIe link.
SPARK_PORT = re.compile(r"en(P2)?p1s0f[01]np[01]")


@dataclass(frozen=True)
class Port:
    """A network interface, as the `survey` verb finds it."""

    name: str
    rdma: bool
    carrier: bool
    addresses: list[str]  # without those that we chose, so that planning again gives the same
    claimed_by: str = ""  # someone else's configuration that gives this port an address
    device: str = ""  # its RDMA device
    unconfigured: list[str] = field(default_factory=list)  # addresses that a reboot would lose
    adopted: list[str] = field(default_factory=list)  # those that we have since made permanent
    reaches: list[str] | None = None  # the hosts on its cable, once `neighbours` has run
    master: str = ""  # the bond or bridge that it is a member of


@dataclass(frozen=True)
class Survey:
    user: str
    ssh_port: int
    ports: list[Port]
    host_key: str = ""  # the Pulumi program fills this in


@dataclass(frozen=True)
class ArpProbe:
    addresses: list[str]


@dataclass(frozen=True)
class Keys:
    mpi: str
    host: str


@dataclass(frozen=True)
class Join:
    owner: str
    addresses: dict[str, str]  # for our netplan file, by port
    head_addresses: list[str]
    keys: Keys | None  # None on the head
    adopted: list[str] = field(default_factory=list)  # ports whose address the user chose


@dataclass(frozen=True)
class Peer:
    name: str
    user: str
    ssh_port: int
    host_key: str
    addresses: dict[str, str]  # by port; the first is the one in the hostfile
    devices: dict[str, str] = field(default_factory=dict)  # the RDMA device of each port
    lan: dict[str, str] = field(default_factory=dict)  # in a ring: the LAN port and its address

    @property
    def tcp_ports(self) -> dict[str, str]:
        """Where ranks connect over TCP. That must be a subnet which has every member on it."""
        return self.lan or self.addresses

    @property
    def address(self) -> str:
        return self.ip(next(iter(self.addresses)))

    def ip(self, port: str) -> str:
        return (self.addresses | self.lan)[port].partition("/")[0]


@dataclass(frozen=True)
class Link:
    members: list[Peer]  # the head first
    check: bool = True


@dataclass(frozen=True)
class LinkSpeed:
    """One direction of one link, as measured."""

    source: str
    source_port: str
    target: str
    target_port: str
    has_rdma: bool = False
    transport: str = ""  # rdma or tcp
    port_gbits: float = 0  # the speed that the ports negotiated; 0 if they do not say
    gbits: float | None = None
    latency_us: float | None = None  # one way
    error: str = ""


def linked_ports(near: dict[str, str], far: dict[str, str]) -> list[tuple[str, str]]:
    """Pairs each port of one host with a port of another that is on the same subnet."""
    pairs: dict[str, str] = {}
    for port, address in near.items():
        for other, theirs in far.items():
            reaches = IPv4Interface(theirs).ip in IPv4Interface(address).network
            if reaches and other not in pairs.values():
                pairs.setdefault(port, other)
    return list(pairs.items())
