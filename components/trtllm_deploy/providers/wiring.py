"""Surveys a group's ports and chooses its addresses.

Both happen in one resource. If the survey were a Command, it would succeed even when no addresses
can be chosen, and the next `up` would not run it again to see that the cable is now plugged in.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pulumi import dynamic

from ..node import protocol
from ..node.protocol.errors import Failure
from ..ssh import remote_node
from .base import Props, Provider, plainly, serial, session, warn


class WiringProvider(Provider):
    """`wanted` and `layout` are JSON text, since state does not keep the order of a map."""

    def create(self, props: Props) -> dynamic.CreateResult:
        with plainly():
            return dynamic.CreateResult(serial(), _wire(props))

    def update(self, _id: str, olds: Props, news: Props) -> dynamic.UpdateResult:
        with plainly():
            return dynamic.UpdateResult(_wire(news, olds["layout"]))

    def read(self, id_: str, props: Props) -> dynamic.ReadResult:
        with contextlib.suppress(Failure):  # each host's `drift` reports what is wrong with it
            props = _wire(props, props["layout"])
        return dynamic.ReadResult(id_, props)


def _wire(props: Props, layout: str | None = None) -> Props:
    from ..plan import addressing, ring  # these import pydantic, which a preview does not need

    hosts = {host["login"]["name"]: host for host in props["hosts"]}
    first: dict[str, str] = {}
    for name, host in hosts.items():
        if (other := first.setdefault(host["login"]["machine"], name)) != name:
            raise Failure(f"{other} and {name} are the same machine. List it once.")

    surveys = {}
    for name, answer in _call_each(hosts, "survey", {}).items():
        host_key = hosts[name]["login"]["host"]["host_key"]
        surveys[name] = protocol.decode(protocol.Survey, answer | {"host_key": host_key})
    wanted = json.loads(props["wanted"])
    if not any(wanted.values()):
        if props.get("ring") or ring.may_be_in_ring(surveys):
            answers = _call_each(hosts, "neighbours", ring.probes(surveys))
            surveys = ring.with_neighbours(surveys, answers)
        if layout:
            before = protocol.decode(addressing.Wiring, json.loads(layout))
            surveys = before.with_lost_addresses(surveys)
    if props.get("ring") or ring.is_ring(surveys, wanted):
        wiring = ring.wire(surveys, wanted)
    else:
        wiring = addressing.wire(surveys, wanted, json.loads(props.get("numbers", "{}")))
    for warning in wiring.warnings:
        warn(warning)
    return props | {"layout": protocol.encode(wiring)}


def _call_each(hosts: dict[str, Props], verb: str, requests: dict[str, Any]) -> dict[str, Any]:
    def call(name: str) -> Any:
        with session(hosts[name]) as opened:
            return remote_node.call(opened, verb, requests.get(name))

    with ThreadPoolExecutor(len(hosts)) as pool:
        return dict(zip(hosts, pool.map(call, hosts), strict=True))
