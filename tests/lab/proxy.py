"""The gateway's real HAProxy on this machine's loopback."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trtllm_deploy.node.protocol.gateway import Gateway, Grant
from trtllm_deploy.node.protocol.gateway_api import ADAPTER_PID
from trtllm_deploy.node.serving.gateway import config, haproxy, health, tls
from trtllm_deploy.providers import adapter_archive

from . import debian
from .system import PATH, cached, wait_until, write


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def grant(label: str, key: str, **limits: Any) -> Grant:
    return Grant(label, hashlib.sha256(key.encode()).hexdigest(), **limits)


def _unpack_adapter(folder: Path) -> None:
    zipfile.ZipFile(io.BytesIO(adapter_archive.archive())).extractall(folder)


class Proxy:
    """Runs a gateway as `node` would, but with no container, and with a health unit to script."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        self.down: set[str] = set()  # the ids of the replicas that take no requests
        self.on_request: Callable[[dict[str, Any]], object] = lambda _: {}  # for a sleeping model
        self.check_seconds = 0.0
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._health = health.answering(folder / "health.sock", self._answer)

    def _answer(self, line: str) -> str:
        if line.startswith("{"):
            return json.dumps(self.on_request(json.loads(line)))
        time.sleep(self.check_seconds)
        return "down" if line in self.down else "up"

    def apply(self, gateway: Gateway, keys: Sequence[Grant] = ()) -> None:
        if gateway.tls_names:
            tls.issue(gateway.tls_names, self.folder, self.folder / "ca")
        for name, text in config.files(gateway, keys).items():
            write(self.folder / name, text)
        if gateway.agents and "adapter" not in self.processes:
            self.start_adapter()
        if haproxy.READER.stem not in self.processes:
            self.run(haproxy.READER)
        self.run(haproxy.MAIN)

    def run(self, instance: haproxy.Instance) -> None:
        """Starts it, or reloads it."""
        instance = dataclasses.replace(instance, folder=self.folder)
        if instance.stem in self.processes:
            return instance.reload()
        root = debian.unpacked("haproxy", "busybox")
        (loader,) = root.glob("usr/lib/*-gnu/ld-linux*")
        run = f"{loader} --argv0 haproxy --library-path {loader.parent} {root}/usr/sbin/haproxy"
        write(self.folder / "bin/haproxy", f'#!/bin/sh\nexec {run} "$@"\n', 0o755)
        return self._start(instance.stem, ["haproxy", *instance.arguments], instance.is_up)

    def start_adapter(self, name: str = "adapter") -> None:
        """From the archive that a host gets, and with nothing else to import."""
        code = cached("adapter", [adapter_archive.version()], _unpack_adapter)

        def has_the_socket() -> bool:
            noted = self.folder / ADAPTER_PID
            return noted.exists() and noted.read_text() == str(self.processes[name].pid)

        self._start(name, [sys.executable, "-IS", str(code)], has_the_socket)

    def _start(self, name: str, command: list[str], is_up: Callable[[], bool]) -> None:
        with (self.folder / "log").open("ab") as log:
            self.processes[name] = process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={"PATH": f"{self.folder}/bin:{PATH}", "ANY_ADDRESS": "127.0.0.1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(lambda: is_up() or process.poll(), name)
        assert process.poll() is None, self.log

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def requests(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]

    def close(self) -> None:
        for process in self.processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._health.shutdown()
        self._health.server_close()
