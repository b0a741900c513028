"""The forced command in a peer's authorized_keys. It limits what the head can do there.

The `mpi` key is mounted in containers, and only starts ranks. The `host` key stays on the head.
The `link` key, of a host outside the group, can deliver only what is missing: it replaces no
weights, and loads an image only while one is awaited.
"""

import json
import os
import sys
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from .. import protocol
from ..diagnosis.messages import describe
from ..protocol import paths
from ..protocol.errors import Absent, Failure

LINK_RPCS = ("known", "offer", "expect", "settle", "has_image", "expect_image")
Perform = Callable[[str, Any], object]


def run(
    key: str,
    command: str,
    rpcs: Collection[str],
    perform: Perform,
    awaits_image: Callable[[], bool],
) -> None:
    match key, command.split(" ", 2):
        case "mpi", ["exec", container, line] if _takes_ranks(container):
            # The image sets its library paths through BASH_ENV.
            _exec("docker", "exec", "-i", container, "bash", "-c", line)
        case "link", ["replicas"]:
            _exec(str(paths.NODE), "link-report")
        case "host", ["ask", rpc] if rpc in rpcs:
            print(protocol.encode(_answer(rpc, perform)))
        case "link", ["ask", rpc] if rpc in LINK_RPCS:
            print(protocol.encode(_answer(rpc, perform)))
        case "host" | "link", ["read-weights" | "write-weights" as program]:
            _exec(str(paths.NODE), program)
        case "host", ["save", image]:
            _exec("docker", "save", "--", image)
        case "host" | "link", ["load"] if key == "host" or awaits_image():
            _exec("docker", "load")
        case _:
            raise Failure("This key may not do that.")


def _takes_ranks(container: str) -> bool:
    slot = protocol.Slot.of_container(container)
    return container == (slot.container(group=True) if slot else protocol.REHEARSAL)


def _exec(*argv: str) -> NoReturn:
    try:
        os.execvp(argv[0], argv)
    except FileNotFoundError:
        raise Failure(f"{argv[0]} is not installed. Install it.") from None


def _answer(rpc: str, perform: Perform) -> dict[str, object]:
    try:
        return {"result": perform(rpc, json.load(sys.stdin))}
    except Exception as error:
        return {"error": describe(error), "absent": isinstance(error, Absent)}
