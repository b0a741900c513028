"""The table of verbs, and the command line: `node VERB [--job NAME] [--FIELD VALUE]... < JSON`."""

import importlib
import json
import os
import signal
import sys
import typing
from typing import Any

from . import protocol
from .diagnosis.messages import guarded
from .protocol import paths
from .protocol.errors import Failure

# Each table gives the module that has a function of that name. Modules are imported on demand,
# because every Command pays for the imports.

# Verbs read a request on stdin and print a result, both as JSON.
VERBS = {
    "preflight": "checks",
    "size-cache": "checks",
    "survey": "cluster.discovery",
    "neighbours": "cluster.discovery",
    "keygen": "cluster.group",
    "join": "cluster.group",
    "link": "cluster.link",
    "measure-links": "cluster.bandwidth",
    "pull": "artifacts.images",
    "send-image": "artifacts.images",
    "expect-image": "artifacts.images",
    "share-image": "artifacts.images",
    "begin-pull": "artifacts.images",
    "find-image": "artifacts.images",
    "fetch": "artifacts.weights",
    "share-weights": "artifacts.weights",
    "smoke": "serving.smoke",
    "all-reduce": "serving.collective",
    "assign": "serving.sharing",
    "stage": "serving.stage",
    "activate": "serving.activate",
    "start": "serving.activate",
    "gateway": "serving.gateway.change",
    "keys": "serving.gateway.change",
    "accepted-keys": "serving.gateway.change",
    "routes": "serving.gateway.change",
    "monitor": "monitoring.services",
    "usage": "monitoring.requests",
    "test-alert": "monitoring.alert_test",
    "idleness": "monitoring.idleness",
    "status": "serving.overview",
    "engines": "serving.engines",
    "link-admit": "serving.links.far_end",
    "load": "serving.gateway.sleepers",
    "unload": "serving.gateway.sleepers",
    "adapter": "serving.gateway.adapter_unit",
    "link-await": "serving.links.near_end",
    "report": "lifecycle.report",
    "inspect": "lifecycle.inspection",
    "gc": "lifecycle.garbage",
    "cleanup": "lifecycle.removal",
    "uninstall": "lifecycle.removal",
    "link-keygen": "host.link_key",
    "link-connect": "host.link_key",
}
# Programs take plain arguments, and use their standard streams as they like.
PROGRAMS = {
    "supervise": "serving.supervisor",
    "clear": "serving.ranks",
    "gateway-health": "serving.gateway.health",
    "logs": "serving.overview",
    "keep-links": "serving.links.near_end",
    "link-report": "serving.links.far_end",
    "gateway-adapter": "serving.gateway.adapter_unit",
    "export-metrics": "monitoring.exporter",
    "observe": "monitoring.sampler",
    "work": "main",
    "gate": "main",
    "read-weights": "artifacts.shipping",
    "write-weights": "artifacts.shipping",
    "pull-early": "artifacts.images",
}
# RPCs are the verbs that another host may call, through the forced command.
RPCS = {
    "ports": "cluster.link",
    "check_tcp": "cluster.link",
    "drops_full_packets": "cluster.link",
    "describe_port": "cluster.bandwidth",
    "send_test": "cluster.bandwidth",
    "receive_test": "cluster.bandwidth",
    "has_image": "artifacts.images",
    "expect_image": "artifacts.images",
    "pull_alone": "artifacts.images",
    "pull_progress": "artifacts.images",
    "known": "artifacts.weights",
    "offer": "artifacts.weights",
    "expect": "artifacts.weights",
    "settle": "artifacts.weights",
    "rehearse": "serving.smoke",
    "end_rehearsal": "serving.smoke",
    "present": "serving.ranks",
    "start_rank": "serving.ranks",
    "has_rank": "serving.ranks",
    "vacate": "serving.ranks",
    "vitals": "serving.ranks",
    "needs_room": "serving.yielding",
    "evict": "serving.sharing",
    "reinstate": "serving.sharing",
    "obstacles": "serving.sharing",
    "forget": "serving.sharing",
    "prune": "serving.stage",
}


def main(verb: str, arguments: list[str]) -> int:
    if verb not in VERBS and verb not in PROGRAMS:
        sys.exit(f"usage: {paths.NODE} {'|'.join([*VERBS, *PROGRAMS])}")
    os.umask(0o022)
    if verb in PROGRAMS:
        return guarded(verb, lambda: function(verb)(*arguments))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return guarded(verb, lambda: _answer(verb, arguments))


def function(name: str) -> Any:
    module = importlib.import_module(f".{(VERBS | PROGRAMS | RPCS)[name]}", __package__)
    return getattr(module, name.replace("-", "_"))


def perform(name: str, request: Any) -> Any:
    """Calls a verb or an RPC, with the request decoded to the type in its signature."""
    kind = typing.get_type_hints(function(name)).get("request")
    try:
        return function(name)(protocol.decode(kind, request)) if kind else function(name)()
    except (Failure, OSError) as error:
        from .lifecycle import garbage

        if advice := garbage.advice(error):
            raise Failure(advice) from None
        raise


def work(name: str, verb: str) -> None:
    """The main process of a job's systemd unit."""
    from .host import jobs

    jobs.work(name, lambda request: perform(verb, request) or {})


def gate(key: str, command: str = "") -> None:
    """The forced command in a peer's authorized_keys."""
    from .cluster import forced_command

    def awaits_image() -> bool:
        from .artifacts import images

        return images.is_awaited()

    forced_command.run(key, command, RPCS, perform, awaits_image)


def _answer(verb: str, arguments: list[str]) -> None:
    options = {}
    while arguments and arguments[0].startswith("--"):
        options[arguments[0][2:]], arguments = arguments[1], arguments[2:]
    options.pop("after", None)  # only there to make Pulumi run the Command again
    job = options.pop("job", None)
    takes_request = job or "request" in function(verb).__annotations__
    request = (json.load(sys.stdin) if takes_request else {}) | options
    if job:
        from .host import jobs

        result = jobs.follow(job, verb, request)
    else:
        result = function(verb)(*arguments) if arguments else perform(verb, request)
    print(protocol.encode(result or {}))
