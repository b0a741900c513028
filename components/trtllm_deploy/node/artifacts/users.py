"""Who else uses a model in the cache, which several hosts or stacks may share over a network.

Each host marks the revisions that it uses, in their repository. The last to let go removes one.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import protocol
from ..host import ledger, system
from . import holds

PREFIX = "trtllm-deploy."


@dataclass(frozen=True)
class User:
    stack: str
    host: str
    fetched: list[str]  # the files that were not the user's own


def add(snapshot: Path, fetched: list[str]) -> None:
    record = ledger.read()
    fresh = snapshot.parents[1] / f"{PREFIX}{snapshot.name}.{os.urandom(6).hex()}.json"
    mark = next(iter(_own(snapshot)), fresh)
    ledger.own("host", mark)
    user = User(record.stack.partition("@")[0], record.owners.get("host", ""), fetched)
    try:
        system.write(mark, protocol.encode(user))
    except OSError:  # a cache that is complete may be read-only
        if not mark.exists():
            ledger.forget("tree", mark)


def leave(snapshot: Path) -> None:
    for mark in _own(snapshot):
        mark.unlink(missing_ok=True)
        ledger.forget("tree", mark)


def others(snapshot: Path) -> list[User]:
    marks = set(snapshot.parents[1].glob(f"{PREFIX}{snapshot.name}.*")) - set(_own(snapshot))
    return [system.load(User, each) or User("", "", []) for each in sorted(marks)]


def _own(snapshot: Path) -> list[Path]:
    start = str(snapshot.parents[1] / f"{PREFIX}{snapshot.name}.")
    return [Path(each.name) for each in ledger.read().entries if each.name.startswith(start)]


@contextlib.contextmanager
def downloading(repository: Path) -> Iterator[None]:
    """Lets one process at a time fetch into a repository, among all the hosts that share it."""
    path = repository / f"{PREFIX}lock"
    while True:
        repository.mkdir(exist_ok=True)
        with path.open("a") as file:
            holds.acquire(file, f"another download into {repository}")
            if _is_at(file.fileno(), path):  # the last holder removes the file
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _is_at(descriptor: int, path: Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
