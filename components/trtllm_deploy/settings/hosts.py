"""The machines: how to reach or rent each, and how they are wired together."""

import ipaddress
import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from .fields import Count, Findings, Folder, Model, Price, Text, Word, matching, trim
from .target import parse_target

MAX_HOSTS = 64


def _address(text: str) -> str:
    try:
        address = ipaddress.IPv4Interface(trim(text))
    except ValueError:
        raise ValueError("write an IPv4 address with its prefix: 192.168.200.12/24") from None
    ip, subnet = address.ip, address.network
    if subnet.prefixlen == 32:
        raise ValueError("add the prefix of a subnet that has room for the peers, such as /24")
    edge = subnet.prefixlen < 31 and ip in (subnet.network_address, subnet.broadcast_address)
    if edge or ip.is_loopback or ip.is_multicast:
        raise ValueError("a host cannot have this address: write one such as 192.168.200.12/24")
    return str(address)


def _host_key(text: str) -> str:
    found = re.search(r"(ssh-(?:ed25519|rsa)|ecdsa-[\w-]+)\s+(AAAA[A-Za-z0-9+/]+=*)(\s|$)", text)
    if not found:
        raise ValueError("paste the line that `ssh-keyscan -t ed25519 HOST` prints")
    return f"{found[1]} {found[2]}"


Interface = Annotated[
    str, AfterValidator(trim), matching(r"\w[\w.-]{0,14}", "name an interface, as `ip link` does")
]
LoginName = Annotated[
    str, AfterValidator(trim), matching(r"\w[\w.@-]*", "give a user's name, as `id -un` does")
]
PublicKey = Annotated[
    str, matching(r"[\w@.-]+ AAAA[\w+/=]+( .*)?", "paste the one line of a .pub file")
]


class MassedCompute(Model):
    """A VM that `up` rents and `destroy` terminates."""

    product: Word = Field(description="The product, such as `gpu_1x_h100`.")
    image: Count = Field(description="The VM image. 184 is Ubuntu 24.04 with drivers and Docker.")
    name: Word | None = Field(default=None, description="The VM's name in the dashboard.")
    region: Word = Field(default="any", description="The region; `any` lets the vendor choose.")
    public_keys: list[PublicKey] = Field(
        default=[], description="SSH public keys that may log in, each the line of a `.pub` file."
    )
    max_hourly_price: Price | None = Field(
        default=None, description="In US dollars. A VM that costs more is not launched."
    )


class Host(Model):
    """One GPU machine. Its name alone is a short form."""

    name: Word = Field(description="The host's identity, which stays when its address changes.")
    ssh: Annotated[Text, AfterValidator(lambda text: str(parse_target(text)))] | None = Field(
        default=None, description="An ssh_config alias or `[user@]host[:port]`. Default: the name."
    )
    massed_compute: MassedCompute | None = Field(
        default=None, description="Rents the machine, in place of `ssh`."
    )
    fabric: dict[Interface, Annotated[str, AfterValidator(_address)]] = Field(
        default={},
        description="Interface to IPv4 address with prefix, on all hosts of a model or none. "
        "Default: the ports that have a cable.",
    )
    host_key: Annotated[str, AfterValidator(_host_key)] | None = Field(
        default=None,
        description="The public host key. Default: from known_hosts, else pinned at first contact.",
    )
    logins: list[LoginName] = Field(
        default=[],
        description="Teammates' user names on this host, which keep the sudo rule that their own "
        "`up` gave them. Default: only the user in `ssh` has one.",
    )
    cache_dir: Folder | None = Field(
        default=None,
        description="Where this host keeps the weights. Default: the stack's `cacheDir`.",
    )

    @classmethod
    def _from_text(cls, text: str) -> object:
        return {"name": text}

    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        name = str(given.get("name", ""))
        if "massedCompute" in given or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            return given
        return {"ssh": name, **given}

    @model_validator(mode="after")
    def _one_way_in(self) -> "Host":
        if self.ssh and self.massed_compute:
            raise ValueError("has both ssh and massedCompute: keep one")
        return self


def check_hosts(hosts: Sequence[Host]) -> Findings:
    """Whether these hosts can be told apart."""
    found = Findings()
    if len(hosts) > MAX_HOSTS:
        found.errors.append(f"hosts: there are {len(hosts)}; list at most {MAX_HOSTS}")
    for what, values in {
        "name": [host.name.lower() for host in hosts],
        "ssh": [_machine(host.ssh) for host in hosts if host.ssh],
        "fabric address": [a.partition("/")[0] for host in hosts for a in host.fabric.values()],
    }.items():
        found.errors.extend(
            f"hosts: the {what} {value} is given {count} times; give each its own"
            for value, count in Counter(values).items()
            if count > 1
        )
    return found


def check_fabric(hosts: Sequence[Host]) -> Findings:
    """Whether the head of one MPI group can reach the others at the addresses given."""
    found = Findings()
    wired = {
        host.name: [ipaddress.IPv4Interface(a) for a in host.fabric.values()] for host in hosts
    }
    if any(wired.values()) and not all(wired.values()):
        bare = ", ".join(name for name, addresses in wired.items() if not addresses)
        found.errors.append(f"hosts: no fabric on {bare}; give it on all hosts or on none")
    subnets = {
        name: {a.network for a in addresses} for name, addresses in wired.items() if addresses
    }
    head = next(iter(subnets), "")
    for name, own in subnets.items():
        if not own & subnets[head]:
            found.errors.append(
                f"hosts: the fabric of {name} shares no subnet with {head}; use the same subnets"
            )
    if shared := [name for name, own in subnets.items() if len(own) < len(wired[name])]:
        found.warnings.append(
            f"hosts: two fabric ports share a subnet on {', '.join(shared)}, which can break "
            "routing and NCCL; give each port its own, such as 192.168.200.x and 192.168.201.x"
        )
    return found


def _machine(ssh: str) -> str:
    """The destination without its user, so that two logins to one machine compare equal."""
    return ssh.rpartition("@")[2].lower().removesuffix(":22")
