"""The steps of a gateway, in their order: the keys, the routes, and after the models a check.

The keys and the routes wait for no model and no other host.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pulumi

from ..node import protocol
from ..node.protocol.capabilities import Capabilities
from ..plan import endpoints as plan
from ..settings import Target
from ..settings.access import Gateway, KeyLimits, check_distinct, check_gateway, check_keys
from ..settings.secrets import clean_secret, secret_of
from ..ssh import remote_node
from . import adapter, console, linking, order, outlook, records
from .handles import Machine, Replica
from .host import Host
from .inputs import when_known
from .step import Cleanup, Step, combine, require, stamp


@dataclass(frozen=True)
class Key:
    """An API key with limits. By default it may use every model, as often as it likes, for ever.

    `expires` is a date such as "2027-03-01", or a time.
    """

    value: pulumi.Input[str]
    models: Sequence[str] = ()
    requests_per_minute: int | None = None
    expires: str | None = None


Keys = Mapping[str, pulumi.Input[str] | Key]


@dataclass(frozen=True)
class Front:
    """What a gateway's steps give. Each is known once the replicas are being routed to."""

    url: pulumi.Output[str]
    certificate: pulumi.Output[str] | None


def declare(
    owner: str,
    on: Machine,
    replicas: Sequence[Replica],
    keys: Keys,
    *,
    expose: str,
    gateway: Gateway,
    port: pulumi.Input[int],
    parent: pulumi.Resource,
) -> Front:
    host = on.host
    upstreams = [_upstream(each, host) for each in replicas]
    routes = when_known(plan.routes, list(map(_route, replicas, upstreams)))
    given = {label: key if isinstance(key, Key) else Key(key) for label, key in keys.items()}
    limits = {label: _limits(label, key) for label, key in given.items()}
    checked = when_known(_check, routes, gateway, port, limits)

    values = {label: pulumi.Output.secret(key.value) for label, key in given.items()}
    _change_keys(owner, host, combine(_grants, values, limits), parent)

    address = host.login.apply(lambda login: login.host.address)
    request = combine(plan.request, owner, expose, gateway, port, checked, address)
    prepared = on.checked
    if gateway.agents:
        prepared = adapter.install(owner, host, parent=parent, waits_for=prepared)
    changed = _change_gateway(owner, host, request, parent, prepared)
    earlier = {
        head.name: changed if head is host else _reach(owner, host, head, changed, parent)
        for head in dict.fromkeys(each.hosts[0] for each in replicas)
    }
    if not isinstance(checked, pulumi.Output):  # else one model may be an argument of another
        for name, step in earlier.items():
            order.goes_first("routes", name, step)

    ready = pulumi.Output.all(*(each.ready for each in replicas))
    routed = Step(
        f"{owner}-routes",
        host,
        "routes",
        when_known(_routed, upstreams, [not each.demand and each.running for each in replicas]),
        parent=parent,
        waits_for=ready.apply(lambda _: list(earlier.values())),
        after=[stamp(request)],
    )
    bound = changed.result["address"] if gateway.listen else address
    shown = "127.0.0.1" if expose == "loopback" else bound
    return Front(
        combine(lambda at, number, _: url(at, number, tls=gateway.tls), shown, port, routed.id),
        changed.result["certificate"] if gateway.tls else None,
    )


