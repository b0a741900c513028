"""Gives OpenSSH a stack's own private key or passphrase. Neither is written to a file."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..node.protocol.errors import Failure
from . import local_tools

# It answers only the first prompt for a key's passphrase, so no server is ever sent the answer.
ASKPASS = """\
#!/bin/sh
case "$1" in "Enter passphrase"*) printf "%s\\n" "$PASSPHRASE" ;; *) exit 1 ;; esac
"""


@dataclass(frozen=True)
class Credentials:
    """Both are optional: without them, the user's own key files and agent are used."""

    private_key: str = field(default="", repr=False)
    passphrase: str = field(default="", repr=False)


@dataclass(frozen=True)
class Offer:
    """What `ssh` needs in order to use the credentials."""

    options: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict, repr=False)


@contextlib.contextmanager
def offer(credentials: Credentials, folder: Path) -> Iterator[Offer]:
    if credentials.private_key:
        with _holding(credentials, folder) as agent:
            yield Offer({"IdentityAgent": agent, "IdentitiesOnly": "no"})
    elif credentials.passphrase:
        may_ask = {"BatchMode": "no", "PreferredAuthentications": "gssapi-with-mic,publickey"}
        yield Offer(may_ask, _answering(credentials.passphrase, folder))
    else:
        yield Offer()


def _answering(passphrase: str, folder: Path) -> dict[str, str]:
    askpass = folder / "askpass"
    askpass.write_text(ASKPASS)
    askpass.chmod(0o700)
    return {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force", "PASSPHRASE": passphrase}


@contextlib.contextmanager
def _holding(credentials: Credentials, folder: Path) -> Iterator[str]:
    """Runs an ssh-agent that has the key. It ends with its child, whose stdin is our pipe."""
    path = str(folder / "agent")
    with subprocess.Popen(
        ["ssh-agent", "-a", path, "sh", "-c", "echo; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout
        process.stdout.readline()
        added = local_tools.run(
            "ssh-add",
            "-",
            stdin=f"{credentials.private_key.strip()}\n",
            env={"SSH_AUTH_SOCK": path} | _answering(credentials.passphrase, folder),
        )
        if added.returncode:
            raise Failure(
                "sshPrivateKey cannot be read. Give the whole file (`pulumi config set "
                "--secret sshPrivateKey < KEY`) and, if it is encrypted, its sshKeyPassphrase."
            )
        yield path
