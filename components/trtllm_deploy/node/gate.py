"""The forced command behind the group's keys: all that a head may do on a peer."""

import importlib
import json
import os
import sys
from typing import NoReturn

from . import cache, main, spec
from .errors import Absent, Failure

QUESTIONS = {
    "present": "engine",
    "reset": "engine",
    "has_rank": "engine",
    "vacate": "engine",
    "vitals": "engine",
    "ports": "link",
    "meet": "link",
    "has_image": "images",
    "expect_image": "images",
    "rehearse": "smoke",
    "end_rehearsal": "smoke",
    "known": "weights",
    "offer": "weights",
    "expect": "weights",
    "settle": "weights",
}


def gate(key: str, command: str = "") -> None:
    match key, command.split(" ", 2):
        case "mpi", ["exec", spec.MULTI | spec.REHEARSAL as container, line]:
            # The image sets its library paths through BASH_ENV.
            _become("docker", "exec", "-i", container, "bash", "-c", line)
        case "host", ["ask", question] if question in QUESTIONS:
            print(spec.encode(_answer(question)))
        case "host", ["save", image]:
            _become("docker", "save", "--", image)
        case "host", ["load"]:
            _become("docker", "load")
        case "host", ["rsync", "--server", _]:
            os.environ["SSH_ORIGINAL_COMMAND"] = command
            _become("rrsync", "-no-lock", str(cache.hub()))
        case _:
            raise Failure("This key may not do that.")


def _become(*argv: str) -> NoReturn:
    try:
        os.execvp(argv[0], argv)
    except FileNotFoundError:
        raise Failure(
            f"{argv[0]} is not installed. Install it (rrsync comes with rsync 3.2)."
        ) from None


def _answer(question: str) -> dict[str, object]:
    function = getattr(importlib.import_module(f".{QUESTIONS[question]}", __package__), question)
    try:
        return {"result": main.call(function, json.load(sys.stdin))}
    except Exception as error:
        return {"error": main.describe(error), "absent": isinstance(error, Absent)}
