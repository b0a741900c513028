"""From an endpoint's settings, replicas and keys to what its gateway is told."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from ..node import protocol
from ..node.protocol import Demand, Grant, Route
from ..settings.access import Gateway, KeyLimits


def routes(replicas: Sequence[Route]) -> list[Route]:
    """Given a route for each replica, makes one for each name, which promises what all can do."""
    merged = []
    for name in dict.fromkeys(each.name for each in replicas):
        same = [each for each in replicas if each.name == name]
        route = replace(
            same[0],
            upstreams=[upstream for each in same for upstream in each.upstreams],
            aliases=list(dict.fromkeys(alias for each in same for alias in each.aliases)),
            any_name=all(each.any_name and each.name == name for each in replicas),
            paused=all(each.paused for each in same),
            on_demand=any(each.on_demand and not each.paused for each in same),
            demand=_together([each.demand for each in same]),
            context_length=min(each.context_length for each in same),
            messages_api=all(each.messages_api for each in same),
        )
        merged.append(route)
    return merged


def _together(replicas: Sequence[Demand]) -> Demand:
    """The replicas of a model sleep and wake as one."""
    gpus = dict.fromkeys(gpu for each in replicas for gpu in each.shares)
    shares = {gpu: sum(each.shares.get(gpu, 0) for each in replicas) for gpu in gpus}
    return Demand(shares, max(each.idle_seconds for each in replicas))


def request(
    owner: str, expose: str, gateway: Gateway, port: int, routes: list[Route], address: str
) -> protocol.Gateway:
    """`address` is the host's, as SSH reaches it."""
    listen = (gateway.listen or "") if expose != "loopback" else ""
    public = expose != "loopback" and not listen
    names = [*([address] if public else []), *gateway.names, "127.0.0.1"]  # the last for a tunnel
    return protocol.Gateway(
        owner,
        gateway.image,
        port,
        routes,
        public=public,
        listen=listen,
        needs_key=expose == "lan",
        origins=gateway.origins,
        tls_names=list(dict.fromkeys(names)) if gateway.tls else [],
        agents=gateway.agents,
    )


def grant(key: str, limits: KeyLimits) -> Grant:
    """Only the hash of a key leaves this machine."""
    return Grant(
        limits.name,
        hashlib.sha256(key.encode()).hexdigest(),
        limits.models,
        limits.requests_per_minute or 0,
        limits.expires_at or 0,
    )


def key_changes(old: Sequence[Grant], new: Sequence[Grant]) -> list[str]:
    """A phrase for each key that changes. What counts is its value, whatever its label."""
    had, has = ({each.sha256: each for each in grants} for grants in (old, new))
    stopped = {each.label for each in old if each.sha256 not in has}
    started = {each.label for each in new if each.sha256 not in had}
    phrases = [f"the key {label} stops working" for label in sorted(stopped - started)]
    for each in new:
        if not (was := had.get(each.sha256)):
            ends = ", and its old value stops" if each.label in stopped else ""
            phrases.append(f"the key {each.label} starts working{ends}")
            continue
        if was.label != each.label:
            phrases.append(f"the key {was.label} goes on working as {each.label}")
        if replace(was, label=each.label) != each:
            phrases.append(f"the key {each.label} gets new limits")
    return phrases
