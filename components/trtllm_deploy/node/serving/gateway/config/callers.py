"""HAProxy's rules for who may call: origins, keys and their rates."""

import shlex
from collections.abc import Iterator, Sequence

from ....protocol.gateway import Grant
from . import refusals

RATES = "stick-table type string len 64 size 10k store gpc0_rate(1m) peers reload"


def cors(origins: Sequence[str]) -> Iterator[str]:
    if not origins:
        return
    for origin in origins:
        test = "found" if origin == "*" else f"str {shlex.quote(origin)}"
        yield f"acl listed_origin req.fhdr(origin) -m {test}"
    yield "http-request set-var(txn.origin) req.fhdr(origin) if listed_origin"
    yield (
        "http-request return status 204 hdr access-control-max-age 3600"
        " hdr access-control-allow-methods 'GET, POST, DELETE'"
        " hdr access-control-allow-headers %[req.fhdr(access-control-request-headers)]"
        " if METH_OPTIONS listed_origin"
    )
    yield "acl cross_origin var(txn.origin) -m found"
    header = "http-after-response set-header"
    yield f"{header} access-control-allow-origin %[var(txn.origin)] if cross_origin"
    yield f"{header} access-control-expose-headers retry-after if cross_origin"
    yield f"{header} vary origin"


def authenticate(keys: Sequence[Grant]) -> Iterator[str]:
    """Sets `txn.key` to the key's label. A client may send two keys, of which one is valid."""
    for name, source in (("header", "req.fhdr(x-api-key)"), ("bearer", "http_auth_bearer")):
        yield f"http-request set-var(req.{name}) {source},sha2(256),hex,lower"
        for key in keys:
            sent = f"{{ var(req.{name}) -m str {key.sha256} }}"
            yield f"http-request set-var(txn.key) str({key.label}) if {sent}"
    yield f"{refusals.BAD_KEY} unless {{ var(txn.key) -m found }}"
    for key in keys:
        yield f"acl key:{key.label} var(txn.key) -m str {key.label}"
        if key.expires:
            yield f"{refusals.expired(key.expires)} if key:{key.label} {{ date ge {key.expires} }}"


def rate_limits(keys: Sequence[Grant]) -> Iterator[str]:
    """Only requests that are let through count, so a client that retries is not locked out."""
    limited = [key for key in keys if key.requests_per_minute]
    if not limited:
        return
    yield "acl counted req.hdr(x-gateway-waiting) -m found"
    yield "http-request track-sc0 var(txn.key) table rates if works !counted"
    for key in limited:
        rate = key.requests_per_minute
        yield f"{refusals.over_limit(rate)} if key:{key.label} {{ sc0_gpc0_rate ge {rate} }}"
    yield "http-request sc-inc-gpc0(0)"
