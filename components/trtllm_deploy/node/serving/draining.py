"""Lets a slot finish its open requests before it stops."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..host import jobs, ledger, system, systemd
from ..protocol import Slot
from ..protocol.errors import Failure
from . import releases, stage

NOTICE_SECONDS = 2  # for a gateway to see that a slot is draining
DRAIN_SECONDS = 300


def has_gateway() -> bool:
    """Whether a gateway, here or on another host, may be sending requests to this host."""
    return any(part.startswith(("gateway", "link-login")) for part in ledger.read().owners)


def stop(slot: Slot, unit: str) -> None:
    with drained(slot, unit):
        systemd.stop(unit)


@contextlib.contextmanager
def drained(slot: Slot, unit: str) -> Iterator[None]:
    """For stopping or restarting a slot's unit. A gateway sends it no new requests meanwhile.

    With no gateway, new ones keep coming, and this waits for a moment in which none is open.
    """
    try:
        serves = releases.status(slot).phase in ("serving", "stopping") and systemd.is_active(unit)
        if serves and not releases.outgoing(slot):
            with contextlib.suppress(Failure):  # a damaged release must not keep it running
                _drain(slot)
        yield
    finally:
        system.remove(slot.draining)


def _drain(slot: Slot) -> None:
    name = slot.name or "the model"
    jobs.progress(f"Waiting up to {DRAIN_SECONDS // 60} min for the open requests of {name} to end")
    # The mark expires, so that a process that is killed here cannot hide a serving slot for ever.
    system.save(slot.draining, time.time() + NOTICE_SECONDS + DRAIN_SECONDS + 30)
    await_gateway()
    await_quiet(lambda: _has_clients(slot))


def _has_clients(slot: Slot) -> bool:
    """An engine that hangs keeps the supervisor's own request open."""
    return len(connections(slot)) > (1 if releases.status(slot).overdue else 0)


def await_gateway() -> None:
    """Gives a gateway the time to see which ports take requests now."""
    if has_gateway():
        time.sleep(NOTICE_SECONDS)


def await_quiet(is_in_use: Callable[[], object]) -> None:
    started = time.monotonic()
    while is_in_use():
        if (waited := time.monotonic() - started) > DRAIN_SECONDS:
            return
        time.sleep(min(0.05 + waited / 10, 2))


def connections(slot: Slot) -> set[str]:
    """The client's end of each connection that is open to the slot's engine."""
    release = releases.load(slot, releases.status(slot).release)
    return connections_to(stage.load(release.container).name, release.server.port)


def connections_to(container: str, port: int) -> set[str]:
    """They are listed in the container's own network, which also has those that Docker forwards."""
    pid = system.run("docker", "inspect", "--format", "{{.State.Pid}}", container).strip()
    listing = ["ss", "-Htn", "state", "established", "sport", "=", f":{port}"]
    lines = system.run("nsenter", "--target", pid, "--net", *listing).splitlines()
    return {line.split()[-1] for line in lines}
