"""Makes room for a replica on all its hosts, before it starts. Runs on its head."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable

from .. import protocol
from ..cluster import peers
from ..host import jobs
from ..protocol import Obstacles, Place
from ..protocol.errors import Failure
from . import draining, sharing

TURN_SECONDS = draining.DRAIN_SECONDS + 120  # for a slot to drain and stop
POLL_SECONDS = 2


def survey(place: Place, others: list[str]) -> dict[str, Obstacles]:
    """By peer address, and "" for this host. A peer that does not answer is left out."""
    answers = peers.ask_all(others, "obstacles", _as_rank(place))
    found = {peer: protocol.decode(Obstacles, a) for peer, a in zip(others, answers, strict=True)}
    return {"": sharing.obstacles(place)} | {peer: each for peer, each in found.items() if each}


def make(place: Place, others: list[str], start_seconds: float, stop: Callable[[], None]) -> None:
    """Evicts what has left the stack, and waits for the neighbours that are moving.

    The old release serves meanwhile, unless a neighbour is waiting for it too: then `stop` ends it.
    """
    started, found = time.monotonic(), survey(place, others)
    if crowded := [host for host, each in found.items() if each.leaving]:
        peers.together(functools.partial(_evict, host, place) for host in crowded)
    while moving := [each for obstacles in found.values() for each in obstacles.waits_for]:
        names = ", ".join(dict.fromkeys(each.slot or "another model" for each in moving))
        if time.monotonic() - started > max(_patience(each, start_seconds) for each in moving):
            raise Failure(
                f"It needs the room of {names}, which has not moved. If that change has failed, "
                "correct it first."
            )
        if any(each.is_in_the_way for each in found.values()):
            stop()
        jobs.progress(f"Waiting for {names} to make room")
        time.sleep(POLL_SECONDS)
        found = survey(place, others)


def take_gateways_port(port: int, undo: contextlib.ExitStack) -> None:
    if draining.has_gateway():
        from .gateway import change  # slow to import

        if change.give_up_port(port):
            undo.callback(change.take_port)


def give_back(slot: str, others: list[str]) -> None:
    sharing.reinstate(slot)
    peers.ask_all(others, "reinstate", slot)


def _as_rank(place: Place) -> Place:
    return dataclasses.replace(place, port=0)


def _evict(host: str, place: Place) -> None:
    if host:
        peers.ask(host, "evict", _as_rank(place), TURN_SECONDS + 120)
    else:
        sharing.evict(place)


def _patience(neighbour: Place, start_seconds: float) -> float:
    """A neighbour drains when its turn has come, which is after its other replicas have loaded."""
    return TURN_SECONDS + (neighbour.replicas - 1) * (TURN_SECONDS + start_seconds)
