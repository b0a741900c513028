"""The gateway's real HAProxy on this machine's loopback."""

import contextlib
import dataclasses
import hashlib
import json
import os
import signal
import socket
import socketserver
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trtllm_deploy.node.protocol.gateway import Gateway, Grant
from trtllm_deploy.node.serving.gateway import config, haproxy, tls

from . import debian
from .system import PATH, wait_until, write


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def grant(label: str, key: str, **limits: Any) -> Grant:
    return Grant(label, hashlib.sha256(key.encode()).hexdigest(), **limits)


class Proxy:
    """Runs a gateway as `node` would, but with no container, and with a health unit to script."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        self.down: set[str] = set()  # the ids of the replicas that take no requests
        self.on_request: Callable[[dict[str, Any]], object] = lambda _: {}  # for a sleeping model
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._health = self._answer_checks()

    def _answer_checks(self) -> socketserver.BaseServer:
        def answer(line: str) -> str:
            if line.startswith("{"):
                return json.dumps(self.on_request(json.loads(line)))
            return "down" if line in self.down else "up"

        class Check(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                with contextlib.suppress(OSError):
                    self.wfile.write(f"{answer(self.rfile.readline().decode().strip())}\n".encode())

        server = socketserver.ThreadingUnixStreamServer(str(self.folder / "health.sock"), Check)
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server

    def apply(self, gateway: Gateway, keys: Sequence[Grant] = ()) -> None:
        if gateway.tls_names:
            tls.issue(gateway.tls_names, self.folder, self.folder / "ca")
        for name, text in config.files(gateway, keys).items():
            write(self.folder / name, text)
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
        with (self.folder / "log").open("ab") as log:
            self.processes[instance.stem] = process = subprocess.Popen(
                ["haproxy", *instance.arguments],
                cwd=self.folder,
                env={"PATH": f"{self.folder}/bin:{PATH}", "ANY_ADDRESS": "127.0.0.1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(lambda: instance.is_up() or process.poll(), "HAProxy")
        assert process.poll() is None, self.log
        return None

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def requests(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]

    def close(self) -> None:
        for process in self.processes.values():
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._health.shutdown()
        self._health.server_close()
