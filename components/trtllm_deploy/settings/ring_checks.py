"""What three hosts need in order to serve one model when they are cabled in a ring."""

import itertools
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Interface, IPv4Network

from ..node.protocol.versions import before, image_version
from .fields import Findings
from .hosts import Host

# NCCL routes by subnet from 2.30.7 on. Images have it from NVIDIA's PyTorch base 26.08 on.
FIRST_IMAGE = "1.3.0rc27"


def has_ring_subnets(fabrics: Sequence[Mapping[str, str]]) -> bool:
    """Whether these are three hosts' `fabric`, with no subnet that all of them are on."""
    subnets = [_subnets(each) for each in fabrics]
    return len(subnets) == 3 and all(subnets) and not set.intersection(*subnets)


def is_ring(hosts: Sequence[Host], *, declared: bool) -> bool:
    """Whether the settings alone show it. Otherwise `up` finds out from the cables."""
    return len(hosts) == 3 and (declared or has_ring_subnets([host.fabric for host in hosts]))


def check_ring(hosts: Sequence[Host], *, declared: bool) -> Findings:
    found = Findings()
    subnets = {host.name: _subnets(host.fabric) for host in hosts}
    if declared and len(hosts) != 3:
        found.errors.append(f"ring: a ring has 3 hosts, not {len(hosts)}; remove the key")
    elif is_ring(hosts, declared=declared) and len(subnets) == 3 and all(subnets.values()):
        for near, far in itertools.combinations(subnets, 2):
            (third,) = subnets.keys() - {near, far}
            if not (subnets[near] & subnets[far]) - subnets[third]:
                found.errors.append(
                    f"hosts: the fabric has no subnet for the cable from {near} to {far} alone; "
                    "in a ring give each cable its own, and on a switch use the same on all"
                )
    return found


def check_ring_image(image: str) -> Findings:
    found = Findings()
    if not (version := image_version(image)):
        found.warnings.append(
            "image: a ring needs NCCL 2.30.7 or later, and this tag does not say which it has; "
            f"if the ranks cannot connect, use {FIRST_IMAGE} or later"
        )
    elif before(version, FIRST_IMAGE):
        found.errors.append(
            f"image: the NCCL in {version} cannot route over a ring, which needs 2.30.7; "
            f"use {FIRST_IMAGE} or later, or a switch"
        )
    return found


def _subnets(fabric: Mapping[str, str]) -> set[IPv4Network]:
    return {IPv4Interface(each).network for each in fabric.values()}
