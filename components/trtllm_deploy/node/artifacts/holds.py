"""Locks between steps that run at the same time, and holds that protect downloads from `gc`.

Between a download and `stage`, no release uses the image or model yet, so the step puts a hold
on it. The hold ends when a container that uses it is staged. It expires when a later `up` no longer
wants the thing, or after a week. Its age is its file's mtime, which can be set on a full disk too.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from .. import protocol
from ..host import jobs, system
from ..protocol import paths

SECONDS = 7 * 24 * 3600
GC_SECONDS = 1800  # an RPC that takes a hold may have to wait this long for `gc`
Key = tuple[str, str]  # an image's local name and "", or a model's id and its commit


def lock_file(*key: str) -> IO[str]:
    path = paths.RUNTIME / "locks" / protocol.digest(key)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return path.open("w")


def try_lock(file: IO[str]) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextlib.contextmanager
def lock(*key: str, waiting: str = "") -> Iterator[None]:
    """Lets one process at a time work on `key`. The others show what they are `waiting` for."""
    with lock_file(*key) as file:
        acquire(file, waiting or f"another transfer of {key[0]}")
        yield


def acquire(file: IO[str], waiting: str) -> None:
    started = time.monotonic()
    while not system.wait(lambda: try_lock(file), 1):
        jobs.progress(f"Waiting for {waiting} ({(time.monotonic() - started) / 60:.0f} min)")


def frozen() -> contextlib.AbstractContextManager[None]:
    """While `gc` is inside this, no step can take or end a hold."""
    return lock("holds", "all", waiting="`trtllm-deploy gc`")


def hold(name: str, commit: str = "") -> None:
    """Protects an image or a model from `gc`. Call it before checking whether the host has it."""
    with frozen():
        for file in _all("lost").values():  # the steps are running again
            file.unlink()
        system.write(file := _file(name, commit), f"{name} {commit}")
        os.utime(file, (time.time(), time.time()))


def keys(container: protocol.Container) -> set[Key]:
    weights = filter(None, (container.model, container.draft))
    return {(container.image, ""), *((each.model, each.commit) for each in weights)}


def release(staged: protocol.Container, stored: list[protocol.Container]) -> None:
    """Ends the holds of a container that was just staged, and expired ones of earlier ones."""
    with frozen():
        for key in keys(staged) | ({key for each in stored for key in keys(each)} - held()):
            _file(*key).unlink(missing_ok=True)


def keep_only(wanted: Collection[Key]) -> None:
    """Expires the other holds, such as that of a download which the user gave up on."""
    with contextlib.suppress(OSError):  # preflight has a better message for a full disk
        system.save(_wanted_file(), sorted(name for name, commit in wanted if not commit))
    with frozen():
        for key, file in _all("hold").items():
            if key not in wanted:
                os.utime(file, (0, 0))


def wanted_images() -> list[str]:
    """Those that the last `up` asked for."""
    return system.load(list[str], _wanted_file()) or []


def _wanted_file() -> Path:
    return paths.STATE / "holds/images.json"


def held() -> set[Key]:
    found = set()
    for key, file in _all("hold").items():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime < SECONDS:
                found.add(key)
    return found


def note_removed(name: str, commit: str = "") -> None:
    with contextlib.suppress(OSError):  # most have no hold
        _file(name, commit).replace(_file(name, commit).with_suffix(".lost"))


def lost() -> list[str]:
    """What `gc` removed before it was ever staged. Pulumi's state may say that it is here."""
    return sorted(name for name, _ in _all("lost"))


def _all(kind: str) -> dict[Key, Path]:
    files = (paths.STATE / "holds").glob(f"*.{kind}")
    return {system.read(file).partition(" ")[::2]: file for file in files}


def _file(name: str, commit: str) -> Path:
    return paths.STATE / "holds" / f"{protocol.digest(name, commit)}.hold"
