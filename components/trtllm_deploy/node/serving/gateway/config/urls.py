"""HAProxy's rules for which routes there are, and what the others are told."""

from collections.abc import Iterator

from . import refusals

_ENGINE = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
_AGENTS = ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses/input_tokens")
ADAPTED = ("/v1/chat/completions", "/v1/responses", *_AGENTS)

NAME = (
    "http-request replace-path '^(/.*[^/])/+$' '\\1'",
    f"acl works path {' '.join(_ENGINE + _AGENTS)}",
    r"acl stored path -m reg '^/v1/responses/resp_[\w-]+$'",
    "acl lists path /v1/models",
    "acl describes path -m beg /v1/models/",
    "http-request set-var(txn.route) path if works || lists",
    "http-request set-var(txn.route) str(/v1/responses/ID) if stored",
    "http-request set-var(txn.route) req.hdr(x-gateway-route)",  # what the adapter was asked for
)
HEALTH = (
    "http-request set-log-level silent if { path /health }",
    refusals.answer('{"status": "ok"}') + " if { path /health }",
)


def refuse_others(*, agents: bool) -> Iterator[str]:
    served = [*_ENGINE, *(_AGENTS if agents else ()), "/v1/responses/ID", "/v1/models"]
    yield f"{refusals.BASE_TWICE} if {{ path -m beg /v1/v1/ }}"
    yield f"{refusals.NO_BASE} unless {{ path -m beg /v1/ }}"
    yield f"{refusals.unknown_route(sorted(served))} unless works || stored || lists || describes"
    if not agents:
        yield f"{refusals.NEEDS_AGENTS} if {{ path {' '.join(_AGENTS)} }}"
    yield f"{refusals.WEBSOCKET} if {{ req.hdr(upgrade) -i websocket }}"
    yield "http-request del-header upgrade"
    yield f"{refusals.ONLY_POST} if works !METH_POST"
    yield f"{refusals.ONLY_GET} if lists !METH_GET || describes !METH_GET"
    yield "acl encoded req.hdr(content-encoding) -m len gt 0"
    yield f"{refusals.COMPRESSED} if encoded !{{ req.hdr(content-encoding) -i identity }}"
