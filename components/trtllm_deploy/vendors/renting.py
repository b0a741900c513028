"""Launches a VM, waits for it and terminates it, so that none is left to bill unnoticed."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..node.protocol.errors import Failure
from ..settings.target import parse_target
from . import launches
from .launches import DASHBOARD, poll

if TYPE_CHECKING:
    from .massed_compute_api import Account, Vm

Order = Mapping[str, Any]  # a lease's name, with the product, image, region and max_hourly_price
Warn = Callable[[str], None]

BOOT_SECONDS = 15 * 60.0
END_SECONDS = 5 * 60.0


def find(account: Account, lease: str, warn: Warn) -> str | None:
    """Waits for any launch that is under way, then returns the UUID of the lease's VM."""
    launches.settle(account, lease, warn)
    return next((vm.uuid for vm in launches.named(account, lease) if not vm.ending), None)


def check_offer(account: Account, order: Order) -> None:
    offers, product, region = account.offers(), order["product"], order["region"]
    stock = {name: offer.regions for name, offer in offers.items()}
    if region not in stock.get(product, []):
        state = "is out of stock" if product in stock else "is not a product"
        where = "" if region == "any" else f" in {region}"
        others = ", ".join(
            f"{name} ({', '.join(regions)})" for name, regions in stock.items() if regions
        )
        raise Failure(
            f"{product} {state}{where} at Massed Compute, so nothing was launched. Try later, or "
            f"change massedCompute's product or region. In stock: {others or 'nothing'}."
        )
    price, limit = offers[product].hourly_price, order.get("max_hourly_price")
    if limit and price is None:
        raise Failure(
            f"Massed Compute gives no price for {product}, so nothing was launched. Look it up at "
            f"{DASHBOARD}, and remove `hosts[].massedCompute.maxHourlyPrice` if you accept it."
        )
    if limit and price > limit:
        raise Failure(
            f"{product} costs ${price:.2f} an hour, above your limit of ${limit:g}, so nothing was "
            "launched. Raise `hosts[].massedCompute.maxHourlyPrice`, or choose another product."
        )


def launch(account: Account, order: Order, public_keys: list[str], warn: Warn) -> str:
    from .massed_compute_api import ApiError

    lease = order["lease"]
    check_offer(account, order)
    keys = _register(account, lease, public_keys)
    launches.mark(account, lease)
    try:
        uuid = account.launch(lease, order["product"], int(order["image"]), order["region"], keys)
    except ApiError as error:
        if error.refused:
            launches.unmark(account, lease)
            raise
        if not (found := find(account, lease, warn)):
            raise Failure(
                f"{error} No VM named {lease} has appeared. If one does, `pulumi up` uses it and "
                "`pulumi destroy` terminates it."
            ) from None
        uuid = found
    return uuid


def _register(account: Account, lease: str, lines: list[str]) -> list[str]:
    """Adds the keys that the account lacks, and returns the names of all of them."""
    names = {tuple(key.public_key.split()[:2]): key.name for key in account.ssh_keys()}
    wanted = {tuple(line.split()[:2]): line for line in lines}
    for key in wanted.keys() - names.keys():
        names[key] = launches.key_prefix(lease) + secrets.token_hex(2)
        account.add_key(names[key], wanted[key])
    return [names[key] for key in wanted]


def booted(account: Account, lease: str, uuid: str, warn: Warn) -> Vm:
    """Waits for a new VM's sshd. A VM that does not get there has nothing on it, and is ended."""
    try:
        launches.settle(account, lease, warn)
        if vm := poll(lambda: _if_reachable(account, uuid), BOOT_SECONDS):
            return vm
        raise Failure(f"It did not answer on SSH within {BOOT_SECONDS / 60:.0f} minutes.")
    except Failure as error:
        failed = f"VM {lease} did not boot. {error}"
    try:
        if vm := account.vm(uuid):
            terminate(account, vm)
    except Failure as error:
        raise Failure(f"{failed} It may be billing until `pulumi destroy`. {error}") from None
    ended = " It was terminated, and bills no more." if vm else ""
    raise Failure(f"{failed}{ended} `pulumi up` launches another.")


def _if_reachable(account: Account, uuid: str) -> Vm | None:
    if (vm := account.vm(uuid)) is None:
        raise Failure("The account does not list it.")
    if vm.ending or vm.status in ("stopped", "error"):
        raise Failure(f"It is in the state '{vm.status}'.")
    try:
        target = parse_target(vm.login or "")
        with socket.create_connection((target.host, target.port or 22), timeout=5) as link:
            return vm if link.recv(4, socket.MSG_WAITALL) == b"SSH-" else None
    except (OSError, ValueError):
        return None


def terminate(account: Account, vm: Vm) -> None:
    """Waits until the VM is gone. An API error is ignored if the VM is ending anyway."""
    from .massed_compute_api import ApiError

    try:
        if not vm.ending:
            account.terminate(vm.uuid)
    except ApiError as error:
        if (left := account.vm(vm.uuid)) and not left.ending:
            raise Failure(f"VM {vm.name} is still billing. {error} See {DASHBOARD}.") from None
    if not poll(lambda: account.vm(vm.uuid) is None, END_SECONDS):
        raise Failure(
            f"VM {vm.name} is still listed {END_SECONDS / 60:.0f} minutes after it was told to "
            f"terminate, and may be billing. Run `pulumi destroy` again. See {DASHBOARD}."
        )
