"""GPU memory, shared between a host's engines, and the KV cache's size, computed as upstream does.

Each rank writes what it holds to a file in `gpu-memory/` and keeps a lock on it, so the memory is
free again the moment the process dies. The stand-in nvidia-smi reads the same files.
"""

import fcntl
import json
import math
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import host
from .arguments import Arguments
from .host import Fatal, Json, log

GIB = 1 << 30
OVERHEAD = 2 * GIB  # the CUDA context, graphs and activations of one rank
UNIFIED = 118 * GIB  # what an idle GB10 has available
FOLDER = host.LAB / "gpu-memory"


class Share:
    """What one rank holds of one GPU."""

    def __init__(self, gpu: Json) -> None:
        FOLDER.mkdir(exist_ok=True)
        self._gpu, self._bytes = gpu, 0
        self._path = FOLDER / f"{os.urandom(8).hex()}.json"
        self._file = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o644)  # open until the exit
        fcntl.lockf(self._file, fcntl.LOCK_EX)

    def take_for_model(self, weights: int) -> None:
        self._take(weights + OVERHEAD, "Model")

    def without_kv_cache(self) -> Json:
        return {"kv_tokens": 0, "kv_bytes": 0, "gpu_bytes": self._bytes}

    def take_for_kv_cache(
        self, arguments: Arguments, models: list[Json], least: Callable[[int], int]
    ) -> Json:
        settings = arguments.block("kv_cache_config")
        if arguments.kv_fraction >= 1:
            raise Fatal(
                "AssertionError: Invalid freeMemFraction, "
                f"freeMemFraction {arguments.kv_fraction} must be smaller than 1.0"
            )
        per_token = sum(_bytes_per_token(arguments, each) for each in models)
        budget = int(self._free() * arguments.kv_fraction)
        if settings.get("max_tokens") is not None:
            budget = min(budget, settings["max_tokens"] * per_token)
        capped = min(budget, settings.get("max_gpu_total_bytes") or budget)
        log(f"Estimated max memory in KV cache : {capped / GIB:.2f} GiB")
        # Upstream logs the cap, but its default cache manager never applies it.
        windows = set(settings.get("max_attention_window") or ())
        if settings.get("use_kv_cache_manager_v2") or len(windows) > 1:
            budget = capped
        block = settings.get("tokens_per_block", 32)
        tokens = least(budget // per_token // block * block)
        if not tokens:
            raise Fatal("AssertionError: Impossible to fit in any sequence in kvCache")
        self._take(tokens * per_token, "KV cache")
        return {"kv_tokens": tokens, "kv_bytes": tokens * per_token, "gpu_bytes": self._bytes}

    def _free(self) -> int:
        # Closing any descriptor of our own file would drop its lock, so that one is never read.
        others = [_held(each) for each in FOLDER.glob("*.json") if each != self._path]
        used = self._bytes + sum(each.get(str(self._gpu["index"]), 0) for each in others)
        if self._gpu["index"] == 0:
            used += int(host.fault("gpu-process") or 0) << 20
        if self._gpu.get("memory_mib"):
            return max((self._gpu["memory_mib"] << 20) - used, 0)
        return max(int(host.fault("low-memory") or 0) * GIB or UNIFIED, used) - used

    def _take(self, size: int, component: str) -> None:
        with (FOLDER / "turn").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if size > (free := self._free()):
                raise Fatal(
                    "RuntimeError: Executor creation failed due to insufficient GPU memory.\n\n"
                    f"The following component could not be created: {component}\n"
                    f"Free GPU memory before component creation attempt (GiB): {free / GIB:.2f}"
                )
            self._bytes += size
            os.pwrite(self._file, json.dumps({self._gpu["index"]: self._bytes}).encode(), 0)
        if not self._gpu.get("memory_mib") and (host.LAB / "meminfo").exists():
            subprocess.run(["nvidia-smi", "--lab-update-meminfo"], check=True)


def _held(path: Path) -> dict[str, int]:
    """Bytes by GPU number, or nothing if the file's process has ended."""
    with path.open() as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return dict(json.loads(file.read() or "{}"))
    return {}


def _bytes_per_token(arguments: Arguments, config: Json) -> int:
    values, heads = arguments.values, config["num_attention_heads"]
    dtype = arguments.block("kv_cache_config").get("dtype") or values.get("kv_cache_dtype")
    width = 1 if config["fp8_kv_cache"] or dtype == "fp8" else 2
    layers = math.ceil(config["num_hidden_layers"] / values["pipeline_parallel_size"])
    if "kv_lora_rank" in config:
        return int(layers * (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * width)
    shards = 1 if values.get("enable_attention_dp") else values["tensor_parallel_size"]
    kv_heads = math.ceil(config.get("num_key_value_heads", heads) / shards)
    head_dim = config.get("head_dim") or config.get("hidden_size", 128 * heads) // heads
    return int(2 * layers * kv_heads * head_dim * width)
