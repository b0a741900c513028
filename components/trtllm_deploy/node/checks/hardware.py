"""Judges the GPUs, their memory, and RDMA."""

import re
from collections.abc import Iterator

from ..host.machine import Gpu
from ..protocol import NAMES, SHAREABLE, Finding, Needs, Preflight, fit, gigabytes
from ..protocol.checkpoint import Checkpoint
from ..protocol.errors import Failure
from . import context
from .conflicts import describe
from .measurements import Host


def judge(request: Preflight, host: Host) -> Iterator[Finding]:
    used = sorted({index for needs in request.all_needs for index in needs.indices})
    if used and not host.has_toolkit:
        install = "sudo apt install nvidia-container-toolkit && sudo systemctl restart docker"
        yield Finding("toolkit", f"The NVIDIA Container Toolkit is missing. Run `{install}`.")
    if any(needs.nodes > 1 for needs in request.all_needs):
        yield from _rdma(host)
    if not used or (gpus := host.gpus) is None:
        return
    if host.low_clock:
        yield Finding("gpu", host.low_clock, blocks=False)
    if len(gpus) <= used[-1]:
        text = f"nvidia-smi lists {len(gpus)} of the {used[-1] + 1} GPUs needed. "
        remedy = "Correct `gpusPerHost`, `gpus` or `serve.tensorParallel`, or use another host."
        yield Finding("gpu", text + remedy)
    used = [index for index in used if index < len(gpus)]
    if used and host.cuda_devices is not None and host.cuda_devices <= used[-1]:
        text = f"CUDA sees {host.cuda_devices} of {len(gpus)} GPUs. Turn MIG off, or reboot."
        yield Finding("cuda", text)
    for index in used:
        if not re.search(request.needs.gpu_pattern, name := gpus[index].name, re.IGNORECASE):
            text = f"The GPU is {name}, not {request.needs.gpu}. Correct `gpu` or `hosts`."
            yield Finding("gpu", text)
        yield from _memory(request, host, index, gpus[index])


def _memory(request: Preflight, host: Host, index: int, gpu: Gpu) -> Iterator[Finding]:
    """Judges one GPU: first as if it were empty, then with whatever else uses it."""
    total = host.meminfo["MemTotal"] if gpu.unified else gpu.memory_total or 0
    free_now = host.meminfo["MemAvailable"] if gpu.unified else total - (gpu.memory_used or 0)
    servers, own = (
        [n for n in g if index in n.indices] for g in (request.servers, [request.needs])
    )
    # Those that run together. The user's own needs may describe one of the servers again.
    always = [needs for needs in servers if not needs.on_demand]
    groups = [always, own, *([*always, needs] for needs in servers if needs.on_demand)]
    faults = [_too_large(needs, host, total) for needs in (*servers, *own)]
    for group in groups:
        shares = [needs.memory_share or total for needs in group]
        if shares != [total] and sum(shares) > total * SHAREABLE:
            faults.append(
                f"The models on GPU {index} ask for {' + '.join(map(gigabytes, shares))}, and "
                f"{gigabytes(total * SHAREABLE)} can be shared ({SHAREABLE:.0%} of its memory). "
                "Give each a smaller `gpuMemory`, or move one."
            )
    if any(faults):
        yield from (Finding("fit", fault) for fault in faults if fault)
        return
    for needs in servers:
        if short := context.beyond_the_memory(needs, _checkpoints(needs, host), total):
            yield short
    named = [(describe(p, host), size) for uuid, size, p in host.gpu_processes if uuid == gpu.uuid]
    others = [(name, size) for name, size in named if name]
    free = total - sum(size for _, size in others)
    if not any(c.running and (c.ours or c.name in NAMES) for c in host.containers or ()):
        free = min(free, free_now)  # otherwise the memory in use includes our own models
    wanted = max(sum(n.memory_share or _needed(n, host) for n in group) for group in groups)
    users = ", ".join(f"{name} with {gigabytes(size)}" for name, size in others[:5])
    if wanted > free:
        text = f"Serving needs {gigabytes(wanted)} on GPU {index}, and {gigabytes(free)} is free."
        yield Finding("memory", f"{text} Stop {users or 'whatever else takes memory'}.")
    elif others:
        text = f"The GPU is shared, which leaves less for the KV cache. Consider stopping {users}."
        yield Finding("memory", text, blocks=False)


def _checkpoints(needs: Needs, host: Host) -> list[Checkpoint]:
    return [host.models[each].checkpoint for each in needs.models if each in host.models]


def _needed(needs: Needs, host: Host) -> int:
    weights = sum(each.weights for each in _checkpoints(needs, host))
    return fit.needed(weights, needs.nodes * len(needs.indices))


def _too_large(needs: Needs, host: Host, total: int) -> str | None:
    models = _checkpoints(needs, host)
    if (needed := _needed(needs, host)) > total:
        return (
            f"{models[0].name} needs {gigabytes(needed)} on each GPU for its weights and room to "
            f"run, and a GPU here has {gigabytes(total)}. "
            "Choose a smaller or quantised `model`, or add GPUs or `hosts`."
        )
    try:
        if needs.memory_share and models:
            ranks = needs.nodes * len(needs.indices)
            fit.share_tokens(models, needs.memory_share, ranks, given=needs.cache_tokens)
    except Failure as error:
        return str(error)
    return None


def _rdma(host: Host) -> Iterator[Finding]:
    if not host.has_rdma:
        text = "There is no RDMA device in /dev/infiniband, so NCCL will use slow TCP sockets."
        yield Finding("rdma", f"{text} Check the cable and `ibdev2netdev`.", blocks=False)
    if host.meminfo.get("CmaFree", 0) > host.meminfo.get("CmaTotal", 0):
        text = (
            "CmaFree exceeds CmaTotal: this kernel's Kexec HandOver keeps RDMA from pinning "
            "memory, and NCCL is likely to fail. Add kho=off to the kernel command line."
        )
        yield Finding("rdma", text, blocks=False)
