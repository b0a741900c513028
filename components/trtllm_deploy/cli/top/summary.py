"""From the hosts' samples at one moment to a figure for each model, host and GPU."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from ...inference.openai_api import Json
from ...node.protocol import Sample
from ..deployment import Deployment

Reducers = Mapping[str, Callable[[list[float]], float]]
# How the values of a model's replicas are put together.
_MODEL: Reducers = {
    "replica_serving": sum,
    "tokens_per_second": sum,
    "first_token_seconds": fmean,
    "requests_running": sum,
    "requests_waiting": sum,
    "kv_cache_ratio": max,
    "drafts_accepted_ratio": fmean,
}
_HOST: Reducers = dict.fromkeys(("memory_available_bytes", "memory_bytes"), max)
_GPU: Reducers = dict.fromkeys(
    (
        "gpu_busy_ratio",
        "gpu_memory_used_bytes",
        "gpu_memory_bytes",
        "gpu_temperature_celsius",
        "gpu_power_watts",
    ),
    max,
)
SERIES = [*_MODEL, *_HOST, *_GPU]


def of(deployment: Deployment, when: float, by_host: Mapping[str, Sequence[Sample]]) -> Json:
    """A figure that no host gave is None."""
    models = {}
    for name in dict.fromkeys(each.name for each in deployment.replicas):
        own = [s for each in by_host.values() for s in each if s.labels.get("model") == name]
        models[name] = {
            "replicas": sum(each.name == name for each in deployment.replicas),
            "phases": sorted({s.labels["phase"] for s in own if s.name == "replica_phase"}),
            **_figures(own, _MODEL),
        }
    hosts = {each["name"]: _host(by_host.get(each["name"], [])) for each in deployment.hosts}
    return {"time": when, "models": models, "hosts": hosts}


def _host(samples: Sequence[Sample]) -> Json:
    names = {s.labels["gpu"]: s.labels["name"] for s in samples if s.name in _GPU}
    gpus = {
        index: {"name": name} | _figures([s for s in samples if s.labels.get("gpu") == index], _GPU)
        for index, name in names.items()
    }
    return _figures(samples, _HOST) | {"gpus": gpus}


def _figures(samples: Sequence[Sample], reducers: Reducers) -> Json:
    values = {name: [float(s.value) for s in samples if s.name == name] for name in reducers}
    return {name: reducers[name](each) if each else None for name, each in values.items()}
