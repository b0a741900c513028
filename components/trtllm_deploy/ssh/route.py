"""The `ssh` command line for a host: the user's own ssh_config, with our pin and our deadlines."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..settings.target import parse_target
from . import ssh_config
from .ssh_config import Hop, Login

CONNECT_SECONDS = 8  # also ends the wait for an sshd that accepts and sends nothing
PROXIED_SECONDS = 20  # a proxy has to connect and log in first
# A host may be silent for a minute. OpenSSH gives a login that awaits approval just as long.
KEEPALIVE = {"ServerAliveInterval": "5", "ServerAliveCountMax": "12"}
# What a user may have set for their shell sessions, and would break or endanger ours.
PLAIN = {
    "BatchMode": "yes",
    "ControlMaster": "no",
    "ControlPersist": "no",
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "RequestTTY": "no",
    "UpdateHostKeys": "no",
    "VisualHostKey": "no",
}
PLAIN_SINCE_8_7 = {"sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}
PINNED = {
    "GlobalKnownHostsFile": "/dev/null",
    "CheckHostIP": "no",
    "NoHostAuthenticationForLocalhost": "no",
    "VerifyHostKeyDNS": "no",
}


def to(login: Login, pin: Path, everywhere: Mapping[str, str]) -> list[str]:
    """What follows `ssh` and the caller's own options, which win over these.

    Only the key in the file `pin` is trusted. Without a host key, the first one seen goes there.
    `everywhere` has options for the jump hosts too, which `ssh -J` would not pass on.
    """
    own = PINNED | {
        "UserKnownHostsFile": str(pin),
        "StrictHostKeyChecking": "yes" if login.host.host_key else "accept-new",
    }
    hops = [*login.jumps, login.host]
    return _through(hops, ssh_config.options(login.host.target), own, everywhere, pin.parent)


def flags(options: Mapping[str, str]) -> list[str]:
    return [f"-o{key}={value}" for key, value in options.items()]


def _through(
    hops: Sequence[Hop],
    found: dict[str, list[str]],
    own: Mapping[str, str],
    everywhere: Mapping[str, str],
    folder: Path,
) -> list[str]:
    *earlier, hop = hops
    options = PLAIN | {key: value for key, value in PLAIN_SINCE_8_7.items() if key in found}
    options |= {"HostName": _literal(hop.address), **KEEPALIVE, **everywhere, **own}
    if found["connecttimeout"] == ["none"]:
        is_proxied = earlier or ssh_config.is_proxied(found)
        options["ConnectTimeout"] = str(PROXIED_SECONDS if is_proxied else CONNECT_SECONDS)
    if earlier:
        theirs = ssh_config.options(earlier[-1].target)
        jump = _through(earlier, theirs, _for_a_jump(theirs, folder), everywhere, folder)
        forward = f"[{hop.address}]:{hop.port}"
        options["ProxyCommand"] = _literal(shlex.join(["ssh", "-W", forward, *jump]))
    alias = parse_target(hop.target).host
    return [*flags(options), "-l", hop.user, "-p", str(hop.port), "--", alias]


def _for_a_jump(found: dict[str, list[str]], folder: Path) -> dict[str, str]:
    """Where ssh would ask about a jump host's new key, it is accepted for this session only.

    The host's own pinned key is what keeps a jump host from reading or changing anything.
    """
    if found["stricthostkeychecking"] != ["ask"]:
        return {"LogLevel": "info"}
    return {
        "LogLevel": "info",
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": f"{folder}/jumps {_literal(found['userknownhostsfile'][0])}",
    }


def _literal(text: str) -> str:
    return text.replace("%", "%%")
