"""What takes the disk space, and removing what we fetched and no longer use."""

import contextlib
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from .. import protocol
from ..artifacts import cache, holds, images, location, users
from ..diagnosis.messages import describe
from ..host import docker, ledger, system
from ..protocol import Slot, Stored, paths
from ..protocol.errors import Failure
from ..serving import releases, sharing, stage

_FULL = re.compile(r"(?i)disk is (too )?full|no space left")


@dataclass(frozen=True)
class _Found:
    stored: Stored
    remove: Callable[[], object]


class _Needs:
    """What must stay."""

    def __init__(self) -> None:
        held, self.containers = holds.held(), _in_use()
        self.used = {key for each in self.containers for key in holds.keys(each)}
        # A model's revisions share files, so a hold on one keeps them all.
        self.held = {name for name, _ in held - self.used}
        folders = [name for name, _ in self.used if name.startswith("/")]
        mounts = [source for each in self.containers for source in each.mounts]
        self.paths = [Path(each).resolve() for each in (*folders, *mounts)]

    def state(self, name: str, commit: str = "", *, ours: bool, in_use: bool) -> str:
        if not ours:
            return Stored.YOURS
        if in_use or (name, commit) in self.used:
            return Stored.IN_USE
        return Stored.HELD if name in self.held else Stored.UNUSED


def _in_use() -> list[protocol.Container]:
    """Fails if one that may be serving cannot be read, because then anything may be in use.

    A slot's head goes by its releases.
    """
    heads = releases.units()
    found = [each for each in sharing.in_use() if Slot(each.slot) not in heads]
    for slot in {*heads, *filter(None, map(Slot.of_container, docker.containers()))}:
        found += filter(None, [stage.staged(slot)])
        status = releases.status(slot)  # after a stopped `activate`, no mark names what runs
        running = status.release if status.phase in ("loading", "serving") else ""
        for release in {running, system.read(slot.trial), system.read(slot.current)} - {""}:
            found.append(stage.load(releases.load(slot, release).container))
    return found


def gc(request: protocol.Gc) -> dict[str, object]:
    """Removes those of the named things that are still unused, and lists everything."""
    removed, problems = [], []
    with holds.frozen() if request.remove else contextlib.nullcontext():
        found = _survey()
        for each in found:
            if each.stored.state == Stored.UNUSED and each.stored.key in request.remove:
                try:
                    each.remove()
                    removed.append(each.stored)
                except (Failure, OSError) as error:
                    problems.append(f"{each.stored.name} was not removed. {describe(error)}")
    return {
        "stored": [asdict(each.stored) for each in found if each.stored not in removed],
        "removed": [asdict(each) for each in removed],
        "free": {str(path): system.free_space(path) for path in _folders()},
        "problems": problems,
    }


def advice(error: Exception) -> str:
    """For a full-disk error, its text with how much `gc` would free. For any other, nothing."""
    text = describe(error)
    if _FULL.search(text) and "gc` would free" not in text:  # a peer's error has it already
        with contextlib.suppress(Failure, OSError):
            unused = [each.stored for each in _survey() if each.stored.state == Stored.UNUSED]
            freed = " and ".join(
                f"{protocol.gigabytes(size)} in {folder}"
                for folder, kinds in _folders().items()
                if (size := sum(each.size for each in unused if each.kind in kinds))
            )
            host = ledger.read().owners.get("host", "this host")
            return f"{text}\nOn {host}, `trtllm-deploy gc` would free {freed or 'nothing'}."
    return ""


def _folders() -> dict[Path, list[str]]:
    """Where each kind of thing is kept."""
    return {
        docker.layers_folder(): ["image"],
        cache.hub(): ["weights", "partial"],
        paths.COMPILED: ["compiled"],
    }


def _survey() -> list[_Found]:
    needs = _Needs()
    return [*_images(needs), *_weights(needs), *_compiled(needs)]


