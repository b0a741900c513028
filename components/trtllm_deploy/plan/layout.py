"""From a stack's settings to its replicas and MPI groups."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..node import protocol
from ..settings import Findings, ModelEntry, Settings
from ..settings.fields import suggest
from . import placement, server
from .placement import Placed

Hosts = tuple[str, ...]


def replica_name(placed: Placed) -> str:
    """The name of its component. Pulumi's state has it, so it must not change."""
    return f"{placed.slot}@{placed.hosts[0]}" if placed.slot else "model"


def container_name(placed: Placed) -> str:
    """The name of its TrtllmContainer, which replicas with the same image and hosts share."""
    identity = protocol.digest(placed.entry.image, placed.hosts)[:6]
    return f"image-{identity}@{placed.hosts[0]}" if placed.slot else "trtllm"


@dataclass(frozen=True)
class Plan:
    replicas: list[Placed] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    notes: list[str] = field(default_factory=list)

    @property
    def groups(self) -> list[Hosts]:
        spans = (each.hosts for each in self.replicas)
        return list(dict.fromkeys(hosts for hosts in spans if len(hosts) > 1))

    def on(self, host: str) -> list[Placed]:
        return [each for each in self.replicas if host in each.hosts]

    def env_on(self, host: str) -> dict[str, str]:
        """The variables of all the host's models. Its downloads use those about the hub."""
        return {key: value for each in self.on(host) for key, value in each.entry.env.items()}

    def described(self) -> dict[str, Any]:
        """The stack's output `models`."""
        models: dict[str, Any] = {}
        for placed in self.replicas:
            entry, listed = placed.entry, server.listed_name(placed.entry.model)
            about = {"model": listed, "aliases": entry.aliases, "running": entry.running}
            about["load"] = entry.load
            where = {"hosts": list(placed.hosts), "slot": placed.slot, "port": entry.serve.port}
            models.setdefault(entry.name or listed, about | {"replicas": []})["replicas"].append(
                where
            )
        return models


def plan(settings: Settings) -> Plan:
    made, names = Plan(), [host.name for host in settings.hosts]
    errors, heads = made.found.errors, Counter[tuple[str, str]]()
    for key, entry in settings.entries.items():
        try:
            for own, hosts in _split(entry, names, settings.known_gpus_per_host):
                placed = placement.place(own, hosts, heads[entry.name, hosts[0]])
                heads[entry.name, hosts[0]] += 1
                made.replicas.append(placed)
                errors += placement.check(placed, settings.gpu).under(key).errors
        except ValueError as error:
            errors.append(f"{key}{error}")
    for name in names:
        errors += (f"models: {e}" for e in placement.conflicts(name, settings.gpu, made.on(name)))
        made.notes.extend(placement.arithmetic(name, settings.gpu, made.on(name)))
        if len(groups := [each for each in made.groups if name in each]) > 1:
            errors.append(
                f"models: {name} would be in the MPI groups {' and '.join(map('+'.join, groups))}; "
                "models that span hosts must list the same ones in the same order, or share none"
            )
    errors[:] = dict.fromkeys(errors)
    return made


def _split(
    entry: ModelEntry, names: list[str], gpus_per_host: int | None
) -> Iterator[tuple[ModelEntry, Hosts]]:
    """Each replica's own entry and hosts."""
    hosts, count = entry.hosts or names, entry.replicas
    for host in hosts:
        if host not in names:
            raise ValueError(f"hosts: no host is called {host}{suggest(host, names)}")
    if len(set(hosts)) < len(hosts):
        raise ValueError("hosts: a host is listed twice; for two copies on it, set replicas")
    if gpus_per_host and max(entry.gpus, default=0) >= gpus_per_host:
        raise ValueError(
            f"gpus: a host has {gpus_per_host} GPU(s), numbered from 0, so there is no GPU "
            f"{max(entry.gpus)}; correct it, or gpusPerHost"
        )
    if len(hosts) % count and count % len(hosts):
        raise ValueError(
            f"replicas: {len(hosts)} hosts cannot be split evenly between {count} replicas; "
            "change either, so that one divides the other"
        )
    span, per_host = max(1, len(hosts) // count), max(1, count // len(hosts))
    for start in range(0, len(hosts), span):
        for gpus in _gpus(entry, span, per_host, gpus_per_host or 1):
            serve = entry.serve.sized(span, len(gpus) or gpus_per_host)
            own = entry.model_copy(update={"gpus": gpus, "serve": serve})
            yield own, tuple(hosts[start : start + span])


def _gpus(entry: ModelEntry, span: int, per_host: int, gpus_per_host: int) -> list[list[int]]:
    """The GPUs of each of one host's replicas."""
    if not entry.name:  # a stack with `model`, whose container sees every GPU
        return [[]]
    gpus = entry.gpus or list(range(gpus_per_host))
    if not entry.gpus and entry.serve.tensor_parallel:
        gpus = list(range(max(1, entry.serve.ranks // span) * per_host))[:gpus_per_host]
    if len(gpus) % per_host == 0:
        size = len(gpus) // per_host
        return [gpus[start : start + size] for start in range(0, len(gpus), size)]
    if entry.gpu_memory:
        return [gpus] * per_host
    raise ValueError(
        f"replicas: {len(gpus)} GPU(s) cannot be split evenly between the {per_host} replicas on "
        "each host; add hosts, set gpusPerHost, or set gpuMemory so that they share"
    )
