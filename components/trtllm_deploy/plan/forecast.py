"""What an `up` will do to each model, in plain words."""

from ..node import protocol
from . import containers, server
from .placement import Placed


def fingerprint(placed: Placed, *, is_open: bool) -> str:
    """Changes with every setting that restarts the replica, and with no other."""
    sources = server.source(placed.entry), server.draft_of(placed.entry)
    weights = protocol.Weights(placed.entry.model, "any commit")
    wanted = containers.wanted(placed, "", weights, None, is_open=is_open)
    engine = server.server_of(placed, 1 if placed.entry.memory_share else None, is_open=is_open)
    return protocol.digest(sources, placed.hosts, containers.containers(wanted, []), engine)
