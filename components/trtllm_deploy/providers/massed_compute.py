"""Rents a VM in steps, so that Pulumi's state can always find what is being billed.

The lease saves a unique name, under which a VM can be found even if Pulumi is killed. The instance
launches a VM of that name, and terminates it again unless it boots. Boot saves its login and price,
and the meter its launch time.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pulumi import dynamic

from ..node.protocol.errors import Failure
from ..ssh import public_keys
from ..vendors import launches, pulumi_cli, renting
from ..vendors.launches import DASHBOARD
from .base import Props, Provider, plainly, say, warn

if TYPE_CHECKING:
    from ..vendors.massed_compute_api import Account

MACHINE = ("product", "image", "region")  # another of any of these is another VM
_TOKEN_KEY = "massedComputeToken"
_SPELLINGS = (_TOKEN_KEY, f"trtllm:{_TOKEN_KEY}")  # under the project's name, or under ours
_TERMINATE_IT = f"Terminate it at {DASHBOARD}, or run `pulumi destroy`."


class _Renter(Provider):
    """`destroy` and `refresh` are given the token of the last `up`, which may have been revoked."""

    _configured: tuple[str, ...] = ()  # with --run-program, from the stack file as it is now

    def configure(self, request: dynamic.ConfigureRequest) -> None:
        super().configure(request)
        self._configured = tuple(map(request.config.get, _SPELLINGS))

    def _tokens(self, props: Props) -> Iterator[str]:
        yield props.get("token", "")
        yield from self._configured
        yield os.environ.get("MASSED_COMPUTE_API_KEY", "")
        if Provider.stack:
            yield from (pulumi_cli.setting(key, Provider.stack) for key in _SPELLINGS)

    @contextlib.contextmanager
    def _saved_account(self, props: Props) -> Iterator[tuple[Account, bool]]:
        """The account, by the first token that works, and whether that is the saved one."""
        from ..vendors.massed_compute_api import Account

        with plainly():
            for token in filter(None, self._tokens(props)):
                if (account := Account(token)).accepts_token():
                    yield account, token == props["token"]
                    return
            raise Failure(
                "Massed Compute rejects the token of the last `up`, and no newer one was found. "
                f"Run `pulumi config set --secret {_TOKEN_KEY}`, then this command with "
                "--run-program. Or put the token in MASSED_COMPUTE_API_KEY."
            )


class LeaseProvider(_Renter):
    """Deleting it terminates every VM of its name, even one that is not in Pulumi's state."""

    def create(self, props: Props) -> dynamic.CreateResult:
        with _account(props) as account:
            renting.check_offer(account, props)  # Fail now, before Pulumi terminates the old VM.
        return dynamic.CreateResult(f"{props['label']}-{secrets.token_hex(5)}", props)

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        replaces = _changed(olds, news, *MACHINE)
        changes = bool(replaces or _changed(olds, news, "token", "__provider"))
        return dynamic.DiffResult(changes, replaces)

    def update(self, _id: str, olds: Props, news: Props) -> dynamic.UpdateResult:
        """Refuses another account's token, with which a running VM would look terminated."""
        with _account(news) as new, _account(olds) as old:
            if not launches.named(new, _id) and old.accepts_token() and launches.named(old, _id):
                raise Failure(
                    f"The new {_TOKEN_KEY} is for an account that does not have {_id}. "
                    "Put the old one back, and destroy the stack before changing accounts."
                )
        return dynamic.UpdateResult(news)

    def delete(self, _id: str, props: Props) -> None:
        with self._saved_account(props) as (account, _):
            launches.settle(account, _id, warn)
            for vm in launches.named(account, _id):
                renting.terminate(account, vm)
            for key in account.ssh_keys():
                if key.name.startswith(launches.key_prefix(_id)):
                    account.remove_key(key)


