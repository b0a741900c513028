"""Makes a host's monitoring match the request: its exporter, and Prometheus and Alertmanager."""

import dataclasses
import os
import socket
from collections.abc import Collection
from pathlib import Path

from .. import protocol
from ..artifacts import images
from ..host import docker, ledger, local_http, system, systemd
from ..protocol.errors import Failure
from ..serving.links import far_end, near_end
from . import APPLIED, FOLDER

PART = "monitoring"
UNIT_NAME = "trtllm-exporter"
NOBODY = 65534
UNIT = systemd.service_text(
    "Metrics of this host and its models, for Prometheus",
    "export-metrics",
    "Nice=10",
    "MemoryMax=256M",
    "OOMScoreAdjust=900",
)


def monitor(request: protocol.Monitor) -> None:
    ledger.hold(PART, request.owner)
    ledger.own("host", FOLDER)  # so that Prometheus's samples stay until the host leaves the stack
    FOLDER.mkdir(0o700, parents=True, exist_ok=True)
    try:
        _prepare(request)
        _start_exporter(request)
        for program in ("alertmanager", "prometheus"):
            wanted = next((each for each in request.services if each.program == program), None)
            _run(wanted) if wanted else _remove(program)
    except Failure as error:
        raise Failure(f"{error}\nOnly monitoring is affected: the models run as before.") from None


def _ports(request: protocol.Monitor | None) -> set[int]:
    return {request.port, *(each.port for each in request.services)} if request else set()


def _prepare(request: protocol.Monitor) -> None:
    """Checks the ports and pulls the images, while the old monitoring still runs."""
    for port in _ports(request) - _ports(system.load(protocol.Monitor, APPLIED)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            raise Failure(
                f"Port {port} is in use: `sudo ss -ltnp 'sport = :{port}'` shows by what. "
                "Stop that, or choose another port under `monitoring`."
            ) from None
    for each in request.services:
        images.fetch(protocol.Pull(each.image))


def _start_exporter(request: protocol.Monitor) -> None:
    ledger.write(PART, far_end.EXPORTER_PORT, str(request.port))
    near_end.keep(PART, request.peers)
    services = [dataclasses.replace(each, files={}) for each in request.services]
    ledger.write(PART, APPLIED, protocol.encode(dataclasses.replace(request, services=services)))
    systemd.stop(UNIT_NAME)
    systemd.start_service(PART, UNIT_NAME, UNIT)
    if not system.wait(lambda: local_http.answers(request.port, "/metrics"), 30):
        log = system.attempt("journalctl", "-u", UNIT_NAME, "-n", "10", "-o", "cat")
        raise system.failed("The exporter did not start", log.stdout)
    for name in request.peers:
        near_end.require(name)
        near_end.require_port(name, request.port, "/metrics")


def _run(service: protocol.Service) -> None:
    name, folder = f"trtllm-{service.program}", FOLDER / service.program
    stamp, changed = protocol.digest(service), False
    ledger.own(PART, *_disposable(service.program))
    _forget_files(folder, keep=service.files)
    for file, text in service.files.items():
        changed |= ledger.write(PART, folder / "config" / file, text)
    running = docker.containers().get(name) == "running"
    if changed or not running or system.read(folder / "stamp") != stamp:
        system.remove(folder / "stamp")
        _stop(name)
        ledger.note(PART, "container", name)
        _start(name, folder, service)
        system.write(folder / "stamp", stamp)


def _start(name: str, folder: Path, service: protocol.Service) -> None:
    program, memory = service.program, service.memory_mib
    (folder / "data").mkdir(exist_ok=True)
    os.chown(folder / "data", NOBODY, NOBODY)
    options = [
        "--detach",
        "--restart=always",
        "--network=host",
        f"--user={NOBODY}:{NOBODY}",
        "--cap-drop=ALL",
        "--read-only",
        "--log-driver=local",
        # A Spark's memory is also its GPU's. If that runs out, the kernel is to end these first.
        "--oom-score-adj=1000",
        f"--memory={memory}m",
        f"--memory-swap={memory}m",
        f"--env=GOMEMLIMIT={memory * 3 // 4}MiB",
        "--env=GOMAXPROCS=2",
        f"--volume={folder}/config:/etc/{program}:ro",
        f"--volume={folder}/data:/{program}",
    ]
    image = protocol.local_name(service.image)
    system.run(*docker.run_command(name, *options), image, *service.arguments)

    def is_ready() -> bool:
        return local_http.answers(service.port, "/-/ready")

    system.wait(lambda: is_ready() or docker.containers().get(name) != "running", 120)
    if not is_ready():
        log = system.attempt("docker", "logs", "--tail", "10", name)
        docker.remove(name)
        raise system.failed(
            f"{program} did not start from {service.image}", log.stdout + log.stderr
        )


def _stop(name: str) -> None:
    """Stops it gently, so that it can save its samples or its list of sent alerts."""
    if name in docker.containers():
        system.attempt("docker", "stop", name)
        docker.remove(name)


def _disposable(program: str) -> list[Path]:
    """All of a program's files but Prometheus's samples."""
    folder = FOLDER / program
    return [folder / "config", folder / "stamp"] if program == "prometheus" else [folder]


def _forget_files(folder: Path, keep: Collection[str] = ()) -> None:
    for file in folder.glob("config/*"):
        if file.name not in keep:
            system.remove(file)
            ledger.forget("file", file)


def _remove(program: str) -> None:
    name, folder = f"trtllm-{program}", FOLDER / program
    if (folder / "config").exists():
        _stop(name)
        ledger.forget("container", name)
        _forget_files(folder)
        for each in _disposable(program):
            system.remove(each)
