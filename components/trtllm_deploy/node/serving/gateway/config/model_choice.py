"""HAProxy's rules for choosing a request's model, and for listing the models."""

import shlex
import urllib.parse
from collections.abc import Iterator, Sequence

from ....protocol.gateway import Grant, Route
from . import backends, refusals
from .backends import backend_name
from .refusals import literal


def listing(routes: Sequence[Route], keys: Sequence[Grant]) -> Iterator[str]:
    for condition, visible in _views(routes, keys):
        cards = ", ".join(map(_anthropic_card, visible))
        ids: Sequence[str | None] = [route.name for route in visible] or [None]
        page = f'"has_more": false, "first_id": {literal(ids[0])}, "last_id": {literal(ids[-1])}'
        yield refusals.answer(f'{{"data": [{cards}], {page}}}') + f" if lists anthropic{condition}"
        cards = ", ".join(map(_openai_card, visible))
        yield refusals.answer(f'{{"object": "list", "data": [{cards}]}}') + f" if lists{condition}"


def choose(routes: Sequence[Route], keys: Sequence[Grant]) -> Iterator[str]:
    """Sets `txn.model` to a model that the key may use, or answers the request."""
    yield "http-request set-var(req.asked) req.fhdr(x-gateway-model)"
    yield "http-request set-var(req.described) path,field(4,/,0),url_dec if describes"
    yield "http-request set-var(txn.holder) req.hdr_val(x-gateway-holder)"
    yield "acl named var(req.asked) -m len gt 0"
    yield "acl named var(req.described) -m found"
    yield "acl known var(txn.model) -m found"
    for route in routes:
        yield from _recognise(route)
    for route in routes:
        if route.any_name:
            yield f"{_set_model(route)} if named !known"

    yield f"{refusals.NO_RESPONSE} if stored !known"
    yield f"{refusals.NO_MODEL} if !named !known"
    for condition, visible in _views(routes, keys):
        yield f"{refusals.unknown_model([each.name for each in visible])} if !known{condition}"
    for key in keys:
        if key.models:
            allowed = _allowed(routes, key)
            others = "".join(f" !is:{backend_name(each)}" for each in allowed)
            names = [each.name for each in allowed] or key.models
            yield f"{refusals.forbidden_model(names)} if key:{key.label}{others}"
    for route in routes:
        yield from _answer_for(route)


def _recognise(route: Route) -> Iterator[str]:
    names = f"names:{backend_name(route)}"
    for name in (route.name, *route.aliases):
        yield f"acl {names} var(req.asked) -m str -- {urllib.parse.quote(name)}"
        yield f"acl {names} var(req.described) -m str -- {shlex.quote(name)}"
    yield f"{_set_model(route)} if {names}"
    for each in route.upstreams:
        yield f"{_set_model(route)} if stored {backends.holds(each)}"
    yield f"acl is:{backend_name(route)} var(txn.model) -m str -- {shlex.quote(route.name)}"


def _set_model(route: Route) -> str:
    return f"http-request set-var-fmt(txn.model) {shlex.quote(route.name.replace('%', '%%'))}"


def _answer_for(route: Route) -> Iterator[str]:
    """What the gateway answers by itself."""
    chosen = f"is:{backend_name(route)}"
    yield f"{refusals.answer(_anthropic_card(route))} if {chosen} describes anthropic"
    yield f"{refusals.answer(_openai_card(route))} if {chosen} describes"
    if route.task == "embed":
        yield f"{refusals.ONLY_EMBEDS} if {chosen} !{{ path /v1/embeddings }}"
    else:
        yield f"{refusals.CANNOT_EMBED} if {chosen} {{ path /v1/embeddings }}"
    if route.paused:
        yield f"{refusals.PAUSED} if {chosen}"


def _allowed(routes: Sequence[Route], key: Grant) -> list[Route]:
    return [route for route in routes if {route.name, *route.aliases}.intersection(key.models)]


def _views(routes: Sequence[Route], keys: Sequence[Grant]) -> Iterator[tuple[str, Sequence[Route]]]:
    """The models that each restricted key sees, and then everyone else, with the ACL to add."""
    yield from ((f" key:{key.label}", _allowed(routes, key)) for key in keys if key.models)
    yield "", routes


def _openai_card(route: Route) -> str:
    card: dict[str, object] = {"object": "model", "created": 0, "owned_by": "tensorrt_llm"}
    if (
        route.context_length
    ):  # under vLLM's name and OpenRouter's: clients look for one or the other
        card |= dict.fromkeys(("max_model_len", "context_length"), route.context_length)
    return _card(route, card)


def _anthropic_card(route: Route) -> str:
    card = {
        "type": "model",
        "display_name": route.name,
        "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": route.context_length or None,
    }
    return _card(route, card)


def _card(route: Route, fields: object) -> str:
    otherwise = "asleep" if route.on_demand else "unavailable"
    status = f"%[nbsrv({backend_name(route)}),bool,iif(serving,{otherwise})]"
    status = "paused" if route.paused else status
    return f'{{"id": {literal(route.name)}, {literal(fields)[1:-1]}, "status": "{status}"}}'
