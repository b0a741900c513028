"""Runs steps on one host, through lost connections, until the host has been silent for too long."""

import contextlib
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO

from ..node import protocol
from ..node.protocol.errors import PROGRESS, Absent, Failure
from . import openssh, remote_node

# With the minute after which ssh gives up on a silent host, these add up to under two minutes.
PATIENCE_SECONDS = 25
RELOGIN_SECONDS = 20
ATTEMPTS = 4
TRUST_SECONDS = 10  # the claim is not checked again this soon


class Runner:
    """Running a verb twice is safe, and a job that is still running is followed again.

    A step has no deadline of its own. It may take any time while its host's sshd answers.
    """

    def __init__(
        self, session: openssh.Session, claim: protocol.Claim, show: Callable[[str, str], None]
    ) -> None:
        """`show` gets a job's name and its latest progress line."""
        self.session, self._claim, self._show = session, claim, show
        self._lock = threading.Lock()
        self._answered: float | None = None  # when the claim was last checked
        self._lost: Failure | None = None
        self._left: Failure | None = None
        self._followers: set[subprocess.Popen[bytes]] = set()
        self._tethered: list[subprocess.Popen[bytes]] = []

    def log_in_meanwhile(self) -> None:
        """Starts the login, so that the first step need not wait for all of it."""

        def reach() -> None:
            with contextlib.suppress(Failure):  # the step gets it again
                self._reach(again=False)

        threading.Thread(target=reach, daemon=True).start()

    def run(self, command: str, stdin: bytes) -> "subprocess.CompletedProcess[bytes]":
        """Raises Absent if the host is lost, and Failure if it is no longer this stack's."""
        is_job = " --job " in command
        for attempt in range(ATTEMPTS):
            if is_job and self._left:
                raise self._left
            self._reach(again=attempt > 0)
            done = self._attempt(command, stdin, is_job=is_job)
            if 0 <= done.returncode < openssh.SSH_FAILED:
                return done
        raise self.session.explain(done.stderr.decode(errors="replace"))

    def tether(self, verb: str, *arguments: str) -> None:
        """Starts a program of `node`'s whose stdin closes when this process ends."""
        command, quiet = shlex.join(remote_node.command(verb, *arguments)), subprocess.DEVNULL
        self._tethered.append(self.session.start(command, stdout=quiet, stderr=quiet))

    def leave_jobs(self, why: Failure) -> None:
        """Stops following jobs, which go on running on the host. Their steps fail with `why`."""
        self._left = why
        for process in list(self._followers):
            process.terminate()

    def _reach(self, *, again: bool) -> None:
        """One step finds out for all. Once it has failed, the others fail at once."""
        with self._lock:
            if self._lost:
                raise self._lost
            if again or not self._answered or time.monotonic() > self._answered + TRUST_SECONDS:
                try:
                    self._check_claim()
                except Failure as error:
                    self._lost = error
                    raise
                self._answered = time.monotonic()

    def _check_claim(self) -> None:
        """Waits for a host that has answered before, as it may be restarting its network."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                self.session.open(RELOGIN_SECONDS if self._answered else openssh.LOGIN_SECONDS)
                return remote_node.require_claim(self.session, self._claim)
            except Absent:
                if not self._answered or time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def _attempt(
        self, command: str, stdin: bytes, *, is_job: bool
    ) -> "subprocess.CompletedProcess[bytes]":
        errors: list[bytes] = []
        with tempfile.TemporaryFile() as stdout:
            process = self.session.start(command, stdout=stdout, stderr=subprocess.PIPE)
            assert process.stdin
            if is_job:
                self._followers.add(process)
            reader = threading.Thread(target=self._sift, args=[process.stderr, errors], daemon=True)
            reader.start()
            with contextlib.suppress(BrokenPipeError), process.stdin:  # its status says why
                process.stdin.write(stdin)
            status = process.wait()
            self._followers.discard(process)
            reader.join(2)  # after a `terminate`, the connection keeps the pipe open
            stdout.seek(0)
            return subprocess.CompletedProcess(command, status, stdout.read(), b"".join(errors))

    def _sift(self, stderr: IO[bytes], errors: list[bytes]) -> None:
        with stderr:
            for line in stderr:
                match line.decode(errors="replace").split(maxsplit=2):
                    case [mark, job, *text] if mark == PROGRESS:
                        self._show(job, "".join(text).strip())
                    case _:
                        errors.append(line)
