"""Keeps the relay's address in state, so that it is the same in each run and for each teammate."""

import dataclasses

from pulumi import dynamic

from ..node import protocol
from ..ssh.relay_address import Address
from .base import Props, Provider, plainly, serial


class RelayProvider(Provider):
    def create(self, _props: Props) -> dynamic.CreateResult:
        return dynamic.CreateResult(serial(), _new())

    def diff(self, _id: str, olds: Props, _news: Props) -> dynamic.DiffResult:
        """If another program has the port, the relay moves. Steps run again, and change nothing."""
        return dynamic.DiffResult(changes=not protocol.decode(Address, olds["address"]).is_free())

    def update(self, _id: str, _olds: Props, _news: Props) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_new())


def _new() -> Props:
    with plainly():
        return {"address": dataclasses.asdict(Address.new())}
