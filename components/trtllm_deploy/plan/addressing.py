"""Chooses the ports and addresses that join the hosts of a group."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Interface, IPv4Network

from ..node import protocol
from ..node.protocol import Port
from ..node.protocol.errors import Failure

# The Spark guide's first addresses, but with a subnet for each port: sharing one breaks routing.
DEFAULTS = (IPv4Interface("192.168.200.12/24"), IPv4Interface("192.168.201.14/24"))
LINK_LOCAL = IPv4Network("169.254.0.0/16")

Addresses = dict[str, str]  # by port
Surveys = Mapping[str, protocol.Survey]  # by host, with the head first


@dataclass(frozen=True)
class Wiring:
    """A group's fabric. Pulumi's state holds this as JSON, so a new field needs a default."""

    members: list[protocol.Peer]
    ours: dict[str, Addresses]  # by host: the addresses that go in our netplan file
    warnings: list[str]
    adopted: dict[str, list[str]] = field(default_factory=dict)  # ports that the user addressed

    @property
    def used(self) -> dict[str, Addresses]:
        return {each.name: each.addresses for each in self.members}

    def join(self, owner: str, host: str, keys: protocol.Keys) -> protocol.Join:
        head = self.members[0]
        return protocol.Join(
            owner,
            self.ours[host],
            [head.ip(port) for port in head.addresses],
            None if host == head.name else keys,
            self.adopted.get(host, []),
        )

    def with_lost_addresses(self, surveys: Surveys) -> dict[str, protocol.Survey]:
        """Puts back into the surveys the user's addresses that this wiring used and a port lost.

        They then go in our netplan file. Choosing new ones would restart the model.
        """
        if [(m.name, m.host_key) for m in self.members] != [
            (host, survey.host_key) for host, survey in surveys.items()
        ]:
            return dict(surveys)

        def restored(host: str, port: Port) -> Port:
            address = self.used[host].get(port.name)
            theirs = port.name not in self.ours[host] or port.name in self.adopted.get(host, [])
            if address and theirs and not (port.addresses or port.claimed_by):
                return replace(port, addresses=[address], unconfigured=[address])
            return port

        return {
            host: replace(survey, ports=[restored(host, port) for port in survey.ports])
            for host, survey in surveys.items()
        }


def wire(
    surveys: Surveys, wanted: Mapping[str, Addresses], numbers: Mapping[str, int] | None = None
) -> Wiring:
    """For hosts on one cable or one switch. A host's number is added to the default addresses."""
    if any(wanted.values()):
        return wiring(surveys, as_wanted(surveys, wanted))
    cabled = {
        host: [port for port in cabled_ports(survey) if port.reaches] or cabled_ports(survey)
        for host, survey in surveys.items()
    }
    refuse(why_no_port(host, surveys[host]) for host in cabled if not cabled[host])
    plan = wiring(surveys, choose(cabled, DEFAULTS, numbers))
    plan.warnings[:0] = _subnet_warnings(plan.members[0].addresses)
    return plan


def wiring(
    surveys: Surveys, used: Mapping[str, Addresses], lan: Mapping[str, Addresses] | None = None
) -> Wiring:
    """Works out what each host needs in order to have these addresses, now and after a reboot."""
    plan, problems = Wiring([], {}, []), list(_duplicates(used))
    for host, survey in surveys.items():
        ports = {each.name: each for each in survey.ports}
        new = {name: a for name, a in used[host].items() if a not in ports[name].addresses}
        adopted = [name for name, a in used[host].items() if _is_adopted(ports[name], a)]
        plan.ours[host] = {n: a for n, a in used[host].items() if n in new or n in adopted}
        plan.adopted[host] = adopted
        devices = {name: ports[name].device for name in used[host] if ports[name].device}
        login = (host, survey.user, survey.ssh_port, survey.host_key)
        plan.members.append(protocol.Peer(*login, used[host], devices, lan[host] if lan else {}))
        plan.warnings.extend(_port_warnings(host, survey, used[host]))
        problems += _lan_overlaps(host, survey, new)
    refuse(problems)
    return plan


