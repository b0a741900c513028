"""`trtllm-deploy gc`"""

import contextlib
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

from ..inference.openai_api import Json
from ..node import protocol
from ..node.protocol import Stored, gigabytes
from ..node.protocol.errors import Failure
from ..ssh import remote_node
from . import output
from .deployment import Deployment

_SECONDS = 1800


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    hosts = _on_each(deployment, {})
    if any(each.state == Stored.SHARED for host in hosts for each in _read(host["stored"])):
        hosts = _on_each(deployment, {})  # by now each host has let go of what it does not need
    unused = {
        host["name"]: [each for each in _read(host["stored"]) if each.state == Stored.UNUSED]
        for host in hosts
    }
    total = gigabytes(sum(each.size for own in unused.values() for each in own))
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        _show(hosts)
    if not any(unused.values()):
        output.note("There is nothing to remove.")
    elif args.yes or output.confirm(f"Remove what is unused, {total} in all?"):
        # Only what was shown goes, and each host checks again that it is unused.
        hosts = _on_each(deployment, unused)
        for host in hosts:
            freed = gigabytes(sum(each.size for each in _read(host["removed"])))
            output.note(f"{host['name']}: freed {freed}.")
    else:
        output.note(f"Nothing was removed. `trtllm-deploy gc --yes` would free {total}.")
    if args.json:
        output.print_json({"hosts": hosts})
    if problems := [f"{host['name']}: {each}" for host in hosts for each in host["problems"]]:
        raise Failure("\n".join(problems))
    return 0


def _read(records: list[Json]) -> list[Stored]:
    return protocol.decode(list[Stored], records)


def _on_each(deployment: Deployment, remove: dict[str, list[Stored]]) -> list[Json]:
    def call(host: Json) -> Json:
        request = protocol.Gc([each.key for each in remove.get(host["name"], [])])
        try:
            with deployment.session(host["name"]) as session:
                answer = remote_node.call(session, "gc", request, _SECONDS)
        except Failure as error:
            answer = {"stored": [], "removed": [], "free": {}, "problems": [str(error)]}
        return {"name": host["name"], **answer}

    with ThreadPoolExecutor(len(deployment.hosts)) as pool:
        return list(pool.map(call, deployment.hosts))


def _show(hosts: list[Json]) -> None:
    rows = [
        (host["name"], each.kind, each.name, gigabytes(each.size), each.state)
        for host in hosts
        for each in sorted(_read(host["stored"]), key=lambda each: -each.size)
    ]
    output.print_table(("host", "kind", "name", "size", "state"), *rows)
    print()
    for host in hosts:
        for folder, free in host["free"].items():
            print(f"{host['name']}: {gigabytes(free)} free in {folder}")
    sys.stdout.flush()
