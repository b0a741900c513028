"""Where the model cache is: the login's ~/.cache/huggingface, or `cacheDir`.

A host remembers its earlier places too. A model serves from there until it has been copied.
"""

import errno
import fcntl
import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..host import ledger, system
from ..protocol import paths
from ..protocol.errors import Absent

_MOUNT_POINTS = ("/mnt", "/media")  # an empty folder in one of these is waiting for its disk


@dataclass(frozen=True)
class _Place:
    folder: str  # empty for the default
    mount: str  # the mount point of its file system, when it was chosen

    @property
    def path(self) -> Path:
        return Path(self.folder) if self.folder else home()


def home() -> Path:
    """The default place. The login's token and the harmony vocabulary are always here."""
    return Path(ledger.account().pw_dir, ".cache/huggingface")


def folder() -> Path:
    return _places()[0].path


def hub() -> Path:
    return (folder() / "hub").resolve()


def former_hubs() -> list[Path]:
    """Where else this host may have a model. `cacheDir` may itself be a `hub` folder."""
    folders = [*(each.path for each in _places()), home()]
    found = (each.resolve() for path in folders for each in (path / "hub", path))
    return [each for each in dict.fromkeys(found) if each != hub()]


def choose(cache_dir: str) -> None:
    """Makes this the place for downloads, unless its disk is not mounted."""
    places = _places()
    chosen = _Place(cache_dir, str(_mount_of(Path(cache_dir))) if cache_dir else "/")
    if chosen.mount == "/":  # it may have had a disk before
        chosen = next((each for each in places if each.folder == cache_dir), chosen)
    _require_mounted(chosen)
    if chosen != places[0]:
        system.save(_record(), [chosen, *(each for each in places if each.folder != cache_dir)])


def require_mounted() -> None:
    _require_mounted(_places()[0])


def _require_mounted(place: _Place) -> None:
    """Refuses a folder that is on the root disk only because its own disk is missing."""
    if not place.folder:
        return
    path = Path(os.path.realpath(place.folder))
    lines = (line.split() for line in system.read(Path("/etc/fstab")).splitlines())
    in_fstab = [each[1] for each in lines if each[1:] and not each[0].startswith("#")]
    expected = (
        Path(each.replace(r"\040", " ")) for each in [*in_fstab, place.mount] if each != "/"
    )
    for mount in expected:
        if path.is_relative_to(mount) and not os.path.ismount(mount):
            raise Absent(f"`cacheDir` is {place.folder}, and {mount} is not mounted. Mount it.")
    if _mount_of(path) != _mount_of(Path("/")):
        return
    is_mount_point = path.parent in map(Path, _MOUNT_POINTS)
    if not path.is_dir() or (is_mount_point and not any(path.iterdir())):
        raise Absent(
            f"`cacheDir` is {place.folder}, and no disk is mounted there. Mount it. To use the "
            f"root disk instead, run `sudo mkdir -p {shlex.quote(f'{place.folder}/hub')}` on it."
        )


def unwritable() -> str:
    """Why weights cannot be put in the cache, or nothing. It tries all that a download does."""
    path, user = folder(), ledger.account()
    nearest = next(each for each in (hub(), *hub().parents) if os.path.isdir(each))  # noqa: PTH112
    try:
        with tempfile.TemporaryDirectory(system.DRAFT, dir=nearest) as trial:
            with Path(trial, "file").open("w") as file:
                os.fchown(file.fileno(), user.pw_uid, user.pw_gid)
                fcntl.flock(file, fcntl.LOCK_EX)
            Path(trial, "link").symlink_to("file")
    except OSError as error:
        if error.errno == errno.EROFS:
            return f"The model cache {path} is read-only. Mount it for writing."
        if error.errno in (errno.EACCES, errno.EPERM):
            return (
                f"Root may not make files, links and owners in the model cache {path}, as on a "
                "root-squashed NFS export. Export it with `no_root_squash`. FAT has no links."
            )
        if error.errno != errno.ENOSPC:  # the disk check says how much is needed
            return f"The model cache {path} cannot hold files, links and locks: {error.strerror}."
    return ""


def _places() -> list[_Place]:
    """The current one first."""
    return system.load(list[_Place], _record()) or [_Place("", "/")]


def _record() -> Path:
    return paths.CONFIG / "cache.json"


def _mount_of(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(each for each in (path, *path.parents) if os.path.ismount(each))
