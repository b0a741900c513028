"""Stores how this host is to run a container. A running container is not touched."""

import contextlib
import dataclasses
from pathlib import Path

from .. import protocol
from ..artifacts import cache, container_view, holds
from ..host import machine, system
from ..protocol import Slot, paths
from ..protocol.errors import Failure


def stage(request: protocol.Container) -> None:
    for weights in filter(None, (request.model, request.draft)):
        if gaps := cache.gaps(weights):
            remedy = (
                "Run `pulumi up --refresh`."
                if weights.commit
                else "Every host needs the whole folder."
            )
            raise Failure(f"{weights.model} lacks {', '.join(gaps[:3])} here. {remedy}")
    for source in request.mounts:
        if not Path(source).exists():  # Docker would make a folder of it
            raise Failure(f"{source} does not exist here. Create it, or correct `mounts`.")
    folder = paths.CONTAINERS / request.id
    system.write(folder / "hostfile", request.hostfile)
    container_view.write(request)
    described = dataclasses.replace(request, unified_memory=machine.unified_memory())
    system.save(folder / "container.json", described)
    system.write(Slot(request.slot).staged, request.id)
    holds.release(request, stored())


def load(identity: str) -> protocol.Container:
    if container := system.load(protocol.Container, paths.CONTAINERS / identity / "container.json"):
        return container
    raise Failure("The container's description is missing. Run `pulumi up --refresh`.")


def stored() -> list[protocol.Container]:
    """Every container description on this host that can be read."""
    found = []
    for folder in sorted(paths.CONTAINERS.glob("*")):
        with contextlib.suppress(Failure):
            found.append(load(folder.name))
    return found


def staged(slot: Slot) -> protocol.Container | None:
    identity = system.read(slot.staged)
    return load(identity) if identity else None


def prune(request: protocol.Prune) -> bool:
    """Removes a slot's container descriptions but for the serving and the staged one."""
    keep = (request.serving, system.read(Slot(request.slot).staged))
    old = [each.id for each in stored() if each.slot == request.slot and each.id not in keep]
    for identity in old:
        system.remove(paths.CONTAINERS / identity)
    return bool(old)
