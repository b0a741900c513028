"""The gateway's unit: tells HAProxy which replicas take requests, and follows what changes."""

import contextlib
import os
import socketserver
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...host import system, systemd
from ...protocol import Upstream, paths
from ...protocol.errors import Failure
from .. import releases
from ..links import reports
from . import SOCKET, haproxy, state
from .sleepers import Sleepers

NAME = "trtllm-gateway-health"
VERSION = paths.GATEWAY_DATA / "version"  # of `node`, in the running unit
UNIT = systemd.service_text(
    "Health checks and tunnels of the trtllm-deploy gateway",
    "gateway-health",
    "LimitNOFILE=20000",
    "OOMScoreAdjust=-500",
)
FOLLOW_SECONDS = 1
RETRY_SECONDS = 30
RENEWAL_SECONDS = 86400


def start() -> None:
    """Starts the unit, or restarts it with this `node`. HAProxy gets answers throughout."""
    version = paths.NODE.resolve().name
    if system.read(VERSION) == version and systemd.is_active(NAME):
        systemd.start_service(state.PART, NAME, UNIT)
        return
    system.remove(VERSION)
    with answering(SOCKET, Checks(Sleepers()).answer) as stand_by:
        systemd.stop(NAME)
        systemd.start_service(state.PART, NAME, UNIT)
        started = system.wait(lambda: system.read(VERSION) == version, 30)
        stand_by.shutdown()
    if not started:
        log = system.attempt("journalctl", "-u", NAME, "-n", "10", "-o", "cat").stdout
        raise system.failed(f"The unit {NAME} did not start", log)


def answering(path: Path, answer: Callable[[str], str]) -> socketserver.BaseServer:
    """A server for HAProxy's questions. Each is one line, as is its answer."""

    class Question(socketserver.StreamRequestHandler):
        timeout = 1

        def handle(self) -> None:
            with contextlib.suppress(OSError):  # HAProxy hangs up on its checks when it reloads
                question = self.rfile.readline().decode().strip()
                self.wfile.write(f"{answer(question)}\n".encode())

    fresh = path.with_name(str(os.getpid()))
    fresh.parent.mkdir(0o700, parents=True, exist_ok=True)
    fresh.unlink(missing_ok=True)
    server = socketserver.UnixStreamServer(str(fresh), Question)
    server.socket.listen(1024)  # after a reload, all checks come at once
    fresh.replace(path)
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    return server


class Checks:
    """Answers HAProxy: a health check is an upstream's id, and a waiting request is JSON."""

    def __init__(self, sleepers: Sleepers) -> None:
        self._sleepers, self._up, self._expires = sleepers, set[str](), 0.0

    def answer(self, question: str) -> str:
        if question.startswith("{"):
            return self._sleepers.answer(question)
        if time.monotonic() > self._expires:
            with contextlib.suppress(Failure):
                self._up = up()
            self._expires = time.monotonic() + reports.PAUSE / 2
        return "up" if question in self._up - self._sleepers.closed else "down"


def up() -> set[str]:
    """The ids of the replicas that take requests, here and on the hosts that report."""
    own = [*releases.serving().items(), *releases.handing_over().items()]
    found = [Upstream("", slot, port) for slot, port in own]
    for heard in reports.everyone():
        if heard.is_fresh and heard.report:
            serving = [*heard.report.serving.items(), *heard.report.outgoing.items()]
            found += [Upstream(heard.host, slot, port, remote=True) for slot, port in serving]
    return {each.id for each in found}


def gateway_health() -> None:
    """The unit's main process."""
    sleepers = Sleepers()
    answering(SOCKET, Checks(sleepers).answer)
    threading.Thread(target=sleepers.keep, daemon=True).start()
    system.write(VERSION, paths.NODE.resolve().name)
    renewal = time.monotonic() + 60
    while True:
        time.sleep(FOLLOW_SECONDS)
        if renews := time.monotonic() > renewal:
            renewal += RENEWAL_SECONDS
        try:
            _follow(renews=renews)
        except (Failure, OSError) as error:
            print(f"The gateway was not changed: {error}", flush=True)
            time.sleep(RETRY_SECONDS)


def _follow(*, renews: bool) -> None:
    """Drops the routes of replicas that have left, and follows the port and the addresses."""
    with state.locked() as before:
        if before:
            wanted = state.wanted(before.planned, before)
            is_due = wanted != before or (renews and wanted.gateway.tls_names)
            # Docker starts them at boot, and replacing them meanwhile would race with that.
            if is_due and haproxy.MAIN.is_up() and haproxy.READER.is_up():
                state.apply(wanted, before)
