"""What a host says about its replicas."""

import contextlib
import functools
import time
from dataclasses import dataclass, field
from pathlib import Path

from ... import protocol
from ...host import system
from ...protocol import Slot, paths
from ...protocol.capabilities import Capabilities
from ...protocol.errors import Failure
from .. import releases, stage, wishes

FOLDER = paths.RUNTIME / "links"
PAUSE = 0.2
LONGEST_DIAGNOSIS = 1300
SILENCE_SECONDS = 5  # a host that has not reported for this long gets no requests


@dataclass(frozen=True)
class Sleeper:
    """A slot that loads on demand."""

    phase: str
    release: str
    wished: bool  # whether its host has been told to have it awake
    diagnosis: str = ""
    load_seconds: float = 0


@dataclass(frozen=True)
class Report:
    serving: dict[str, int]  # the port of each slot that takes requests
    slots: dict[str, list[int]]  # the ports of each slot's releases, one of which a rollback needs
    capabilities: dict[str, Capabilities] = field(default_factory=dict)  # of what each runs now
    sleepers: dict[str, Sleeper] = field(default_factory=dict)
    outgoing: dict[str, int] = field(default_factory=dict)  # old ports that still take requests


@dataclass(frozen=True)
class Heard:
    """The last that was heard over a link."""

    host: str
    report: Report | None = None
    at: float = 0  # on the monotonic clock
    problem: str = ""  # what ssh has said since

    @property
    def is_fresh(self) -> bool:
        return self.report is not None and time.monotonic() < self.at + SILENCE_SECONDS


def here() -> Report:
    statuses = {slot: releases.status(slot) for slot in releases.units()}
    # Until its supervisor has spoken, a slot's status is the one from before the reboot.
    current = {slot.name: slot for slot in statuses if slot.status_files[0].exists()}
    return Report(
        {name: port for name, port in releases.serving().items() if name in current},
        {slot.name: _ports(slot) for slot in statuses},
        {slot.name: can for slot in statuses if (can := _able(slot, statuses[slot].release))},
        {name: _sleeper(s, statuses[s]) for name, s in current.items() if statuses[s].on_demand},
        releases.handing_over(),
    )


def _sleeper(slot: Slot, status: releases.Status) -> Sleeper:
    cause = last_failure(status) if status.phase == "failed" else ""
    wished = wishes.is_awake(slot, otherwise=status.phase in ("waiting", "loading", "serving"))
    return Sleeper(status.phase, status.release, wished, cause, status.load_seconds)


def last_failure(status: releases.Status) -> str:
    """Leaves out the lines that are quoted from the engine's log, which could hold a prompt."""
    lines = [each for each in status.failure.splitlines() if not each.startswith((" ", "Found:"))]
    return "\n".join(lines)[:LONGEST_DIAGNOSIS]


@functools.cache  # a release never changes
def _able(slot: Slot, identity: str) -> Capabilities | None:
    with contextlib.suppress(Failure):  # it has not started yet
        release = releases.load(slot, identity)
        own = stage.load(release.container).model.context
        return release.server.capabilities.within(own)
    return None


def _ports(slot: Slot) -> list[int]:
    ports = set()
    for folder in slot.releases.glob("*"):
        with contextlib.suppress(Failure):  # it is being written or removed
            ports.add(releases.load(slot, folder.name).server.port)
    return sorted(ports)


def file(host: str) -> Path:
    return FOLDER / f"{protocol.digest(host)}.json"


def wishes_for(host: str) -> Path:
    """Has the wishes for its on-demand slots, as a line for the link to pass on."""
    return file(host).with_suffix(".wishes")


def heard(host: str) -> Heard:
    return system.load(Heard, file(host)) or Heard(host)


def everyone() -> list[Heard]:
    return list(filter(None, (system.load(Heard, each) for each in FOLDER.glob("[!.]*.json"))))
