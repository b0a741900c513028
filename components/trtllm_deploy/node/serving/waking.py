"""Whether a slot's engine is to run now. Only one that loads on demand ever sleeps."""

import time

from ..host import jobs, system, systemd
from ..protocol import ALWAYS, ON_DEMAND, Place, Slot
from . import sharing, wishes

POLL_SECONDS = 0.05
RECHECK_SECONDS = 1  # of what only an `up` changes


class Waking:
    def __init__(self, slot: Slot, *, on_demand: bool) -> None:
        """`on_demand` is what the slot was when its supervisor last ran."""
        self._slot, self._checked = slot, -float("inf")
        self._awake = False
        self.on_demand, self.on_trial = on_demand, False

    def is_wanted(self) -> bool:
        """Once a release on trial has been woken, it runs until `activate` has seen it generate."""
        if time.monotonic() > self._checked + RECHECK_SECONDS:
            self._checked = time.monotonic()
            # One that has left the stack stays as it was, until it is removed.
            was = Place(self._slot.name, load=ON_DEMAND if self.on_demand else ALWAYS)
            self.on_demand = sharing.wanted(was).load == ON_DEMAND
            self.on_trial = self.on_demand and self._is_on_trial()
        held = self._awake and self.on_trial
        self._awake = (
            not self.on_demand or held or wishes.is_awake(self._slot, otherwise=self._awake)
        )
        return self._awake

    def _is_on_trial(self) -> bool:
        slot = self._slot
        is_tried = system.read(slot.trial) not in ("", system.read(slot.current))
        return is_tried and systemd.is_active(jobs.PREFIX + slot.job("activate"))
