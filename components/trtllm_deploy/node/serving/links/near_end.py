"""The unit that keeps links open.

An ssh that may carry streams is never killed. When it gets no more answers to its reports,
the far end hangs up, and ssh ends with its last stream. That holds for a restart of the unit too.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from ... import protocol
from ...host import ledger, link_key, local_http, system, systemd
from ...protocol import paths
from ...protocol.errors import Failure
from . import reports
from .far_end import Line
from .reports import Heard

NAME = "trtllm-link"
UNIT = systemd.service_text(
    "SSH links of trtllm-deploy to the other hosts",
    "keep-links",
    "KillMode=process",
    "LimitNOFILE=20000",
    "OOMScoreAdjust=-500",
)
WANTED = paths.STATE / "linked"  # for each part of the ledger, the hosts that it needs
VERSION = reports.FOLDER / "version"  # of `node`, in the running unit
LOGIN_SECONDS = 20
DENIED_SECONDS = 10  # sshd shuts an address out if its logins fail more often than every 5 s
PIDFD_GETFD = 438  # the system call's number on x86-64 and arm64


def keep(part: str, hosts: list[str]) -> None:
    """Keeps the links to these hosts open for one part of the ledger, such as the gateway."""
    ledger.write(part, WANTED / part, protocol.encode(sorted(set(hosts))))
    if hosts:
        ledger.own(link_key.PART, reports.FOLDER)
        systemd.start_service(link_key.PART, NAME, UNIT)
        if system.read(VERSION) not in ("", paths.NODE.resolve().name):
            systemd.restart(NAME)


def link_await(request: dict[str, str]) -> None:
    require(request["host"])


def require(host: str) -> None:
    """Waits until the host reports."""
    if not system.wait(lambda: reports.heard(host).is_fresh, LOGIN_SECONDS):
        to = link_key.login(host)
        where = f" at {to.address}, port {to.port}" if to else ""
        raise Failure(
            f"This host cannot log in to {host}{where}: "
            f"{reports.heard(host).problem or 'there is no answer'}\n"
            f"Give {host} an `ssh` address that this host can reach too."
        )


def require_port(host: str, port: int, path: str) -> None:
    """Waits until a server on the host answers over the link."""
    if not system.wait(lambda: local_http.answers(protocol.link_socket(host, port), path), 20):
        raise Failure(
            f"This host cannot reach port {port} of {host} through SSH. "
            f"{reports.heard(host).problem}\nDo not turn AllowTcpForwarding off in its sshd."
        )


def keep_links() -> None:
    """The unit's main process."""
    system.write(VERSION, paths.NODE.resolve().name)
    protocol.LINK_SOCKETS.mkdir(parents=True, exist_ok=True)
    links: dict[protocol.Connect, Link] = {}
    while True:
        hosts = {host for file in WANTED.glob("*") for host in system.load(list[str], file) or ()}
        logins = set(filter(None, map(link_key.login, hosts)))
        for login in links.keys() - logins:
            links.pop(login).close()
        links |= {login: Link(login.host) for login in logins - links.keys()}
        time.sleep(0.5)


class Link:
    """Keeps an ssh to one host. When that host's ports change, a new ssh takes over."""

    def __init__(self, host: str) -> None:
        self._host, self._heard = host, reports.heard(host)
        self._ports: list[int] = []
        self._reporting = 0  # the number of the latest ssh that has reported
        self._closed = False
        threading.Thread(target=self._keep, daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _keep(self) -> None:
        for number in itertools.count(1):
            try:
                self._run(number, self._ports)
            except (Failure, OSError) as error:
                self._complain(str(error))
                time.sleep(1)
            if self._closed:
                return

    def _run(self, number: int, ports: list[int]) -> None:
        """Starts an ssh, and returns when it is time for the next."""
        forwards = [f"-L{protocol.link_socket(self._host, p)}:127.0.0.1:{p}" for p in ports]
        # With a terminal, both ends set TCP_NODELAY. Without it, a token could wait for 40 ms.
        command = [*link_key.ssh(self._host, "-tt", *forwards), "replicas"]
        ssh = system.start(command, subprocess.PIPE, subprocess.PIPE)
        follower = threading.Thread(target=self._follow, args=[ssh, number, ports], daemon=True)
        follower.start()
        system.wait(lambda: self._reporting == number or not follower.is_alive(), LOGIN_SECONDS)
        if self._reporting != number:
            ssh.kill()  # it has no streams, and must not take the sockets from the next one
            time.sleep(DENIED_SECONDS if "denied" in self._heard.problem else 1)
        sent, answered = "", 0.0
        while ports == self._ports and self._heard.is_fresh and follower.is_alive():
            if self._closed:
                return
            wishes = system.read(reports.wishes_for(self._host))
            if wishes != sent or time.monotonic() > answered + 1:
                sent, answered = wishes, time.monotonic()
                assert ssh.stdin
                with contextlib.suppress(OSError, ValueError):  # it has just ended
                    os.write(ssh.stdin.fileno(), f"{wishes}\n".encode())
            follower.join(0.05 if wishes.strip("[]") else 0.2)

    def _follow(self, ssh: "subprocess.Popen[bytes]", number: int, ports: list[int]) -> None:
        assert ssh.stdout
        for raw in ssh.stdout:
            if self._closed or number < self._reporting or raw[:1] in b"[\r\n":
                continue  # the terminal echoes our answers
            try:
                line = protocol.decode(Line, json.loads(raw))
            except protocol.MALFORMED:  # ssh's own messages come here too
                self._complain(raw.decode(errors="replace").strip())
                continue
            if number > self._reporting:  # ssh listens by the time of its first report
                _lengthen_backlog(ssh.pid)
            if ports or not line.ports:  # else this ssh only found out which ports there are
                serving = {slot: p for slot, p in line.report.serving.items() if p in ports}
                report = dataclasses.replace(line.report, serving=serving)
                self._publish(Heard(self._host, report, time.monotonic()))
            self._ports, self._reporting = line.ports, number
        ssh.communicate()
        if number == self._reporting and not self._closed:
            self._publish(dataclasses.replace(self._heard, at=0))

    def _complain(self, problem: str) -> None:
        if problem != self._heard.problem:
            print(f"{self._host}: {problem}", flush=True)
            self._publish(dataclasses.replace(self._heard, problem=problem))

    def _publish(self, heard: Heard) -> None:
        self._heard = heard
        system.save(reports.file(self._host), heard)


def _lengthen_backlog(pid: int) -> None:
    """Lets a burst of connections wait for ssh. It queues only 128, and has no option for more.

    A Unix socket refuses the rest at once. So this duplicates ssh's listening socket, and calls
    `listen` on it again with a longer backlog.
    """
    syscall = ctypes.CDLL(None).syscall
    with contextlib.suppress(OSError), os.fdopen(os.pidfd_open(pid), "rb") as process:
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError, ValueError):  # ssh has just closed this one
                if str(entry.readlink()).startswith("socket:"):
                    copy = syscall(PIDFD_GETFD, process.fileno(), int(entry.name), 0)
                    with socket.socket(fileno=copy) as borrowed:
                        if borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                            borrowed.listen(4096)
