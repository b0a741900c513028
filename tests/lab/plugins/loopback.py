"""A real sshd on 127.0.0.1 that lets the current user in, for tests that need no lab host."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


@dataclass(frozen=True)
class Server:
    """`folder` holds the key pairs `user`, `host` (Ed25519) and `host-rsa`."""

    folder: Path
    port: int
    user: str

    def key(self, name: str) -> str:
        return (self.folder / name).read_text()


def make_key(path: Path, kind: str = "ed25519", passphrase: str = "") -> Path:
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return path


@contextlib.contextmanager
def sshd(folder: Path, *settings: str) -> Iterator[Server]:
    assert SSHD, "sshd is not installed"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lines = [
        f"ListenAddress 127.0.0.1:{port}",
        f"HostKey {make_key(folder / 'host')}",
        f"HostKey {make_key(folder / 'host-rsa', 'rsa')}",
        f"AuthorizedKeysFile {make_key(folder / 'user')}.pub",
        f"SetEnv HOME={folder}",  # Keeps the user's own shell start-up files out of it.
        "StrictModes no",
        "PasswordAuthentication no",
        "KbdInteractiveAuthentication no",
        "PidFile none",
        *settings,
    ]
    (folder / "sshd_config").write_text("\n".join(lines))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    command = [SSHD, "-D", "-f", str(folder / "sshd_config"), "-E", str(folder / "sshd.log")]
    with subprocess.Popen(command) as process:
        try:
            while not _listens(port):
                assert process.poll() is None, (folder / "sshd.log").read_text()
                time.sleep(0.02)
            yield Server(folder, port, getpass.getuser())
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
