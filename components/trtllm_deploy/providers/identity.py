"""Resolves a host's destination as ssh would, and pins its key."""

import dataclasses

from pulumi import dynamic

from ..node import migration, protocol
from ..ssh import host_keys, ssh_config
from .base import Props, Provider, credentials, plainly, serial

INPUTS = ("name", "ssh", "hostKey", "lease")


class IdentityProvider(Provider):
    def create(self, props: Props) -> dynamic.CreateResult:
        return dynamic.CreateResult(serial(), _identify(props, None))

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        """Also notices an edited ssh_config or known_hosts, without connecting."""
        if any(olds.get(key) != news.get(key) for key in INPUTS) or olds != migration.of_state(
            olds
        ):
            return dynamic.DiffResult(changes=True)
        before = protocol.decode(ssh_config.Login, olds["login"])
        is_from_known_hosts = not (news["hostKey"] or news["lease"])
        with plainly():
            moved = ssh_config.resolve(news["name"], news["ssh"], before) != before
            return dynamic.DiffResult(
                moved or (is_from_known_hosts and host_keys.superseded(before.host))
            )

    def update(self, _id: str, olds: Props, news: Props) -> dynamic.UpdateResult:
        olds = migration.of_state(olds)
        same_lease = olds["lease"] == news["lease"]
        before = protocol.decode(ssh_config.Login, olds["login"]) if same_lease else None
        return dynamic.UpdateResult(_identify(news, before))


def _identify(props: Props, before: ssh_config.Login | None) -> Props:
    with plainly():
        login = host_keys.pin(
            ssh_config.resolve(props["name"], props["ssh"], before),
            credentials(props),
            before=before,
            given=props["hostKey"],
            rented=bool(props["lease"]),
        )
    return {key: props[key] for key in INPUTS} | {"login": dataclasses.asdict(login)}
