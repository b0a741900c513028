"""What the engine sees of its lab host: GPUs, the log, and faults, which are files in `faults/`.

slow-load     the load takes that many seconds instead of 2, and keeps logging
silent-start  stops for ever after the memory profiling lines
fail-start    this host's rank prints the content and exits 1
worker-error  this host's rank logs the content as its exception, and the group hangs
log           prints the content, at the start or when it is written, and goes on
zombie        HTTP lives on with no generation: hang, empty, 400 or 503. A start clears it
busy          each request queues for that many seconds while iterations go on
nccl-socket   NCCL falls back to sockets although /dev/infiniband is there
"""

import json
import os
import time
from pathlib import Path
from typing import Any

Json = dict[str, Any]
LAB = Path(os.environ.get("LAB_DIR", "/lab"))


class Fatal(Exception):
    """Ends the process; the message is the last line of the real traceback."""


def read(name: str) -> str | None:
    try:
        return (LAB / name).read_text().strip()
    except FileNotFoundError:
        return None


def fault(name: str) -> str | None:
    return read(f"faults/{name}")


def gpus() -> list[Json]:
    listing = read("gpus.json")
    if listing is None:
        raise Fatal(
            "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"
        )
    found: list[Json] = json.loads(listing)
    if not found:
        raise Fatal("ValueError: No GPU devices found on the node")
    return found


def say(line: str) -> None:
    """One write for each line, so that those of threads and ranks do not mix."""
    os.write(1, f"{line}\n".encode())


def log(message: str, level: str = "I") -> None:
    rank = os.environ.get("OMPI_COMM_WORLD_RANK")
    tag = f"[RANK {rank}] " if rank else ""
    say(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [TRT-LLM] {tag}[{level}] {message}")
