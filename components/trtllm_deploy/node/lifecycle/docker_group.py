"""Puts logins in the docker group, and takes out only those that we put there."""

import grp
from collections.abc import Collection

from ..host import ledger, system


def has(user: str) -> bool | None:
    """None if there is no such group. Preflight then says that Docker is missing."""
    try:
        return user in grp.getgrnam("docker").gr_mem
    except KeyError:
        return None


def add(user: str) -> None:
    if has(user) is False:
        ledger.note("host", "docker-group", user)
        system.run("gpasswd", "--add", user, "docker")


def remove(user: str) -> None:
    if has(user):
        system.run("gpasswd", "--delete", user, "docker")
    ledger.forget("docker-group", user)


def keep_only(users: Collection[str]) -> None:
    for each in ledger.read().entries:
        if each.kind == "docker-group" and each.name not in users:
            remove(each.name)
