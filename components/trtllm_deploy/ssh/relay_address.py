"""Where a stack's Commands find the relay, and what they log in with."""

import os
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

from . import local_tools, scratch

LOOPBACK = "127.0.0.1"
PORTS = range(20000, 32768)  # below those that Linux and macOS give to outgoing connections


@dataclass(frozen=True)
class Address:
    """An input of every Command, so it is made once and kept, as a secret, in the stack's state.

    Attributes:
        agent: The socket of an SSH agent that has no keys. pulumi-command must be given one, or it
            would open SSH_AUTH_SOCK, and fail where that is stale.
    """

    port: int
    agent: str
    host_key: str
    private_host_key: str = field(repr=False)
    password: str = field(repr=False)

    @classmethod
    def new(cls) -> "Address":
        with scratch.private_folder() as folder:
            key = folder / "key"
            local_tools.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key)
            public, private = key.with_suffix(".pub").read_text().strip(), key.read_text()
        port = next(filter(_can_listen, (secrets.choice(PORTS) for _ in PORTS)))
        agent = scratch.ROOT / f"{scratch.PREFIX}{secrets.token_hex(8)}.agent"
        return cls(port, str(agent), public, private, secrets.token_urlsafe(32))

    def is_free(self) -> bool:
        is_anothers = os.path.lexists(self.agent) and Path(self.agent).lstat().st_uid != os.getuid()
        return _can_listen(self.port) and not is_anothers


def _can_listen(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True
