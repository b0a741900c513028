"""The configuration of the main HAProxy process, in the order in which a request meets it."""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence

from ....protocol.gateway import Gateway, Grant, Route, certificate_file
from ....protocol.gateway_api import ADAPTER_SOCKET, MAX_BODY, READER_SOCKET
from . import backends, callers, model_choice, reader, refusals, urls
from .backends import backend_name

# The main process reads a request by itself if it surely fits one buffer.
_SMALL_BODY, _SMALL_HEADERS = 16 << 10, 8 << 10

# One line of JSON for each request. None of these can hold a client's own text.
_LOG = {
    "time": "%Ts",
    "key": '"%[var(txn.key)]"',
    "model": '"%[var(txn.model),json(utf8s)]"',
    "replica": '"%s"',
    "route": '"%[var(txn.route)]"',
    "status": "%ST",
    "ms": "%Ta",
    "bytes": "%B",
    "ended": '"%ts"',
}
_GLOBAL = f"""\
# Written by trtllm-deploy. `pulumi up --refresh` undoes edits.
global
  log stdout format raw local0 info
  nbthread 2
  fd-hard-limit 20000
  tune.bufsize {2 * _SMALL_BODY}
  max-spread-checks 1ms
  localpeer gateway
{reader.LUA}
# A process that is replaced hands its rates and conversations to the new one.
peers reload
  peer gateway unix@peers.sock
"""
_METRICS = ("bind unix@metrics.sock", "http-request use-service prometheus-exporter")


def config(gateway: Gateway, keys: Sequence[Grant]) -> str:
    routes = gateway.routes
    sections = {
        "frontend endpoint": _frontend(gateway, keys),
        **{f"backend {backend_name(route)}": backends.backend(route) for route in routes},
        "backend health": backends.health(routes),
        "backend rates": [callers.RATES],
        "backend reader": _passing_on("reader", READER_SOCKET),
        "backend successor": _passing_on("successor", "successor.sock"),
        "backend waiting": _passing_on("waiting", reader.WAITING_SOCKET),
        **({"backend adapter": _adapter(routes)} if gateway.agents else {}),
        "frontend awake": backends.AWAKE,
        "frontend metrics": _METRICS,
    }
    return "\n".join([_GLOBAL, reader.DEFAULTS, *map(_section, sections, sections.values())])


def _section(title: str, lines: Iterable[str]) -> str:
    return "".join([f"{title}\n", *(f"  {line}\n" for line in lines)])


def _frontend(gateway: Gateway, keys: Sequence[Grant]) -> Iterator[str]:
    routes = gateway.routes
    yield from _listeners(gateway)
    yield from _arrival()
    yield from urls.NAME
    yield from refusals.CHOOSE_SHAPE
    yield from callers.cors(gateway.origins)
    yield from urls.HEALTH
    if gateway.needs_key or keys:
        yield from callers.authenticate(keys)
    yield from urls.refuse_others(agents=gateway.agents)
    yield from _reading(agents=gateway.agents)
    # Not before the reading: a sleep in Lua leaves a deadline that would end the wait for the body.
    yield "http-request lua.await_checks unless { var(proc.checked) -m bool }"
    yield from model_choice.listing(routes, keys)
    yield from model_choice.choose(routes, keys)
    yield from callers.rate_limits(keys)
    yield from backends.choose(routes)


def _listeners(gateway: Gateway) -> Iterator[str]:
    port, certificate = gateway.port, certificate_file(gateway.tls_names)
    if gateway.public:
        binds = [f'"${{ANY_ADDRESS-0.0.0.0}}:{port}" v4v6']
    else:  # `transparent` binds an address that the host does not have yet
        others = [each for each in gateway.addresses if each != "127.0.0.1"]
        binds = [f"127.0.0.1:{port}", *(f"{each}:{port} transparent" for each in others)]
    for bind in binds if port else ():
        yield f"bind {bind} ssl crt {certificate}" if certificate else f"bind {bind}"
    yield "bind unix@successor.sock"
    yield f"bind unix@{reader.RETURN_SOCKET} name read"


def _arrival() -> Iterator[str]:
    line = ",".join(f'"{name}":{value}' for name, value in _LOG.items())
    yield "log global"
    yield "option dontlognull"
    yield f"log-format '{{{line}%{{-M}}[var(txn.tokens)]}}'"  # usage.lua writes more members
    yield "acl was_read so_name -m str read"
    yield "http-request del-header x-gateway- -m beg unless was_read"
    yield "http-after-response del-header x-gateway- -m beg unless was_read"
    yield "# After a reload, closing an idle connection could fail a request that is on its way."
    yield "# So the old process keeps it, and passes its next request to the new process."
    yield "option idle-close-on-response"
    yield "acl passed_on var(txn.next) -m found"
    yield "http-request set-var(txn.next) str(successor) if !was_read { stopping }"
    yield "http-request allow if passed_on"


def _reading(*, agents: bool) -> Iterator[str]:
    """Reads the body, or passes the request on to be read."""
    yield f"acl too_large req.hdr_val(content-length) gt {MAX_BODY}"
    yield f"acl too_large req.hdr_val(x-gateway-bytes) gt {MAX_BODY}"
    yield f"{refusals.TOO_LARGE} if too_large"
    yield f"acl small_body req.hdr_val(content-length) le {_SMALL_BODY}"
    yield f"acl small_headers req.hdrs,length le {_SMALL_HEADERS}"
    yield "acl responses path -m beg /v1/responses"
    for condition in ("responses", "works !small_body", "works !small_headers"):
        yield f"http-request set-var(txn.next) str(reader) if !was_read {condition}"
    if agents:
        yield f"acl adapted path {' '.join(urls.ADAPTED)}"
        for condition in ("adapted", "stored"):
            yield f"http-request set-var(txn.next) str(adapter) if !was_read {condition}"
    yield "http-request allow if passed_on"
    yield "acl to_be_changed req.hdr(x-gateway-insert-at) -m found"  # back from waiting
    yield "http-request wait-for-body time 1m if works !was_read || to_be_changed"
    yield "http-request lua.read_request if works !was_read"


def _passing_on(name: str, socket: str) -> Iterator[str]:
    yield "http-request set-log-level silent"  # it is logged where it is routed
    yield f"server {name} unix@{socket} pool-max-conn 0"


def _adapter(routes: Sequence[Route]) -> Iterator[str]:
    yield from _passing_on("adapter", ADAPTER_SOCKET)
    own = json.dumps([x for r in routes if r.messages_api for x in (r.name, *r.aliases)])
    yield f"http-request set-header x-gateway-own-messages {shlex.quote(own.replace('%', '%%'))}"
    yield "http-request set-header x-gateway-key %[var(txn.key)]"
    yield "# What the adapter refuses by itself is never routed, so it is logged here."
    yield "http-response set-log-level info if { res.hdr(x-gateway-unrouted) -m found }"
    yield "http-after-response set-log-level info if { txn.sess_term_state -m beg S }"
    yield refusals.NO_ADAPTER
