"""Resolves an SSH destination with the user's own ssh_config. Nothing here connects."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..node.protocol.errors import Failure
from ..settings.target import parse_target
from . import local_tools

MAX_JUMPS = 8


@dataclass(frozen=True)
class Hop:
    target: str  # as typed
    address: str
    port: int
    user: str
    host_key: str = ""

    @property
    def place(self) -> tuple[str, int]:
        return self.address, self.port


@dataclass(frozen=True)
class Login:
    """How to reach a host. Teammates share it through state, so it has no local paths or keys."""

    name: str
    host: Hop
    jumps: list[Hop] = field(default_factory=list)  # from this machine outwards
    machine: str = ""  # a hash of its host key and hostname, which identifies it at any address


def arguments(target: str) -> list[str]:
    try:
        parts = parse_target(target)
    except ValueError as error:
        raise Failure(f"{target!r} is no SSH destination: {error}.") from None
    port = ["-p", str(parts.port)] if parts.port else []
    return [*port, f"{parts.user}@{parts.host}" if parts.user else parts.host]


def options(target: str) -> dict[str, list[str]]:
    done = local_tools.run("ssh", "-G", *arguments(target))
    if done.returncode:
        raise Failure(f"ssh cannot read its configuration: {done.stderr.strip()}")
    found: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        found.setdefault(key, []).append(value)
    return found


def identity_files(target: str) -> list[Path]:
    found = options(target)
    tokens = {"%d": "~", "%h": found["hostname"][0], "%r": found["user"][0]}
    files = []
    for name in found.get("identityfile", []):
        for token, value in tokens.items():
            name = name.replace(token, value)
        files.append(Path(name).expanduser())
    return [each for each in files if each.is_file()]


def resolve(name: str, target: str, before: Login | None = None) -> Login:
    """The login for `target`, with the host key of `before`.

    If this user's ssh_config lacks the alias, as a teammate's may, `before` is returned whole.
    """
    found = options(target)
    host = _hop(target, found)
    if not before:
        return Login(name, host, _jumps(found))
    is_unknown = host.address == parse_target(target).host.lower() and not is_proxied(found)
    if is_unknown and before.host.target == target and host.address != before.host.address:
        return before
    pinned = dataclasses.replace(host, host_key=before.host.host_key)
    return Login(name, pinned, _jumps(found), before.machine)


def is_proxied(found: dict[str, list[str]]) -> bool:
    return "proxyjump" in found or "proxycommand" in found


def _hop(target: str, found: dict[str, list[str]]) -> Hop:
    return Hop(target, found["hostname"][0], int(found["port"][0]), found["user"][0])


def _jumps(found: dict[str, list[str]]) -> list[Hop]:
    """As in OpenSSH, only the first of a list of jump hosts may have jump hosts of its own."""
    jumps: list[Hop] = []
    while "proxyjump" in found:
        listed = re.sub(r"\[([\d.]+)\]", r"\1", found["proxyjump"][0])  # ssh brackets IPv4 too
        for target in reversed(listed.split(",")):
            found = options(target)
            jumps.insert(0, _hop(target, found))
        if len(jumps) > MAX_JUMPS:
            raise Failure(
                f"ssh_config reaches {jumps[0].target} through itself, or through more than "
                f"{MAX_JUMPS} jump hosts. Give the outermost one `ProxyJump none`."
            )
    return jumps
