"""Claims the host and installs `node`."""

import base64
import contextlib
import fnmatch
import hashlib
import importlib.util
import io
import json
import marshal
import os
import pwd
import sys
import zipfile
import zlib
from pathlib import Path

from .. import migration, protocol
from ..diagnosis.messages import guarded
from ..host import ledger, sudoers, system
from ..protocol import paths
from ..protocol.errors import Failure
from . import docker_group, removal

NO_RESTARTS = """\
# Written by trtllm-deploy. After a library upgrade, needrestart would restart the model, and end
# the transfers that run in our units or in containerd. It lists them as deferred instead.
$nrconf{override_rc}{qr(^trtllm-)} = 0;
$nrconf{override_rc}{qr(^containerd\\.service$)} = 0;
"""


def as_root() -> None:
    os.umask(0o022)
    document = json.loads(sys.stdin.read().rpartition("\n")[2])
    request, code = protocol.decode(protocol.Install, document), base64.b64decode(document["code"])
    sys.exit(guarded("install", lambda: install(request, code, document["user"])))


def install(request: protocol.Install, code: bytes, user: str) -> None:
    first = not paths.LEDGER.exists() and not paths.NODE.exists()
    try:
        warnings = _claim(request, user)
        migration.of_host()
        removal.stop_former_holder()
        # A running zipapp crashes if its file changes, so each version has its own.
        program = paths.PROGRAM / f"node-{hashlib.sha256(code).hexdigest()[:12]}.pyz"
        if not _is_intact(program):
            system.write(program, _with_bytecode(code), 0o755)
        system.link(paths.NODE, program.name)
        for each in sudoers.allow(user, request.logins):
            warnings.append(
                f"{each} has lost the sudo rule on {request.host}. A teammate who is listed in "
                "`hosts[].logins` keeps the one that their next `up` gives them."
            )
    except Exception:
        if first and (not (found := ledger.peek()) or request.claim.holds(found)):
            removal.remove_own_files()  # `destroy` cannot, without `node` and its sudo rule
        raise
    docker_group.keep_only([user, *request.logins] if request.docker_group else [])
    if request.docker_group:
        docker_group.add(user)
    if paths.NEEDRESTART.parent.is_dir():
        ledger.write("host", paths.NEEDRESTART, NO_RESTARTS)
    _prune()
    print(protocol.encode({"warnings": warnings}))


def _is_intact(program: Path) -> bool:
    try:
        with zipfile.ZipFile(program) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, zlib.error):
        return False


def _with_bytecode(code: bytes) -> bytes:
    """Adds .pyc files. Python caches none for a zipapp, and would compile it for every verb."""
    buffer = io.BytesIO(code)
    header = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + bytes(8)  # PEP 552: not to be checked
    with zipfile.ZipFile(buffer, "a") as archive:
        for name in fnmatch.filter(archive.namelist(), "*.py"):
            archive.writestr(
                f"{name}c", header + marshal.dumps(compile(archive.read(name), name, "exec"))
            )
    return buffer.getvalue()


def _claim(request: protocol.Install, user: str) -> list[str]:
    claim, warnings = request.claim, []
    paths.CONFIG.mkdir(exist_ok=True)
    with system.locked():
        try:
            record = ledger.peek() or protocol.Ledger(claim.label, user)
        except protocol.LedgerLost:
            if request.take_over != protocol.UNKNOWN_HOLDER:
                raise
            record = removal.rebuilt_ledger(user)
        if not claim.holds(record):
            if request.take_over != record.stack:
                raise Failure(claim.refusal(record))
            warnings.append(f"Took {request.host} over from the stack {record.stack}.")
            record.owners = dict.fromkeys(record.owners, protocol.NO_OWNER)
        record.stack, record.former = claim.label, claim.former
        record.owners["host"] = request.host
        try:
            pwd.getpwnam(record.user)  # getpwall leaves out users from LDAP and SSSD
        except KeyError:
            record.user = user
        ledger.save(record)
    return warnings


def _prune() -> None:
    """Removes the versions of `node` that no process runs. A process keeps its zipapp open."""
    needed = {paths.NODE.resolve()}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended
            argv = system.read(process / "cmdline").split("\0")
            if argv[1:2] == ["-IS"] and Path(argv[2]).parent == paths.PROGRAM:
                opened = {each.resolve() for each in (process / "fd").iterdir()}
                if not any(each.suffix == ".pyz" for each in opened):
                    return  # there is no telling which one it runs
                needed |= opened
    for program in paths.PROGRAM.glob("node-*.pyz"):
        if program.resolve() not in needed:
            system.remove(program)
