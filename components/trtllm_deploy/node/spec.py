"""What the program asks of a host, and what it hears back.

These records cross the wire and rest on hosts as JSON. A new field needs a default.
"""

import dataclasses
import hashlib
import json
import types
import typing
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

SINGLE = "trtllm-openai"
MULTI = "trtllm-multinode"
NAMES = (SINGLE, MULTI)  # of the unit, and of its container
REHEARSAL = "trtllm-deploy-smoke"
CHECKS = (
    *("gpu", "cuda", "toolkit", "memory", "fit", "disk", "cache", "port", "model", "image", "rdma"),
    *("link", "smoke"),
)


@dataclass(frozen=True)
class Install:
    stack: str
    host: str
    docker_group: bool = False


@dataclass(frozen=True)
class Cleanup:
    stack: str
    part: str  # host, group, model or gateway
    owner: str
    purge: bool = False


@dataclass(frozen=True)
class Source:
    """A model on the hub or, if it starts with a slash, in a folder."""

    model: str
    revision: str = "main"

    @property
    def is_folder(self) -> bool:
        return self.model.startswith("/")


@dataclass(frozen=True)
class Hub:
    token: str = field(default="", repr=False)
    env: dict[str, str] = field(default_factory=dict)  # HF_ENDPOINT and proxies


@dataclass(frozen=True)
class Needs:
    """What a host has to offer. Whatever is left out is not checked."""

    gpu: str = ""
    gpu_pattern: str = ""  # matches the name that nvidia-smi gives
    gpus: int = 1
    nodes: int = 1
    head: bool = True  # the head downloads and listens
    image: str = ""
    private_image: bool = False
    models: list[Source] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Preflight:
    needs: Needs
    hub: Hub


@dataclass(frozen=True)
class Port:
    name: str
    rdma: bool
    carrier: bool
    addresses: list[str]  # but for those that we gave it
    claimed_by: str = ""  # someone else's netplan file


@dataclass(frozen=True)
class Survey:
    user: str
    ssh_port: int
    ports: list[Port]


@dataclass(frozen=True)
class Keys:
    mpi: str
    host: str


@dataclass(frozen=True)
class Join:
    owner: str
    addresses: dict[str, str]  # those that our netplan file gives
    head_addresses: list[str]
    keys: Keys | None  # None on the head


@dataclass(frozen=True)
class Peer:
    name: str
    user: str
    ssh_port: int
    host_key: str
    addresses: dict[str, str]  # by port; the first is the one in the hostfile

    @property
    def address(self) -> str:
        return next(iter(self.addresses.values())).partition("/")[0]


@dataclass(frozen=True)
class Link:
    members: list[Peer]  # the head first
    check: bool = True


@dataclass(frozen=True)
class Pull:
    image: str
    peers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Smoke:
    image: str
    peers: list[str]
    mpirun: list[str]


@dataclass(frozen=True)
class Fetch:
    source: Source
    image: str
    hub: Hub
    peers: list[str]


@dataclass(frozen=True)
class Weights:
    """A model as it was pinned. A folder has no commit."""

    model: str
    commit: str = ""
    harmony: bool = False


@dataclass(frozen=True)
class Send:
    weights: Weights
    peer: str


@dataclass(frozen=True)
class Container:
    """How one host runs the engine's container. All hosts of a group file it under one id."""

    id: str
    name: str
    image: str
    fingerprint: str
    arguments: list[str]
    model: Weights
    draft: Weights | None = None
    mounts: list[str] = field(default_factory=list)  # the paths that have to exist
    unified_memory: bool = False  # the host fills this in
    hostfile: str = ""
    peers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Server:
    """What runs in the head's container."""

    model: str  # as /v1/models lists it
    image: str
    port: int
    command: list[str]
    options: str
    env: dict[str, str]


@dataclass(frozen=True)
class Release:
    container: str
    server: Server


@dataclass(frozen=True)
class Limits:
    stall_seconds: float
    silence_seconds: float
    start_seconds: float
    max_restarts: int


@dataclass(frozen=True)
class Activate:
    owner: str
    server: Server
    limits: Limits
    running: bool
    container: str  # comes as an argument, since it is unknown at preview


@dataclass(frozen=True)
class Gateway:
    owner: str
    image: str
    port: int
    tls: bool
    config: str = field(repr=False)


@dataclass(frozen=True)
class Vitals:
    """A host's memory, and what its kernel has said about it."""

    available: int
    total: int
    kernel: list[str] = field(default_factory=list)


def encode(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=dataclasses.asdict, indent=indent)


def decode(kind: type[T], data: Any) -> T:
    """Builds a record from parsed JSON, passing over fields that this version does not know."""
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if isinstance(kind, types.UnionType):
        return _decode(typing.get_args(kind)[0], data)
    if typing.get_origin(kind) is list:
        return [_decode(typing.get_args(kind)[0], item) for item in data]
    if typing.get_origin(kind) is dict:
        return {key: _decode(typing.get_args(kind)[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        known = (each for each in dataclasses.fields(kind) if each.name in data)
        return kind(**{each.name: _decode(each.type, data[each.name]) for each in known})
    return int(data) if kind is int else data


def digest(*values: object) -> str:
    return hashlib.sha256(encode(values).encode()).hexdigest()[:12]
