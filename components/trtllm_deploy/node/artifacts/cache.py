"""The user's Hugging Face cache, and our record of what a complete model is."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from .. import protocol
from ..host import ledger, system
from ..protocol import Manifest, paths
from ..protocol.errors import Failure

PARTIAL = ".partial"  # where rsync keeps an interrupted file


def home() -> Path:
    return Path(ledger.account().pw_dir, ".cache/huggingface")


def hub() -> Path:
    return (home() / "hub").resolve()


def folder_name(model: str) -> str:
    return "models--" + model.replace("/", "--")


def snapshot(model: str, commit: str) -> Path:
    return hub() / folder_name(model) / "snapshots" / commit


def folder_of(weights: protocol.Weights) -> Path:
    return snapshot(weights.model, weights.commit) if weights.commit else Path(weights.model)


def unfinished(model: str, commit: str, name: str) -> Path:
    """Our partial download of a file. Those of `hf` may have holes, so they are not resumed."""
    ours = f"trtllm-deploy-{commit}-{protocol.digest(name)}.incomplete"
    return hub() / folder_name(model) / "blobs" / ours


def _record(source: protocol.Source) -> Path:
    return paths.MANIFESTS / folder_name(source.model) / f"{protocol.digest(source.revision)}.json"


def pinned(source: protocol.Source) -> Manifest | None:
    return system.load(Manifest, _record(source))


def _reference(model: str, revision: str) -> Path:
    return hub() / folder_name(model) / "refs" / revision


def known(source: protocol.Source) -> Manifest | None:
    """The revision as we pinned it on this host, else as the user downloaded it."""
    if ours := pinned(source):
        return ours
    reference = _reference(source.model, source.revision)
    commit = (reference.is_file() and system.read(reference).strip()) or source.revision
    folder = snapshot(source.model, commit)
    if folder_gaps(folder):
        return None
    files = {each.name: each.stat().st_size for each in folder.iterdir() if each.is_file()}
    return Manifest(source.model, commit, files, listed=False)


def folder_gaps(folder: Path) -> list[str]:
    """The files that a model's folder lacks, according to its own index."""
    names = {"config.json"}
    if index := system.read(folder / "model.safetensors.index.json"):
        names.update(json.loads(index)["weight_map"].values())
    elif not any(each.suffix in (".safetensors", ".bin", ".pth") for each in folder.glob("*")):
        names.add("model.safetensors")
    return sorted(name for name in names if not (folder / name).is_file())


def missing(manifest: Manifest) -> list[str]:
    folder = snapshot(manifest.model, manifest.commit)
    return [
        name
        for name, size in manifest.files.items()
        if not (folder / name).is_file() or (folder / name).stat().st_size != size
    ]


def begun(manifest: Manifest, name: str) -> int:
    """The bytes of a file that an interrupted download has kept."""
    with contextlib.suppress(OSError):
        size = unfinished(manifest.model, manifest.commit, name).stat().st_size
        return size if size <= manifest.files[name] else 0
    return 0


def lacking(manifest: Manifest) -> int:
    """The bytes that this host has yet to get."""
    return sum(manifest.files[name] - begun(manifest, name) for name in missing(manifest))


def gaps(weights: protocol.Weights) -> list[str]:
    if not weights.commit:
        return folder_gaps(Path(weights.model))
    manifest = known(protocol.Source(weights.model, weights.commit))
    return missing(manifest) if manifest else ["every file"]


def _chain(path: Path) -> list[Path]:
    """A snapshot's entry, and each link on the way to its content."""
    if not path.is_symlink():
        return [path]
    return [path, *_chain(Path(os.path.normpath(path.parent / path.readlink())))]


def parts(manifest: Manifest, names: list[str]) -> list[str]:
    """The links and blobs of those named files that are complete, relative to the hub folder."""
    root, folder = hub(), snapshot(manifest.model, manifest.commit)
    chains = [_chain(folder / name) for name in sorted(set(names) - set(missing(manifest)))]
    return [str(p.relative_to(root)) for chain in chains for p in chain if p.is_relative_to(root)]


