"""Every process of the lab lives in a cgroup of the lab's, so that exactly those can be ended."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .system import NAME, wait_until

ROOT = Path("/sys/fs/cgroup")
HYBRID = (ROOT / "unified").is_dir()
TREES = [ROOT / "unified", ROOT / "systemd"] if HYBRID else [ROOT]
ENTER = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'


def path(name: str) -> Path:
    return TREES[0] / NAME / name


def inside(name: str) -> list[str]:
    """The prefix that runs a command in the named cgroup."""
    folders = [tree / NAME / name for tree in TREES]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    return ["/bin/sh", "-c", ENTER, "sh", *map(str, folders), "--"]


def populated(name: str) -> bool:
    events = path(name) / "cgroup.events"
    return events.exists() and "populated 1" in events.read_text()


@contextlib.contextmanager
def frozen(name: str) -> Iterator[None]:
    (path(name) / "cgroup.freeze").write_text("1")
    try:
        wait_until(lambda: "frozen 1" in (path(name) / "cgroup.events").read_text(), "the freeze")
        yield
    finally:
        (path(name) / "cgroup.freeze").write_text("0")


def remove(name: str = "") -> None:
    """Kill what is in the cgroup and delete it. With no name, that is the whole lab."""
    if populated(name):
        (path(name) / "cgroup.kill").write_text("1")
        wait_until(lambda: not populated(name), f"the processes in {path(name)} to end")
    for tree in TREES:
        for procs in sorted(
            (tree / NAME / name).glob("**/cgroup.procs"), key=lambda p: -len(p.parts)
        ):
            with contextlib.suppress(OSError):  # busy until the last zombie is reaped
                procs.parent.rmdir()
