"""Tries the image on every host, in temporary containers that do not disturb a serving model."""

import functools
import json
from typing import Any

from .. import protocol
from ..artifacts import holds
from ..cluster import peers
from ..host import docker, system
from ..protocol import paths
from ..protocol.errors import Failure
from . import ranks

ALONE = f"{protocol.REHEARSAL}-alone"
MARK = "smoke="
# Creates no CUDA context and does not import the engine, as a serving model may hold the memory.
PROBE = f"""\
import ctypes, glob, importlib.metadata, json, socket
count = ctypes.c_int()
cuda = ctypes.CDLL("libcuda.so.1")
status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
try:
    version = importlib.metadata.version("tensorrt_llm")
except importlib.metadata.PackageNotFoundError:
    version = None
rdma = bool(glob.glob("/dev/infiniband/uverbs*"))
print({MARK!r} + json.dumps([socket.gethostname(), status, count.value, version, rdma]))
"""
SKIP = "To go on regardless, add `smoke` to `skipChecks`."


def smoke(request: protocol.Smoke) -> dict[str, Any]:
    with holds.lock("smoke"):  # each image has a step of its own, and they may start together
        return _probe(request)


def _probe(request: protocol.Smoke) -> dict[str, Any]:
    """Runs PROBE on this host and, through mpirun, on each peer."""
    name = _name(request)
    calls = [functools.partial(peers.ask, peer, "rehearse", request) for peer in request.peers]
    try:
        peers.together([functools.partial(docker.remove, name), *calls])
        command = [*_run_command(request), *request.mpirun, "python3", "-c", PROBE]
        done = system.attempt(*command, seconds=120)
    finally:
        peers.together(
            [lambda: docker.remove(name), lambda: peers.ask_all(request.peers, "end_rehearsal")]
        )
    found = [
        json.loads(line.partition(MARK)[2])
        for line in done.stdout.splitlines()
        if f"{MARK}[" in line
    ]
    if done.returncode or len(found) != len(request.peers) + 1:
        what = "`mpirun` could not run on every host" if request.peers else "The image did not run"
        raise Failure(f"{system.failed(what, done.stdout + done.stderr)}\n{SKIP}")
    warnings = []
    for host, status, gpus, version, rdma in found:
        if status or not gpus:
            what = f"CUDA does not start in {request.image} on {host} (error {status})"
            raise Failure(
                f"{system.failed(what, done.stdout + done.stderr)}\nUpdate the host's driver, or "
                f"choose an older `image`. {SKIP}"
            )
        if not version:
            raise Failure(f"{request.image} holds no TensorRT-LLM. Correct `image`. {SKIP}")
        if request.peers and not rdma:
            warnings.append(
                f"Containers on {host} see no RDMA device, so NCCL will use slow sockets."
            )
    return {
        "hostnames": sorted(each[0] for each in found),
        "version": found[0][3],
        "warnings": warnings,
    }


def _name(request: protocol.Smoke) -> str:
    """A peer may be trying an image by itself while its head tries one across the group."""
    return protocol.REHEARSAL if request.peers else ALONE


def _run_command(request: protocol.Smoke, *options: str) -> list[str]:
    group = ["--network", "host", "-v", f"{paths.MPI_LOGIN}:{paths.MPI_LOGIN}:ro"]
    group += ["-e", f"TRTLLM_DEPLOY_CONTAINER={protocol.REHEARSAL}", *ranks.rdma_devices()]
    options += tuple(group if request.peers else ())
    return docker.run_command(
        _name(request), "--rm", "--gpus", "all", *options, "--", request.image
    )


def rehearse(request: protocol.Smoke) -> None:
    """On a peer, starts the idle container in which mpirun will run PROBE."""
    docker.remove(protocol.REHEARSAL)
    system.run(*_run_command(request, "--detach"), "sleep", "300")


def end_rehearsal() -> None:
    docker.remove(protocol.REHEARSAL)
