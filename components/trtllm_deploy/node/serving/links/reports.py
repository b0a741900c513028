"""What a host says about its replicas."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from ... import protocol
from ...host import system
from ...protocol import Slot, paths
from ...protocol.errors import Failure
from .. import releases

FOLDER = paths.RUNTIME / "links"
PAUSE = 0.2
SILENCE_SECONDS = 5  # a host that has not reported for this long gets no requests


@dataclass(frozen=True)
class Report:
    serving: dict[str, int]  # the port of each slot that takes requests
    slots: dict[str, list[int]]  # the ports of each slot's releases, one of which a rollback needs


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
    return Report(releases.serving(), {slot.name: _ports(slot) for slot in releases.units()})


def _ports(slot: Slot) -> list[int]:
    ports = set()
    for folder in slot.releases.glob("*"):
        with contextlib.suppress(Failure):  # it is being written or removed
            ports.add(releases.load(slot, folder.name).server.port)
    return sorted(ports)


def file(host: str) -> Path:
    return FOLDER / f"{protocol.digest(host)}.json"


def heard(host: str) -> Heard:
    return system.load(Heard, file(host)) or Heard(host)


def everyone() -> list[Heard]:
    return list(filter(None, (system.load(Heard, each) for each in FOLDER.glob("[!.]*.json"))))
