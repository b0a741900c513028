"""Where a replica runs on its hosts (slot, port and GPUs), and whether replicas fit together."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..node import protocol
from ..settings import Findings, ModelEntry, check_server, check_topology, gpu_named

PORTS = range(10_000, 20_000)


@dataclass(frozen=True)
class Placed:
    """One replica. Its `entry` has the port and the parallelism filled in."""

    entry: ModelEntry
    slot: str
    hosts: tuple[str, ...]  # the first is the head

    @property
    def gpus(self) -> list[int]:
        """The indices on each host."""
        return self.entry.gpus or list(range(self.entry.serve.ranks // len(self.hosts)))

    @property
    def pinned_gpus(self) -> list[int]:
        """The only GPUs that its container may see. Empty for a model that has its hosts alone."""
        return self.gpus if self.slot or self.entry.gpus or self.entry.gpu_memory else []

    def on(self, host: str, replicas: int) -> protocol.Place:
        """What one of its hosts is told. `replicas` is how many its model has."""
        entry = self.entry
        return protocol.Place(
            slot=self.slot,
            gpus=self.gpus,
            memory_share=entry.memory_share,
            port=entry.serve.port if host == self.hosts[0] else 0,
            load=entry.load if entry.running else protocol.NEVER,
            name=entry.name,
            replicas=replicas,
        )

    def __str__(self) -> str:
        name, number = self.entry.name, self.slot[len(self.entry.name) + 1 :]
        return f"{name} (replica {number})" if number else name or self.entry.model


def slot_name(name: str, index: int) -> str:
    """`index` counts the replicas of this name that its head already has."""
    return re.sub(r"[/:]", "-", name) + (f".{index + 1}" if index else "")


def place(entry: ModelEntry, hosts: Sequence[str], index: int) -> Placed:
    """The port follows from the name, so that adding or removing a model moves no other."""
    slot, serve = slot_name(entry.name, index), entry.serve.sized(len(hosts), len(entry.gpus))
    port = serve.port + index
    if slot and "port" not in serve.model_fields_set:
        port = PORTS[zlib.crc32(slot.encode()) % len(PORTS)]
    serve = serve.model_copy(update={"port": port})
    return Placed(entry.model_copy(update={"serve": serve}), slot, tuple(hosts))


def check(placed: Placed, gpu: str | None) -> Findings:
    entry, hosts = placed.entry, len(placed.hosts)
    found = check_topology(entry.serve, hosts, len(entry.gpus) or None, gpu)
    return found + check_server(entry, hosts, gpu)


def conflicts(host: str, gpu: str | None, replicas: Sequence[Placed]) -> Iterator[str]:
    """What keeps these replicas from all running on this host."""
    slots, ports, users = defaultdict(list), defaultdict(list), defaultdict(list)
    for each in replicas:
        slots[each.slot].append(each)
        if each.hosts[0] == host:
            ports[each.entry.serve.port].append(each)
        for index in each.gpus if each.entry.running else ():
            users[index].append(each)
    for first, *others in slots.values():
        if others:
            yield (
                f"{host} cannot tell {first.entry.name} from {others[0].entry.name}, as both "
                f"would have the unit {protocol.TEMPLATE}{first.slot}; rename one"
            )
            return  # their ports and GPUs clash only as a result
    for port, sharing in ports.items():
        if len(sharing) > 1:
            yield f"{_both(sharing)} want port {port} on {host}; set serve.port for one of them"
    for index, sharing in users.items():
        always = [each for each in sharing if not each.entry.on_demand]
        # A model that loads on demand has to fit beside those alone, with its own replicas.
        names = dict.fromkeys(each.entry.name for each in sharing if each.entry.on_demand)
        sets = [[*always, *(each for each in sharing if each.entry.name == n)] for n in names]
        where = f"GPU {index} of {host}"
        yield from list(_overbooked(where, gpu, always)) or (
            error for each in sets for error in _overbooked(where, gpu, each)
        )


def demand(placed: Placed, gpu: str | None, everyone: Sequence[Placed]) -> protocol.Demand | None:
    """What the gateway is told of a replica that loads on demand."""
    if not placed.entry.on_demand:
        return None
    shares, own = {}, placed.entry.memory_share
    for host in placed.hosts:
        for index in placed.gpus:
            room = _room_on_demand(gpu, _users(host, index, everyone))
            shares[f"{host}/{index}"] = min(own / room, 1) if own and room > 0 else 1
    return protocol.Demand(shares, 60 * (placed.entry.idle_minutes or 0))


def arithmetic(host: str, gpu: str | None, replicas: Sequence[Placed]) -> Iterator[str]:
    """For each GPU of the host that has on-demand models, how much of it they take turns in."""
    for index in sorted({index for each in replicas for index in each.gpus}):
        users = _users(host, index, replicas)
        if not (sleepers := [each for each in users if each.entry.on_demand]):
            continue
        where, room = f"GPU {index} of {host}", _room_on_demand(gpu, users)
        if room <= 0:
            yield f"{where}: {_both(sleepers)} are awake one at a time, as `gpu` is not known."
            continue
        always = [each for each in users if not each.entry.on_demand]
        taken = sum(each.entry.memory_share for each in always)
        less = f" ({_gib(room + taken)}, less {_shares(always, ' + ')})" if always else ""
        yield (
            f"{where} has {_gib(room)} for models on demand{less}. As many as fit are awake at "
            f"once: {_shares(sleepers, ', ')}."
        )


def _users(host: str, index: int, replicas: Sequence[Placed]) -> list[Placed]:
    return [r for r in replicas if r.entry.running and host in r.hosts and index in r.gpus]


def _room_on_demand(gpu: str | None, users: Sequence[Placed]) -> float:
    """The bytes of a GPU that the models that always run leave. Not positive if it is unknown."""
    card = gpu_named(gpu)
    always = sum(each.entry.memory_share for each in users if not each.entry.on_demand)
    return ((card and card.memory) or 0) * protocol.SHAREABLE - always


def _shares(replicas: Sequence[Placed], between: str) -> str:
    sizes = (
        _gib(size) if (size := each.entry.memory_share) else "(all of it)" for each in replicas
    )
    return between.join(f"{each} {size}" for each, size in zip(replicas, sizes, strict=True))


def _overbooked(where: str, gpu: str | None, sharing: list[Placed]) -> Iterator[str]:
    card, wanted = gpu_named(gpu), sum(each.entry.memory_share for each in sharing)
    if len(sharing) > 1 and (whole := [each for each in sharing if not each.entry.memory_share]):
        yield (
            f"{_both(sharing)} want {where}, and {whole[0]} would take all its memory; give each "
            "a gpuMemory, or other gpus or hosts"
        )
    elif card and card.memory and wanted > (room := card.memory * protocol.SHAREABLE):
        shares = _shares(sharing, " + ")
        yield (
            f"{where} is overbooked: {shares} = {_gib(wanted)}, and models may have "
            f"{protocol.SHAREABLE:.0%} of the {_gib(card.memory)} of a {card.key}, which is "
            f"{_gib(room)}; lower gpuMemory by {_gib(wanted - room)} in all"
        )


def _both(replicas: Sequence[Placed]) -> str:
    return " and ".join(map(str, replicas))


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
