"""What a lab host is made of, and the hosts of each shipped stack."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class HostSpec:
    """A machine. Use `spark` or `h100` to make one."""

    name: str
    kind: Literal["spark", "h100"]
    login: str
    gpus: int = 1
    sudo_password: str | None = None
    docker_group: bool = False
    cabled_port: int | None = None
    containerd_store: bool = False
    """Docker keeps images in /var/lib/containerd, which is then a file system of its own."""
    address: str = ""
    """On the LAN, in 10.77.0.0/24. The lab picks a free one when this is empty."""
    ring_place: int | None = None
    """0, 1 or 2: port 0 is cabled to port 1 of the next Spark, and neither to the switch."""


def spark(
    name: str,
    *,
    login: str = "nvidia",
    sudo_password: str | None = None,
    docker_group: bool = False,
    cabled_port: int | None = 1,
    gpus: int = 1,
    containerd_store: bool = False,
) -> HostSpec:
    """A DGX Spark. The cable in port 0 or 1 gives carrier to two of its four fabric interfaces."""
    return HostSpec(
        name, "spark", login, gpus, sudo_password, docker_group, cabled_port, containerd_store
    )


def h100(
    name: str = "h100",
    *,
    login: str = "Ubuntu",
    sudo_password: str | None = None,
    docker_group: bool = False,
    gpus: int = 1,
    containerd_store: bool = False,
) -> HostSpec:
    return HostSpec(name, "h100", login, gpus, sudo_password, docker_group, None, containerd_store)


PAIR = (spark("spark-a", containerd_store=True), spark("spark-b"))
RING = tuple(  # not in cable order, which a stack file should not need to know
    replace(spark(f"spark-{letter}"), ring_place=place) for place, letter in enumerate("acb")
)
STACKS = {
    "ring": RING,
    "spark": PAIR,
    "chat": PAIR,
    "team": PAIR,
    "h100": (h100(),),
    "agents": (h100(),),
    "library": PAIR[:1],
    "gpt-oss": PAIR[:1],
    "spark4": (*PAIR, spark("spark-c", containerd_store=True), spark("spark-d")),
}
