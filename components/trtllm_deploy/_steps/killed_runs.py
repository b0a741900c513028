"""Notes that Pulumi was killed during an `up`, and tells the next run how to clear what is left."""

import atexit
import functools
import os
from pathlib import Path

import pulumi

from ..node import protocol
from ..providers import lifeline
from . import console


def watch() -> None:
    stack = pulumi.get_stack()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    note = cache / "trtllm-deploy" / f"killed-{protocol.digest(str(Path.cwd()), stack)}"
    if note.exists():
        console.warn(
            "The last `pulumi up` was killed. Its downloads and restarts went on, and this run "
            "picks them up. If the stack is locked, run `pulumi cancel --yes`. If Pulumi warns "
            "of pending operations, run `pulumi refresh --clear-pending-creates --yes`."
        )
    if not pulumi.runtime.is_dry_run():
        note.unlink(missing_ok=True)
        lifeline.end_with_the_engine(functools.partial(_write, note))
        # The SDK may be first to notice, and then it ends the program in the ordinary way.
        atexit.register(lambda: _write(note) if lifeline.is_broken() else None)


def _write(note: Path) -> None:
    note.parent.mkdir(parents=True, exist_ok=True)
    note.touch()
