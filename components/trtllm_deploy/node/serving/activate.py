"""Switches a slot to a release and waits until it generates, or restores the last one that did.

The rollback happens here, so that Pulumi's state never records a release that failed.
"""

import contextlib
import dataclasses
import time
from typing import Any

from .. import protocol
from ..cluster import peers
from ..diagnosis.messages import describe
from ..host import jobs, ledger, system, systemd
from ..protocol import Slot, paths
from ..protocol.errors import Failure
from . import guidance, releases, sharing, stage
from .gateway.change import making_way

WAIT_SECONDS = 120  # for peers, memory and the port. `startSeconds` limits the load


def activate(request: protocol.Activate) -> dict[str, Any]:
    container = stage.load(request.container)
    slot = Slot(container.slot)
    unit = slot.unit(container.name)
    identity = releases.write(slot, _release(slot, container, request))
    ledger.hold(slot.part, request.owner)
    if (former := releases.units().get(slot, unit)) != unit:  # one host became a group, or back
        systemd.uninstall(former)
    was_running, old_limits = systemd.is_enabled(unit), system.read(slot.limits)
    # Limits are not part of a release: the supervisor reads new ones while it runs.
    ledger.write(slot.part, slot.limits, protocol.encode(request.limits))
    unit_changed = systemd.install(slot, unit, enabled=request.running)
    if not request.running:
        sharing.stop(slot, unit)
        system.remove(slot.trial)
        return {"release": identity, "launched": 0}
    with making_way(request.server.port):
        try:
            restart = unit_changed or _lost_a_rank(container, identity)
            status = _switch(container, identity, request.limits, restart=restart)
        except (Failure, OSError) as error:
            with contextlib.suppress(OSError):
                ledger.write(slot.part, slot.limits, old_limits or protocol.encode(request.limits))
            outcome = _roll_back(container, identity, request.limits, was_running=was_running)
            raise Failure(f"{describe(error)}\n{outcome}") from None
    system.write(slot.current, identity)
    system.remove(slot.trial)
    releases.prune(slot, keep=identity)
    if stage.prune(prune := protocol.Prune(slot.name, container.id)):
        peers.ask_all(container.peers, "prune", prune)
    return {"release": identity, "launched": status.launched, "warnings": status.warnings}


def _release(slot: Slot, on: protocol.Container, request: protocol.Activate) -> protocol.Release:
    """Adds the option for the engine's own metrics, unless the user's options have it.

    An engine keeps it until its next change, so that removing monitoring restarts nothing.
    """
    server = guidance.allowed(request.server, on.model)
    options = f"{server.options}{protocol.ENGINE_METRICS}\n"
    measured = protocol.Release(on.id, dataclasses.replace(server, options=options))
    wanted = request.engine_metrics or system.read(slot.current) == protocol.digest(measured)
    if wanted and "\nreturn_perf_metrics:" not in f"\n{server.options}":
        return measured
    return protocol.Release(on.id, server)


def _lost_a_rank(container: protocol.Container, identity: str) -> bool:
    """If a peer was replaced, its rank is gone, though the supervisor may not have noticed yet."""
    status = releases.status(Slot(container.slot))
    looks_well = (status.release, status.phase) == (identity, "serving")
    return looks_well and False in peers.ask_all(container.peers, "has_rank", container.slot)


def _switch(
    container: protocol.Container, identity: str, limits: protocol.Limits, *, restart: bool = False
) -> releases.Status:
    slot = Slot(container.slot)
    unit, before = slot.unit(container.name), releases.status(slot)
    system.write(slot.trial, identity)
    if not restart and before.release == identity and systemd.state(unit) == "active":
        if before.phase == "waiting":  # after a reboot, an evicted slot waits for its GPU
            _evict(container)
        return _follow(slot, unit, identity, limits, failures=before.restarts)
    jobs.progress("Stopping the old release" if systemd.is_active(unit) else "Starting")
    _evict(container)
    with sharing.drained(slot, unit):
        if releases.status(slot).release == identity:  # so that its restart count resets
            systemd.stop(unit)
            for file in slot.status_files:
                system.remove(file)
        systemd.restart(unit)
    return _follow(slot, unit, identity, limits, failures=0)


def _evict(container: protocol.Container) -> None:
    sharing.evict(container.id)
    if container.slot or system.read(paths.ASSIGNED):
        peers.ask_all(container.peers, "evict", container.id, sharing.DRAIN_SECONDS + 200)


def _reinstate(container: protocol.Container) -> None:
    sharing.reinstate()
    peers.ask_all(container.peers, "reinstate")


def _follow(
    slot: Slot, unit: str, identity: str, limits: protocol.Limits, failures: int
) -> releases.Status:
    """Waits until the supervisor reports that the model generates, or that a start has failed."""
    started = checked = time.monotonic()
    while (status := releases.status_of(slot, identity)).phase != "serving":
        now = time.monotonic()
        if status.restarts > failures:
            raise Failure(status.failure)
        if status.phase != "loading" and now - started > WAIT_SECONDS:
            raise Failure(f"The server could not start within {WAIT_SECONDS} s: {status.detail}")
        if now - started > 2 * WAIT_SECONDS + limits.start_seconds + limits.stall_seconds:
            raise Failure(f"The supervisor has stopped reporting. See `journalctl -u {unit}`.")
        if now - checked > 2:
            checked = now
            if systemd.state(unit) != "active":
                journal = system.attempt("journalctl", "-u", unit, "-n", "20", "-o", "cat").stdout
                raise system.failed(f"The unit {unit} stopped", journal)
        if status.detail:
            minutes = int(now - started) // 60
            jobs.progress(
                f"{status.phase.capitalize()}: {status.detail}"
                + (f" ({minutes} min)" if minutes else "")
            )
        time.sleep(0.03)
    return status


def _roll_back(
    failed: protocol.Container, identity: str, limits: protocol.Limits, *, was_running: bool
) -> str:
    """Restores the last good release if it can, and says what is serving now."""
    slot = Slot(failed.slot)
    unit, good = slot.unit(failed.name), system.read(slot.current)
    system.remove(slot.trial)
    if was_running and good == identity:
        return "This release worked before, so the supervisor keeps trying."
    why = "There is no earlier release to go back to."
    if was_running and good:
        try:
            earlier = stage.load(releases.load(slot, good).container)
            why = "A change of head, topology or fabric cannot be rolled back."
            if (earlier.name, earlier.peers) == (failed.name, failed.peers):
                jobs.progress("The new release failed. Restoring the previous one")
                _switch(earlier, good, system.load(protocol.Limits, slot.limits) or limits)
                _reinstate(failed)
                return "The previous release was restored and is serving."
        except Failure:
            return f"The previous release failed too: see `journalctl -u {unit}`."
        finally:
            system.remove(slot.trial)
    systemd.stop(unit)
    systemd.install(slot, unit, enabled=False)
    _reinstate(failed)
    what = f"This replica of {slot.name} is not" if slot.name else "Nothing is"
    return f"{why} {what} serving. The whole log: `journalctl -u {unit}`."
