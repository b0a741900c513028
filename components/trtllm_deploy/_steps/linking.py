"""The steps that let one host log in to another, for the gateway, monitoring and copies alike."""

import pulumi

from ..node import protocol
from ..ssh.ssh_config import Login
from . import order
from .host import Host
from .inputs import shared
from .step import Cleanup, Step, combine


class _Links(pulumi.ComponentResource):
    """One host's key, and its link to each other host that it needs."""

    def __init__(self, source: Host) -> None:
        name = f"{source.name}-links"
        super().__init__("trtllm:index:Links", name)
        self._source, self._prefix = source, name
        self._to: dict[Host, Step] = {}
        self._keygen = self._step("keygen", source, "link", "link-keygen", {"owner": source.name})
        self.register_outputs({})

    def to(self, target: Host) -> Step:
        if target not in self._to:
            owner, name = self._source.name, target.name
            request = combine(protocol.Admit, owner, self._keygen.result["key"])
            part = protocol.link_login_part(owner)
            admit = self._step(f"admit-{name}", target, part, "link-admit", request)
            login = combine(_connect, owner, name, target.login, admit.result["user"])
            part = protocol.link_part(name)
            self._to[target] = self._step(f"to-{name}", self._source, part, "link-connect", login)
        return self._to[target]

    def _step(self, name: str, host: Host, part: str, verb: str, request: object) -> Step:
        name, earlier = f"{self._prefix}-{name}", order.keys().apply(lambda k: [*k, host.installed])
        owner = self._source.name
        cleanup = Cleanup(f"{name}-cleanup", host, part, owner, parent=self, waits_for=earlier)
        return Step(name, host, verb, request, parent=self, after=[cleanup.serial])


def between(source: Host, target: Host) -> Step:
    """After this step, `link_key.ssh(target.name)` works on `source`. It waits for no model."""
    links: dict[Host, _Links] = shared("links", {})
    if source not in links:
        links[source] = _Links(source)
    return links[source].to(target)


def _connect(owner: str, name: str, login: Login, user: str) -> protocol.Connect:
    host = login.host
    return protocol.Connect(owner, name, host.address, host.port, host.host_key, user)
