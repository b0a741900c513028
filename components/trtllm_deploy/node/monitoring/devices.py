"""The host's GPUs, memory, disks and fabric."""

import functools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ..artifacts import cache
from ..cluster import network
from ..host import docker, machine, system
from ..protocol import Rental, Sample, paths

NET = Path("/sys/class/net")
_layers_folder = functools.cache(docker.layers_folder)


def gpus() -> Iterator[Sample]:
    for index, (gpu, load) in enumerate(zip(machine.gpus(), machine.gpu_loads(), strict=True)):
        used, total = gpu.memory_used, gpu.memory_total
        if gpu.unified:
            used = sum(each.memory for each in machine.gpu_processes())
            total = machine.meminfo()["MemTotal"]
        values = {
            "gpu_busy_ratio": None if load.percent is None else load.percent / 100,
            "gpu_memory_used_bytes": used,
            "gpu_memory_bytes": total,
            "gpu_temperature_celsius": load.celsius,
            "gpu_power_watts": load.watts,
            "gpu_clock_hertz": None if load.megahertz is None else load.megahertz * 1e6,
            "gpu_clock_stuck": load.crawls if "GB10" in gpu.name else None,
        }
        labels = {"gpu": str(index), "name": gpu.name}
        yield from (Sample(name, v, labels) for name, v in values.items() if v is not None)


def memory() -> Iterator[Sample]:
    sizes = machine.meminfo()
    yield Sample("memory_available_bytes", sizes["MemAvailable"])
    yield Sample("memory_bytes", sizes["MemTotal"])


def disks() -> Iterator[Sample]:
    folders = (paths.STATE, paths.COMPILED, cache.hub(), _layers_folder())
    for mount in sorted(set(map(_mount, folders))):
        space, labels = shutil.disk_usage(mount), {"mount": str(mount)}
        yield Sample("disk_available_bytes", space.free, labels)
        yield Sample("disk_bytes", space.total, labels)


def _mount(folder: Path) -> Path:
    return next(each for each in (folder.resolve(), *folder.resolve().parents) if each.is_mount())


def fabric(addresses: dict[str, str]) -> Iterator[Sample]:
    lacking = network.lacking(list(addresses.items()))
    for port in addresses:
        yield Sample("fabric_up", port not in lacking, {"port": port})
        for direction, ip, rdma in (("in", "rx", "rcv"), ("out", "tx", "xmit")):
            # An interface's own counters leave RDMA out. Its device counts in words of 4 bytes.
            counters = [("ip", NET / port / f"statistics/{ip}_bytes", 1)]
            pattern = f"device/infiniband/*/ports/1/counters/port_{rdma}_data"
            counters += [("rdma", file, 4) for file in (NET / port).glob(pattern)]
            for transport, file, unit in counters:
                if count := system.read(file):
                    labels = {"port": port, "direction": direction, "transport": transport}
                    yield Sample("fabric_bytes_total", int(count) * unit, labels)


def rental(vm: Rental) -> Iterator[Sample]:
    yield Sample("rented", 1, {"head": vm.head})
    if vm.hourly_price is not None and vm.launched is not None:
        yield Sample("rented_cost_dollars", vm.hourly_price * (time.time() - vm.launched) / 3600)
