"""A slot is one server's place on a host: its unit, container, releases and status."""

from dataclasses import dataclass
from pathlib import Path

from . import paths
from .servers import MULTI, NAMES, SINGLE

TEMPLATE = "trtllm-model@"  # of the named slots' units
_CONTAINER = "trtllm-model-"


@dataclass(frozen=True)
class Slot:
    """The slot with no name has the unit and the container that NVIDIA's guides name."""

    name: str = ""

    @classmethod
    def of_part(cls, part: str) -> "Slot | None":
        kind, _, name = part.partition("@")
        return cls(name) if kind == "model" else None

    @classmethod
    def of_container(cls, container: str) -> "Slot | None":
        if container in NAMES:
            return cls()
        return cls(container.removeprefix(_CONTAINER)) if container.startswith(_CONTAINER) else None

    @property
    def part(self) -> str:
        """Its part of the ledger."""
        return f"model@{self.name}" if self.name else "model"

    @property
    def outgoing(self) -> "Slot":
        """Has its old container during a handover. No model's name begins like this."""
        return Slot(f"_old-{self.name}")

    def job(self, kind: str) -> str:
        return f"{kind}-{self.name}" if self.name else kind

    def container(self, *, group: bool) -> str:
        return _CONTAINER + self.name if self.name else MULTI if group else SINGLE

    @property
    def containers(self) -> set[str]:
        """Every name that its container can have."""
        return {self.container(group=True), self.container(group=False)}

    def unit(self, container: str) -> str:
        return TEMPLATE + self.name if self.name else container

    @property
    def staged(self) -> Path:
        """Holds the id of the container that the last `up` planned."""
        return self._own(paths.STAGED)

    @property
    def releases(self) -> Path:
        return self._own(paths.RELEASES)

    @property
    def current(self) -> Path:
        """Holds the id of the last release that generated."""
        return self._own(paths.CURRENT)

    @property
    def trial(self) -> Path:
        """Holds the id of the release that is being tried. A reboot forgets it."""
        return self._own(paths.TRIAL)

    @property
    def limits(self) -> Path:
        return self._own(paths.LIMITS)

    @property
    def draining(self) -> Path:
        """Holds the time until which the slot is to get no new requests."""
        return self._own(paths.RUNTIME / "draining")

    @property
    def occupied(self) -> Path:
        """Holds the Place of the container that was last started."""
        return self._own(paths.RUNTIME / "occupied")

    @property
    def evicted(self) -> Path:
        """Holds the name of the slot for which this one was stopped."""
        return self._own(paths.CONFIG / "evicted")

    @property
    def status_files(self) -> tuple[Path, Path]:
        """One copy in memory, which a full disk cannot stop, and one that survives a reboot."""
        return self._own(paths.RUNTIME / paths.STATUS.name), self._own(paths.STATUS)

    @property
    def files(self) -> tuple[Path, ...]:
        """What is removed with its part of the ledger."""
        marks = self.trial, self.draining, self.evicted
        return self.current, *marks, *self.status_files, self.releases

    def _own(self, path: Path) -> Path:
        return path.parent / "slots" / f"{self.name}.{path.name}" if self.name else path