def _images(needs: _Needs) -> Iterator[_Found]:
    by_id: dict[str, list[str]] = {}
    for entry in (each for each in ledger.read().entries if each.kind == "image"):
        # With another fingerprint, it is an image that the user has since given this name.
        found = docker.identity(entry.name)
        if found and entry.detail in ([], [docker.fingerprint(entry.name)]):
            by_id.setdefault(found, []).append(entry.name)
    wanted = {docker.identity(each.image) for each in needs.containers}
    for image in docker.usage():
        names = by_id.get(image.id, [])
        own_tags = [each for each in names if "@" not in each]
        ours = bool(names) and len(image.tags) <= len(own_tags)  # any more tags are the user's
        in_use = image.id in wanted or image.containers > 0
        local_names = [protocol.local_name(each) for each in names] or [""]
        states = {needs.state(each, ours=ours, in_use=in_use) for each in local_names}
        state = Stored.HELD if Stored.HELD in states else min(states)
        name = next(iter(own_tags or image.tags), image.id[:19])
        yield _Found(Stored("image", name, image.size, state), partial(_remove_image, names))


def _remove_image(names: list[str]) -> None:
    for name in names:
        images.remove(name)
        holds.note_removed(name)
        ledger.forget("image", name)


def _weights(needs: _Needs) -> Iterator[_Found]:
    ours = {Path(e.name): e.detail for e in ledger.read().entries if e.kind == "weights"}
    doomed: dict[Path, list[str]] = {}
    for folder in sorted({*ours, *_snapshots()}):
        repository = folder.parents[1]
        model = repository.name.removeprefix("models--").replace("--", "/")
        name, state = f"{model}@{folder.name[:12]}", _state(needs, model, folder)
        if repository.parent != cache.hub():
            name += f" in {repository.parent}"
        begun = cache.partials(folder)
        if folder not in ours:  # the snapshot is the user's, and a `destroy` left what was begun
            if begun:
                yield _Found(Stored("partial", name, _size(begun), state), partial(_unlink, begun))
            if folder.exists():
                size = _size({each.resolve() for each in folder.rglob("*")})
                yield _Found(Stored("weights", name, size, Stored.YOURS), lambda: None)
            continue
        if state == Stored.UNUSED:  # count only what goes, and shared files once
            before = cache.removable(doomed)
            doomed[folder] = ours[folder]
            size = _size(cache.removable(doomed) - before)
        else:
            size = _size({*(each.resolve() for each in folder.rglob("*")), *begun})
        remove = partial(_remove_weights, model, folder, ours[folder])
        yield _Found(Stored("weights", name, size, state), remove)


def _snapshots() -> Iterator[Path]:
    """Those in the cache and in its earlier places, and those that were only begun."""
    for root in (cache.hub(), *location.former_hubs()):
        yield from root.glob("models--*/snapshots/*")
        for each in root.glob("models--*/blobs/trtllm-deploy-*"):
            yield each.parents[1] / "snapshots" / each.name.split("-")[2]


def _state(needs: _Needs, model: str, folder: Path) -> str:
    """A revision that this host does not need also loses its mark, which other hosts go by."""
    repository = folder.parents[1]
    mounted = any(each.is_relative_to(repository) for each in needs.paths)
    state = needs.state(model, folder.name, ours=True, in_use=mounted)
    if state == Stored.IN_USE and not mounted and repository.parent != cache.hub():
        was_moved = cache.folder_of(protocol.Weights(model, folder.name)) != folder
        state = Stored.UNUSED if was_moved and not docker.mounts(repository) else state
    if state != Stored.UNUSED:
        return state
    users.leave(folder)
    return Stored.SHARED if users.others(folder) else state


def _remove_weights(model: str, folder: Path, names: list[str]) -> None:
    cache.purge(folder, names)
    if folder == cache.snapshot(model, folder.name):
        holds.note_removed(model, folder.name)
    ledger.forget("weights", folder)


def _unlink(files: list[Path]) -> None:
    for each in files:
        each.unlink(missing_ok=True)


def _compiled(needs: _Needs) -> Iterator[_Found]:
    used = {each.fingerprint for each in needs.containers}
    for folder in sorted(paths.COMPILED.glob("*")):
        state = Stored.IN_USE if folder.name in used else Stored.UNUSED
        stored = Stored("compiled", folder.name, _size(folder.rglob("*")), state)
        yield _Found(stored, partial(system.remove, folder))


def _size(files: Iterable[Path]) -> int:
    total = 0
    for each in files:
        with contextlib.suppress(OSError):  # a download may be renaming it
            if stat.S_ISREG((found := each.lstat()).st_mode):
                has_holes = each.suffix == ".incomplete"
                total += min(found.st_size, found.st_blocks * 512) if has_holes else found.st_size
    return total
