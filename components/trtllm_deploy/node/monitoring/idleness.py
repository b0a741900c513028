"""How long this host has gone without a client, for `autostop`. In doubt it is not idle."""

import time

from ..host import jobs, systemd
from ..protocol import Slot, paths
from ..protocol.errors import Failure
from ..serving import draining, releases
from . import requests

KEEP_ALIVE_SECONDS = 7  # the engine closes an unused connection after 5


def idleness() -> dict[str, object]:
    """The seconds since the last sign of use, by this host's own clock, and what that was."""
    slots = list(releases.units())
    if doing := _work(slots):
        return {"seconds": 0, "since": doing}
    last = requests.last_request()  # now, so that it has what ended while we looked
    if last["since"] is None:
        raise Failure("Its journal, which has the requests, is empty. Check `journalctl` on it.")
    signs = [(last["since"], "the start of its journal")]
    marks = (each.current for each in slots if each.current.exists())
    signs += [(each.stat().st_mtime, "a change of a model") for each in marks]
    if last["time"]:
        signs.append((last["time"], "a request"))
    moment, what = max(signs)
    return {"seconds": max(0, time.time() - moment), "since": what}


def _work(slots: list[Slot]) -> str:
    names = (each.name.removesuffix(".d") for each in paths.JOBS.glob("*.d"))
    if any(systemd.is_active(jobs.PREFIX + name) for name in names):
        return "a step of `pulumi up` that is running"
    if any(releases.status(each).phase == "loading" for each in slots):
        return "a model that is loading"
    if opened := _connections(slots):
        time.sleep(KEEP_ALIVE_SECONDS)
        if opened & _connections(slots):
            return "a request that is open"
    return ""


def _connections(slots: list[Slot]) -> set[str]:
    serving = (each for each in slots if releases.status(each).phase == "serving")
    return {client for slot in serving for client in draining.connections(slot)}
