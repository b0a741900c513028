"""Removes a part of a host's deployment. It is the only resource on a host that has a delete.

It is in state before the steps that make the part run, so `destroy` also works after they fail.
"""

import dataclasses
import os
import shlex

from pulumi import dynamic

from ..node import migration, protocol
from ..node.protocol import paths
from ..node.protocol.errors import Absent, Failure
from ..ssh import openssh, remote_node
from ..ssh.complaints import ChangedKey
from ..ssh.ssh_config import Login
from . import base
from .base import Props, Provider, credentials, plainly, serial, warn

FORGET = "TRTLLM_DEPLOY_FORGET_UNREACHABLE"
SECONDS = 1800  # for a purge; a host that stops answering is noticed in a minute


class CleanupProvider(Provider):
    """The output `serial` changes with the input `intent`, which makes later steps run again.

    If `up` is killed after a step has taken effect, Pulumi never records that step. When the
    setting is then reverted, the step's own inputs look unchanged, but it must still run.
    """

    def create(self, props: Props) -> dynamic.CreateResult:
        return dynamic.CreateResult(serial(), props | {"serial": serial()})

    def update(self, _id: str, olds: Props, news: Props) -> dynamic.UpdateResult:
        olds = migration.of_state(olds)
        old, new = (protocol.decode(Login, each["login"]) for each in (olds, news))
        was, claim = olds["claim"], news["claim"]
        if old.machine == new.machine:
            if was["part"] != claim["part"]:
                self.delete(_id, news | {"claim": was})
            if former := was.get("former"):
                claim = claim | {"former": former}
        elif (old.host.place, old.jumps) != (new.host.place, new.jumps):
            _leave_behind(old, olds, news)
        same = (old.machine, olds["intent"]) == (new.machine, news["intent"])
        kept = olds["serial"] if same and was["part"] == claim["part"] else serial()
        return dynamic.UpdateResult(news | {"claim": claim, "serial": kept})

    def delete(self, _id: str, props: Props) -> None:
        props, name = migration.of_state(props), props["login"]["name"]
        with plainly():
            try:
                with base.session(props) as session:
                    _clean(session, props["claim"])
            except Failure as error:
                # A rented machine that does not answer, or whose address another now has, is gone.
                is_gone = props.get("rented") and isinstance(error, Absent | ChangedKey)
                is_gone = is_gone and props["claim"]["part"] == "host"
                if not is_gone and os.environ.get(FORGET) not in ("1", name):
                    raise Failure(  # no Pulumi command: a provider cannot tell `up` from `destroy`
                        f"{error}\nTo let go of {name} as it is, run `export {FORGET}="
                        f"{shlex.quote(name)}`, and then the same command again."
                    ) from None
                warn(f"Let go of {name} without cleaning it. {error}")


def _leave_behind(old: Login, olds: Props, news: Props) -> None:
    """Cleans a machine that another has replaced. If it is dead, that must not block `up`."""
    try:
        with openssh.Session(old, credentials(news)) as session:
            _clean(session, olds["claim"])
    except Failure as error:
        warn(
            f"The former machine was not cleaned. {error} If it still exists and has left the "
            f"stack, run `sudo {paths.NODE} uninstall` on it."
        )


def _clean(session: openssh.Session, stored: Props, *, again: bool = True) -> None:
    """Reads the ledger first, because on another stack's host we may have no sudo."""
    if not (ledger := remote_node.ledger(session)):
        return
    claim = protocol.decode(protocol.Claim, stored)
    request = dataclasses.replace(protocol.decode(protocol.Cleanup, stored), stack=ledger.stack)
    if not claim.holds(ledger) and not migration.was_inherited(claim, request.part, ledger):
        warn(f"Nothing was removed from {session.login.name}. {claim.rival(ledger)}")
    elif ledger.held_by(request):
        try:
            remote_node.call(session, "cleanup", request, SECONDS)
        except Absent:
            if not again:
                raise
            _clean(session, stored, again=False)  # SSH may drop while netplan applies
