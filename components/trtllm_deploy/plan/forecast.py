"""What an `up` will do to each model, in plain words."""

import enum
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..node import protocol
from . import containers, server
from .placement import Placed


def fingerprint(placed: Placed, *, is_open: bool) -> str:
    """Changes with every setting that restarts the replica, and with no other."""
    sources = server.source(placed.entry), server.draft_of(placed.entry)
    weights = protocol.Weights(placed.entry.model, "any commit")
    wanted = containers.wanted(placed, "", weights, None, is_open=is_open)
    engine = server.server_of(placed, 1 if placed.entry.memory_share else None, is_open=is_open)
    return protocol.digest(sources, placed.hosts, containers.containers(wanted, []), engine)


class Step(enum.Enum):
    """What becomes of one replica that the program declares."""

    UNTOUCHED = enum.auto()
    STAYS = enum.auto()  # its step runs, and finds nothing to restart
    CHECKED = enum.auto()  # it restarts only if a step before it finds something new
    RESTARTS = enum.auto()
    STARTS = enum.auto()
    STOPS = enum.auto()


@dataclass(frozen=True)
class Where:
    """A replica's place on each of its hosts. `model` is how its model is called in a sentence."""

    model: str
    places: dict[str, protocol.Place]

    @property
    def load(self) -> str:
        return next(iter(self.places.values())).load

    @property
    def runs(self) -> bool:
        return self.load != protocol.NEVER


@dataclass(frozen=True)
class Roster:
    """Every replica, by the name of its component."""

    replicas: dict[str, Where] = field(default_factory=dict)

    def on(self, host: str) -> protocol.Assignment:
        here = (each for each in self.replicas.values() if host in each.places)
        return protocol.Assignment([each.places[host] for each in here])


def sentences(
    old: Roster, new: Roster, steps: Mapping[str, Step], shareable: Mapping[str, float]
) -> list[str]:
    """One for each model that changes. `shareable` has the bytes that models may have of a GPU."""
    obstacles = _obstacles(old, new, shareable)
    evicted = {each for found in obstacles.values() for each in found}
    models: dict[str, list[str]] = defaultdict(list)
    for name, where in (old.replicas | new.replicas).items():
        models[where.model].append(name)
    said = []
    for model, names in models.items():
        own = {name: steps[name] for name in names if name in steps}
        left = [name for name in names if name not in steps and old.replicas[name].runs]
        running = [name for name in own if new.replicas[name].runs]
        # Those that serve throughout, and those that serve while another of them restarts.
        steady = [n for n in running if own[n] in (Step.UNTOUCHED, Step.STAYS, Step.CHECKED)]
        starts_first = running and not any(obstacles[name] for name in running)
        steady += [name for name in left if starts_first or name not in evicted]
        steady += [name for name in running if _hands_over(old, new, name, shareable)]
        turns = [n for n in running if own[n] is Step.RESTARTS or obstacles[n].isdisjoint(names)]
        rolls = Step.RESTARTS in own.values() and len(turns) > 1
        added = [new.replicas[name] for name in running if own[name] is Step.STARTS]
        gone = [old.replicas[name] for name in left]
        was, now = ({r.replicas[n].load for n in names if n in r.replicas} for r in (old, new))
        phrase = _phrase(list(own.values()), added, gone, len(running), bool(steady) or rolls)
        if protocol.ON_DEMAND in was | now and running:
            phrase = _on_demand(set(own.values()), was, now) or phrase
        if phrase:
            said.append(f"{model} {phrase}.")
    return said


def _phrase(
    steps: list[Step], added: list[Where], gone: list[Where], running: int, up: bool
) -> str:
    if not steps:
        return "is removed, once its open requests have ended"
    if not running:
        return "stops, once its open requests have ended" if Step.STOPS in steps or gone else ""
    if len(added) == running and not gone:
        return f"starts on {_hosts(added)}"
    parts = []
    if Step.RESTARTS in steps:
        parts.append("rolls" if up and running > 1 else "restarts")
    if added and gone:
        parts.append(f"moves from {_hosts(gone)} to {_hosts(added)}")
    elif added or gone:
        count = "a replica" if len(added or gone) == 1 else f"{len(added or gone)} replicas"
        parts.append(f"{'gains' if added else 'loses'} {count} on {_hosts(added or gone)}")
    if Step.STOPS in steps:
        parts.append("pauses a replica")
    if parts:
        return " and ".join(parts) + (
            ", with no downtime" if up else ", and is down while it loads"
        )
    if Step.CHECKED in steps:
        return "is checked, and restarts only if it is down or its weights, image or fabric differ"
    return "goes on serving, with no restart" if Step.STAYS in steps else ""


def _on_demand(steps: set[Step], was: set[str], now: set[str]) -> str:
    if protocol.ALWAYS in now:
        return "loads, and from now on stays loaded"
    if steps & {Step.STARTS, Step.RESTARTS}:
        return "loads once to prove that it works, and then sleeps until it is asked for"
    if protocol.ALWAYS in was:
        return "goes to sleep until it is asked for"
    return "is not loaded again" if steps == {Step.STAYS} else ""


def _hosts(replicas: list[Where]) -> str:
    return ", ".join(dict.fromkeys("+".join(each.places) for each in replicas))


def _hands_over(old: Roster, new: Roster, name: str, shareable: Mapping[str, float]) -> bool:
    before, after = old.replicas.get(name), new.replicas[name]
    if not before or len(after.places) > 1 or before.places.keys() != after.places.keys():
        return False
    ((host, place),) = after.places.items()
    occupied = old.on(host).running
    return new.on(host).hands_over(before.places[host], place, occupied, shareable[host])


def _obstacles(old: Roster, new: Roster, shareable: Mapping[str, float]) -> dict[str, set[str]]:
    """For each replica, the former ones that are in its way, by the rule that the hosts follow."""
    owners = {
        (host, place.slot): name
        for name, where in old.replicas.items()
        for host, place in where.places.items()
        if place.load == protocol.ALWAYS
    }
    found: dict[str, set[str]] = defaultdict(set)
    for name, where in new.replicas.items():
        for host, place in where.places.items() if where.runs else ():
            slots = new.on(host).obstacles(place, old.on(host).running, shareable[host])
            found[name] |= {owners.get((host, slot), name) for slot in [*slots, place.slot]}
        found[name].discard(name)
    return found
