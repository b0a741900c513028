"""Which routes the gateway has: those of the plan, and those of replicas that have yet to leave."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...protocol import Route, Upstream


def with_leaving(
    planned: Sequence[Route], before: Sequence[Route], is_there: Callable[[Upstream], bool]
) -> list[Route]:
    """Keeps an upstream that left the plan for as long as its replica is there.

    So a replica that moves serves until it is drained, and serves again after a rollback.
    """
    ids = {each.id for route in planned for each in route.upstreams}
    names = {name for route in planned for name in (route.name, *route.aliases)}
    routes = {route.name: route for route in planned}
    for route in before:
        leaving = [each for each in route.upstreams if each.id not in ids and is_there(each)]
        if kept := routes.get(route.name):
            # Of two slots on one port, HAProxy can tell only one apart.
            taken = {each.name for each in kept.upstreams}
            others = [each for each in leaving if each.name not in taken]
            routes[route.name] = replace(kept, upstreams=[*kept.upstreams, *others])
        elif leaving and route.name not in names:
            aliases = [each for each in route.aliases if each not in names]
            any_name = route.any_name and not any(each.any_name for each in planned)
            routes[route.name] = replace(
                route, upstreams=leaving, aliases=aliases, any_name=any_name, on_demand=False
            )
    return list(routes.values())
