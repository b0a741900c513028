#!/usr/bin/python3 -IS
"""A stand-in nvidia-smi. Its GPUs come from gpus.json, and its processes are real ones."""

import contextlib
import fcntl
import json
import re
import struct
import sys
from pathlib import Path
from typing import Any, NoReturn

LAB = Path("/lab") if Path("/lab").exists() else Path("/var/lib/lab")
DRIVER = "580.142"
OLLAMA = "/usr/local/bin/ollama"
IDLE_GIB = {"MemFree": 116, "MemAvailable": 118}
BUSY = ("long-prefill", "gpu-spin", "low-clock")  # the faults under which the GPUs work
FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length, pid
UNITS = {"memory.total": "MiB", "memory.used": "MiB", "memory.free": "MiB"}
UNITS |= {"used_memory": "MiB", "used_gpu_memory": "MiB", "power.draw": "W"}
UNITS |= {"utilization.gpu": "%", "utilization.memory": "%", "clocks.sm": "MHz"}
INVALID = "Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.\n"

Row = dict[str, Any]


def fail(message: str, status: int) -> NoReturn:
    print(message)
    sys.exit(status)


def uuid(index: int) -> str:
    return f"GPU-5f0c1a52-7d1e-4b6a-9c3e-{index:012x}"


def process(pid: int, name: str, mib: int, index: int = 0) -> Row:
    row = {"pid": pid, "gpu_uuid": uuid(index), "gpu_bus_id": f"00000000:{index + 1:02X}:00.0"}
    return {**row, "name": name, "process_name": name, "used_memory": mib, "used_gpu_memory": mib}


def ranks() -> list[Row]:
    """The engines' ranks. Each holds a lock on a file that says what it has of which GPU."""
    found = []
    for path in sorted(LAB.glob("gpu-memory/*.json")):
        with path.open() as file:
            asked = struct.pack(FLOCK, fcntl.F_RDLCK, 0, 0, 0, 0)
            kind, *_, pid = struct.unpack(FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, asked))
            held = json.loads(file.read() or "{}") if kind != fcntl.F_UNLCK else {}
        found += [process(pid, "/usr/bin/python3", n >> 20, int(i)) for i, n in held.items()]
    return found


def processes() -> list[Row]:
    """The ranks, and the process of the gpu-process fault."""
    found = ranks()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes().startswith(f"{OLLAMA}\0".encode()):
                mib = int((LAB / "faults/gpu-process").read_text())
                found.append(process(int(path.parent.name), OLLAMA, mib))
    return found


def update_meminfo() -> None:
    """On a GB10, what the ranks hold comes out of the host's memory."""
    unified = any(not spec["memory_mib"] for spec in json.loads((LAB / "gpus.json").read_text()))
    with (LAB / "meminfo").open("r+") as file:  # in place: it is mounted on /proc/meminfo
        fcntl.flock(file, fcntl.LOCK_EX)
        low = LAB / "faults/low-memory"
        idle = dict.fromkeys(IDLE_GIB, int(low.read_text())) if low.exists() else IDLE_GIB
        used = sum(row["used_memory"] for row in ranks()) if unified else 0
        text = file.read()
        for name, gib in idle.items():
            line = f"{name + ':':<16}{max(gib * 1024 - used, 0) * 1024:>9} kB"
            text = re.sub(f"(?m)^{name}:.*", line, text)
        file.seek(0)
        file.write(text)
        file.truncate()


