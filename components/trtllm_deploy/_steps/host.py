"""Reaches a machine, claims it for this stack, and installs `node` on it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi import dynamic
from pulumi_command import remote

from ..node import protocol
from ..providers.cleanup import CleanupProvider
from ..providers.drift import DriftProvider
from ..providers.identity import IdentityProvider
from ..providers.install import InstallProvider
from ..ssh import remote_node
from ..ssh.agent import Credentials
from ..ssh.ssh_config import Hop, Login
from . import hooks, stack_claim


class _Identity(dynamic.Resource, module="trtllm", name="Identity"):
    login: pulumi.Output[dict[str, Any]]


class _Cleanup(dynamic.Resource, module="trtllm", name="Cleanup"):
    claim: pulumi.Output[dict[str, Any]]


class _Drift(dynamic.Resource, module="trtllm", name="Drift"):
    serial: pulumi.Output[str]


class _Install(dynamic.Resource, module="trtllm", name="Install"):
    pass


@dataclass(frozen=True, eq=False)
class Host:
    """A machine that this stack holds. Steps run on it.

    Attributes:
        epoch: Changes when the host has drifted or is another machine. Every step then runs again.
        installed: The resource after which `node` is there.
        cleanup: The resource whose delete removes everything from the host.
        access: The `login` and `credentials` with which a dynamic provider reaches the host.
    """

    name: str
    rented: bool
    login: pulumi.Output[Login]
    epoch: pulumi.Output[str]
    installed: pulumi.Resource
    cleanup: pulumi.Resource
    access: dict[str, pulumi.Output[dict[str, Any]]]
    connection: pulumi.Output[remote.ConnectionArgs]
    dialer: hooks.Dialer


def claim(
    name: str,
    *,
    parent: pulumi.Resource,
    ssh: pulumi.Input[str],
    host_key: pulumi.Input[str],
    private_key: pulumi.Input[str],
    key_passphrase: pulumi.Input[str],
    sudo_password: pulumi.Input[str],
    docker_group: bool,
    purge: bool,
    lease: pulumi.Input[str] | None,
    logins: Sequence[str] = (),
    waits_for: pulumi.Input[Sequence[pulumi.Resource]] = (),
) -> Host:
    """The arguments are GpuHost's, already checked. Text that was not given is empty."""
    child, rented = pulumi.ResourceOptions(parent=parent), lease is not None
    credentials = pulumi.Output.all(private_key=private_key, passphrase=key_passphrase)
    wanted = {"name": name, "ssh": ssh, "hostKey": host_key, "lease": lease if rented else ""}
    identity = _Identity(
        IdentityProvider(),
        f"{name}-identity",
        wanted | {"credentials": credentials, "login": None},
        pulumi.ResourceOptions(parent=parent, depends_on=waits_for),
    )
    login = identity.login.apply(lambda stored: protocol.decode(Login, stored))
    access = {"login": identity.login, "credentials": credentials}

    whole = {"claim": stack_claim.of_part("host", name, purge=purge), "rented": rented}
    cleanup = _Cleanup(
        CleanupProvider(), f"{name}-cleanup", access | whole | {"intent": "", "serial": None}, child
    )
    held = cleanup.claim.apply(lambda stored: protocol.decode(protocol.Claim, stored))
    drift = {"claimId": held.apply(lambda it: it.id), "serial": None}
    epoch = _Drift(DriftProvider(), f"{name}-drift", access | drift, child).serial

    install = {
        "request": held.apply(
            lambda it: dataclasses.asdict(
                protocol.Install(it, name, docker_group, logins=sorted(logins))
            )
        ),
        "password": sudo_password,
        "version": remote_node.version(),
        "epoch": epoch,
    }
    installed = _Install(InstallProvider(), f"{name}-install", access | install, child)
    dialer = hooks.Dialer(name, login, credentials.apply(lambda each: Credentials(**each)), held)
    connection = pulumi.Output.all(login, dialer.folder).apply(lambda both: _connection(*both))
    return Host(name, rented, login, epoch, installed, cleanup, access, connection, dialer)


def _connection(login: Login, folder: str) -> remote.ConnectionArgs:
    def to(hop: Hop, role: str) -> dict[str, Any]:
        return {
            "host": hop.address,
            "port": hop.port,
            "user": hop.user,
            "host_key": hop.host_key,
            "agent_socket_path": f"{folder}/{role}",
            "per_dial_timeout": 8,
            "dial_error_limit": 1,  # the hooks do the retrying
        }

    proxy = remote.ProxyConnectionArgs(**to(login.jump, "jump")) if login.jump else None
    return remote.ConnectionArgs(**to(login.host, "host"), proxy=proxy)
