"""Starts, reloads and replaces HAProxy's containers, and cuts no stream in doing so."""

import contextlib
import csv
import socket
from dataclasses import dataclass
from pathlib import Path

from ... import protocol
from ...host import docker, ledger, system
from . import FOLDER


@dataclass(frozen=True)
class Instance:
    """One HAProxy: a master process, and a worker for each configuration that is still in use."""

    container: str
    stem: str  # of its files' names
    flags: tuple[str, ...] = ()
    folder: Path = FOLDER

    @property
    def arguments(self) -> tuple[str, ...]:
        return "-W", "-db", *self.flags, "-S", f"unix@{self.stem}.master", "-f", f"{self.stem}.cfg"

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.stem}.{suffix}"

    def is_running(self) -> bool:
        return docker.containers().get(self.container) == "running"

    def is_up(self) -> bool:
        # A master that is still starting may take the question and never answer it.
        return "Uptime" in self._ask("@1 show info", seconds=1)

    def backends(self) -> dict[str, dict[str, str]]:
        """The statistics of each backend, by name."""
        rows = csv.DictReader(self._ask("@1 show stat -1 2 -1", seconds=5).splitlines())
        return {row["# pxname"]: row for row in rows if "# pxname" in row}

    def reload(self) -> None:
        """A new worker takes the listeners. The old one ends with its last stream."""
        said = self._ask("reload", seconds=60)
        if "Success=1" not in said:
            raise system.failed("HAProxy refused its new configuration", said)

    def _ask(self, command: str, seconds: float) -> str:
        """The master's answer, which is empty if there is none."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as master:
            master.settimeout(seconds)
            master.connect(str(self.file("master")))
            master.sendall(f"{command}\n".encode())
            master.shutdown(socket.SHUT_WR)
            with master.makefile(errors="replace") as answer:
                return answer.read()
        return ""


MAIN = Instance("trtllm-gateway", "haproxy")
# Without this flag, HAProxy would keep the reader's large buffers for reuse.
READER = Instance("trtllm-gateway-reader", "reader", ("-dMno-global",))
_OPTIONS = [
    "--detach",
    "--restart=always",
    "--network=host",
    "--user=0:0",  # for the links' sockets, and for ports below 1024
    "--cap-drop=ALL",
    "--cap-add=NET_BIND_SERVICE",
    "--read-only",
    "--log-driver=journald",
    f"--volume={FOLDER}:{FOLDER}",
    f"--volume={protocol.LINK_SOCKETS}:{protocol.LINK_SOCKETS}",
    f"--workdir={FOLDER}",
    "--entrypoint=haproxy",
]


def run(instance: Instance, image: str, contents: str) -> None:
    """`contents` is a hash of the files that it reads."""
    running, loaded = instance.is_running(), instance.file("loaded")
    started = protocol.digest(image, _OPTIONS)
    if not (
        running
        and system.read(instance.file("started")) == started
        and system.wait(instance.is_up, 5)
    ):
        system.remove(instance.file("started"))
        _replace(instance, image, running=running)
        system.write(instance.file("started"), started)
    elif system.read(loaded) != contents:
        system.remove(loaded)
        instance.reload()
    system.write(loaded, contents)


def _replace(instance: Instance, image: str, *, running: bool) -> None:
    """Starts the new container beside the old, with which it shares its port."""
    name, former = instance.container, f"{instance.container}-former"
    ledger.note("gateway", "container", name)
    if running:
        ledger.note("gateway", "leftover", former)
        docker.remove(former)
        system.run("docker", "rename", name, former)
    docker.remove(name)
    try:
        _start(instance, image)
    except Exception:
        docker.remove(name)
        system.attempt("docker", "rename", former, name)
        raise
    if ledger.read().find("leftover", former):
        _finish(former)


def _start(instance: Instance, image: str) -> None:
    name = instance.container
    system.remove(instance.file("master"))
    any_address = "::" if Path("/proc/net/if_inet6").exists() else "0.0.0.0"
    options = [*_OPTIONS, f"--log-opt=tag={name}", f"--env=ANY_ADDRESS={any_address}"]
    system.run(*docker.run_command(name, *options), protocol.local_name(image), *instance.arguments)
    system.wait(lambda: instance.is_up() or not instance.is_running(), 30)
    if not system.wait(instance.is_up, 1):
        log = system.attempt("docker", "logs", "--tail", "10", name)
        raise system.failed(f"HAProxy did not start from {image}", log.stdout + log.stderr)


def _finish(name: str) -> None:
    """Sends the stop signal. HAProxy then stops listening, and exits once it is idle."""
    ledger.note("gateway", "leftover", name)
    ledger.forget("container", name)
    if docker.containers().get(name) == "running":
        signal = system.run("docker", "inspect", "--format", "{{.Config.StopSignal}}", name)
        system.run("docker", "update", "--restart", "no", name)
        system.attempt("docker", "kill", "--signal", signal.strip() or "SIGTERM", name)
    if system.wait(lambda: docker.containers().get(name) != "running", 2):
        docker.remove(name)
        ledger.forget("leftover", name)
