"""Which host key to trust: the given one, the pinned one, known_hosts, or the first seen."""

import contextlib
import dataclasses
from pathlib import Path

from ..node import protocol
from ..node.protocol.errors import Failure
from . import local_tools, openssh, ssh_config
from .agent import Credentials
from .complaints import ChangedKey
from .ssh_config import Hop, Login


def known(hop: Hop) -> list[str]:
    options = ssh_config.options(hop.target)
    default = hop.address if hop.port == 22 else f"[{hop.address}]:{hop.port}"
    name = options.get("hostkeyalias", [default])[0]
    files = " ".join(options["userknownhostsfile"] + options["globalknownhostsfile"]).split()
    keys = []
    for file in filter(Path.is_file, (Path(each).expanduser() for each in files)):
        found = local_tools.run("ssh-keygen", "-F", name, "-f", file)
        keys += [
            " ".join(line.split()[1:3]) for line in found.stdout.splitlines() if line[0] not in "#@"
        ]
    return keys


def superseded(hop: Hop) -> bool:
    """Whether known_hosts now has a different key of the same type as the pinned one."""
    rivals = [key for key in known(hop) if key.split()[0] == hop.host_key.split()[0]]
    return bool(rivals) and hop.host_key not in rivals


def pin(
    login: Login, credentials: Credentials, *, before: Login | None, given: str, rented: bool
) -> Login:
    """Logs in, and returns the login with its host key.

    For a rented host known_hosts is ignored, because vendors reuse addresses.
    """
    trusted = [given] if given else [] if rented else sorted(known(login.host), key=_preference)
    if before and before.host.place == login.host.place and not given:
        trusted.insert(0 if before.host.host_key in trusted else len(trusted), before.host.host_key)
    *others, last = dict.fromkeys(trusted or [""])
    for key in others:
        with contextlib.suppress(ChangedKey):
            return _identify(_with_key(login, key), credentials)
    return _identify(_with_key(login, last), credentials)


def _preference(key: str) -> int:
    return {"ssh-ed25519": 0, "ssh-rsa": 2}.get(key.split()[0], 1)


def _with_key(login: Login, key: str) -> Login:
    return dataclasses.replace(login, host=dataclasses.replace(login.host, host_key=key))


def _identify(login: Login, credentials: Credentials) -> Login:
    with openssh.Session(login, credentials).share() as session:
        key = session.host_key()
        found = session.run(
            "python3", "-c", "import os, sys; print(os.uname()[1], sys.version_info >= (3, 10))"
        )
        session.linger()
    hostname, _, recent = found.stdout.strip().rpartition("\n")[2].partition(" ")
    if recent != "True":
        raise Failure(f"{login.name} needs python3, version 3.10 or newer. {found.stderr.strip()}")
    # The key alone cannot identify a machine: some Sparks left the factory with equal keys.
    return dataclasses.replace(_with_key(login, key), machine=protocol.digest(key, hostname))
