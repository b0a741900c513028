#!/usr/bin/python3 -IS
"""A stand-in nvidia-smi. Its GPUs come from gpus.json, and its processes are real ones."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any, NoReturn

LAB = Path("/lab") if Path("/lab").exists() else Path("/var/lib/lab")
DRIVER = "580.142"
ENGINE_MIB = 72459
UNITS = {"memory.total": "MiB", "memory.used": "MiB", "memory.free": "MiB"}
UNITS |= {"used_memory": "MiB", "used_gpu_memory": "MiB", "power.draw": "W"}
UNITS |= {"utilization.gpu": "%", "utilization.memory": "%"}
INVALID = "Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.\n"

Row = dict[str, Any]


def fail(message: str, status: int) -> NoReturn:
    print(message)
    sys.exit(status)


def uuid(index: int) -> str:
    return f"GPU-5f0c1a52-7d1e-4b6a-9c3e-{index:012x}"


def process(pid: int, name: str, mib: int) -> Row:
    row = {"pid": pid, "gpu_uuid": uuid(0), "gpu_bus_id": "00000000:01:00.0"}
    return {**row, "name": name, "process_name": name, "used_memory": mib, "used_gpu_memory": mib}


def processes() -> list[Row]:
    """The engine, once however many processes it has, and the one from the gpu-process fault."""
    found: dict[str, Row] = {}
    for pid in sorted(int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            argv = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            if argv[1:3] in (["-m", "engine.serve"], ["-m", "engine.launch"]):
                found.setdefault("engine", process(pid, "/usr/bin/python3", ENGINE_MIB))
            elif argv[0] == "/usr/local/bin/ollama":
                mib = int((LAB / "faults/gpu-process").read_text())
                found["other"] = process(pid, argv[0], mib)
    return list(found.values())


def gpu(index: int, spec: Row, used: int) -> Row:
    total = spec["memory_mib"]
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
        "utilization.gpu": 0,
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
    if (LAB / "faults/driver-mismatch").exists():
        mismatch = "Failed to initialize NVML: Driver/library version mismatch"
        fail(f"{mismatch}\nNVML library version: 580.178", 18)
    running = processes()
    used = sum(row["used_memory"] for row in running)
    specs = json.loads((LAB / "gpus.json").read_text())
    gpus = [gpu(index, spec, 0 if index else used) for index, spec in enumerate(specs)]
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
