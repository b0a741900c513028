"""Makes HAProxy match the keys, the plan and the replicas that are there."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ... import protocol
from ...host import ledger, link_key, system
from ...protocol import Gateway, Grant, Route, Upstream, paths
from ..links import near_end, reports
from ..links.reports import Report
from . import FOLDER, config, haproxy, listening, routing, tls

PART = "gateway"
KEYS = paths.STATE / "keys.json"
APPLIED = paths.GATEWAY_DATA / "state.json"


@dataclass(frozen=True)
class State:
    planned: Gateway  # as `up` sent it
    gateway: Gateway  # with this host's addresses, and the routes and port of what has yet to leave
    grants: list[Grant]


def applied() -> State | None:
    """What HAProxy last accepted."""
    return system.load(State, APPLIED)


@contextlib.contextmanager
def locked() -> Iterator[State | None]:
    paths.GATEWAY_DATA.mkdir(0o700, parents=True, exist_ok=True)
    with system.locked(paths.GATEWAY_DATA):
        yield applied()


def wanted(planned: Gateway, before: State | None, *, port: int | None = None) -> State:
    """A gateway whose keys were removed, as when it moves to another host, lets nobody in."""
    grants, here = system.load(list[Grant], KEYS), reports.here()
    now = before.gateway if before else replace(planned, port=0, routes=[])
    addresses = listening.addresses(planned.listen) if planned.listen else []
    if planned.listen and planned.listen == now.listen:
        addresses = addresses or now.addresses  # the interface is down, or not up yet
    engines = {each for ports in here.slots.values() for each in ports}
    routes = routing.with_leaving(planned.routes, now.routes, lambda each: _is_there(each, here))
    names = list(dict.fromkeys([*addresses, *planned.tls_names]))
    gateway = replace(
        planned,
        port=port or listening.port(planned, now.port, engines),
        addresses=addresses,
        needs_key=planned.needs_key or grants is None,
        tls_names=names if planned.tls_names else [],
        routes=[_as_running(each, here) for each in routes],
    )
    return State(planned, gateway, grants or [])


def _report(upstream: Upstream, here: Report) -> Report | None:
    return reports.heard(upstream.host).report if upstream.remote else here


def _is_there(upstream: Upstream, here: Report) -> bool:
    """True also while its host is silent."""
    if upstream.remote and not link_key.login(upstream.host):
        return False
    report = _report(upstream, here)
    return not report or upstream.port in report.slots.get(upstream.slot, ())


def _as_running(route: Route, here: Report) -> Route:
    """Promises only what the running releases can do, which lag the plan during a change.

    Only the hosts know a model's own context length.
    """
    heard = [(each.slot, _report(each, here)) for each in route.upstreams]
    known = [can for slot, report in heard if report and (can := report.capabilities.get(slot))]
    lengths = [each.prompt_length for each in known if each.prompt_length]
    return replace(
        route,
        context_length=min(lengths, default=route.context_length),
        messages_api=route.messages_api and all(each.messages_api for each in known),
    )


def write(state: State) -> dict[str, str]:
    """Writes HAProxy's files, and returns them."""
    FOLDER.mkdir(0o700, exist_ok=True)
    names = state.gateway.tls_names
    certificate = tls.issue(names) if names else ""
    files = config.files(state.gateway, state.grants)
    for name, text in files.items():
        ledger.write(PART, FOLDER / name, text, 0o600)
    return files | {protocol.certificate_file(names): certificate}


def apply(state: State, before: State | None) -> None:
    gateway = state.gateway
    if gateway.port not in (0, before and before.gateway.port):
        listening.require_free(gateway.port)
    protocol.LINK_SOCKETS.mkdir(parents=True, exist_ok=True)
    near_end.keep(PART, [each.host for each in gateway.upstreams if each.remote])
    files = write(state)
    of_reader = [files[name] for name in config.READER_FILES]
    haproxy.run(haproxy.READER, gateway.image, protocol.digest(of_reader))
    haproxy.run(haproxy.MAIN, gateway.image, protocol.digest(files))
    ledger.write(PART, APPLIED, protocol.encode(state), 0o600)
