"""A model server: its containers, its command line, and the limits that it runs under."""

from dataclasses import dataclass, field

from .capabilities import Capabilities
from .sources import Weights

SINGLE = "trtllm-openai"
MULTI = "trtllm-multinode"
NAMES = (SINGLE, MULTI)  # of the unnamed slot's unit, and of its container
NETWORK = "trtllm-deploy"  # Docker's, for the engines that run on one host
ENGINE_METRICS = "return_perf_metrics: true"  # the option that adds /prometheus/metrics
REHEARSAL = "trtllm-deploy-smoke"  # the name of the smoke test's container


@dataclass(frozen=True)
class Smoke:
    image: str
    peers: list[str]
    mpirun: list[str]


@dataclass(frozen=True)
class AllReduce:
    image: str
    gpus: list[int]  # those of this host that one model spans
    env: dict[str, str]  # the user's variables for NCCL and CUDA


@dataclass(frozen=True)
class Container:
    """How one host runs the engine's container. All hosts of a group store it under one id."""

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
    slot: str = ""
    gpus: list[int] = field(default_factory=list)  # their indices
    memory_share: int = 0  # bytes on each GPU; 0 for all of it


@dataclass(frozen=True)
class Prune:
    slot: str
    serving: str  # the id of the container to keep


@dataclass(frozen=True)
class Server:
    """What runs in the head's container."""

    model: str  # as /v1/models lists it
    image: str
    port: int
    command: list[str]
    options: str
    env: dict[str, str]
    capabilities: Capabilities = field(default=Capabilities(), compare=False)
    step_tokens: int = 0  # the most tokens in one iteration
    working_gpus: int = 1  # how many GPUs work at once


@dataclass(frozen=True)
class Release:
    container: str
    server: Server


@dataclass(frozen=True)
class Engine:
    """What a slot is running, or trying to run."""

    phase: str
    detail: str
    server: Server
    container: Container
    networks: list[str]  # that NCCL uses between hosts, such as IB or Socket


@dataclass(frozen=True)
class Report:
    lines: int  # of each log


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
    engine_metrics: bool = False
    on_demand: bool = False


@dataclass(frozen=True)
class Vitals:
    """A host's memory, and what its kernel has said about it."""

    available: int
    total: int
    kernel: list[str] = field(default_factory=list)
    gpu_percent: list[float] = field(default_factory=list)
