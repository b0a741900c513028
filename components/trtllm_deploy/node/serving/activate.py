"""Switches a slot to a release and waits until it generates, or restores the last one that did.

The rollback happens here, so that Pulumi's state never records a release that failed.
"""

import contextlib
import dataclasses
import functools
import time
from typing import Any

from .. import protocol
from ..cluster import peers
from ..diagnosis.messages import describe
from ..host import jobs, ledger, system, systemd
from ..protocol import Place, Slot
from ..protocol.errors import Failure
from . import draining, guidance, handover, releases, room, sharing, stage

WAIT_SECONDS = 120  # for peers, memory and the port. `startSeconds` limits the load


def start(request: protocol.Activate) -> dict[str, Any]:
    """The first pass of a rolling change: activates a replica only if it takes no requests.

    Once every replica has passed, each can be taken down while another serves. One that needs the
    room of another replica has to be left for its turn.
    """
    container = stage.load(request.container)
    slot, place = Slot(container.slot), Place.of(container, request.server.port)
    if not request.running:
        return activate(request)
    if request.on_demand or (releases.takes_requests(slot) and _is_whole(slot)):
        return {}
    if any(each.own_model for each in room.survey(place, container.peers).values()):
        return {}
    activate(request)
    if not system.wait(lambda: releases.takes_requests(slot), WAIT_SECONDS):
        raise Failure(
            "This replica does not answer, so the others were left serving. See "
            f"`trtllm-deploy logs --model {sharing.wanted(place).name}`."
        )
    return {}  # `activate` comes next, and reports


def activate(request: protocol.Activate) -> dict[str, Any]:
    container = stage.load(request.container)
    slot = Slot(container.slot)
    unit = slot.unit(container.name)
    identity = releases.write(slot, _release(slot, container, request))
    ledger.hold(slot.part, request.owner)
    if (former := releases.units().get(slot, unit)) != unit:  # one host became a group, or back
        draining.stop(slot, former)
        systemd.uninstall(former)
    was_running, old_limits = systemd.is_enabled(unit), system.read(slot.limits)
    # Limits are not part of a release: the supervisor reads new ones while it runs.
    ledger.write(slot.part, slot.limits, protocol.encode(request.limits))
    unit_changed = systemd.install(slot, unit, enabled=request.running)
    system.remove(slot.evicted)
    undo = contextlib.ExitStack()
    try:
        if not request.running:
            handover.end(slot)  # of a job that was killed
            draining.stop(slot, unit)
            return {"release": identity, "launched": 0}
        status = _try(container, identity, request, undo, restart=unit_changed)
        system.write(slot.current, identity)
    except (Failure, OSError) as error:
        with contextlib.suppress(OSError):
            ledger.write(slot.part, slot.limits, old_limits or protocol.encode(request.limits))
        with undo:
            outcome = _roll_back(container, identity, request.limits, was_running=was_running)
        raise Failure(f"{describe(error)}\n{outcome}") from None
    finally:  # also when the job is stopped
        system.remove(slot.trial)
        system.remove(slot.draining)
    releases.prune(slot, keep=identity)
    if stage.prune(prune := protocol.Prune(slot.name, container.id)):
        peers.ask_all(container.peers, "prune", prune)
    return {"release": identity, "launched": status.launched} | _remarks(request.server, status)


def _remarks(server: protocol.Server, status: releases.Status) -> dict[str, Any]:
    if not status.launched:  # it sleeps, and has not run since it was proved
        return {}
    notes, warnings = [], list(status.warnings)
    if status.tokens_per_step > 1:
        notes.append(f"Speculation is active: {status.tokens_per_step:.2f} tokens per step.")
    elif "\nspeculative_config:" in f"\n{server.options}":
        warnings.append(
            "Speculation is set up, but no draft was accepted in a test reply. Check that the "
            "draft model was made for this model."
        )
    return {"notes": notes, "warnings": warnings}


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


