"""Models in the Hugging Face cache's layout, and our record of what a complete one is."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from .. import protocol
from ..host import ledger, system
from ..protocol import Manifest, paths
from ..protocol.errors import Failure
from . import location, users
from .location import home as home
from .location import hub as hub
from .partials import Partial


def folder_name(model: str) -> str:
    return "models--" + model.replace("/", "--")


def snapshot(model: str, commit: str, root: Path | None = None) -> Path:
    return (root or hub()) / folder_name(model) / "snapshots" / commit


def folder_of(weights: protocol.Weights) -> Path:
    """Where a model is served from: after `cacheDir` changes, the old place until it is copied."""
    if not weights.commit:
        return Path(weights.model)
    if (manifest := known(protocol.Source(weights.model, weights.commit))) and missing(manifest):
        for root in location.former_hubs():
            if not missing(manifest, root):
                return snapshot(weights.model, weights.commit, root)
    return snapshot(weights.model, weights.commit)


def partial(manifest: Manifest, name: str) -> Partial:
    """This host's unfinished copy of a file. Those of `hf` may have holes, and are not resumed."""
    own = protocol.digest(name, os.uname().nodename)
    blobs = hub() / folder_name(manifest.model) / "blobs"
    return Partial(
        blobs / f"trtllm-deploy-{manifest.commit}-{own}.incomplete", manifest.files[name]
    )


def partials(folder: Path) -> list[Path]:
    """The unfinished files of a snapshot."""
    return list(folder.parents[1].glob(f"blobs/trtllm-deploy-{folder.name}-*"))


def _record(source: protocol.Source) -> Path:
    return paths.MANIFESTS / folder_name(source.model) / f"{protocol.digest(source.revision)}.json"


def pin(manifest: Manifest) -> None:
    for revision in {manifest.revision, manifest.commit}:
        system.save(_record(protocol.Source(manifest.model, revision)), manifest)


def pinned(source: protocol.Source) -> Manifest | None:
    return system.load(Manifest, _record(source))


def known(source: protocol.Source) -> Manifest | None:
    """The revision as we pinned it on this host, else as the user downloaded it."""
    if ours := pinned(source):
        return ours
    for root in (hub(), *location.former_hubs()):
        reference = root / folder_name(source.model) / "refs" / source.revision
        commit = (reference.is_file() and system.read(reference).strip()) or source.revision
        folder = snapshot(source.model, commit, root)
        if not folder_gaps(folder):
            files = {each.name: each.stat().st_size for each in folder.iterdir() if each.is_file()}
            return Manifest(source.model, commit, files, listed=False)
    return None


def folder_gaps(folder: Path) -> list[str]:
    """The files that a model's folder lacks, according to its own index."""
    names = {"config.json"}
    if index := system.read(folder / "model.safetensors.index.json"):
        names.update(json.loads(index)["weight_map"].values())
    elif not any(each.suffix in (".safetensors", ".bin", ".pth") for each in folder.glob("*")):
        names.add("model.safetensors")
    return sorted(name for name in names if not (folder / name).is_file())


def missing(manifest: Manifest, root: Path | None = None) -> list[str]:
    folder = snapshot(manifest.model, manifest.commit, root)
    return [name for name, size in manifest.files.items() if not _is_whole(folder / name, size)]


def _is_whole(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def look_again(manifest: Manifest) -> None:
    """Opens the model's folders, after which NFS shows what other hosts have put in them."""
    folder = snapshot(manifest.model, manifest.commit)
    for each in (*reversed(folder.parents[:3]), folder, folder.parents[1] / "blobs"):
        with contextlib.suppress(OSError):
            os.close(os.open(each, os.O_RDONLY))


def lacking(manifest: Manifest) -> int:
    """The bytes that this host has yet to get."""
    return sum(partial(manifest, name).lacking() for name in missing(manifest))


def gaps(weights: protocol.Weights) -> list[str]:
    if not weights.commit:
        return folder_gaps(Path(weights.model))
    manifest = known(protocol.Source(weights.model, weights.commit))
    return missing(manifest, folder_of(weights).parents[2]) if manifest else ["every file"]


def blobs(manifest: Manifest, root: Path | None = None) -> dict[str, str]:
    """The name of each complete file's blob. `hf` names them by a hash of their content."""
    folder, absent = snapshot(manifest.model, manifest.commit, root), missing(manifest, root)
    links = {name: folder / name for name in manifest.files if name not in absent}
    return {name: link.readlink().name if link.is_symlink() else "" for name, link in links.items()}


def blob(manifest: Manifest, name: str, etag: str) -> Path:
    """By its hash, if that is known, so that revisions share the files that they have in common."""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag):
        etag = protocol.digest(manifest.commit, name)
    return hub() / folder_name(manifest.model) / "blobs" / etag


