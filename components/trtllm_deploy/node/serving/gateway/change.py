"""The gateway's verbs, in the order in which an `up` runs them: `keys`, `gateway`, `routes`."""

from dataclasses import replace

from ... import protocol
from ...artifacts import images
from ...host import ledger, system
from ...protocol import Upstream, paths
from ...protocol.errors import Failure
from .. import sharing
from ..links import near_end
from . import haproxy, health, listening, state, tls
from .state import State

PROVED = paths.GATEWAY_DATA / "proved.json"  # the upstreams that have been reached once


def keys(request: protocol.Grants) -> None:
    """Changes the keys, and nothing else. It needs no model, no other host and no download."""
    ledger.hold("keys", request.owner)
    ledger.write("keys", state.KEYS, protocol.encode(request.grants), 0o600)
    if not state.applied():
        return
    with state.locked() as before:
        assert before
        wanted = State(before.planned, before.gateway, request.grants)
        if haproxy.MAIN.is_running():
            state.apply(wanted, before)
        else:
            state.write(wanted)  # for whoever starts it


def accepted_keys() -> dict[str, object]:
    """`grants` is None if no gateway is running."""
    now = state.applied()
    return {"grants": now.grants if now and haproxy.MAIN.is_running() else None}


def gateway(request: protocol.Gateway) -> dict[str, str]:
    """Changes all else, or leaves it as it was, so that Pulumi's state claims nothing that failed.

    The replicas need not be running.
    """
    ledger.hold(state.PART, request.owner)
    ledger.own(state.PART, paths.GATEWAY_DATA)
    try:
        images.fetch(protocol.Pull(request.image))
        if request.listen:
            listening.require_address(request.listen)
        with state.locked() as before:
            health.start()
            wanted = state.wanted(request, before)
            _change(wanted, before)
    except (Failure, OSError) as error:
        serving = haproxy.MAIN.is_running()
        outcome = "The previous gateway is still serving." if serving else "No gateway is running."
        raise Failure(f"{error}\n{outcome}") from None
    return {
        "certificate": tls.authority() if request.tls_names else "",
        "address": next(iter(wanted.gateway.addresses), ""),
    }


def _change(wanted: State, before: State | None) -> None:
    try:
        state.apply(wanted, before)
    except (Failure, OSError):
        if before:
            state.apply(State(before.planned, before.gateway, wanted.grants), before)
        raise


def routes(request: protocol.Routed) -> None:
    """Waits until the gateway has its port and reaches each new replica.

    Pulumi deletes last, so a replica that leaves is stopped only after this. Replicas that were
    reached before are not tried, so that one that is down holds up no other's change.
    """
    take_port()
    proved = system.load(list[Upstream], PROVED) or []
    for upstream in request.upstreams:
        if upstream not in proved:
            _prove(upstream)
    system.save(PROVED, request.upstreams)


def take_port() -> None:
    with state.locked() as before:
        if before and before.gateway.port != (port := before.planned.port):
            sharing.vacate_port(port)
            _change(state.wanted(before.planned, before, port=port), before)


def give_up_port(port: int) -> bool:
    """For an engine that is to have this port. Returns whether the gateway had it.

    A gateway that stays has moved by then. One that has left the stack is deleted only last.
    """
    if not (now := state.applied()) or not now.planned.port == now.gateway.port == port:
        return False
    with state.locked() as before:
        assert before
        _change(replace(before, gateway=replace(before.gateway, port=0)), before)
    return True


def _prove(upstream: Upstream) -> None:
    if not system.wait(lambda: upstream.id in health.up(), 30):
        raise Failure(
            f"The replica on {upstream.name} has stopped taking requests. "
            "See `trtllm-deploy status`."
        )
    if upstream.remote:
        near_end.require_port(upstream.host, upstream.port, "/health")
