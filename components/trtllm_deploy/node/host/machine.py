"""Reads the state of the GPUs and the memory."""

import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .. import protocol
from ..protocol.errors import Absent, Failure
from . import system

PROC = Path("/proc")
LOW_CLOCK = 1000  # MHz

_KERNEL = re.compile(r"NVRM.*(Xid|NV_ERR|mismatch|fallen off)|[Oo]ut of memory|oom-kill")
_CUDA = """
import ctypes, sys
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(str(error))
count, text = ctypes.c_int(), ctypes.c_char_p()
if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    cuda.cuGetErrorString(status, ctypes.byref(text))
    sys.exit(f"CUDA error {status}: {(text.value or b'unknown').decode()}")
print(count.value)
"""


@dataclass(frozen=True)
class Gpu:
    """Sizes are in bytes. A GB10 uses the host's RAM, and reports no sizes."""

    name: str
    memory_total: int | None
    memory_used: int | None
    uuid: str = ""
    capability: float = 0  # CUDA's compute capability

    @property
    def unified(self) -> bool:
        return self.memory_total is None or "GB10" in self.name


@dataclass(frozen=True)
class GpuLoad:
    """What a GPU does not report is None."""

    percent: float | None
    celsius: float | None
    watts: float | None
    megahertz: float | None  # the clock of its cores

    @property
    def crawls(self) -> bool:
        """Busy and cool, yet far below the 2,400 MHz of a sound GB10."""
        busy, cool = (self.percent or 0) >= 80, (self.celsius or 0) < 85
        return busy and cool and 0 < (self.megahertz or 0) < LOW_CLOCK


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    name: str
    memory: int
    gpu_uuid: str = ""


def _query(fields: str) -> list[list[str]]:
    done = system.attempt("nvidia-smi", fields, "--format=csv,noheader,nounits", seconds=30)
    if done.returncode == 127:
        raise Failure("nvidia-smi is not installed. Install the NVIDIA driver, and reboot.")
    if done.returncode:
        raise system.failed("nvidia-smi fails", done.stdout + done.stderr)
    if fault := re.search(r"\[(GPU requires reset|GPU is lost|Unknown Error)\]|ERR!", done.stdout):
        raise Failure(f"nvidia-smi reports {fault[0]} for a GPU. Reboot the host.")
    commas = fields.count(",")
    return [row for line in done.stdout.splitlines() if len(row := line.split(", ")) > commas]


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.strip().isdigit() else None


def gpus() -> list[Gpu]:
    rows = _query("--query-gpu=name,memory.total,memory.used,uuid,compute_cap")
    return [
        Gpu(", ".join(name), _bytes(total), _bytes(used), uuid, 0 if "[" in cap else float(cap))
        for *name, total, used, uuid, cap in rows
    ]


def gpu_loads() -> list[GpuLoad]:
    rows = _query("--query-gpu=utilization.gpu,temperature.gpu,power.draw,clocks.sm")
    return [GpuLoad(*(float(each) if each[:1].isdigit() else None for each in row)) for row in rows]


def gpu_percent() -> list[float]:
    """How busy each GPU is. One that does not say may well be; a broken driver gives none."""
    try:
        return [100 if each.percent is None else each.percent for each in gpu_loads()]
    except (Failure, OSError):
        return []


def low_clock(found: list[Gpu]) -> str | None:
    """Says so if a Spark's GPU is stuck at a low clock, which only shows while it is busy."""
    if not any("GB10" in each.name for each in found) or not gpu_loads()[0].crawls:
        return None
    time.sleep(1)  # the load is an average, and the clock may just have fallen with it
    if not (load := gpu_loads()[0]).crawls:
        return None
    return (
        f"The busy GPU runs at {load.megahertz:.0f} MHz, where about 2400 is normal, so the model "
        "is slow. A reboot does not help: shut the Spark down, and unplug its power supply for "
        "some minutes."
    )


def gpu_processes() -> list[GpuProcess]:
    """Lists compute processes only, so a Spark's desktop does not appear."""
    rows = _query("--query-compute-apps=pid,process_name,used_memory,gpu_uuid")
    return [
        GpuProcess(int(pid), ", ".join(name), _bytes(used) or 0, uuid)
        for pid, *name, used, uuid in rows
    ]


def unified_memory() -> bool:
    try:
        return any(gpu.unified for gpu in gpus())
    except (Failure, OSError):
        return False


def cuda_devices(seconds: float = 8) -> int:
    """Counts GPUs through CUDA, which can fail even when nvidia-smi works.

    It creates no context, so it takes no memory from a running model. It runs in a child process
    because a broken driver can hang.
    """
    done = system.attempt(sys.executable, "-I", "-S", "-c", _CUDA, seconds=seconds)
    if done.returncode == 124:
        raise Absent(f"CUDA did not start within {seconds:.0f} s. If the model fails too, reboot.")
    if done.returncode:
        raise system.failed("CUDA does not start, so the driver needs repair", done.stderr)
    return int(done.stdout)


def meminfo() -> dict[str, int]:
    sizes = re.findall(r"^(\w+): +(\d+) kB", system.read(PROC / "meminfo"), re.MULTILINE)
    return {name: int(size) << 10 for name, size in sizes}


def vitals(since: float) -> protocol.Vitals:
    """Kernel lines carry their age and not a time, because hosts' clocks may differ."""
    kernel = "_TRANSPORT=kernel"  # -k shows only this boot, and a freeze ends in a reboot
    window = (f"--since=@{int(since)}", "--lines=5000", "--output=short-unix")
    journal = system.attempt("journalctl", kernel, *window, seconds=5).stdout
    entries = re.findall(r"^(\d+)\.\d+ \S+ \S+: (.*)", journal, re.MULTILINE)
    latest = {text: int(when) for when, text in entries if _KERNEL.search(text)}
    lines = [
        f"{text} ({max(0, time.time() - latest[text]) // 60:.0f} min ago)"
        for text in sorted(latest, key=latest.__getitem__)[-10:]
    ]
    memory = meminfo()
    return protocol.Vitals(memory["MemAvailable"], memory["MemTotal"], lines, gpu_percent())
