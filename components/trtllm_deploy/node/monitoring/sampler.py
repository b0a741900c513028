"""Keeps the latest samples. Each source has a thread, so one that hangs holds up no other."""

import json
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from .. import protocol
from ..diagnosis.messages import describe
from ..protocol import Sample, Slot
from . import devices, replicas, requests

Source = Callable[[], Iterable[Sample]]
STALE_SECONDS = 60


class Sampler:
    def __init__(self, wanted: protocol.Measure, host_seconds: float) -> None:
        self._latest: dict[str, tuple[float, list[Sample] | None]] = {}
        self.add("gpus", devices.gpus, host_seconds)
        self.add("memory", devices.memory, host_seconds)
        self.add("requests", requests.Counts(wanted.models), 1)
        for name, model in wanted.models.items():
            slot, labels = Slot(name), {"model": model, "slot": name}
            self.add(f"supervisor {name}".strip(), partial(replicas.supervisor, slot, labels), 2)
            self.add(f"engine {name}".strip(), replicas.Load(slot, labels), 1)

    def add(self, name: str, source: Source, pause: float) -> None:
        def keep_reading() -> None:
            said = ""
            while True:
                try:
                    self._latest[name], said = (time.monotonic(), list(source())), ""
                except Exception as error:
                    self._latest[name] = time.monotonic(), None
                    if said != (said := describe(error)):
                        print(f"Cannot read {name}: {said}", file=sys.stderr, flush=True)
                time.sleep(pause)

        threading.Thread(target=keep_reading, daemon=True).start()

    def samples(self) -> list[Sample]:
        found = []
        for name, (when, samples) in self._latest.copy().items():
            works = samples is not None and time.monotonic() - when < STALE_SECONDS
            found += [Sample("source_up", works, {"source": name}), *((works and samples) or ())]
        return found


def observe(models: str, pause: str) -> None:
    """For `top`: prints a line of samples every `pause` seconds, until stdin closes."""
    sampler = Sampler(protocol.Measure(json.loads(models)), float(pause))
    while not select.select([sys.stdin], [], [], float(pause))[0]:
        print(protocol.encode(sampler.samples()), flush=True)
