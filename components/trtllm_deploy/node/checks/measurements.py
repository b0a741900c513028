"""What preflight measured on a host. None means not measured, and then it is not judged."""

from dataclasses import dataclass, field
from pathlib import Path

from ..host.machine import Gpu
from ..protocol import Finding, Source
from ..protocol.checkpoint import Checkpoint


@dataclass(frozen=True)
class Container:
    id: str
    name: str
    running: bool
    ports: str  # as `docker ps` shows them
    ours: bool


@dataclass(frozen=True)
class Process:
    name: str
    pid: int
    cgroup: str


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    to_download: int = 0  # bytes
    gaps: list[str] = field(default_factory=list)  # the files that a model's folder lacks


@dataclass(frozen=True)
class Folder:
    path: Path
    device: int
    free: int
    fault: str = ""  # such as "not a folder"


@dataclass(frozen=True)
class Host:
    failures: list[Finding] = field(default_factory=list)  # of the measurements themselves
    containers: list[Container] | None = None
    listeners: list[tuple[int, Process]] = field(default_factory=list)  # each with its port
    our_units: list[str] = field(default_factory=list)
    unit_files: dict[str, Path | None] = field(default_factory=dict)  # None: it runs without one
    gpus: list[Gpu] | None = None
    gpu_processes: list[tuple[str, int, Process]] = field(default_factory=list)  # GPU's UUID, bytes
    low_clock: str | None = None
    cuda_devices: int | None = None
    meminfo: dict[str, int] = field(default_factory=dict)
    has_toolkit: bool = True
    has_rdma: bool = True
    images: dict[str, int] = field(default_factory=dict)  # the bytes that each will add
    models: dict[Source, Model] = field(default_factory=dict)
    layers: Folder | None = None
    cache: Folder | None = None
    unwritable: str = ""  # why a download could not be put in the cache
