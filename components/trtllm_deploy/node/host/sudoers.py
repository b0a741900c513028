"""Who may run `node` as root with no password. That amounts to root: `node` starts containers."""

import re
import tempfile
from collections.abc import Collection

from ..protocol import paths
from . import ledger, system

_KEYS = ("authorized", "tunnel-login")  # the kinds of entry for other hosts' keys


def holders() -> dict[str, str]:
    """Each user who is to have the rule, and why."""
    record = ledger.read()
    users = {each.name: "logs in for the stack" for each in record.entries if each.kind == "login"}
    if any(each.kind in _KEYS for each in record.entries):
        users.setdefault(record.user, "the stack's other hosts log in as this user")
    return dict(sorted(users.items()))


def allow(user: str, others: Collection[str]) -> list[str]:
    """Gives `user` the rule. Of the rest, only `others` keep theirs. Returns who has lost it."""
    before = holders()
    ledger.note("host", "login", user)
    for each in before.keys() - {user, *others}:
        ledger.forget("login", each)
    write()
    return sorted(before.keys() - holders().keys())


def follow_keys() -> None:
    """Called when other hosts' keys come or go, since their forced commands need the rule."""
    record = ledger.read()
    if record.find("file", paths.SUDOERS) and not record.find("login", record.user):
        write()


def write() -> None:
    if not paths.SUDOERS.parent.is_dir():  # sudo is not installed, so the login is root
        return
    rules = "".join(f"{_quoted(each)} ALL=(root) NOPASSWD: {paths.NODE}\n" for each in holders())
    if rules != system.read(paths.SUDOERS):
        # Older sudo-rs does not check stdin. If this is killed, `destroy` removes the draft.
        with tempfile.NamedTemporaryFile("w", dir=paths.PROGRAM) as draft:
            draft.write(rules)
            draft.flush()
            system.run("visudo", "-c", "-f", draft.name)
    ledger.write("host", paths.SUDOERS, rules, 0o440)


def _quoted(user: str) -> str:
    """Quotes a name only if sudo would misread it, because sudo-rs before 0.2.5 has no quotes."""
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", user) and not user.isupper():
        return user
    return f'"{user}"'
