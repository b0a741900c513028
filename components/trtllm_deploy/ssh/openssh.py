"""One connection to a host, made by the system's OpenSSH and shared by all that runs there."""

import contextlib
import os
import select
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..node import protocol
from ..node.protocol.errors import Absent, Failure
from . import agent, complaints, local_tools, route, scratch
from .agent import Credentials
from .ssh_config import Login

# OpenSSH 9.0 to 9.8 prefer a post-quantum key exchange that takes most of a login's CPU time. It
# protects against later decryption, which a connection that carries no secret does not need.
NO_SECRETS = {"KexAlgorithms": "^curve25519-sha256"}
SSH_FAILED = 255
LOGIN_SECONDS = 90  # time to touch a hardware key, or to approve the login in a browser
BANNER_SECONDS = 2  # a link in a banner is shown if the login takes longer
READY = "trtllm-deploy-is-logged-in"

_lingering: list[contextlib.ExitStack] = []


class Session(contextlib.AbstractContextManager["Session"]):
    """Logs in when first used, and again after the connection is lost. Threads may share it.

    An idle remote `cat` holds the connection open, so that it ends with this process.
    """

    def __init__(self, login: Login, credentials: Credentials, **options: str) -> None:
        self.login, self._options, self._lock = login, options, threading.Lock()
        self._holder: subprocess.Popen[bytes] | None = None
        self._is_shared = self._has_borrowed = False
        with contextlib.ExitStack() as opened:
            folder = opened.enter_context(scratch.private_folder())
            self._control, self._log, self._pin = (folder / each for each in ("ssh", "log", "pin"))
            self._log.touch()
            self._pin.write_text(f"* {login.host.host_key}\n" if login.host.host_key else "")
            self._offer = opened.enter_context(agent.offer(credentials, folder))
            self._route = route.to(login, self._pin, self._offer.options)
            opened.callback(self._let_go)
            self._opened = opened.pop_all()

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def share(self) -> "Session":
        """Uses the connection of another shared session of this user, and lends its own.

        Pulumi runs the program and the providers in two processes, which so log in only once.
        """
        host, self._is_shared = self.login.host, True
        route_id = protocol.digest(host.target, host.place, host.user)
        self._control = self._control.with_name(f"shared-{route_id}")
        return self

    def linger(self) -> None:
        """If this session made the connection, it stays open until the process ends."""
        if self._is_open() and not self._has_borrowed:
            _lingering.append(self._opened.pop_all())

    def host_key(self) -> str:
        """The key that the host has shown."""
        self.open()
        return " ".join(self._pin.read_text().split()[1:3])

    def open(self, seconds: float = LOGIN_SECONDS) -> None:
        with self._lock:
            if self._is_open():
                return
            self._let_go()
            self._control.unlink(missing_ok=True)
            self._has_borrowed = self._is_shared and self._borrow()
            command = self._ssh(ControlMaster="auto", LogLevel="info")  # info shows banners
            with self._log.open("wb") as log:
                self._holder = self._start(
                    [*command, f"echo {READY}; exec cat"], stderr=log, start_new_session=True
                )
            try:
                self._wait_for_login(seconds)
            except BaseException:
                self._holder.kill()
                self._let_go()
                raise

    def command(self, *arguments: str) -> list[str]:
        """An ssh command line, to which the remote command may be added."""
        self.open()
        return self._ssh(*arguments, LogLevel="error")

    def start(self, command: str, **streams: Any) -> "subprocess.Popen[bytes]":
        """Starts a remote shell command. Its stdin and stdout are pipes, unless given."""
        return self._start([*self.command(), command], **streams)

    def run(
        self, *argv: str, stdin: str = "", seconds: float = 30
    ) -> "subprocess.CompletedProcess[str]":
        """Raises if ssh itself fails. The remote command's exit status is returned."""
        late = f"{self.login.name} did not finish within {seconds:.0f} s. It may be frozen."
        command, env = [*self.command(), shlex.join(argv)], self._offer.env
        done = local_tools.run(*command, stdin=stdin, seconds=seconds, late=late, env=env)
        if done.returncode == SSH_FAILED:
            raise self.explain(done.stderr)
        return done

    @contextlib.contextmanager
    def tunnel(self, port: int, local_port: int = 0) -> Iterator[int]:
        """Forwards a port on the host's loopback, and yields the local one."""
        self.open()
        try:
            with socket.create_server(("127.0.0.1", local_port)) as free:
                local_port = free.getsockname()[1]
        except OSError as error:
            raise Failure(
                f"Local port {local_port} cannot be used ({error.strerror}). Choose another."
            ) from None
        forward = f"127.0.0.1:{local_port}:127.0.0.1:{port}"
        control = ["ssh", "-F", "none", "-S", str(self._control), "-L", forward, "-O"]
        if (done := local_tools.run(*control, "forward", "host")).returncode:
            raise self.explain(done.stderr)
        try:
            yield local_port
        finally:
            local_tools.run(*control, "cancel", "host")

    def wait(self) -> Failure:
        """Waits until the connection is lost, and returns why."""
        if self._holder:
            self._holder.wait()
        return self.explain("")

    def explain(self, stderr: str) -> Failure:
        """Why ssh failed. A command prints little when the connection under it breaks."""
        return complaints.explain(self.login, stderr.strip() or self._said())

    def _ssh(self, *arguments: str, **options: str) -> list[str]:
        own = route.flags(options | self._options)
        return ["ssh", "-S", str(self._control), *own, *arguments, *self._route]

    def _start(self, command: list[str], **given: Any) -> "subprocess.Popen[bytes]":
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | self._offer.env, **(pipes | given))

    def _is_open(self) -> bool:
        return self._holder is not None and self._holder.poll() is None

    def _said(self) -> str:
        return self._log.read_text(errors="replace")

    def _wait_for_login(self, seconds: float) -> None:
        assert self._holder and self._holder.stdout
        stdout, started, printed, shown = self._holder.stdout.fileno(), time.monotonic(), b"", ""
        while (waited := time.monotonic() - started) < seconds:
            if select.select([stdout], [], [], 0.25)[0]:
                if not (more := os.read(stdout, 4096)):
                    self._holder.wait()
                    break
                if READY.encode() in (printed := printed + more):  # a greeting may come first
                    return
            elif (
                waited > BANNER_SECONDS and (url := complaints.approval_url(self._said())) != shown
            ):
                shown = url
                print(f"{self.login.name}: to log in, open {url}", file=sys.stderr, flush=True)
        if shown and complaints.awaited_approval(self._said()):
            raise Failure(
                f"{self.login.name} did not finish the login, and asks you to open {shown} in a "
                "browser. Approve it there, and run this again."
            )
        if self._is_open():
            raise Absent(f"{self.login.name} did not finish the login within {seconds:.0f} s.")
        if self._holder.returncode != SSH_FAILED:
            said = (printed.decode(errors="replace") + self._said()).strip()[-200:]
            raise Failure(
                f"{self.login.name} answered {said!r}. Its login shell must run commands as given."
            )
        raise self.explain("")

    def _borrow(self) -> bool:
        """Links another session's socket into our folder, where nobody else can replace it."""
        key = self.login.host.host_key
        for found in scratch.ROOT.glob(f"{scratch.PREFIX}*/{self._control.name}") if key else ():
            with contextlib.suppress(OSError):  # that session has ended, or is another user's
                os.link(found, self._control)
                is_ours = self._control.is_socket() and self._control.lstat().st_uid == os.getuid()
                if is_ours and key in found.with_name(self._pin.name).read_text():
                    with socket.socket(socket.AF_UNIX) as probe:
                        probe.connect(str(self._control))
                    return True
            self._control.unlink(missing_ok=True)
        return False

    def _let_go(self) -> None:
        """A lent connection stays for as long as others use it."""
        if holder := self._holder:
            self._holder = None
            for pipe in filter(None, (holder.stdin, holder.stdout)):
                pipe.close()
            if self._has_borrowed or not self._is_shared:
                holder.terminate()
                holder.wait()
