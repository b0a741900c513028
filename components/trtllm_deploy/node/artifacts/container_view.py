"""What a container sees of the model cache: its own models, read-only, and nothing else.

The rest of the cache has the user's token and other models. The view is a small cache of links in
which `main` is the pinned commit. The engine can then be given the hub id, and lists the model by
that name, while the user's own `refs` stay as they are.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from .. import protocol
from ..host import system
from ..protocol import paths
from ..protocol.errors import Absent
from ..protocol.paths import Inside
from . import cache


def write(container: protocol.Container) -> None:
    """Makes the view. `model` and `draft` in it lead to the two models' folders."""
    view = _folder(container)
    for role, weights in (("model", container.model), ("draft", container.draft)):
        if not weights:
            continue
        system.link(view / role, str(_inside(weights)))
        if weights.commit:
            repository = view / "hub" / cache.folder_name(weights.model)
            system.write(repository / "refs/main", weights.commit)
            system.link(repository / "snapshots", str(_inside(weights).parent))


def volumes(container: protocol.Container) -> list[str]:
    """The values of `docker run --volume`: the view, and all that its links lead to."""
    mounts = {PurePosixPath(Inside.MODELS): _folder(container)}
    for weights in filter(None, (container.model, container.draft)):
        mounts.update(_mounts(weights))
    harmony = PurePosixPath(paths.VOCABULARY).parent  # the folder, so that a repair shows at once
    if container.model.harmony and (cache.home() / harmony).is_dir():  # only the head has it
        mounts[Inside.CACHE / harmony] = cache.home() / harmony
    return [f"{source}:{target}:ro" for target, source in mounts.items()]


def _folder(container: protocol.Container) -> Path:
    return paths.CONTAINERS / container.id / "models"


def _inside(weights: protocol.Weights) -> PurePosixPath:
    if not weights.commit:
        return PurePosixPath(weights.model)
    repository = cache.folder_name(weights.model)
    return PurePosixPath(Inside.CACHE, "hub", repository, "snapshots", weights.commit)


def _mounts(weights: protocol.Weights) -> Iterator[tuple[PurePosixPath, Path]]:
    """A model's repository, and each file that is linked from outside it.

    `hf` links blobs that several models share. A folder is among the container's own mounts.
    """
    folder, inside = cache.folder_of(weights), _inside(weights)
    if not folder.is_dir():  # Docker would make it, on the root disk if its own is not mounted
        raise Absent(f"{folder} is missing. Mount its disk, or run `pulumi up --refresh`.")
    mounted = inside
    if weights.commit:
        mounted = inside.parents[1]
        yield mounted, folder.parents[1]
    for file in sorted(each for each in folder.rglob("*") if each.is_file()):
        link, seen = file, inside / file.relative_to(folder)
        while link.is_symlink() and seen.is_relative_to(mounted):
            target = link.readlink()
            link = link.parent.resolve() / target
            seen = PurePosixPath(os.path.normpath(seen.parent / target))
        if not seen.is_relative_to(mounted):
            yield seen, file.resolve()
