"""Makes a host a member of a group: its addresses, and the keys that let the head in."""

from pathlib import Path

from .. import protocol
from ..host import authorized_keys, ledger, ssh_keys, system
from ..protocol import paths
from . import network

FORCED_COMMAND = f'command="{paths.NODE} gate '

# Open MPI runs this in place of ssh. It must have the same path in every container.
RSH_AGENT = f"""\
#!/bin/sh
host=$1
shift
exec ssh -F {paths.MPI_LOGIN}/config "$host" exec "$TRTLLM_DEPLOY_CONTAINER" "$@"
"""


def keygen() -> protocol.Keys:
    folders = (paths.MPI_LOGIN, paths.HOST_LOGIN)
    return protocol.Keys(*(ssh_keys.public("group", each / "key") for each in folders))


def join(request: protocol.Join) -> None:
    ledger.hold("group", request.owner)
    ledger.write("group", paths.RSH_AGENT, RSH_AGENT, 0o755)
    lines = []
    if request.keys:
        sources = ",".join(request.head_addresses)
        lines = [
            f'restrict,from="{sources}",{FORCED_COMMAND}{use}" {key} trtllm-deploy\n'
            for use, key in (("mpi", request.keys.mpi), ("host", request.keys.host))
        ]
        _remove_own_keys()
    authorize(lines)
    network.configure(request.addresses, request.adopted)


def _remove_own_keys() -> None:
    """A peer that used to be the head must not keep the keys to the others."""
    for entry in ledger.read().entries:
        path = Path(entry.name)
        if path.parent in (paths.MPI_LOGIN, paths.HOST_LOGIN) and path != paths.RSH_AGENT:
            system.remove(path)
            ledger.forget("file", path)


def authorize(lines: list[str]) -> None:
    """Replaces the group's lines in authorized_keys."""
    if lines:
        ledger.note("group", "authorized", authorized_keys.path(), *lines)
    for use in ("host", "mpi"):  # a link's line has the same forced command, and stays
        mark = f'{FORCED_COMMAND}{use}"'
        authorized_keys.replace(mark, [line for line in lines if mark in line])
    if not lines:
        ledger.forget("authorized", authorized_keys.path())