def expect(manifest: Manifest) -> list[str]:
    """Pins a revision, checks the disk, notes the missing files as ours, and returns them."""
    for revision in {manifest.revision, manifest.commit}:
        system.save(_record(protocol.Source(manifest.model, revision)), manifest)
    names = missing(manifest)
    if not names:
        return []
    wanted, free = lacking(manifest), system.free_space(hub())
    if wanted > free:
        raise Failure(
            f"The disk is too full for {manifest.model}: it needs {protocol.gigabytes(wanted)} "
            f"more in {hub()}, which has {protocol.gigabytes(free)} free. Free some space."
        )
    ledger.make_folder(home() / "hub")
    folder = snapshot(manifest.model, manifest.commit)
    if not folder.parent.parent.exists():
        ledger.note("host", "repository", folder.parent.parent)
    ledger.note("host", "weights", folder, *sorted({*names, *_ours(folder)}))
    return names


def _ours(folder: Path) -> list[str]:
    entry = ledger.read().find("weights", folder)
    return entry.detail if entry else []


def settle(manifest: Manifest) -> list[str]:
    """Ends a transfer, successful or not, and returns the files that are still missing.

    Those are no longer noted as ours, because the user may now download them by hand.
    """
    names, folder = missing(manifest), snapshot(manifest.model, manifest.commit)
    reference = _reference(manifest.model, manifest.revision)
    if names and (ours := _ours(folder)):
        ledger.note("host", "weights", folder, *(each for each in ours if each not in names))
    elif not names and manifest.revision != manifest.commit and not reference.exists():
        system.write(reference, manifest.commit)  # for the user's own tools, as `hf` would
    _hand_over(manifest.model)
    return names


def _hand_over(model: str) -> None:
    """Gives the user the files that root wrote, in a transfer of ours or a container of theirs."""
    user, root = ledger.account(), hub()
    trees = [root / folder_name(model), root / ".locks", root / "blobs", home() / "xet"]
    inside = (path for tree in trees for path in tree.rglob("*"))
    for path in (home(), root, *root.glob("*.TAG"), *trees, *inside):
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid == 0:
                os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


def removable(snapshots: Mapping[Path, list[str]]) -> set[Path]:
    """What can be deleted: the named files, and those of their blobs that no other file uses."""
    doomed: set[Path] = set()
    for folder, names in snapshots.items():
        blobs = folder.parent.parent / "blobs"
        doomed.update(path for name in names for path in _chain(folder / name))
        doomed.update(blobs.glob(f"trtllm-deploy-{folder.name}-*"), blobs.glob(f"{PARTIAL}/*"))
    roots = {folder.parents[2] for folder in snapshots}
    others = {each for root in roots for each in root.glob("*/snapshots/**/*")} - doomed
    unshared = doomed.difference(*map(_chain, others))
    return {path for path in unshared if not roots.isdisjoint(path.parents)}


def purge(folder: Path, names: list[str]) -> None:
    """Removes files from a snapshot, and then whatever that leaves empty."""
    repository = folder.parent.parent
    for path in removable({folder: names}):
        path.unlink(missing_ok=True)
    for each in sorted([folder, *folder.rglob("*"), repository / "blobs" / PARTIAL], reverse=True):
        with contextlib.suppress(OSError):
            each.rmdir()
    for each in repository.glob("refs/**/*"):
        if each.is_file() and system.read(each) == folder.name and not folder.exists():
            each.unlink()
    for record in (paths.MANIFESTS / repository.name).glob("*.json"):
        if (found := system.load(Manifest, record)) and found.commit == folder.name:
            record.unlink()
    if ledger.read().find("repository", repository) and not any(repository.glob("snapshots/*")):
        system.remove(repository)
        system.remove(repository.parent / ".locks" / repository.name)  # 0.1.0 ran `hf`
        ledger.forget("repository", repository)