def adopt(manifest: Manifest, name: str, target: Path) -> bool:
    """Puts a file in its snapshot, if its blob is here."""
    if not _is_whole(target, manifest.files[name]):
        return False
    entry = snapshot(manifest.model, manifest.commit) / name
    system.link(entry, os.path.relpath(target, entry.parent))
    partial(manifest, name).path.unlink(missing_ok=True)
    return True


def expect(manifest: Manifest) -> list[str]:
    """Checks the disk, marks the revision as used, and returns its missing files, now ours."""
    folder = snapshot(manifest.model, manifest.commit)
    if names := missing(manifest):
        location.require_mounted()
        if (wanted := lacking(manifest)) > (free := system.free_space(hub())):
            raise Failure(
                f"The disk is too full for {manifest.model}: it needs {protocol.gigabytes(wanted)} "
                f"more in {hub()}, which has {protocol.gigabytes(free)} free. Free some space."
            )
        ledger.make_folder(location.folder() / "hub")
        if not folder.parents[1].exists():
            ledger.note("host", "repository", folder.parents[1])
    fetched = (name for each in users.others(folder) for name in each.fetched)
    _note(folder, {*names, *_ours(folder), *(each for each in fetched if each in manifest.files)})
    return names


def _ours(folder: Path) -> list[str]:
    entry = ledger.read().find("weights", folder)
    return entry.detail if entry else []


def _note(folder: Path, ours: set[str]) -> None:
    if ours or ledger.read().find("weights", folder):
        ledger.note("host", "weights", folder, *sorted(ours))
    users.add(folder, sorted(ours))


def settle(manifest: Manifest) -> list[str]:
    """Ends a transfer, successful or not, and returns the files that are still missing.

    Those are no longer noted as ours, because the user may now download them by hand.
    """
    names, folder = missing(manifest), snapshot(manifest.model, manifest.commit)
    reference = folder.parents[1] / "refs" / manifest.revision
    with contextlib.suppress(OSError):  # a cache that is complete may be read-only
        if names:
            _note(folder, set(_ours(folder)) - set(names))
        elif manifest.revision != manifest.commit and not reference.exists():
            system.write(reference, manifest.commit)  # for the user's own tools, as `hf` would
    _hand_over(manifest.model)
    return names


def _hand_over(model: str) -> None:
    """Gives the user the files that root wrote, in a transfer of ours or a container of theirs."""
    user, root = ledger.account(), hub()
    trees = [root / folder_name(model), root / ".locks", root / "blobs", home() / "xet"]
    inside = (path for tree in trees for path in tree.rglob("*"))
    for path in (home(), root, *root.glob("*.TAG"), *trees, *inside):
        with contextlib.suppress(OSError):
            if path.lstat().st_uid == 0:
                os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


def _chain(path: Path) -> list[Path]:
    """A snapshot's entry, and each link on the way to its content."""
    if not path.is_symlink():
        return [path]
    return [path, *_chain(Path(os.path.normpath(path.parent / path.readlink())))]


def removable(snapshots: Mapping[Path, list[str]]) -> set[Path]:
    """What can be deleted: the named files, and those of their blobs that no other file uses."""
    doomed: set[Path] = set()
    for folder, names in snapshots.items():
        doomed.update(partials(folder), (path for name in names for path in _chain(folder / name)))
    roots = {folder.parents[2] for folder in snapshots}
    others = {each for root in roots for each in root.glob("*/snapshots/**/*")} - doomed
    unshared = doomed.difference(*map(_chain, others))
    return {path for path in unshared if not roots.isdisjoint(path.parents)}


def purge(folder: Path, names: list[str]) -> None:
    """Removes files from a snapshot, and what that leaves empty, unless another host uses it."""
    repository = folder.parents[1]
    users.leave(folder)
    if users.others(folder):
        return
    for path in removable({folder: names}):
        path.unlink(missing_ok=True)
    for each in sorted([folder, *folder.rglob("*")], reverse=True):
        with contextlib.suppress(OSError):
            each.rmdir()
    for each in repository.glob("refs/**/*"):
        if each.is_file() and system.read(each) == folder.name and not folder.exists():
            each.unlink(missing_ok=True)
    for record in (paths.MANIFESTS / repository.name).glob("*.json"):
        found = system.load(Manifest, record)
        if found and found.commit == folder.name and missing(found):  # it may have been moved
            record.unlink()
    in_use = [*repository.glob("snapshots/*"), *repository.glob(f"{users.PREFIX}*")]
    is_empty = all(each.is_dir() for each in repository.rglob("*"))
    if is_empty or (not in_use and ledger.read().find("repository", repository)):
        shutil.rmtree(repository, ignore_errors=True)  # another host may be removing it too
        ledger.forget("repository", repository)
