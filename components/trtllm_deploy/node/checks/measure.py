"""Measures a host, running the slow probes in parallel."""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as Late
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from .. import protocol
from ..artifacts import cache, hub, location, registry
from ..diagnosis import signatures
from ..host import docker, ledger, machine, system, systemd
from ..protocol import Finding
from ..protocol.checkpoint import Checkpoint
from ..protocol.errors import Absent, Failure
from .measurements import Container, Folder, Host, Model, Process

T = TypeVar("T")

SECONDS = 9.0
UNPACKED = 2  # an image takes at least this many times its download
CDI = (Path("/etc/cdi"), Path("/var/run/cdi"))
INFINIBAND = Path("/dev/infiniband")


def host(request: protocol.Preflight) -> Host:
    needs, skip = request.all_needs, request.needs.skip
    deadline, failures = time.monotonic() + SECONDS, []

    def wait(
        probe: Future[T | None], check: str, *, report: object = True, sure: bool = True
    ) -> T | None:
        """Returns the probe's result, or records why it failed. `check` is empty for Docker."""
        try:
            return probe.result(max(0, deadline - time.monotonic()))
        except Failure as error:
            text, sure = str(error), sure and not isinstance(error, Absent)
        except (Late, OSError, ValueError, LookupError) as error:
            why = f"no answer within {SECONDS:.0f} s" if isinstance(error, Late) else repr(error)
            text, sure = f"The {check or 'Docker'} check could not be made ({why}).", False
        if report:
            failures.append(Finding(check, text, sure or not check))
        return None

    uses_gpu, heads = any(each.gpus for each in needs), [each for each in needs if each.head]
    images = {each.image: each.private_image for each in needs if each.image}
    sources = dict.fromkeys(source for each in needs for source in each.models)
    ps, ss = _start(containers), _start(listeners, any(each.ports for each in heads))
    smi, apps = _start(machine.gpus, uses_gpu), _start(_gpu_processes, uses_gpu)
    clock = _start(lambda: machine.low_clock(smi.result() or []))
    cuda = _start(machine.cuda_devices, uses_gpu and "cuda" not in skip)
    store = _start(lambda: _folder(docker.layers_folder()), images)
    image_probes = {i: _start(partial(_image, i, images[i]), "image" not in skip) for i in images}
    model_probes = {source: _start(partial(_model, source, request)) for source in sources}

    # A failure is not reported if an earlier one explains it, or if the head reports it: peers
    # get images and hub models from the head.
    present, gpus = wait(ps, ""), wait(smi, "gpu")
    docker_up, fetched = present is not None, {s for each in heads for s in each.models}
    pulled = {each.image for each in heads if docker_up}
    models = {
        source: wait(probe, "model", report=source.is_folder or source in fetched)
        for source, probe in model_probes.items()
    }
    trial = _start(location.unwritable, any(each.to_download for each in models.values() if each))
    record = ledger.peek()
    return Host(
        failures=failures,
        containers=present,
        listeners=wait(ss, "port", sure=False) or [],
        our_units=[e.name for e in record.entries if e.kind == "unit"] if record else [],
        unit_files={
            name: file if file.exists() else None
            for name in protocol.NAMES
            if (file := systemd.unit_file(name)).exists() or systemd.is_active(name)
        },
        gpus=gpus,
        gpu_processes=wait(apps, "memory", report=gpus, sure=False) or [],
        low_clock=wait(clock, "gpu", report=False),
        cuda_devices=wait(cuda, "cuda", report=gpus or "gpu" in skip),
        meminfo=machine.meminfo(),
        # `--gpus` needs the hook or a CDI file. It does not need the runtime, which Sparks lack.
        has_toolkit=any(any(folder.glob("*nvidia*")) for folder in CDI)
        or bool(shutil.which("nvidia-container-runtime-hook")),
        has_rdma=any(INFINIBAND.glob("uverbs*")),
        images={i: wait(p, "image", report=i in pulled) or 0 for i, p in image_probes.items()},
        models={source: model for source, model in models.items() if model},
        unwritable=wait(trial, "cache", sure=False) or "",
        layers=wait(store, "disk", report=docker_up, sure=False),
        cache=None
        if all(each.is_folder for each in sources)
        else _folder(location.folder() / "hub"),
    )


