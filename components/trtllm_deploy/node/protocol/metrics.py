"""Monitoring: what a host is asked to measure and to run, and the series that it reports."""

from dataclasses import dataclass, field
from urllib.parse import quote

METRIC_PREFIX = "trtllm_deploy_"
ALERT_RECEIVER = "alerts"  # Alertmanager's, for all but the heartbeat
# A name that ends in _total is a counter. The others are gauges.
METRICS = {
    "replica_wanted": "1 unless the replica is paused, sleeps or wakes, or `up` is changing it.",
    "replica_serving": "1 if the replica answers the supervisor's probe.",
    "replica_phase": "1, with the supervisor's `phase`.",
    "replica_restarts_total": "Failed runs of the current release.",
    "replica_load_seconds": "How long the last start took to generate.",
    "replica_diagnosis": "1, with the supervisor's account of the last failure in `diagnosis`.",
    "tokens_per_second": "Tokens generated each second, in the answers that ended lately.",
    "tokens_total": "Tokens in the gateway's answers, by `key` label, `model` and `kind`.",
    "first_token_seconds": "The mean time to the first token, over the latest requests.",
    "requests_running": "Requests in the engine's batch.",
    "requests_waiting": "Requests that wait for a place in the batch.",
    "kv_cache_ratio": "The share of the KV cache that is in use.",
    "drafts_accepted_ratio": "The share of draft tokens that were accepted.",
    "engine_requests_total": "Generation requests to a replica, by `outcome`, without the probe's.",
    "gateway_requests_total": "Generation requests, by `key` label, `model` and `outcome`.",
    "gpu_busy_ratio": "The share of time in which the `gpu` was working.",
    "gpu_memory_used_bytes": "On a Spark, what its compute processes hold.",
    "gpu_memory_bytes": "On a Spark, the host's memory.",
    "gpu_temperature_celsius": "The GPU's temperature.",
    "gpu_clock_hertz": "The clock of the GPU's cores.",
    "gpu_clock_stuck": "1 if a Spark's GPU is busy and cool, yet far below its usual clock.",
    "gpu_power_watts": "The GPU's power draw.",
    "memory_available_bytes": "The host's available memory.",
    "memory_bytes": "The host's memory.",
    "disk_available_bytes": "Free space on each `mount` that has models, images or our state.",
    "disk_bytes": "The size of that file system.",
    "fabric_up": "1 if the fabric `port` has its cable and its address.",
    "fabric_bytes_total": "Traffic on a fabric `port`, by `direction` and `transport`.",
    "rented": "1 on a rented VM. `head` is the host that takes the requests for its GPUs.",
    "rented_cost_dollars": "The VM's price at launch, times the hours since.",
    "peer_diagnosis": "1, with the reason why the link to a `peer` is closed in `diagnosis`.",
    "source_up": "0 if the exporter cannot read a `source`, such as the GPUs.",
}


@dataclass(frozen=True)
class Sample:
    name: str  # a key of METRICS
    value: float
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Rental:
    head: str
    hourly_price: float | None = None
    launched: float | None = None


@dataclass(frozen=True)
class Measure:
    models: dict[str, str]  # by slot, for the replicas whose head is this host
    fabric: dict[str, str] = field(default_factory=dict)  # the address of each port
    rental: Rental | None = None


@dataclass(frozen=True)
class Service:
    """Prometheus or Alertmanager."""

    program: str
    image: str
    port: int
    memory_mib: int
    arguments: list[str]
    files: dict[str, str] = field(repr=False)  # they appear in /etc/PROGRAM


@dataclass(frozen=True)
class Monitor:
    owner: str
    port: int  # the exporter's, on the loopback of every host
    measure: Measure
    peers: list[str] = field(default_factory=list)  # on the first host: the others
    services: list[Service] = field(default_factory=list)


@dataclass(frozen=True)
class Usage:
    seconds: int
    models: dict[str, str]  # by slot


def peer_path(host: str) -> str:
    """Where the first host's exporter relays another host's paths."""
    return f"/hosts/{quote(host, safe='')}"


def engine_path(slot: str) -> str:
    return f"/engines/{slot}".rstrip("/")
