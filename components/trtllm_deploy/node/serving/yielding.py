"""Drains a replica that spans hosts when another model needs the room of one of its ranks.

A peer cannot log in to the head. So once the stack no longer wants the replica on those hosts, its
supervisor keeps asking them.
"""

import contextlib
import time

from .. import protocol
from ..cluster import peers
from ..host import docker, system
from ..protocol import Slot, paths
from ..protocol.errors import Failure
from . import draining, releases, stage

POLL_SECONDS = 4
HEAD_SECONDS = 15  # after this, a head that has not asked is taken to be down or out of the stack


def watch(container: protocol.Container) -> None:
    """A thread of the supervisor's."""
    slot = Slot(container.slot)
    while True:
        time.sleep(POLL_SECONDS)
        with contextlib.suppress(Failure, OSError):
            if not _is_leaving(slot, container.peers):
                continue
            if any(peers.ask_all(container.peers, "needs_room", slot.name, 8)):
                with draining.drained(slot, slot.unit(container.name)):
                    peers.ask_all(container.peers, "vacate", slot.name, 8)


def _is_leaving(slot: Slot, others: list[str]) -> bool:
    plan, staged = system.load(protocol.Assignment, paths.ASSIGNMENT), stage.staged(slot)
    left = (plan and slot.name not in plan.slots) or (staged and staged.peers != others)
    return bool(left) and releases.status(slot).phase == "serving"


def needs_room(request: str) -> bool:
    """Asked by the head of the slot of this name, which drains it if the answer is yes."""
    slot = Slot(request)
    if needed := slot.evicted.exists():
        system.save(slot.draining, time.time() + draining.DRAIN_SECONDS + 30)
    return needed


def await_head(slot: Slot) -> None:
    """On a peer that has marked its rank as evicted. Returns once the rank may be removed."""
    started = time.time()
    while slot.containers & docker.containers().keys():
        if time.time() > max(started + HEAD_SECONDS, system.load(float, slot.draining) or 0):
            break
        time.sleep(0.5)
    system.remove(slot.draining)