def _start(probe: Callable[[], T], wanted: object = True) -> Future[T | None]:
    """Runs a probe in a daemon thread. In a pool, a DNS lookup that hangs would block the exit."""
    future: Future[T | None] = Future()

    def run() -> None:
        try:
            future.set_result(probe() if wanted else None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def containers() -> list[Container]:
    columns = "{{.ID}}|{{.Names}}|{{.State}}|{{.Ports}}"
    done = system.attempt("docker", "ps", "--all", "--no-trunc", "--format", columns, seconds=8)
    if done.returncode:
        raise system.failed("Docker does not answer; see `systemctl status docker`", done.stderr)
    ours, rows = docker.containers(), (line.split("|") for line in done.stdout.splitlines())
    return [Container(i, name, up == "running", ports, name in ours) for i, name, up, ports in rows]


def listeners() -> list[tuple[int, Process]]:
    found = []
    for line in system.run("ss", "-Hltnp").splitlines():
        user = re.search(r'\("(.*?)",pid=(\d+)', line)
        process = _process(user[1], int(user[2])) if user else Process("", 0, "")
        found.append((int(line.split()[3].rpartition(":")[2]), process))
    return found


def _gpu_processes() -> list[tuple[str, int, Process]]:
    return [(p.gpu_uuid, p.memory, _process(p.name, p.pid)) for p in machine.gpu_processes()]


def _process(name: str, pid: int) -> Process:
    return Process(name, pid, system.read(machine.PROC / str(pid) / "cgroup"))


def _folder(path: Path) -> Folder:
    """Measures the nearest parent if the folder does not exist yet."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        return Folder(nearest, 0, 0, "a link to no folder" if nearest.is_symlink() else "a file")
    return Folder(path, nearest.stat().st_dev, system.free_space(nearest))


def _model(source: protocol.Source, request: protocol.Preflight) -> Model | None:
    """Asks the hub only about a model that is not complete on this host."""
    if source.is_folder:
        folder = Path(source.model)
        if not folder.is_dir():
            raise Failure(f"The folder {folder} does not exist. Put the model there on every host.")
        return Model(Checkpoint.on_disk(source.model, folder), gaps=cache.folder_gaps(folder))
    known = cache.known(source)
    if known and not cache.missing(known):
        return Model(Checkpoint.on_disk(source.model, cache.snapshot(known.model, known.commit)))
    if "model" in request.needs.skip:
        return None
    client = hub.client(request.hub)
    listed = client.files(replace(source, revision=known.commit) if known else source)
    return Model(client.checkpoint(listed), cache.lacking(hub.wanted(listed)))


def _image(name: str, private: bool) -> int:
    """The bytes that pulling the image will add."""
    inspect = ("docker", "image", "inspect", "--format", "{{.Architecture}}")
    local = system.attempt(*inspect, protocol.local_name(name))
    if local.returncode and private:
        return 0
    sizes = _registry_sizes(name) if local.returncode else {local.stdout.strip(): 0}
    if sizes is None:
        return 0
    if (ours := docker.architecture()) not in sizes:
        built = ", ".join(sorted(sizes.keys() - {"unknown"}))
        raise Failure(f"{name} is built for {built}, and this host is {ours}. Change `image`.")
    return UNPACKED * sizes[ours]


def _registry_sizes(name: str) -> dict[str, int] | None:
    """By architecture, or None if the registry is not to be asked."""
    try:
        manifests = registry.manifests(name)
    except Failure as error:
        found = signatures.match(str(error))
        # For a plain-HTTP registry, which has a port, Docker's client calls every image unknown.
        has_port = ":" in name.rpartition("/")[0]
        if found and found.id in ("image-unknown", "registry-refuses") and not has_port:
            raise Failure(f"{name} cannot be pulled. {found.cause} {found.remedy}") from None
        raise Absent(f"The registry could not be asked about {name}: {str(error)[-200:]}") from None
    if manifests is None:
        return None
    return {cpu: sum(each.layers.values()) for cpu, each in manifests.items()}
