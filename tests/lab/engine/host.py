"""What the engine sees of its lab host: GPUs, the log, and faults, which are files in `faults/`.

A fault applies to every engine on the host, or as NAME@PORT to the one with that port.

slow-load     the load takes that many seconds instead of 2, and keeps logging
silent-start  stops for ever after the memory profiling lines
fail-start    this host's rank prints the content and exits 1
worker-error  this host's rank logs the content as its exception, and the group hangs
log           prints the content, at the start or when it is written, and goes on
zombie        HTTP lives on with no generation: hang, empty, 400 or 503. A start clears it
busy          each request queues for that many seconds behind long ones, which never finish
long-prefill  each request waits that many seconds for one iteration, which reads a long prompt
slow-stream   each token after the first takes that many seconds, until the fault is cleared
cut-stream    a stream's connection closes after its first token
garbage       every answer is a row of exclamation marks, as when a kernel gives NaN
prefill-oom   a prompt of over 500 tokens runs out of GPU memory
unguided      guided decoding is set up, but constrains nothing
bad-draft     no draft token is accepted
script        the model's words and tool calls (see `model`)
record        each request's body is added to bodies.jsonl
tokenizer-by-id  a large vocabulary loads by its hub id, so that releases before 0.2.0 can serve
nccl-socket   NCCL falls back to sockets although /dev/infiniband is there
p2p-hang      a collective between one host's GPUs hangs, unless NCCL_P2P_DISABLE=1
"""

import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

Json = dict[str, Any]
LAB = Path(os.environ.get("LAB_DIR", "/lab"))
port = 0  # of this engine, once its arguments are known


class Fatal(Exception):
    """Ends the process; the message is the last line of the real traceback."""


def read(name: str) -> str | None:
    try:
        return (LAB / name).read_text().strip()
    except FileNotFoundError:
        return None


def fault(name: str) -> str | None:
    own = read(f"faults/{name}@{port}")
    return read(f"faults/{name}") if own is None else own


def record(name: str, entry: Json, room: int = 0) -> int:
    """Appends a JSON line for tests to read, padded by `room` spaces. Returns its offset."""
    line = f"{json.dumps(entry)}{' ' * room}\n".encode()
    with (LAB / name).open("ab", buffering=0) as lines:
        lines.write(line)
        return lines.tell() - len(line)


def gpus() -> list[Json]:
    """The GPUs that CUDA shows this process. `index` is the host's number for each."""
    listing = read("gpus.json")
    if listing is None:
        raise Fatal(
            "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"
        )
    found = [gpu | {"index": index} for index, gpu in enumerate(json.loads(listing))]
    if (given := os.environ.get("NVIDIA_VISIBLE_DEVICES", "all")) != "all":  # from `--gpus`
        found = [gpu for gpu in found if str(gpu["index"]) in given.split(",")]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        numbered = {str(number): gpu for number, gpu in enumerate(found)}
        valid = itertools.takewhile(numbered.__contains__, chosen.split(","))
        found = [numbered[number] for number in valid]
    if not found:
        raise Fatal("ValueError: No GPU devices found on the node")
    return found


def collective_hangs(gpus: int) -> bool:
    peer_to_peer = gpus > 1 and os.environ.get("NCCL_P2P_DISABLE") != "1"
    return peer_to_peer and fault("p2p-hang") is not None


def say(line: str) -> None:
    """One write for each line, so that those of threads and ranks do not mix."""
    os.write(1, f"{line}\n".encode())


def log(message: str, level: str = "I") -> None:
    rank = os.environ.get("OMPI_COMM_WORLD_RANK")
    tag = f"[RANK {rank}] " if rank else ""
    say(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [TRT-LLM] {tag}[{level}] {message}")