def url(address: str, port: int, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{Target(None, address, port)}/v1"


def _change_keys(
    owner: str, host: Host, grants: pulumi.Output[list[protocol.Grant]], parent: pulumi.Resource
) -> None:
    def describe(old: dict[str, Any], new: list[protocol.Grant]) -> list[str]:
        if not old:  # the step is new, but after an upgrade its keys are not
            return [f"the gateway accepts the key {each.label}" for each in new]
        return plan.key_changes(protocol.decode(list[protocol.Grant], old.get("grants", [])), new)

    name, request = f"{owner}-keys", combine(protocol.Grants, owner, grants)
    cleanup = Cleanup(
        f"{name}-cleanup",
        host,
        "keys",
        owner,
        parent=parent,
        intent=stamp(request),
        waits_for=[host.installed],
    )
    hooks = records.past().hooks
    step = Step(
        name, host, "keys", request, parent=parent, after=[cleanup.serial], in_preview=hooks
    )
    outlook.foresee(name, step, describe, grants)
    order.goes_first("keys", host.name, step)


def _change_gateway(
    owner: str,
    host: Host,
    request: pulumi.Output[protocol.Gateway],
    parent: pulumi.Resource,
    earlier: pulumi.Resource,
) -> Step:
    name, intent = f"{owner}-gateway", stamp(request)
    cleanup = Cleanup(
        f"{name}-cleanup", host, "gateway", owner, parent=parent, intent=intent, waits_for=[earlier]
    )
    after = [cleanup.serial, remote_node.version()]  # `node` writes HAProxy's configuration
    return Step(name, host, "gateway", request, parent=parent, after=after, job="gateway")


def _reach(owner: str, on: Host, head: Host, gateway: Step, parent: pulumi.Resource) -> Step:
    """Fails if the link does not work, before a replica is changed that nobody could then use."""
    name, linked = f"{owner}-reach-{head.name}", linking.between(on, head)
    return Step(
        name,
        on,
        "link-await",
        {"host": head.name},
        parent=parent,
        waits_for=[gateway, linked],
        after=[head.login.apply(lambda login: login.host.address)],
    )


def _upstream(replica: Replica, on: Host) -> pulumi.Input[protocol.Upstream]:
    head = replica.hosts[0]
    return when_known(protocol.Upstream, head.name, replica.slot, replica.port, head is not on)


def _route(
    replica: Replica, upstream: pulumi.Input[protocol.Upstream]
) -> pulumi.Input[protocol.Route]:
    def route(
        name: str, one: protocol.Upstream, aliases: list[str], running: bool, can: Capabilities
    ) -> protocol.Route:
        return protocol.Route(
            name,
            [one],
            list(aliases),
            replica.any_name,
            paused=not running,
            on_demand=replica.demand is not None,
            demand=replica.demand or protocol.Demand(),
            context_length=can.prompt_length,
            task=can.task,
            messages_api=can.messages_api,
        )

    return when_known(
        route, replica.name, upstream, replica.aliases, replica.running, replica.capabilities
    )


def _routed(upstreams: list[protocol.Upstream], running: list[bool]) -> protocol.Routed:
    return protocol.Routed(list(itertools.compress(upstreams, running)))


def _limits(label: str, key: Key) -> KeyLimits:
    require(check_keys([label], [], []))
    try:
        return KeyLimits(
            name=label,
            models=key.models,
            requests_per_minute=key.requests_per_minute,
            expires=key.expires,
        )
    except ValueError:
        raise console.refusal(
            f"{secret_of(label)}: give `models` as names, `requests_per_minute` as a whole number "
            "from 1 to 1,000,000, and `expires` as a date such as 2027-03-01"
        ) from None


def _check(
    routes: list[protocol.Route], gateway: Gateway, port: int, limits: Mapping[str, KeyLimits]
) -> list[protocol.Route]:
    own = [each.port for route in routes for each in route.upstreams if not each.remote]
    found, models = check_gateway(gateway, port, own), dict[str, str]()
    for route in routes:
        for each in (route.name, *route.aliases):
            if models.setdefault(each, route.name) != route.name:
                found.errors.append(
                    f"{each} stands for both {models[each]} and {route.name}; rename one"
                )
    require(found + check_keys(limits, list(limits.values()), models))
    return routes


def _grants(keys: Mapping[str, str], limits: Mapping[str, KeyLimits]) -> list[protocol.Grant]:
    cleaned = {}
    for label, key in sorted(keys.items()):
        try:
            cleaned[label] = clean_secret("apiKey", key)
        except ValueError as error:
            raise console.refusal(f"{secret_of(label)}: {error}") from None
    require(check_distinct(cleaned))
    return [plan.grant(key, limits[label]) for label, key in cleaned.items()]
