"""A host's network interfaces, and the netplan file that gives the fabric its addresses."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..host import ledger, system
from ..protocol import paths
from ..protocol.errors import Failure

DEFAULT_MTU = 1500
NM_UNMANAGED, NM_CONNECTED = "10", "100"


@dataclass(frozen=True)
class Interface:
    carrier: bool
    mtu: int
    addresses: list[str]
    dhcp: bool = False
    master: str = ""


def interfaces() -> dict[str, Interface]:
    found = {}
    for each in json.loads(system.run("ip", "-json", "address")):
        ipv4 = [address for address in each["addr_info"] if address["family"] == "inet"]
        found[each["ifname"]] = Interface(
            "LOWER_UP" in each["flags"],
            each["mtu"],
            [f"{address['local']}/{address['prefixlen']}" for address in ipv4],
            any(address.get("dynamic") for address in ipv4),
            each.get("master", ""),
        )
    return found


def rdma_devices() -> dict[str, str]:
    """The RDMA device of each port that has one."""
    in_sysfs = Path("/sys/class/net").glob("*/device/infiniband/*")
    listed = re.findall(r"(\S+) port \d+ ==> (\S+)", system.attempt("ibdev2netdev").stdout)
    return {each.parents[2].name: each.name for each in in_sysfs} | {p: d for d, p in listed}


def given(kind: str = "netplan") -> list[tuple[str, str]]:
    """The ports and addresses in our netplan file. With `adopted`, those that the user chose."""
    entry = ledger.read().find(kind, paths.NETPLAN)
    return [(port, address) for port, address in map(str.split, entry.detail)] if entry else []


def lacking(addresses: list[tuple[str, str]]) -> list[str]:
    """Of these ports, the ones that have no cable or do not have their address."""
    found = interfaces()
    live = {(port, each) for port, it in found.items() if it.carrier for each in it.addresses}
    return [port for port, address in addresses if (port, address) not in live]


def netplan(addresses: Mapping[str, str], mtus: Mapping[str, int] | None = None) -> str:
    lines = ["# Written by trtllm-deploy.", "network:", "  version: 2", "  ethernets:"]
    for port, address in addresses.items():
        lines += [f"    {json.dumps(port)}:", f"      addresses: [{address}]"]
        lines += ["      dhcp4: false", "      optional: true"]
        if (mtu := (mtus or {}).get(port, DEFAULT_MTU)) != DEFAULT_MTU:
            lines.append(f"      mtu: {mtu}")
    return "\n".join(lines) + "\n"


def configure(addresses: dict[str, str], adopted: Collection[str] = ()) -> None:
    """Makes our netplan file hold exactly these addresses. An adopted port also keeps its MTU."""
    before, wanted = given(), list(addresses.items())
    if not before and not wanted:
        return
    text = netplan(addresses, {k: v.mtu for k, v in interfaces().items() if k in adopted})
    stale = set(before) - set(wanted)
    in_effect = not stale and not lacking(wanted)
    if in_effect and before == wanted and system.read(paths.NETPLAN) == text:
        return
    _record("netplan", [*stale, *wanted])
    _record("adopted", [(port, addresses[port]) for port in adopted])
    if wanted:
        ledger.write("group", paths.NETPLAN, text, 0o600)
    else:
        system.remove(paths.NETPLAN)
    if in_effect and adopted:
        _hand_over(adopted)
    else:
        system.run("netplan", "apply")
    for port, address in stale:  # netplan leaves these in place
        system.attempt("ip", "address", "delete", address, "dev", port)
    if not system.wait(lambda: not lacking(wanted), 20):
        raise Failure(
            f"{', '.join(lacking(wanted))} did not get its address from {paths.NETPLAN}. "
            "Check the cable, and `netplan get` for another file that overrides it. Then run "
            "`pulumi up --refresh`."
        )
    _record("netplan", wanted)
    if not wanted:
        ledger.forget("file", paths.NETPLAN)


def _record(kind: str, addresses: list[tuple[str, str]]) -> None:
    if addresses:
        ledger.note("group", kind, paths.NETPLAN, *map(" ".join, addresses))
    else:
        ledger.forget(kind, paths.NETPLAN)


def _hand_over(ports: Collection[str]) -> None:
    """Loads the file without `netplan apply`, which cuts SSH and the links of a running model."""
    system.run("netplan", "generate")
    system.attempt("networkctl", "reload")
    system.attempt("nmcli", "connection", "reload")
    for port in ports:
        state = system.attempt("nmcli", "-g", "GENERAL.STATE", "device", "show", port).stdout
        # In any other state NetworkManager is trying DHCP, and will clear the port when it fails.
        if state and state.split()[0] not in (NM_UNMANAGED, NM_CONNECTED):
            system.attempt("nmcli", "connection", "up", f"netplan-{port}")
