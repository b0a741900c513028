"""Finds a host's ports, who has configured them, and which host is at the end of each cable."""

import contextlib
import fnmatch
import re
import socket
import struct
import time
from functools import partial

from .. import protocol
from ..host import ledger, system
from ..protocol import paths
from . import network, peers

# Under /etc: the lasting configuration of NetworkManager, systemd-networkd and ifupdown.
CONFIG_FILES = (
    "NetworkManager/system-connections/*",
    "systemd/network/*.network",
    "systemd/network/*.network.d/*.conf",
    "network/interfaces",
    "network/interfaces.d/*",
)
GIVES_ADDRESS = re.compile(
    r"(?i)address\w*\W+\d+\.\d+\.|link-?local\w*\W+(ipv6\W+)?(ipv4|yes)|method=link-local"
)
NOT_AT_BOOT = re.compile(r"autoconnect\W+false|activation-mode")
ARP = 0x0806
ARP_REQUEST, ARP_REPLY = (struct.pack("!HHBBH", 1, 0x0800, 6, 4, code) for code in (1, 2))


def survey(ssh_connection: str = "22") -> protocol.Survey:
    """`ssh_connection` is sshd's variable, which ends with the address and port of this login."""
    *login_addresses, ssh_port = ssh_connection.split()
    devices, found = network.rdma_devices(), network.interfaces()
    rdma = {name for name in found if name in devices or protocol.SPARK_PORT.fullmatch(name)}
    if down := [name for name in rdma if not found[name].carrier]:
        for name in down:  # a port that is down cannot tell whether it has a cable
            system.attempt("ip", "link", "set", name, "up")
        system.wait(lambda: any(v.carrier for k, v in network.interfaces().items() if k in rdma), 6)
        found = network.interfaces()

    merged = system.attempt("netplan", "get")
    configs = _configs(merged.stdout)
    # The address that we logged in at is never adopted, because `destroy` would then remove it.
    configured = {*login_addresses, *re.findall(r"[\d.]{7,}", " ".join(t for _, t in configs))}
    ours, adopted = dict(network.given()), dict(network.given("adopted"))
    masters = {each.master for each in found.values()}

    def port(name: str, live: network.Interface) -> protocol.Port:
        theirs = [each for each in live.addresses if each != ours.get(name)]
        kept = [adopted[name]] if name in adopted else []
        can_adopt = name in rdma - masters and not live.dhcp and merged.returncode == 0
        return protocol.Port(
            name,
            name in rdma,
            live.carrier,
            kept + theirs,
            claimed_by="" if name in ours else _claimed_by(name, configs),
            device=devices.get(name, ""),
            unconfigured=[a for a in theirs if can_adopt and a.split("/")[0] not in configured],
            adopted=kept,
            master=live.master,
        )

    names = sorted(name for name in found if not name.startswith(("veth", "docker", "br-")))
    return protocol.Survey(ledger.read().user, int(ssh_port), [port(n, found[n]) for n in names])


def _configs(merged_netplan: str) -> list[tuple[str, str]]:
    """Each piece of network configuration that takes effect at boot: where it is, and its text."""
    folder = paths.NETPLAN.parent
    files = {str(each): system.read(each) for each in sorted(folder.glob("*.yaml"))}
    configs = []
    # `netplan get` prints YAML in one fixed form, with each definition four spaces in.
    for text in re.split(r"(?m)^    (?=\S)", merged_netplan)[1:]:
        name = text.partition(":")[0]
        configs.append((next((file for file in files if name in files[file]), "netplan"), text))
    for pattern in CONFIG_FILES:
        for file in sorted(each for each in folder.parent.glob(pattern) if each.is_file()):
            configs.append((str(file), re.sub(r"(?m)^\s*(#|;|source).*", "", system.read(file))))
    return [(source, text) for source, text in configs if not NOT_AT_BOOT.search(text)]


def _claimed_by(port: str, configs: list[tuple[str, str]]) -> str:
    for source, text in configs:
        words = re.findall(r"[\w*?.\[\]-]+", text)
        if GIVES_ADDRESS.search(text) and any(fnmatch.fnmatchcase(port, word) for word in words):
            return source
    return ""


def neighbours(request: protocol.ArpProbe) -> dict[str, list[str]]:
    """For each cabled RDMA port, those of the addresses whose host is on its cable.

    Linux answers an ARP probe for any of its addresses on any port, so this works before the
    fabric has addresses.
    """
    found = network.interfaces()
    ports = [name for name in network.rdma_devices() if name in found and found[name].carrier]
    answers = peers.together(partial(_arp, port, request.addresses) for port in ports)
    return dict(zip(ports, answers, strict=True))


def _arp(port: str, addresses: list[str]) -> list[str]:
    answered = set()
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
        wire.bind((port, ARP))
        wire.settimeout(0.3)
        sender = wire.getsockname()[4] + bytes(4)  # a probe comes from the address 0.0.0.0
        for address in addresses * 3:
            probe = ARP_REQUEST + sender + bytes(6) + socket.inet_aton(address)
            wire.sendto(probe, (port, ARP, 0, 0, b"\xff" * 6))
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                if (packet := wire.recv(64)).startswith(ARP_REPLY):
                    answered.add(socket.inet_ntoa(packet[14:18]))
    return [each for each in addresses if each in answered]
