"""Our lines in the login user's authorized_keys."""

from pathlib import Path

from . import ledger, sudoers, system


def path() -> Path:
    return Path(ledger.account().pw_dir, ".ssh/authorized_keys").resolve()


def replace(mark: str, lines: list[str]) -> None:
    """Puts `lines` in place of those that contain `mark`.

    They go first, so that taking them out restores the file byte for byte.
    """
    user, file = ledger.account(), path()
    if lines:
        ledger.make_folder(file.parent, 0o700)
    elif not file.exists():
        return
    with system.locked(file.parent):  # an MPI group and a gateway may add theirs at once
        before = file.read_bytes().decode(errors="surrogateescape") if file.exists() else ""
        others = [line for line in before.splitlines(keepends=True) if mark not in line]
        if after := "".join(lines + others):
            mode = file.stat().st_mode & 0o777 if file.exists() else 0o600
            system.write(file, after, mode, (user.pw_uid, user.pw_gid))
        elif before:
            file.unlink()
        if lines:
            sudoers.follow_keys()
