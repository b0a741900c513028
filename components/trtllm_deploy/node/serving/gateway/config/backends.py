"""HAProxy's rules for choosing one of a model's replicas, and for waiting until there is one."""

import re
import zlib
from collections.abc import Iterator, Sequence

from ....protocol.gateway import Route, Upstream
from . import reader, refusals

_31_BITS = 2**31 - 1  # A stick table does not give back a larger number as it was stored.
AWAKE = (
    "bind unix@awake.sock",
    "http-request return status 204 if { path,bytes(1),nbsrv gt 0 }",
    "http-request return status 404",
)


def backend_name(route: Route) -> str:
    """In the characters that HAProxy allows in its own names."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", route.name)
    checksum = "" if plain == route.name else f":{zlib.crc32(route.name.encode()):x}"
    return f"model:{plain}{checksum}"


def holds(upstream: Upstream) -> str:
    """The condition that this replica stored the response that a request refers to."""
    return f"{{ var(txn.holder) -m int {zlib.crc32(upstream.name.encode()) & _31_BITS} }}"


def choose(routes: Sequence[Route]) -> Iterator[str]:
    """The frontend's last rules."""
    for route in routes:
        name = backend_name(route)
        yield f"http-request set-var(txn.backend) str({name}) if is:{name}"
        if route.on_demand:
            yield f"http-request lua.ask_for_model if works is:{name} {{ nbsrv({name}) eq 0 }}"
    yield from refusals.not_loaded()
    yield "http-request set-var(txn.next) str(waiting) if { var(txn.unit_wait) -m found }"
    yield "use_backend %[var(txn.next)] if passed_on"
    yield "use_backend %[var(txn.backend)]"


def backend(route: Route) -> Iterator[str]:
    yield from reader.ASK_FOR_USAGE
    yield "http-request set-var(txn.unasked) req.hdr(x-gateway-unasked)"
    yield f"http-response set-header x-gateway-context {route.context_length}"
    yield f"http-response set-header x-gateway-holder %[srv_name,crc32,and({_31_BITS})]"
    yield "balance leastconn"
    if len(route.upstreams) > 1:
        yield from _affinity(route)
    yield "http-request del-header authorization"
    yield "http-request del-header x-api-key"
    yield "http-request del-header x-gateway- -m beg"
    yield "# A request that has reached an engine may be what ended it, so it is never sent again."
    yield "retry-on conn-failure"
    yield f"retries {min(len(route.upstreams[1:]), 3)}"
    yield "option redispatch 1"
    yield "# Idle connections must close within a second, or a replica would never finish draining."
    yield "http-reuse always"
    yield "default-server pool-purge-delay 50ms"
    for each in route.upstreams:
        yield f"server {each.name} {each.address} track health/{each.id}"
        yield f"use-server {each.name} if {holds(each)}"


def _affinity(route: Route) -> Iterator[str]:
    """A conversation stays on the replica that has its prompt in the KV cache.

    It moves if that replica has over twice as many requests as the others on average, plus four.
    """
    conversation = "var(txn.conversation)"
    yield "stick-table type string len 24 size 100k expire 1d peers reload"
    yield "http-request set-var(txn.conversation) req.hdr(x-gateway-conversation)"
    yield "http-request set-var(req.follows) req.hdr_val(x-gateway-follows)"
    for number, each in enumerate(route.upstreams, 1):
        had_it = f"{{ {conversation},table_server_id eq {number} }}"
        yield f"http-request set-var(req.own) srv_conn({each.name}) if {had_it}"
    yield "http-request set-var(req.others) nbsrv,sub(1)"
    yield "acl busier be_conn,sub(req.own),sub(1),mul(2),div(req.others),add(4),sub(req.own) lt 0"
    yield f"stick match {conversation} if {{ var(req.follows) -m found }} !busier"
    yield f"stick store-request {conversation}"


def health(routes: Sequence[Route]) -> Iterator[str]:
    """HAProxy's health checks, which `node` answers from each supervisor's status."""
    yield "option tcp-check"
    yield r"tcp-check send-lf %[srv_name]\n"
    yield "tcp-check expect string up"
    yield "timeout check 5s"
    for name in dict.fromkeys(each.id for route in routes for each in route.upstreams):
        yield f"server {name} unix@health.sock check inter 250ms fall 1 rise 1"
