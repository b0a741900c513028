"""The command line: `node VERB [--job NAME] [--FIELD VALUE]... < request.json`."""

import importlib
import json
import os
import signal
import sys
import typing
from collections.abc import Callable
from typing import Any

from . import paths, spec
from .errors import Failure

# Modules load on demand: every Command pays for what is imported.
VERBS = {
    "preflight": "checks",
    "survey": "fabric",
    "keygen": "group",
    "join": "group",
    "link": "link",
    "pull": "images",
    "send-image": "images",
    "expect-image": "images",
    "smoke": "smoke",
    "fetch": "weights",
    "send-weights": "weights",
    "stage": "stage",
    "activate": "activate",
    "gateway": "gateway",
    "inspect": "drift",
    "cleanup": "cleanup",
    "uninstall": "cleanup",
    "status": "status",
}
# These take plain arguments, and own their standard streams.
PROGRAMS = {
    "supervise": "supervisor",
    "clear": "engine",
    "gate": "gate",
    "work": "jobs",
    "watch": "jobs",
    "logs": "status",
}
# sudo empties the environment, so what sshd put there travels as an argument.
FROM_SSHD = {"gate": ["SSH_ORIGINAL_COMMAND"], "survey": ["SSH_CONNECTION"]}


def main() -> int:
    verb, *arguments = sys.argv[1:] or [""]
    if verb not in VERBS and verb not in PROGRAMS:
        sys.exit(f"usage: {paths.NODE} {'|'.join([*VERBS, *PROGRAMS])}")
    arguments += [os.environ[name] for name in FROM_SSHD.get(verb, []) if name in os.environ]
    if os.geteuid():
        os.execvp("sudo", ["sudo", "-n", str(paths.NODE), verb, *arguments])
    os.umask(0o022)
    if verb in PROGRAMS:
        return guarded(verb, lambda: _function(verb)(*arguments))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return guarded(verb, lambda: _answer(verb, arguments))


def guarded(verb: str, action: Callable[[], int | None]) -> int:
    try:
        return action() or 0
    except Exception as error:
        print(f"{os.uname().nodename}, {verb}: {describe(error)}", file=sys.stderr)
        return 1


def describe(error: Exception) -> str:
    if isinstance(error, Failure):
        return str(error)
    if isinstance(error, OSError):
        from . import diagnosis

        return diagnosis.explain("The host refused an operation", str(error))
    import traceback

    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} in {where.name}, line {where.lineno}. Please report this as a bug."


def _function(verb: str) -> Any:
    module = importlib.import_module(f".{(VERBS | PROGRAMS)[verb]}", __package__)
    return getattr(module, verb.replace("-", "_"))


def call(function: Any, request: dict[str, Any]) -> Any:
    """Hands a verb the record that its signature asks for."""
    kind = typing.get_type_hints(function).get("request")
    return function(spec.decode(kind, request)) if kind else function()


def perform(verb: str, request: dict[str, Any]) -> Any:
    return call(_function(verb), request) or {}


def _answer(verb: str, arguments: list[str]) -> None:
    options = {}
    while arguments and arguments[0].startswith("--"):
        options[arguments[0][2:]], arguments = arguments[1], arguments[2:]
    options.pop("after", None)  # only there to make Pulumi run the Command again
    job = options.pop("job", None)
    takes_request = "request" in _function(verb).__annotations__
    request = (json.load(sys.stdin) if takes_request else {}) | options
    if job:
        from . import jobs

        result = jobs.follow(job, verb, request)
    else:
        result = _function(verb)(*arguments) if arguments else perform(verb, request)
    print(spec.encode(result))
