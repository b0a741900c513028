"""A link is how one host reaches another: an SSH login with a key that never leaves the first.

The gateway, monitoring and copies all use it. On the other host the key may connect to the ports
of the engines and the exporter, and run what `node gate link` allows.
"""

from pathlib import Path

from .. import protocol
from ..protocol import paths
from ..protocol.errors import Failure
from . import authorized_keys, ledger, ssh_keys, system

PART = "link"
FOLDER = protocol.LINK_SOCKETS.parent
KEY = FOLDER / "key"
_SETTINGS = {
    "IdentityFile": KEY,
    "GlobalKnownHostsFile": "none",
    "HostKeyAlias": "link",
    "StrictHostKeyChecking": "yes",
    "UpdateHostKeys": "no",
    "IdentitiesOnly": "yes",
    "BatchMode": "yes",
    "ConnectTimeout": 8,
    "ServerAliveInterval": 5,
    "ExitOnForwardFailure": "yes",
    "StreamLocalBindUnlink": "yes",
    "LogLevel": "ERROR",
}


def link_keygen(request: dict[str, str]) -> dict[str, str]:
    """Returns the public key."""
    ledger.hold(PART, request["owner"])
    ledger.own(PART, FOLDER)
    FOLDER.mkdir(0o700, parents=True, exist_ok=True)
    return {"key": ssh_keys.public(PART, KEY)}


def link_connect(request: protocol.Connect) -> None:
    """Stores how to log in to another host."""
    part = protocol.link_part(request.host)
    ledger.hold(part, request.owner)
    ledger.write(part, _file(request.host, "known"), f"link {request.host_key}\n")
    ledger.write(part, _file(request.host, "json"), protocol.encode(request))


def login(host: str) -> protocol.Connect | None:
    return system.load(protocol.Connect, _file(host, "json"))


def _file(host: str, suffix: str) -> Path:
    return FOLDER / f"{protocol.digest(host)}.{suffix}"


def ssh(host: str, *options: str) -> list[str]:
    """The ssh command, to which a remote command is added. It trusts only the pinned host key."""
    if not (to := login(host)):
        raise Failure(f"This host has no link to {host}. Run `pulumi up --refresh`.")
    settings = _SETTINGS | {"UserKnownHostsFile": _file(host, "known")}
    flags = [f"-o{key}={value}" for key, value in settings.items()]
    destination = ["-p", str(to.port), "-l", to.user, "--", to.address]
    return ["ssh", "-F", "none", *flags, *options, *destination]


def authorize(admit: protocol.Admit, ports: list[int]) -> None:
    """On the other host: lets the key in, and lets it connect to these ports of loopback."""
    options = ["restrict", "pty", f'command="{paths.NODE} gate link"']
    if ports:
        # `port-forwarding` also allows listening, and the only way to forbid that is to name a
        # port that the user cannot bind.
        options += ["port-forwarding", 'permitlisten="127.0.0.1:1"']
        options += [f'permitopen="127.0.0.1:{port}"' for port in ports]
    mark = f"trtllm-link-{protocol.digest(admit.owner)}"
    line = f"{','.join(options)} {admit.key} {mark}\n"
    ledger.note(protocol.link_login_part(admit.owner), "tunnel-login", mark, line)
    authorized_keys.replace(mark, [line])
