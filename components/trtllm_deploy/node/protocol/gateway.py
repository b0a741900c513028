"""The gateway in front of the engines, its keys, and its links to other hosts."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from . import codec, paths

LINK_SOCKETS = paths.STATE / "link/sockets"


@dataclass(frozen=True)
class Grant:
    """What the gateway has of an API key: its hash and its limits."""

    label: str
    sha256: str
    models: list[str] = field(default_factory=list)  # names or aliases; empty for all
    requests_per_minute: int = 0  # 0 for no limit
    expires: int = 0  # Unix time; 0 for never


@dataclass(frozen=True)
class Grants:
    owner: str
    grants: list[Grant]


@dataclass(frozen=True)
class Upstream:
    """A replica, whose engine is on `port` of its host's loopback."""

    host: str
    slot: str
    port: int
    remote: bool = False  # whether it is behind a link

    @property
    def name(self) -> str:
        """Its name in its model's backend, and so in the log and the metrics."""
        return f"{_plain(self.host)}:{self.port}"

    @property
    def id(self) -> str:
        """Unique, even while one slot takes over the port of another."""
        return f"{self.port}:{codec.digest(self.host if self.remote else '', self.slot)}"

    @property
    def address(self) -> str:
        """In HAProxy's notation."""
        local = f"127.0.0.1:{self.port}"
        return f"unix@{link_socket(self.host, self.port)}" if self.remote else local


@dataclass(frozen=True)
class Demand:
    """What an on-demand model or replica takes while it is awake."""

    # By "HOST/GPU": its part of the memory that the models that always run leave, from 0 to 1.
    shares: dict[str, float] = field(default_factory=dict)
    idle_seconds: float = 0  # 0 to stay awake until another needs its memory


@dataclass(frozen=True)
class Route:
    """A model, by the names that clients ask for."""

    name: str
    upstreams: list[Upstream]
    aliases: list[str] = field(default_factory=list)
    any_name: bool = False  # it also gets the requests that name no other route
    paused: bool = False
    on_demand: bool = False
    demand: Demand = Demand()
    context_length: int = 0  # 0 if it is not known
    task: str = "generate"
    messages_api: bool = False  # whether every replica serves /v1/messages itself


@dataclass(frozen=True)
class Gateway:
    """It always listens on loopback, unless its `port` is 0."""

    owner: str
    image: str
    port: int
    routes: list[Route]
    public: bool = False  # on all of the host's addresses
    listen: str = ""  # or on this one interface or address
    addresses: list[str] = field(default_factory=list)  # those of `listen`; the host fills this in
    needs_key: bool = False  # even if there is none, so that it refuses everyone
    origins: list[str] = field(default_factory=list)
    tls_names: list[str] = field(default_factory=list)
    agents: bool = False

    @property
    def upstreams(self) -> list[Upstream]:
        return [each for route in self.routes for each in route.upstreams]


@dataclass(frozen=True)
class Routed:
    """The replicas that the gateway must be sending requests to, by the end of an `up`."""

    upstreams: list[Upstream]


@dataclass(frozen=True)
class Admit:
    """Lets the host `owner` link to another."""

    owner: str
    key: str


@dataclass(frozen=True)
class Connect:
    """How the host `owner` logs in to `host`."""

    owner: str
    host: str
    address: str
    port: int
    host_key: str
    user: str


def link_part(host: str) -> str:
    """The part of the ledger for a link to `host`."""
    return f"link@{host}"


def link_login_part(host: str) -> str:
    """The part of the ledger for a link from `host`."""
    return f"link-login@{host}"


def link_socket(host: str, port: int) -> Path:
    """This end of a link to a port of another host. A socket's path is too short for any name."""
    return LINK_SOCKETS / f"{codec.digest(host)}-{port}"


def certificate_file(tls_names: list[str]) -> str:
    """Other names get another file, so that a rollback still finds the old certificate."""
    return f"{codec.digest(tls_names)}.pem" if tls_names else ""


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)