class InstanceProvider(_Renter):
    """SSH keys matter only at launch, so a teammate with another key causes no change."""

    def create(self, props: Props) -> dynamic.CreateResult:
        lease = props["lease"]
        with _account(props) as account:
            if not (uuid := renting.find(account, lease, warn)):
                uuid = renting.launch(account, props, _public_keys(props), warn)
                say(f"Launched {lease}. It bills until `pulumi destroy`.")
            renting.booted(account, lease, uuid, warn)
        return dynamic.CreateResult(uuid, _instance_state(props))

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        replaces = _changed(olds, news, "lease")
        changes = bool(replaces or _changed(olds, news, "token", "__provider"))
        return dynamic.DiffResult(changes, replaces, delete_before_replace=True)

    def update(self, _id: str, _olds: Props, news: Props) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_instance_state(news))

    def read(self, id_: str, props: Props) -> dynamic.ReadResult:
        with self._saved_account(props) as (account, is_saved):
            launches.settle(account, props["lease"], warn)
            vm = account.vm(id_)
            for other in launches.named(account, props["lease"]):
                if other.uuid != id_ and not other.ending:
                    warn(f"VM {other.uuid} ({other.name}) is unused and billing. {_TERMINATE_IT}")
            if not (vm or is_saved):
                warn(_unseen(props["lease"]))
        return (
            dynamic.ReadResult(id_, props) if vm and not vm.ending else dynamic.ReadResult("", {})
        )

    def delete(self, _id: str, props: Props) -> None:
        with self._saved_account(props) as (account, is_saved):
            launches.settle(account, props["lease"], warn)
            if vm := account.vm(_id):
                renting.terminate(account, vm)
            elif not is_saved:
                raise Failure(f"{_unseen(props['lease'])} If it is gone, run `pulumi refresh`.")


class BootProvider(Provider):
    """Saves the login and the price."""

    def create(self, props: Props) -> dynamic.CreateResult:
        uuid = props["uuid"]
        with _account(props) as account:
            if not (vm := account.vm(uuid)):
                raise Failure(f"VM {uuid} is gone. `pulumi up --refresh` launches another.")
            if not vm.login:
                vm = renting.booted(account, props["lease"], uuid, warn)
        outs = {"uuid": uuid, "ssh": vm.login, "hourly_price": vm.hourly_price}
        return dynamic.CreateResult(uuid, outs)

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        replaces = _changed(olds, news, "uuid")
        return dynamic.DiffResult(bool(replaces), replaces)


class MeterProvider(BootProvider):
    """Saves the launch time. It is apart from boot, whose change would redeploy existing hosts."""

    def create(self, props: Props) -> dynamic.CreateResult:
        with _account(props) as account:
            vm = account.vm(props["uuid"])
        outs = {"uuid": props["uuid"], "launched_at": vm.launched_at if vm else None}
        return dynamic.CreateResult(props["uuid"], outs)


@contextlib.contextmanager
def _account(props: Props) -> Iterator[Account]:
    from ..vendors.massed_compute_api import Account  # A preview need not import httpx.

    with plainly():
        yield Account(props.get("token", ""))


def _changed(olds: Props, news: Props, *keys: str) -> list[str]:
    return [key for key in keys if olds.get(key) != news.get(key)]


def _instance_state(props: Props) -> Props:
    return {"lease": props["lease"], "token": props["token"]}


def _unseen(lease: str) -> str:
    return (
        f"The new token does not show the VM {lease}. If it is another account's token, the VM is "
        f"still billing: see {DASHBOARD}."
    )


def _public_keys(props: Props) -> list[str]:
    if props.get("public_keys"):
        return list(props["public_keys"])
    given = props.get("private_key")
    if keys := public_keys.public_half(given) if given else public_keys.default_keys():
        return keys
    cause = "sshPrivateKey cannot be read" if given else "You have no SSH key file or agent"
    raise Failure(
        f"{cause}, so nobody could log in, and nothing was launched. "
        "Make a key with `ssh-keygen`, or list one under massedCompute's publicKeys."
    )
