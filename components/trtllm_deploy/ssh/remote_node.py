"""Packs `node` for a host, and calls its verbs from outside a Command."""

import contextlib
import functools
import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..node import protocol
from ..node.protocol import paths
from ..node.protocol.errors import Failure
from . import ssh_config
from .agent import Credentials
from .openssh import Session
from .ssh_config import Login

MAIN = """\
import os, sys
sys.path[0] = os.path.realpath(sys.path[0])  # an upgrade changes the link while this runs
in_use = open(sys.path[0], "rb")  # so that an upgrade leaves this version in place
from node import entry
sys.exit(entry.start())
"""


@functools.cache
def _sources() -> list[tuple[str, str]]:
    source = Path(protocol.__file__).parents[1]
    files = {
        f"node/{each.relative_to(source).as_posix()}": each.read_text("utf-8")
        for each in source.rglob("*")
        if each.suffix in (".py", ".lua")
    }
    return sorted((files | {"__main__.py": MAIN}).items())


@functools.cache
def version() -> str:
    return protocol.digest(_sources())


@functools.cache
def archive() -> bytes:
    """The zipapp. It has no dates in it, so the same code always gives the same bytes."""
    buffer = io.BytesIO()
    buffer.write(b"#!/usr/bin/env -S python3 -IS\n")
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, text in _sources():
            zipped.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def connect(entry: Mapping[str, Any], credentials: Credentials, **options: str) -> Session:
    """Opens a stored login, such as an entry of the `logins` output, with today's ssh_config."""
    stored = protocol.decode(Login, entry)
    login = ssh_config.resolve(stored.name, stored.host.target, stored)
    return Session(login, credentials, **options)


@contextlib.contextmanager
def share(entry: Mapping[str, Any], credentials: Credentials) -> Iterator[Session]:
    """As `connect`, on the one connection that a run of Pulumi has to the host."""
    with connect(entry, credentials).share() as session:
        yield session
        session.linger()


def command(verb: str, *arguments: str) -> list[str]:
    return [str(paths.NODE), verb, *arguments]


def call(session: Session, verb: str, request: object = None, seconds: float = 60) -> Any:
    done = session.run(*command(verb), stdin=protocol.encode(request), seconds=seconds)
    if done.returncode == 127:
        raise Failure(f"{paths.NODE} is gone from {session.login.name}. Run `pulumi up --refresh`.")
    if done.stderr.startswith(f"usage: {paths.NODE} "):
        raise Failure(f"{session.login.name} has an older trtllm-deploy. Run `pulumi up` first.")
    if done.returncode and done.stderr.startswith(("sudo:", "sudo-rs:")):
        raise Failure(
            f"{session.login.host.user} has no sudo rule on {session.login.name}. Add that user to "
            f"its `hosts[].logins`, and run `pulumi up` as that user. {done.stderr.strip()}"
        )
    if done.returncode:
        raise Failure(done.stderr.strip())
    return result(done.stdout)


def ledger(session: Session) -> protocol.Ledger | None:
    """Reads the host's ledger, which needs neither `node` nor sudo."""
    found = session.run("tail", "-vn+1", str(paths.LEDGER), str(paths.LEDGER_COPY), seconds=45)
    return protocol.first_ledger(re.split(r"==> \S+ <==\n", found.stdout)[1:])


def require_claim(session: Session, claim: protocol.Claim) -> None:
    """Fails if another stack holds the host."""
    if (found := ledger(session)) and not claim.holds(found):
        raise Failure(f"{session.login.name}: {claim.refusal(found)}")


def result(stdout: str) -> Any:
    """Parses the last line only, because a login shell may print a greeting first."""
    try:
        return json.loads(stdout.strip().rpartition("\n")[2])
    except ValueError:
        raise Failure(
            f"The host answered {stdout[-200:]!r}. Its login shell must run commands as given."
        ) from None
