"""Whether the gateway wants each on-demand slot of this host awake. A reboot forgets it."""

from ..host import system
from ..protocol import Slot, paths

_FILE = paths.RUNTIME / "awake.json"


def is_awake(slot: Slot, otherwise: bool = False) -> bool:
    """`otherwise` is for a slot that the gateway has yet to learn of, and so has not closed."""
    return (system.load(dict[str, bool], _FILE) or {}).get(slot.name, otherwise)


def store(slots: dict[str, bool]) -> None:
    system.save(_FILE, slots)