def refuse(problems: Iterable[str]) -> None:
    if message := "\n".join(problems):
        raise Failure(message)


def subnet(address: str) -> IPv4Network:
    return IPv4Interface(address).network


def cabled_ports(survey: protocol.Survey) -> list[Port]:
    """Those that can take an address, which a member of a bond or a bridge cannot.

    They are sorted by socket and then by PCIe link: enp1s0f1np1 and enP2p1s0f1np1 share one socket.
    """
    found = [each for each in survey.ports if each.rdma and each.carrier and not each.master]
    return sorted(found, key=lambda each: (not each.name.endswith("np1"), each.name.swapcase()))


def why_no_port(host: str, survey: protocol.Survey) -> str:
    if member := next((p for p in survey.ports if p.rdma and p.carrier and p.master), None):
        return _bonded(host, survey, member.master)
    return (
        f"{host} has no fabric port with a cable. Plug in the QSFP cable at both ends, or "
        "name other ports under the hosts' `fabric`."
    )


def _bonded(host: str, survey: protocol.Survey, master: str) -> str:
    members = " and ".join(each.name for each in survey.ports if each.master == master)
    addresses = [a for each in survey.ports if each.name == master for a in each.addresses]
    use = (
        f"give this host `fabric: {{{master}: {addresses[0]}}}` and the others theirs"
        if addresses
        else f"give {master} an address and name it under each host's `fabric`"
    )
    return (
        f"{master} on {host} is a bond or bridge of {members}, and RDMA may not pass through it. "
        f"Take the ports out of {master}. Or, to use it as it is, {use}."
    )


def as_wanted(surveys: Surveys, wanted: Mapping[str, Addresses]) -> dict[str, Addresses]:
    """The user's `fabric`, unless it contradicts what the hosts have."""
    refuse(each for host in surveys for each in _conflicts(host, surveys[host], wanted[host]))
    return {host: dict(wanted[host]) for host in surveys}


def _conflicts(host: str, survey: protocol.Survey, wanted: Addresses) -> Iterator[str]:
    for name, address in wanted.items():
        port = next((each for each in survey.ports if each.name == name and each.carrier), None)
        if not port:
            cabled = ", ".join(each.name for each in cabled_ports(survey)) or "none"
            yield (
                f"{host} has no cable in a port called {name} (cabled: {cabled}). Correct its "
                "`fabric`."
            )
        elif port.master:
            yield _bonded(host, survey, port.master)
        elif not port.addresses and any(each.master == name for each in survey.ports):
            yield _bonded(host, survey, name)
        elif address not in port.addresses and (port.addresses != port.adopted or port.claimed_by):
            yield (
                f"`fabric` asks for {address} on {name} of {host}, which "
                f"{port.claimed_by or 'someone else'} "
                f"has set up with {', '.join(port.addresses) or 'another address'}. "
                "Leave `fabric` out to use the port as it is, or undo that set-up."
            )


def choose(
    cabled: Mapping[str, list[Port]],
    defaults: Iterable[IPv4Interface],
    numbers: Mapping[str, int] | None = None,
) -> dict[str, Addresses]:
    """Addresses for ports that all reach each other. Those that already work are kept."""
    used = on_shared_subnets(cabled) or _assign(cabled, defaults, numbers or {})
    if not all(used.values()):
        refuse(
            [
                "The cabled ports were set up by someone else, and share no subnet. Put them on "
                "one, or undo that set-up.",
                *(
                    f"{p.name} on {host}: {', '.join(p.addresses) or 'no address'} {p.claimed_by}"
                    for host, ports in cabled.items()
                    for p in ports
                ),
            ]
        )
    return used


def on_shared_subnets(hosts: Mapping[str, list[Port]]) -> dict[str, Addresses]:
    """The ports that already have an address on a subnet that all the hosts are on."""
    subnets = [[subnet(a) for port in ports for a in port.addresses] for ports in hosts.values()]
    common = [each for each in dict.fromkeys(subnets[0]) if all(each in own for own in subnets)]
    common = [each for each in common if each != LINK_LOCAL] or common
    used: dict[str, Addresses] = {}
    for shared, (host, ports) in itertools.product(common, hosts.items()):
        for port in ports:
            for address in (a for a in port.addresses if subnet(a) == shared):
                used.setdefault(host, {}).setdefault(port.name, address)
    return used