def _try(
    container: protocol.Container,
    identity: str,
    request: protocol.Activate,
    undo: contextlib.ExitStack,
    *,
    restart: bool,
) -> releases.Status:
    slot, place = Slot(container.slot), Place.of(container, request.server.port)
    before, old = releases.status(slot), None
    if not _has_its_room(slot, place, container.peers):
        stop = functools.partial(draining.stop, slot, slot.unit(container.name))
        room.make(place, container.peers, request.limits.start_seconds, stop)
        room.take_gateways_port(place.port, undo)
        old = _lone_place(slot, container)
    restart |= (before.release, before.phase) == (identity, "serving") and not _is_whole(slot)
    try:
        if old and sharing.hands_over(old, place):
            handover.begin(old)
        status = _switch(container, identity, request.limits, restart=restart)
    finally:
        handover.end(slot)
    if status != before and sharing.wanted(place).replicas > 1 and draining.has_gateway():
        time.sleep(draining.NOTICE_SECONDS / 2)  # for it to see this replica before the next drains
    return status


def _serving(slot: Slot) -> protocol.Container | None:
    unit = releases.units().get(slot)
    if unit and releases.status(slot).phase == "serving" and systemd.state(unit) == "active":
        with contextlib.suppress(Failure):
            return stage.load(releases.load(slot, releases.status(slot).release).container)
    return None


def _lone_place(slot: Slot, new: protocol.Container) -> Place | None:
    """Where it serves now, if it has one host and keeps to that."""
    old = _serving(slot)
    if not old or old.peers or new.peers or releases.status(slot).on_demand:
        return None
    return Place.of(old, releases.port(slot))


def _has_its_room(slot: Slot, place: Place, others: list[str]) -> bool:
    """True in most changes, which then need no login to a peer."""
    old = _serving(slot)
    return bool(old and old.peers == others and place.within(Place.of(old, releases.port(slot))))


def _is_whole(slot: Slot) -> bool:
    """If a peer was replaced, its rank is gone, though the supervisor may not have noticed yet."""
    running = _serving(slot)
    return bool(running and False not in peers.ask_all(running.peers, "has_rank", slot.name))


def _switch(
    container: protocol.Container, identity: str, limits: protocol.Limits, *, restart: bool = False
) -> releases.Status:
    slot = Slot(container.slot)
    unit, before = slot.unit(container.name), releases.status(slot)
    if not restart and before.release == identity and systemd.state(unit) == "active":
        system.write(slot.trial, identity)
        try:
            return _follow(slot, unit, identity, limits, failures=before.restarts)
        except Failure:
            # That start began before this `up`, which may have repaired what it lacked.
            if system.read(slot.current) != identity:
                raise
    with draining.drained(slot, unit):
        jobs.progress("Stopping the old release" if systemd.is_active(unit) else "Starting")
        system.write(slot.trial, identity)
        if releases.status(slot).release == identity:  # so that its restart count resets
            systemd.stop(unit)
            for file in slot.status_files:
                system.remove(file)
        systemd.restart(unit)
    return _follow(slot, unit, identity, limits, failures=0)


def _follow(
    slot: Slot, unit: str, identity: str, limits: protocol.Limits, failures: int
) -> releases.Status:
    """Waits until the supervisor reports that the model generates, or that a start has failed."""
    began = started = checked = time.monotonic()
    while (status := releases.status_of(slot, identity)).phase != "serving":
        now = time.monotonic()
        if status.restarts > failures:
            raise Failure(status.failure)
        if status.on_demand and status.phase != "stopped" and system.read(slot.current) == identity:
            break  # it has generated before
        if status.phase == "asking":  # the gateway gives each its turn
            started = now
            jobs.progress(f"Waiting for its turn to load ({int(now - began) // 60} min)")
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
                room.give_back(slot.name, failed.peers)
                return "The previous release was restored and is serving."
        except Failure:
            return f"The previous release failed too: see `journalctl -u {unit}`."
    systemd.stop(unit)
    systemd.install(slot, unit, enabled=False)
    room.give_back(slot.name, failed.peers)
    what = f"This replica of {slot.name} is not" if slot.name else "Nothing is"
    return f"{why} {what} serving. The whole log: `journalctl -u {unit}`."
