"""Inspects a host during a refresh. If it has drifted, `serial` changes and its steps run again."""

from pulumi import dynamic

from ..node import migration
from ..node.protocol.errors import Failure
from ..ssh import remote_node
from . import base
from .base import Props, Provider, serial, warn


class DriftProvider(Provider):
    def create(self, props: Props) -> dynamic.CreateResult:
        return dynamic.CreateResult(serial(), props | {"serial": serial()})

    def update(self, _id: str, olds: Props, news: Props) -> dynamic.UpdateResult:
        same = olds["login"]["machine"] == news["login"]["machine"]
        return dynamic.UpdateResult(news | {"serial": olds["serial"] if same else serial()})

    def read(self, id_: str, props: Props) -> dynamic.ReadResult:
        try:
            findings = _findings(migration.of_state(props))
        except Failure as error:  # the refresh must go on: it may yet find that a rented VM is gone
            findings = [str(error)]
        if not findings:
            return dynamic.ReadResult(id_, props)
        warn(f"{props['login']['name']} has drifted: {'; '.join(findings)}")
        return dynamic.ReadResult(id_, props | {"serial": serial()})


def _findings(props: Props) -> list[str]:
    with base.session(props) as session:
        ledger = remote_node.ledger(session)
        if ledger and ledger.holder_id != props.get("claimId", ""):
            return [f"it is held as {ledger.stack}, which is not this stack's claim"]
        return list(remote_node.call(session, "inspect")["findings"])
