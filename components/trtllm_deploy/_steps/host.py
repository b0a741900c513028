"""Reaches a machine, claims it for this stack, and installs `node` on it."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi.resource import DependencyResource

from ..node import protocol
from ..providers.cleanup import CleanupProvider
from ..providers.drift import DriftProvider
from ..providers.identity import IdentityProvider
from ..providers.install import InstallProvider
from ..ssh import remote_node
from ..ssh.ssh_config import Login
from . import hooks, stack_claim
from .provided import Provided


class _Identity(Provided):
    login: pulumi.Output[dict[str, Any]]


class _Cleanup(Provided):
    claim: pulumi.Output[dict[str, Any]]


class _Drift(Provided):
    serial: pulumi.Output[str]


@dataclass(frozen=True, eq=False)
class Host:
    """A machine that this stack holds. Steps run on it.

    Attributes:
        epoch: Changes when the host has drifted or is another machine. Every step then runs again.
        installed: The resource after which `node` is there.
        cleanup: The resource whose delete removes everything from the host.
        access: The `login` and `credentials` with which a dynamic provider reaches the host.
        route: How a step reaches it.
    """

    name: str
    rented: bool
    login: pulumi.Output[Login]
    epoch: pulumi.Output[str]
    installed: pulumi.Resource
    cleanup: pulumi.Resource
    access: dict[str, pulumi.Output[dict[str, Any]]]
    route: hooks.Route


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
        IdentityProvider,
        f"{name}-identity",
        wanted | {"credentials": credentials, "login": None},
        pulumi.ResourceOptions(parent=parent, depends_on=waits_for),
    )
    login = identity.login.apply(lambda stored: protocol.decode(Login, stored))
    access = {"login": identity.login, "credentials": credentials}

    vm = None if lease is None else _RentedVm(lease)
    whole = {
        "claim": stack_claim.of_part("host", name, purge=purge),
        "rented": vm is not None and vm.urn.apply(operator.not_),  # and its end cannot be told
        "intent": "",
        "serial": None,
    }
    options = pulumi.ResourceOptions(parent=parent, deleted_with=vm)
    cleanup = _Cleanup(CleanupProvider, f"{name}-cleanup", access | whole, options)
    held = cleanup.claim.apply(lambda stored: protocol.decode(protocol.Claim, stored))
    drift = {"claimId": held.apply(lambda it: it.id), "serial": None}
    epoch = _Drift(DriftProvider, f"{name}-drift", access | drift, child).serial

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
    installed = Provided(InstallProvider, f"{name}-install", access | install, child)
    route = hooks.relay().route(name, login, credentials, held)
    return Host(name, rented, login, epoch, installed, cleanup, access, route)


class _RentedVm(DependencyResource):
    """Stands for the resource whose delete terminates a RentedVm. For another VM its URN is empty.

    A VM that is being terminated is not cleaned, so that no failure there keeps it billing.
    """

    def __init__(self, lease: pulumi.Input[str]) -> None:
        super().__init__("")
        self._lease = pulumi.Output.from_input(lease)

    @property
    def urn(self) -> pulumi.Output[str]:
        async def find() -> str:
            urns = [await each.urn.future() or "" for each in await self._lease.resources()]
            return next((each for each in urns if "dynamic/trtllm:Lease::" in each), "")

        return pulumi.Output.from_input(find())
