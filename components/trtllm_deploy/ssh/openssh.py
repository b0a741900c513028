"""Runs the system's ssh with the login that pulumi-command gets, so both work or both fail."""

import contextlib
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ..node.protocol.errors import Absent, Failure
from . import local_tools, ssh_config
from .agent import Agent, Credentials
from .ssh_config import Hop, Login

OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": "8",  # also ends the wait for an sshd that accepts and sends nothing
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "2",
    "StrictHostKeyChecking": "yes",
    "GlobalKnownHostsFile": "/dev/null",
    "UpdateHostKeys": "no",
    "ExitOnForwardFailure": "yes",
    "LogLevel": "error",
}
# OpenSSH 9.0 to 9.8 prefer a post-quantum key exchange that takes most of a login's CPU time. It
# protects against later decryption, which a connection that carries no secret does not need.
NO_SECRETS = {"KexAlgorithms": "^curve25519-sha256"}
SSH_FAILED = 255
TUNNEL_SECONDS = 150  # longer than the agent waits for a hardware key to be touched


class Session(contextlib.ExitStack):
    """All that is needed to log in to one host. Each call is a connection of its own."""

    def __init__(
        self, login: Login, credentials: Credentials, folder: Path | None = None, **options: str
    ) -> None:
        super().__init__()
        self.login, self._options = login, OPTIONS | options
        with contextlib.ExitStack() as undo:
            undo.push(self)
            # Not TMPDIR: on macOS it is too long for a socket's path.
            self.folder = folder or Path(
                self.enter_context(tempfile.TemporaryDirectory(prefix="trtllm-deploy-", dir="/tmp"))
            )
            self._agents = {
                role: self.enter_context(Agent(self.folder / role, hop.target, credentials))
                for role, hop in self._hops().items()
            }
            undo.pop_all()

    def _hops(self) -> dict[str, Hop]:
        return {"host": self.login.host} | ({"jump": self.login.jump} if self.login.jump else {})

    def command(self, *arguments: str, role: str = "host", **options: str) -> list[str]:
        """An ssh command line, to which the remote command may be added."""
        hop, known_hosts = self._hops()[role], self.folder / f"{role}.pin"
        if not known_hosts.exists() or known_hosts.read_text() != f"{role} {hop.host_key}\n":
            known_hosts.write_text(f"{role} {hop.host_key}\n")
        own = {
            "HostKeyAlias": role,
            "UserKnownHostsFile": str(known_hosts),
            "IdentityAgent": str(self.folder / role),
            "IdentityFile": "none",
        }
        if role == "host" and self.login.jump:
            through = self.command("-W", f"[{hop.address}]:{hop.port}", role="jump")
            own["ProxyCommand"] = shlex.join(through).replace("%", "%%")
        flags = [f"-o{key}={value}" for key, value in (self._options | own | options).items()]
        destination = ("-l", hop.user, "-p", str(hop.port), "--", hop.address)
        return ["ssh", "-F", "none", *flags, *arguments, *destination]

    def run(
        self, *argv: str, stdin: str = "", seconds: float = 30
    ) -> "subprocess.CompletedProcess[str]":
        """Raises if ssh itself fails. The remote command's exit status is returned."""
        late = f"{self.login.name} did not finish within {seconds:.0f} s. It may be frozen."
        command = [*self.command(), shlex.join(argv)]
        done = local_tools.run(*command, stdin=stdin, seconds=seconds, late=late)
        if done.returncode == SSH_FAILED:
            raise self.explain(done.stderr)
        return done

    @contextlib.contextmanager
    def tunnel(self, port: int, local_port: int = 0) -> Iterator[int]:
        """Forwards a port on the host's loopback, and yields the local one."""
        try:
            with socket.create_server(("127.0.0.1", local_port)) as free:
                local_port = free.getsockname()[1]
        except OSError as error:
            raise Failure(
                f"Local port {local_port} cannot be used ({error.strerror}). Choose another."
            ) from None
        command = self.command("-N", "-L", f"127.0.0.1:{local_port}:127.0.0.1:{port}")
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            self.forwarder, deadline = process, time.monotonic() + TUNNEL_SECONDS
            try:
                while not _listens(local_port):
                    if process.poll() is not None:
                        raise self.explain(process.communicate()[1])
                    if time.monotonic() > deadline:
                        raise self.explain(f"no tunnel after {TUNNEL_SECONDS} s")
                    time.sleep(0.01)
                yield local_port
            finally:
                process.terminate()

    def wait(self) -> Failure:
        """Waits until the connection under a tunnel is lost, and returns why."""
        return self.explain(self.forwarder.communicate()[1])

    def explain(self, stderr: str) -> Failure:
        """Turns ssh's error output into a message with the cause and the remedy."""
        login = self.login
        jump = login.jump
        at_jump = jump and any(
            each in stderr for each in (f"{jump.user}@{jump.address}: ", "key for jump ")
        )
        role, hop = ("jump", jump) if jump and at_jump else ("host", login.host)
        who, typed = f"{hop.user}@{hop.address}", shlex.join(ssh_config.arguments(hop.target))
        if "Host key verification failed" in stderr:
            return changed_key(login.name, hop)
        if "Too many authentication failures" in stderr:
            return Failure(
                f"{login.name}: {who} hung up after too many of your agent's keys. Name the right "
                "one with IdentityFile in ~/.ssh/config."
            )
        if "Permission denied" not in stderr:
            said = stderr.strip().splitlines() or ["the connection closed"]
            return Absent(
                f"{login.name} cannot be reached at {hop.address}, port {hop.port}: "
                f"{said[0].removeprefix('ssh: ').rstrip('.')}. Check that it is on, and that `ssh "
                f"{typed}` works."
            )
        remedies = [f"Add yours with `ssh-copy-id {typed}`."]
        if locked := self._agents[role].locked:
            remedies.insert(
                0,
                f"{locked[0]} could not be opened: run `ssh-add {locked[0]}`, or set the secret "
                "sshKeyPassphrase.",
            )
        if hop.user == "ubuntu":
            remedies.append("On Massed Compute the login is `Ubuntu`, with a capital U.")
        return Failure(f"{login.name}: {who} accepts none of your SSH keys. {' '.join(remedies)}")


def changed_key(name: str, hop: Hop) -> Failure:
    entry = shlex.quote(hop.address if hop.port == 22 else f"[{hop.address}]:{hop.port}")
    return Failure(
        f"{name}: the host key of {hop.address} has changed, so nothing was sent to it. If the "
        f"machine was reinstalled or the address was reused, run `ssh-keygen -R {entry}`, accept "
        f"the new key with `ssh {shlex.join(ssh_config.arguments(hop.target))}`, and run `pulumi "
        "up` again."
    )


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
