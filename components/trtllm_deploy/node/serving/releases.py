"""A slot's releases, which never change once written, and its supervisor's status."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from .. import protocol
from ..host import ledger, system
from ..protocol import Slot
from ..protocol.errors import Failure


@dataclass
class Status:
    release: str = ""
    boot: str = ""
    # Also waiting, loading, serving and gave-up. On demand, also asleep, asking (for room to prove
    # a new release), stopping and failed.
    phase: str = "stopped"
    on_demand: bool = False
    detail: str = ""
    launched: float = 0
    starts: int = 0  # since it last served for five minutes; `maxRestarts` limits this
    restarts: int = 0
    failure: str = ""
    warnings: list[str] = field(default_factory=list)
    load_seconds: float = 0
    tokens_per_step: float = 0  # above 1 if speculation works
    overdue: bool = False  # serving, but the probe has had no answer for longer than usual

    @property
    def is_healthy(self) -> bool:
        return self.phase == "serving" or (self.on_demand and self.phase != "stopped")


def units() -> dict[Slot, str]:
    """The slots whose head is this host, each with its systemd unit."""
    found = [(Slot.of_part(e.part), e.name) for e in ledger.read().entries if e.kind == "unit"]
    return {slot: unit for slot, unit in found if slot}


def status(slot: Slot) -> Status:
    """A damaged file counts as missing. The supervisor writes it again at its next change."""
    for file in slot.status_files:
        if found := system.load(Status, file):
            return found
    return Status()


def status_of(slot: Slot, identity: str) -> Status:
    """The status, unless it was left by another release."""
    found = status(slot)
    return found if found.release == identity else Status()


def publish(slot: Slot, status: Status) -> None:
    for file in slot.status_files:
        save_if_possible(file, status)


def save_if_possible(file: Path, record: object) -> None:
    with contextlib.suppress(OSError):  # a full disk is no reason to stop serving
        system.save(file, record)


def takes_requests(slot: Slot) -> bool:
    """Whether a gateway should send new requests to this slot."""
    found, draining = status(slot), time.time() < (system.load(float, slot.draining) or 0)
    return found.phase == "serving" and not found.overdue and not draining


def serving() -> dict[str, int]:
    """The slots to which a gateway should send new requests, each with its engine's port."""
    return {slot.name: port(slot) for slot in units() if takes_requests(slot)}


def outgoing(slot: Slot) -> protocol.Place | None:
    """What its old container has during a handover. It has no port once it is draining."""
    return system.load(protocol.Place, slot.outgoing.occupied)


def handing_over() -> dict[str, int]:
    """The slots whose old container takes requests, each with that one's port."""
    return {slot.name: old.port for slot in units() if (old := outgoing(slot)) and old.port}


def port(slot: Slot) -> int:
    """That of the release which its supervisor last ran, or 0."""
    with contextlib.suppress(Failure):
        return load(slot, status(slot).release).server.port
    return 0


def options_file(slot: Slot, identity: str) -> Path:
    return slot.releases / identity / "options.yaml"


def write(slot: Slot, release: protocol.Release) -> str:
    identity = protocol.digest(release)
    system.write(options_file(slot, identity), release.server.options)
    system.save(slot.releases / identity / "release.json", release)
    return identity


def load(slot: Slot, identity: str) -> protocol.Release:
    if release := system.load(protocol.Release, slot.releases / identity / "release.json"):
        return release
    raise Failure("The release's description is missing. Run `pulumi up --refresh`.")


def wanted(slot: Slot) -> str:
    """The id of the release that the supervisor is to run."""
    return system.read(slot.trial) or system.read(slot.current)


def prune(slot: Slot, keep: str) -> None:
    for folder in slot.releases.glob("*"):
        if folder.name != keep:
            system.remove(folder)
