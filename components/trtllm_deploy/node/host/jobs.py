"""Runs a long verb as a transient unit, so that it outlives the connection that started it."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import protocol
from ..diagnosis.messages import describe
from ..protocol import paths
from ..protocol.errors import PROGRESS, Failure
from . import system, systemd

PREFIX = "trtllm-deploy-"
STOPPED = {"stopped": True}  # the outcome after `systemctl stop`
SILENT_SECONDS = 2 * 3600  # a last resort: each verb has shorter deadlines of its own


def _file(name: str, kind: str) -> Path:
    return paths.JOBS / f"{name}.d" / kind


def follow(name: str, verb: str, request: dict[str, Any]) -> Any:
    """Runs the job and returns its result.

    If a job of this name is running, this attaches to it when the request is the same, and
    otherwise stops it. Each request has a result file of its own.
    """
    stamp = protocol.digest(str(paths.NODE.resolve()), verb, request)
    for _ in range(2):  # a killed job runs once more: half an `activate` leaves no model serving
        _start(name, verb, request, stamp)
        if outcome := _outcome(name, stamp):
            if "error" in outcome:
                raise Failure(outcome["error"])
            return outcome["result"]
    raise Failure(f"The job was killed twice. {_next_step(name)}")


def _next_step(name: str) -> str:
    return f"See `journalctl -u {PREFIX}{name}`, and run `pulumi up` again."


def _start(name: str, verb: str, request: dict[str, Any], stamp: str) -> None:
    unit, result = PREFIX + name, _file(name, stamp)
    paths.JOBS.mkdir(0o700, parents=True, exist_ok=True)
    result.parent.mkdir(exist_ok=True)
    with system.locked(result.parent):
        if system.read(_file(name, "stamp")) != stamp or not systemd.is_active(unit):
            stop(name)
            system.remove(result)
            system.write(_file(name, "stamp"), stamp)
            system.write(_file(name, "request"), json.dumps(request), 0o600)
            work = (paths.NODE.resolve(), "work", name, verb)
            system.run("systemd-run", "--collect", "--quiet", "--unit", unit, *work)


def _outcome(name: str, stamp: str) -> dict[str, Any] | None:
    """Waits for the job to end. None means that it died without a result."""
    result = _file(name, stamp)
    last, changed = "", time.monotonic()
    while True:
        system.wait(result.exists, 1)
        with system.locked(result.parent):
            replaced = system.read(_file(name, "stamp")) != stamp
            ended = result.exists() or systemd.has_stopped(PREFIX + name)
            outcome = system.load(dict[str, Any], result)
        if outcome and outcome != STOPPED:
            return outcome
        if replaced:
            raise Failure(
                f"Another run replaced the job {name} with a different one. Check that nobody else "
                "is running `pulumi up`, and run it again."
            )
        if outcome:
            raise Failure(f"The job was interrupted. {_next_step(name)}")
        if ended:
            return None
        if (message := shown(name)) != last:
            last, changed = message, time.monotonic()
            print(PROGRESS, name, *message.split(), file=sys.stderr, flush=True)
        elif time.monotonic() - changed > SILENT_SECONDS:
            stop(name)
            raise Failure(
                f"The job made no progress for {SILENT_SECONDS // 60} minutes and was stopped. "
                + _next_step(name)
            )


def stop(pattern: str) -> None:
    system.attempt("systemctl", "stop", f"{PREFIX}{pattern}.service", seconds=120)


def work(name: str, perform: Callable[[Any], object]) -> None:
    """The unit's main process."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that `finally` blocks run
    os.environ[system.JOB_VARIABLE] = name
    result = _file(name, system.read(_file(name, "stamp")))
    request = json.loads(system.read(_file(name, "request")))
    system.remove(_file(name, "request"))  # it may hold a token
    outcome: dict[str, Any]
    try:
        outcome = {"result": perform(request)}
    except SystemExit:
        outcome = STOPPED
    except Exception as error:
        outcome = {"error": describe(error)}
    finally:
        system.remove(_file(name, "progress"))
    system.save(result, outcome)


def progress(message: str) -> None:
    """Saves a line for whoever follows the job to show."""
    name = os.environ.get(system.JOB_VARIABLE)
    with contextlib.suppress(OSError):  # not worth failing the job for
        if name and system.write(_file(name, "progress"), message):
            print(message, flush=True)


def shown(name: str) -> str:
    """A running job's latest progress line."""
    return system.read(_file(name, "progress"))
