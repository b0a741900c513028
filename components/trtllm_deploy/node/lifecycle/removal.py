"""Removes what the ledger lists, and nothing else. An interrupted cleanup can be run again."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from .. import protocol
from ..diagnosis import engine_log as engine_log  # now, as it is about to be deleted
from ..host import docker, jobs, ledger, sudoers, system
from ..protocol import Entry, Slot, paths
from ..protocol.errors import Absent
from ..serving import sharing
from .kinds import KINDS

HEADER = "# Written by trtllm-deploy"
# What goes with a group, though the ledger does not list it. A slot names its own.
GROUP_FILES = (paths.PEERS, paths.MPI_LOGIN, paths.HOST_LOGIN)


def cleanup(request: protocol.Cleanup) -> None:
    record, part = ledger.peek(), request.part
    if not record or not record.held_by(request):
        return
    paths.CONFIG.mkdir(exist_ok=True)  # for its lock, if only the ledger's copy is left
    if part == "host":
        _remove_all(purge=request.purge)
        return
    slot = Slot.of_part(part)
    _remove(_entries(part), ["job"])
    if slot:
        jobs.stop(slot.job("activate"))
        sharing.retire(slot)
    trees = slot.files if slot else GROUP_FILES if part == "group" else ()
    unlisted = [Entry(part, "tree", str(each)) for each in trees]
    _remove([*_entries(part), *unlisted], KINDS)  # read again: a job may have added to them
    _disown(part)
    sudoers.follow_keys()


def stop_former_holder() -> None:
    """After a take-over, stops what the former holder ran, and shuts its other hosts out.

    Data stays, such as the gateway's CA, and so do the fabric's addresses. Its models are left for
    `assign`, which keeps those that this stack has too.
    """
    for part, owner in ledger.read().owners.items():
        if owner == protocol.NO_OWNER and not Slot.of_part(part):
            kinds = ["authorized"] if part == "group" else [k for k in KINDS if k != "tree"]
            _remove(_entries(part), kinds)
            _disown(part)


def _disown(part: str) -> None:
    with ledger.edit() as record:
        record.owners.pop(part, None)


def uninstall() -> None:
    """Run by hand, on a host whose stack's state is lost."""
    paths.CONFIG.mkdir(exist_ok=True)
    try:
        ledger.read()
    except protocol.LedgerLost:
        ledger.save(rebuilt_ledger(os.environ.get("SUDO_USER", "root")))
    _remove_all(purge=False)


def rebuilt_ledger(user: str) -> protocol.Ledger:
    """For a host whose ledger is lost: lists our keys, and the files that start with HEADER."""
    entries = [
        Entry("group", "authorized", "authorized_keys"),
        Entry("tunnel", "tunnel-login", f'command="{paths.NODE} '),  # every forced command of ours
    ]
    for folder in (paths.UNITS, paths.NETPLAN.parent, Path("/etc/needrestart/conf.d")):
        for file in folder.rglob("*trtllm*"):
            if file.is_file() and (text := system.read(file)).startswith(HEADER):
                if not file.is_symlink():
                    entries.append(Entry("host", "file", str(file), [ledger.checksum(text)]))
                else:  # a unit that is enabled
                    entries.append(Entry("host", "unit", file.stem, ["enabled"]))
    return protocol.Ledger(protocol.UNKNOWN_HOLDER, user, entries=entries)


def _entries(part: str | None = None) -> list[Entry]:
    return [each for each in ledger.read().entries if part in (None, each.part)]


def _remove(entries: list[Entry], kinds: Iterable[str]) -> None:
    for kind in kinds:
        for entry in entries:
            if entry.kind == kind and entry.name:
                KINDS[kind].remove(entry)
                ledger.forget(kind, entry.name)


def _remove_all(*, purge: bool) -> None:
    jobs.stop("*")
    sharing.drain_all()
    entries = [each for each in _entries() if each.name != str(paths.SUDOERS)]
    kinds = [name for name, kind in KINDS.items() if purge or not kind.download]
    containers = kinds.index("container")
    # While its file is there, a connected link writes its key again whenever a port goes.
    linked = {each.part for each in entries if each.kind == "tunnel-login"}
    _remove([each for each in entries if each.part in linked], ["file"])
    _remove(entries, kinds[:containers])
    _remove_containers()
    _remove(entries, kinds[containers:])
    _remove(entries, ["tunnel-login"])  # in case it was doing so just then
    files = (Path(each.name) for each in (*entries, *_entries()))
    for parent in {each.parent for each in files if each.is_absolute()}:
        for draft in parent.glob(f"{system.DRAFT}*"):  # left by a write that was killed
            system.remove(draft)
    for folder in sorted((each.name for each in entries if each.kind == "folder"), reverse=True):
        with contextlib.suppress(OSError):  # it is not empty
            Path(folder).rmdir()
    remove_own_files()


def _remove_containers() -> None:
    """Removes every container with our label. The ledger does not list the engine's."""
    try:
        if system.attempt("docker", "--version").returncode != 127:
            docker.remove(*docker.containers())
    except Absent:
        if paths.CONTAINERS.exists():  # if no model ever ran, a broken Docker does not matter
            raise


def remove_own_files() -> None:
    """The ledger goes last: once it is gone, `destroy` takes the host to be clean."""
    settings = [each for each in paths.CONFIG.glob("*") if each != paths.LEDGER]
    data = (paths.COMPILED, paths.RUNTIME, paths.STATE)
    for path in (*settings, *data, paths.SUDOERS, paths.PROGRAM, paths.CONFIG):
        system.remove(path)
