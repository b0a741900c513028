"""A replica, as its supervisor and its engine describe it."""

from collections.abc import Iterator

from .. import protocol
from ..artifacts import holds
from ..host import jobs, system, systemd
from ..protocol import Sample, Slot
from ..serving import releases, stage
from ..serving.links import reports
from .iterations import Engine


def release(slot: Slot) -> protocol.Release:
    return releases.load(slot, releases.status(slot).release)


def supervisor(slot: Slot, labels: dict[str, str]) -> Iterator[Sample]:
    if not (unit := releases.units().get(slot)):
        return
    status = releases.status(slot)
    if status.phase != "gave-up" and not systemd.is_active(unit):
        status.phase, status.detail = "stopped", f"start it with `sudo systemctl start {unit}`"
    serving = status.phase == "serving" and not status.overdue
    sleeps = status.on_demand and status.phase not in ("serving", "stopped", "gave-up")
    wanted = systemd.is_enabled(unit) and not sleeps and not _is_changing(slot)
    yield Sample("replica_wanted", wanted, labels)
    yield Sample("replica_serving", serving, labels)
    yield Sample("replica_phase", 1, labels | {"phase": status.phase})
    yield Sample("replica_restarts_total", status.restarts, labels)
    yield Sample("replica_load_seconds", status.load_seconds, labels)
    if text := diagnosis(status):
        yield Sample("replica_diagnosis", 1, labels | {"diagnosis": text})


def _is_changing(slot: Slot) -> bool:
    """Only while `activate` runs: one that was killed leaves its trial behind."""
    is_tried = system.read(slot.trial) not in ("", system.read(slot.current))
    return is_tried and systemd.is_active(jobs.PREFIX + slot.job("activate"))


def diagnosis(status: releases.Status) -> str:
    lines = [f"Last failure: {failure}"] if (failure := reports.last_failure(status)) else []
    if status.phase != "serving":
        lines.insert(0, ": ".join(filter(None, (f"Phase {status.phase}", status.detail))))
    elif status.overdue:
        lines.insert(0, "The server is up, but has stopped answering the supervisor's probe")
    return "\n".join(lines)


class Load:
    """Follows a slot's engine from one run to the next."""

    def __init__(self, slot: Slot, labels: dict[str, str]) -> None:
        self._slot, self._labels = slot, labels
        self._engine, self._launched = Engine(0, 0), 0.0

    def __call__(self) -> Iterator[Sample]:
        status, gauges = releases.status(self._slot), {}
        if status.phase == "serving":
            if status.launched != self._launched:
                self._engine, self._launched = self._find_engine(), status.launched
            # Without the lock, the exporter and `top` would take each other's reads for requests.
            with holds.lock("step records", self._slot.name):
                gauges = self._engine.look()
        yield from (Sample(name, value, self._labels) for name, value in gauges.items())

    def _find_engine(self) -> Engine:
        running = release(self._slot)
        name, options = stage.load(running.container).name, running.server.options.splitlines()
        return Engine(
            running.server.port,
            int(system.run("docker", "inspect", "--format", "{{.State.Pid}}", name)),
            has_steps="enable_iter_perf_stats: true" in options,
            has_own_metrics=protocol.ENGINE_METRICS in options,
        )