def _assign(
    cabled: Mapping[str, list[Port]], defaults: Iterable[IPv4Interface], numbers: Mapping[str, int]
) -> dict[str, Addresses]:
    """Puts the hosts' first ports on one subnet, and their second ports on another.

    If one of those ports has an address, its subnet is used in place of the default.
    """
    used: dict[str, Addresses] = {host: {} for host in cabled}
    taken = {IPv4Interface(a).ip for ports in cabled.values() for p in ports for a in p.addresses}
    for default, ports in zip(defaults, zip(*cabled.values(), strict=False), strict=False):
        subnets = {subnet(port.addresses[0]) for port in ports if port.addresses}
        if len(subnets) > 1 or any(port.claimed_by and not port.addresses for port in ports):
            continue
        network = subnets.pop() if subnets else default.network
        for host, port in zip(cabled, ports, strict=True):
            first = default.ip + numbers.get(host, 0)
            first = first if default.ip in network else network.network_address
            free = (ip for ip in network.hosts() if ip >= first and ip not in taken)
            if not port.addresses and (ip := next(free, None)) is None:
                raise Failure(f"{network} has no address left for {host}. Set the hosts' `fabric`.")
            address = port.addresses[0] if port.addresses else f"{ip}/{network.prefixlen}"
            used[host][port.name] = address
            taken.add(IPv4Interface(address).ip)
    return used


def _is_adopted(port: Port, address: str) -> bool:
    """Whether the user's address goes in our netplan file. Never if another file has the port."""
    return address in port.adopted or (address in port.unconfigured and not port.claimed_by)


def _duplicates(used: Mapping[str, Addresses]) -> Iterator[str]:
    first: dict[str, str] = {}
    for host, addresses in used.items():
        for address in (each.partition("/")[0] for each in addresses.values()):
            if (other := first.setdefault(address, host)) != host:
                yield f"{other} and {host} both have {address}. Change it on one of them."


def _lan_overlaps(host: str, survey: protocol.Survey, new: Addresses) -> Iterator[str]:
    """Finds new addresses in the LAN's subnet. A second route to it would cut SSH."""
    others = [(p.name, a) for p in survey.ports if not p.rdma for a in p.addresses]
    for (port, address), (name, theirs) in itertools.product(new.items(), others):
        if name not in new and subnet(address).overlaps(subnet(theirs)):
            yield (
                f"{address} for {port} of {host} is in the subnet of {name} ({theirs}). "
                "Choose other addresses under the hosts' `fabric`."
            )


def _subnet_warnings(addresses: Addresses) -> Iterator[str]:
    subnets = [subnet(each) for each in addresses.values()]
    if len(set(subnets)) < len(subnets):
        yield (
            f"The fabric's ports share the subnet {subnets[0]}, which can break routing and NCCL. "
            "Give each its own."
        )
    if LINK_LOCAL in subnets:
        yield "The fabric has link-local addresses. If they change, run `pulumi up --refresh`."


def _port_warnings(host: str, survey: protocol.Survey, used: Addresses) -> Iterator[str]:
    cabled = cabled_ports(survey)
    if unused := [port for port in cabled if port.name not in used]:
        names = " and ".join(port.name for port in unused)
        yield f"{host} has a cable in {names}, which the fabric does not use. " + (
            "No other host of its group answers there."
            if all(port.reaches == [] for port in unused)
            else "To use every cabled port, list them all under each host's `fabric`."
        )
    for port in cabled:
        address = used.get(port.name, "")
        if port.claimed_by and address in port.unconfigured and subnet(address) != LINK_LOCAL:
            yield (
                f"{port.name} on {host} will lose {address} at the next reboot. Add the address "
                f"to {port.claimed_by}, which configures that port."
            )
