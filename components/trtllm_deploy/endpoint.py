"""One address in front of served models, and who can reach it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import pulumi

from ._steps import console
from ._steps import front as steps
from ._steps.front import Front, Keys
from ._steps.front import Key as Key
from ._steps.handles import Machine, Replica
from ._steps.host import Host
from ._steps.inputs import shared, when_known
from ._steps.step import combine
from .gpu_host import GpuHost
from .settings import Gateway
from .settings.access import DEFAULT_PORT
from .settings.secrets import DEFAULT_LABEL
from .ssh import ssh_config
from .ssh.ssh_config import Login


@dataclass(frozen=True)
class Lan:
    """Serves the inference routes to whoever has a key. The engine stays on loopback.

    `keys` has more keys, by label. The label of `api_key` is "default".
    """

    api_key: pulumi.Input[str] | None = None
    gateway: Gateway = field(default_factory=Gateway)
    keys: Keys = field(default_factory=dict)


@dataclass(frozen=True)
class Open:
    """Serves every route, with no key, to anyone who can reach the head."""


class _Model(Protocol):
    """A ServedModel."""

    replica: Replica


class Endpoint(pulumi.ComponentResource):
    """A gateway that sends each request to a replica of the model that it names.

    `up` changes its keys before anything else, and its routes before the models.

    Args:
        on: The gateway's host. It must be able to reach the SSH port of each replica's head.
        models: The ServedModels. Those with the same `served_as` share that model's requests.
        keys: The API keys, by label. Without any, the gateway asks for no key.
        expose: "loopback" is for an SSH tunnel. "lan" listens on all of the host's addresses and
            needs `keys`. "open" does so too, with no keys.
        gateway: Its port, address, TLS and CORS.
    """

    endpoint: pulumi.Output[str]
    """The base URL, which ends in `/v1`."""
    tunnel: pulumi.Output[str]
    """An `ssh -L` line that brings the gateway's port to this machine."""
    ca_certificate: pulumi.Output[str] | None = None
    """With TLS, the certificate for clients to trust."""

    def __init__(
        self,
        name: str,
        *,
        on: GpuHost,
        models: Sequence[_Model],
        keys: Keys | None = None,
        expose: Literal["loopback", "lan", "open"] = "loopback",
        gateway: Gateway | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("trtllm:index:Endpoint", name, None, opts)
        if not models:
            raise console.refusal(f"{name}: `models` is empty. Give it one or more ServedModels.")
        if expose not in ("loopback", "lan", "open"):
            raise console.refusal(f'{name}: `expose` must be "loopback", "lan" or "open".')
        if expose == "lan" and not keys:
            raise console.refusal(f'{name}: expose="lan" needs `keys`. Give it at least one.')
        if expose == "open" and keys:
            raise console.refusal(f'{name}: expose="open" asks for no key. Use expose="lan".')
        gateway = gateway or Gateway()
        self.host, port = on.machine.host, gateway.port or DEFAULT_PORT
        _reserve(self.host, name, port)
        made = steps.declare(
            name,
            on.machine,
            [model.replica for model in models],
            keys or {},
            expose=expose,
            gateway=gateway,
            port=port,
            parent=self,
        )
        self.endpoint, self.ca_certificate = made.url, made.certificate
        self.tunnel = combine(tunnel, port, self.host.login)
        self.register_outputs({"endpoint": self.endpoint, "tunnel": self.tunnel})


def reach(
    owner: str, expose: Lan | Open | None, head: Machine, replica: Replica, parent: pulumi.Resource
) -> Front:
    """How clients reach one model that has no Endpoint. Only `Lan` gives it a gateway."""
    if not isinstance(expose, Lan):
        address = head.host.login.host.address if expose else "127.0.0.1"
        url = combine(lambda at, port, _: steps.url(at, port), address, replica.port, replica.ready)
        return Front(url, None)
    keys = {**expose.keys, **({} if expose.api_key is None else {DEFAULT_LABEL: expose.api_key})}
    if not keys:
        raise console.refusal(f"{owner}: Lan needs `api_key` or `keys`. Give it at least one.")
    port = when_known(expose.gateway.port_beside, replica.port)
    _reserve(head.host, owner, port)
    return steps.declare(
        owner, head, [replica], keys, expose="lan", gateway=expose.gateway, port=port, parent=parent
    )


def tunnel(port: int, head: Login) -> str:
    forward = f"{port}:127.0.0.1:{port}"
    return shlex.join(["ssh", "-N", "-L", forward, *ssh_config.arguments(head.host.target)])


def gateway_port(host: Host) -> pulumi.Input[int] | None:
    """None if the host has no gateway."""
    return _gateways().get(host, ("", None))[1]


def _gateways() -> dict[Host, tuple[str, pulumi.Input[int]]]:
    """The owner and the port of each host's one gateway."""
    return shared("gateways", {})


def _reserve(host: Host, owner: str, port: pulumi.Input[int]) -> None:
    if (first := _gateways().setdefault(host, (owner, port))[0]) != owner:
        raise console.refusal(
            f"{host.name} cannot run the gateways of both {first} and {owner}. Give each its own "
            "host, or put all the models behind one Endpoint."
        )
