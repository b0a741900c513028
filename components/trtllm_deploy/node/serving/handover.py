"""Lets a model's only replica serve on its old port while it loads on a new one.

The old container is renamed, so that the slot's restart passes it by. Nothing restarts it. To the
other slots, it is one that has left the stack.
"""

import contextlib
import dataclasses

from ..host import docker, jobs, system
from ..protocol import Place, Slot
from ..protocol.errors import Failure
from . import draining, releases


def begin(old: Place) -> None:
    slot = Slot(old.slot)
    system.save(slot.outgoing.occupied, dataclasses.replace(old, slot=slot.outgoing.name))
    system.run("docker", "rename", *(each.container(group=False) for each in (slot, slot.outgoing)))


def end(slot: Slot) -> None:
    """Drains and removes the old container, if there is one."""
    if not (old := releases.outgoing(slot)):
        return
    container = slot.outgoing.container(group=False)
    jobs.progress(f"Waiting for the open requests on port {old.port} to end")
    draining.await_gateway()  # which has to see the new port before it loses the old
    system.save(slot.outgoing.occupied, dataclasses.replace(old, port=0))
    draining.await_gateway()
    with contextlib.suppress(Failure):  # it has ended by itself
        draining.await_quiet(lambda: draining.connections_to(container, old.port))
    docker.remove(container)
    system.remove(slot.outgoing.evicted)
    system.remove(slot.outgoing.occupied)
