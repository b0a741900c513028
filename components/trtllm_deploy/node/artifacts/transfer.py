"""Runs a long copy. It may take any time, and fails only if it stalls."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from ..host import system
from ..protocol.errors import Failure
from . import progress

STALL_SECONDS = 900  # Docker is silent for minutes while it packs or unpacks a large image
NOISE = 256 * 1024  # logs and keep-alives alone can add this many bytes


class Stalled(Failure):
    pass


def run(what: str, *pipeline: system.Argv, total: int = 0) -> None:
    side_by_side(what, [pipeline], total)


def side_by_side(
    what: str, pipelines: Sequence[Sequence[system.Argv]], total: int, inputs: Sequence[str] = ()
) -> None:
    """Runs pipelines. Their progress is the bytes that their last programs have passed along."""
    with tempfile.TemporaryFile("a+b") as log, contextlib.ExitStack() as running:
        processes: list[subprocess.Popen[bytes]] = []
        passed = {}
        for pipeline, text in zip(pipelines, inputs or [""] * len(pipelines), strict=True):
            source: IO[bytes] = running.enter_context(tempfile.TemporaryFile())
            os.pwrite(source.fileno(), text.encode(), 0)
            for argv in pipeline:
                sink = log if argv is pipeline[-1] else subprocess.PIPE
                process = system.start(argv, sink, source, log)
                processes.append(running.enter_context(process))
                running.callback(process.kill)
                source.close()
                source = process.stdout or source
            passed[process] = 0

        def done() -> int:
            passed.update({each: max(most, _passed(each.pid)) for each, most in passed.items()})
            return sum(passed.values())

        follow(progress.Meter(what, total), lambda: None not in [p.poll() for p in passed], done)
        if not any(each.wait(60) for each in reversed(processes)):
            return
        log.seek(max(0, log.seek(0, os.SEEK_END) - 20_000))
        raise system.failed(f"{what} failed", log.read().decode(errors="replace"))


def follow(
    meter: progress.Meter,
    finished: Callable[[], bool],
    done: Callable[[], int],
    other_work: Callable[[], int] = lambda: 0,
) -> None:
    """Shows `done` bytes until the end. Raises Stalled if neither count changes for too long."""
    moved, marks = time.monotonic(), (0, other_work())
    while not system.wait(finished, 1):
        counts = done(), other_work()
        if any(abs(count - mark) > NOISE for count, mark in zip(counts, marks, strict=True)):
            moved, marks = time.monotonic(), counts
        if time.monotonic() - moved > STALL_SECONDS:
            raise Stalled(
                f"{meter.what} made no progress for {STALL_SECONDS} s. "
                "Check the network, then run `pulumi up` again to resume."
            )
        meter.show(counts[0])


def _passed(pid: int) -> int:
    """The most that a process has read or written."""
    with contextlib.suppress(OSError):
        counters = Path(f"/proc/{pid}/io").read_text().split()
        return max(int(counters[1]), int(counters[3]))
    return 0
