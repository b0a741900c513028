"""The keys with which this host logs in to others. Their private halves never leave it."""

from pathlib import Path

from . import ledger, system


def public(part: str, key: Path) -> str:
    """Makes the key if it is missing or damaged, and returns its public half."""
    if system.attempt("ssh-keygen", "-y", "-P", "", "-f", key).returncode:
        ledger.note(part, "file", key)
        key.parent.mkdir(0o700, parents=True, exist_ok=True)
        system.remove(key)
        system.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key)
        system.remove(key.with_suffix(".pub"))
    ledger.note(part, "file", key, ledger.checksum(system.read(key)))
    return system.run("ssh-keygen", "-y", "-f", key).strip()
