"""What each rank does at a start: the real checks and the real phase lines."""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from . import host, memory, weights
from .arguments import Arguments
from .host import Fatal, Json, log, say

LOAD_SECONDS = 2.0
SIOCGIFADDR = 0x8915


def load(
    arguments: Arguments, folder: str, draft: str | None, rank: int, least: Callable[[int], int]
) -> Json:
    """Loads rank 0's folders, which must exist here too. Returns the config and the KV size."""
    if (line := host.fault("fail-start")) is not None:
        say(line)
        os._exit(1)
    if (line := host.fault("worker-error")) is not None:
        log(f"Failed to initialize executor on rank {rank}: {line}", "E")
        threading.Event().wait()
    local_rank = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    if local_rank >= len(host.gpus()):
        raise Fatal("RuntimeError: CUDA error: invalid device ordinal")
    if arguments.ranks > 1:
        _start_nccl(rank, arguments.ranks)
    config = weights.load(arguments, Path(folder))
    models = [config, weights.load(arguments, Path(draft))] if draft else [config]
    gpu = host.gpus()[local_rank]
    _check_fit(arguments, config, float(gpu["compute_cap"]))
    share = memory.Share(gpu)
    share.take_for_model(sum(each["bytes"] for each in models) // arguments.ranks)
    _phases(arguments, float(host.fault("slow-load") or LOAD_SECONDS), least)
    if arguments.command == "embeddings":
        return {"config": config, "kv": share.without_kv_cache()}
    return {"config": config, "kv": share.take_for_kv_cache(arguments, models, least)}


def _check_fit(arguments: Arguments, config: Json, compute_cap: float) -> None:
    if "Eagle3" in config["architectures"][0]:
        raise Fatal(f"ValueError: Unknown architecture for AutoModelForCausalLM: {arguments.model}")
    if config["num_attention_heads"] % arguments.values["tensor_parallel_size"]:
        raise Fatal("AssertionError: assert self.num_heads % tp_size == 0")
    emulated = compute_cap == 9 and arguments.has("NVFP4 on Hopper")
    if arguments.model.endswith("FP4") and compute_cap < 10 and not emulated:
        raise Fatal("RuntimeError: Arch unsupported for CUTLASS FP4 GEMM")
    if arguments.block("moe_config").get("backend") == "TRTLLM" and compute_cap >= 12:
        raise Fatal("NotImplementedError: TRTLLMGenFusedMoE does not support SM120 and above.")


def _start_nccl(rank: int, ranks: int) -> None:
    prefix = f"{socket.gethostname()}:{os.getpid()}:{os.getpid()} [0] NCCL"
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    names = wanted.removeprefix("=").split(",") if wanted and wanted[0] != "^" else []
    try:
        ports = " ".join(f"[{n}]{name}:{_address(name)}<0>" for n, name in enumerate(names))
    except OSError:
        say(f"{prefix} WARN Bootstrap : no socket interface found")
        raise Fatal("RuntimeError: Failed, NCCL error opUtils.cpp:99 'internal error'") from None
    if os.environ.get("NCCL_DEBUG", "").upper() != "INFO":
        return
    rdma = Path("/dev/infiniband").exists() and os.environ.get("NCCL_IB_DISABLE") != "1"
    network = "IB" if rdma and host.fault("nccl-socket") is None else "Socket"
    if network == "IB":
        say(f"{prefix} INFO NET/IB : Using [0]rocep1s0f1:1/RoCE [RO]; OOB {ports}")
    else:
        say(f"{prefix} INFO NET/IB : No device found.")
        say(f"{prefix} INFO NET/Socket : Using {ports}")
    say(f"{prefix} INFO Using network {network}")
    path = "via P2P/CUMEM" if _local_ranks() == ranks else f"[send] via NET/{network}/0"
    say(f"{prefix} INFO Channel 00/0 : {rank}[0] -> {(rank + 1) % ranks}[0] {path}")


def _address(interface: str) -> str:
    with socket.socket() as probe:
        reply = fcntl.ioctl(probe, SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
    return socket.inet_ntoa(reply[20:24])


def _phases(arguments: Arguments, seconds: float, least: Callable[[int], int]) -> None:
    log("Prefetching 12.82GB checkpoint files.")
    log("Loading safetensors weights in parallel")
    steps = max(round(seconds * 0.7 / 0.5), 1)
    for step in range(1, steps + 1):
        time.sleep(seconds * 0.7 / steps)
        say(f"\rLoading weights concurrently: {100 * step // steps:3}%| {step}/{steps}")
    log("Use 1.17 GB for model weights.")
    say(f"Model init total -- {seconds * 0.7:.2f}s")
    if arguments.values.get("enable_autotuner", True):
        _autotune(least)
    time.sleep(seconds * 0.15)
    if arguments.values.get("cuda_graph_config", {}) is not None:
        log("Creating CUDA graph instances for 1 batch sizes.")
        warmup = "Run generation-only CUDA graph warmup for batch size=1"
        log(f"{warmup}, draft_len={arguments.draft_length}")
    time.sleep(seconds * 0.15)
    for where, size in (("inside", 33.22), ("outside", 4.81)):
        used = f"Memory used after loading model weights ({where} torch)"
        log(f"{used} in memory usage profiling: {size} GiB")
    if host.fault("silent-start") is not None or host.collective_hangs(_local_ranks()):
        threading.Event().wait()


def _local_ranks() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))


def _autotune(least: Callable[[int], int]) -> None:
    cache = os.environ.get("TLLM_AUTOTUNER_CACHE_PATH")
    is_tuned = int(bool(cache) and Path(cache).exists())
    if least(is_tuned) != -least(-is_tuned):  # some ranks tune a collective that the others skip
        threading.Event().wait()
    if is_tuned:
        log(f"[Autotuner] Loading cache from {cache}")
        try:
            with Path(cache).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                json.load(file)
        except ValueError as error:
            log(f"[AutoTuner] Failed to load cache with JSON: {error}", "E")
            raise Fatal(f"json.decoder.JSONDecodeError: {error}") from None
    log("[Autotuner] Autotuning process starts ...")
    log("[Autotuner] Autotuning process ends")
    log("[Autotuner] Cache size after warmup is 28")
    if cache:
        Path(cache).parent.mkdir(parents=True, exist_ok=True)
        with Path(cache).open("a+") as file:  # rewritten in place, as upstream does
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(0)
            file.write('{"metadata": {}}')
