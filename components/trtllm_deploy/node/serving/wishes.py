"""The on-demand slots of this host that the gateway wants awake. A reboot forgets them."""

from ..host import system
from ..protocol import Slot, paths

_FILE = paths.RUNTIME / "awake.json"


def is_awake(slot: Slot) -> bool:
    return slot.name in (system.load(list[str], _FILE) or ())


def store(slots: list[str]) -> None:
    system.save(_FILE, slots)