def gpu(index: int, spec: Row, running: list[Row]) -> Row:
    used = sum(row["used_memory"] for row in running if row["gpu_uuid"] == uuid(index))
    total, low = spec["memory_mib"], LAB / "faults/low-clock"
    busy = any(any(LAB.glob(f"faults/{name}*")) for name in BUSY)
    return {
        "index": index,
        "name": spec["name"],
        "gpu_name": spec["name"],
        "uuid": uuid(index),
        "gpu_uuid": uuid(index),
        "pci.bus_id": f"00000000:{index + 1:02X}:00.0",
        "compute_cap": spec["compute_cap"],
        "driver_version": DRIVER,
        "memory.total": total,
        "memory.used": total and min(used, total),
        "memory.free": total and max(total - used, 0),
        "utilization.gpu": 96 if busy else 0,
        "clocks.sm": int(low.read_text()) if low.exists() else 1980 if total else 2405,
        "utilization.memory": 0,
        "temperature.gpu": 36,
        "power.draw": "4.12",
        "pstate": "P0",
        "persistence_mode": "Enabled",
        "compute_mode": "Default",
        "mig.mode.current": total and "Disabled",
        "ecc.errors.uncorrected.volatile.total": total and 0,
    }


def query(fields: list[str], known: Row, rows: list[Row], style: set[str]) -> None:
    if "csv" not in style or style - {"csv", "noheader", "nounits"}:
        fail(
            "\"--format=\" switch is missing or invalid. Please run 'nvidia-smi -h' for help.\n", 2
        )
    for field in fields:
        if field not in known:
            fail(f'Field "{field}" is not a valid field to query.\n', 2)

    def cell(field: str, value: object) -> str:
        if value is None:
            return "[N/A]"
        return (
            f"{value} {UNITS[field]}" if field in UNITS and "nounits" not in style else f"{value}"
        )

    if "noheader" not in style:
        print(", ".join(f"{name} [{UNITS[name]}]" if name in UNITS else name for name in fields))
    for row in rows:
        print(", ".join(cell(field, row[field]) for field in fields))


def table(gpus: list[Row], running: list[Row]) -> None:
    rule = f"+{'-' * 89}+"
    print(rule)
    print(f"| NVIDIA-SMI {DRIVER:<22} Driver Version: {DRIVER:<14} CUDA Version: 13.0     |")
    for row in gpus:
        total = row["memory.total"]
        memory = f"{row['memory.used']}MiB / {total}MiB" if total else "Not Supported"
        print(rule)
        print(
            f"| {row['index']:>3}  {row['name']:<30} On  | {row['pci.bus_id']:>18} Off |{'|':>23}"
        )
        print(f"| N/A   36C    P0{'':>25}| {memory:>22} |      0%      Default |")
    print(f"{rule}\n\n{rule}\n| {'Processes:':<88}|")
    for row in running:
        name, mib = row["name"], row["used_memory"]
        print(f"|    0   N/A  N/A {row['pid']:>15}      C   {name:<37}{mib:>6}MiB |")
    print(rule if running else f"|  {'No running processes found':<87}|\n{rule}")


def main(arguments: list[str]) -> None:
    if arguments == ["--lab-update-meminfo"]:  # run when a rank allocates or a container ends
        update_meminfo()
        return
    if (LAB / "faults/driver-mismatch").exists():
        mismatch = "Failed to initialize NVML: Driver/library version mismatch"
        fail(f"{mismatch}\nNVML library version: 580.178", 18)
    running = processes()
    specs = json.loads((LAB / "gpus.json").read_text())
    gpus = [gpu(index, spec, running) for index, spec in enumerate(specs)]
    if not gpus:
        fail("No devices were found", 6)
    options = {name: value.split(",") for name, _, value in (a.partition("=") for a in arguments)}
    style = set(options.pop("--format", []))
    if not arguments:
        table(gpus, running)
    elif arguments in (["-L"], ["--list-gpus"]):
        for row in gpus:
            print(f"GPU {row['index']}: {row['name']} (UUID: {row['uuid']})")
    elif list(options) == ["--query-gpu"]:
        query(options["--query-gpu"], gpus[0], gpus, style)
    elif list(options) == ["--query-compute-apps"]:
        query(options["--query-compute-apps"], process(0, "", 0), running, style)
    else:
        fail(INVALID, 2)


if __name__ == "__main__":
    main(sys.argv[1:])
