"""`trtllm-deploy status`"""

import textwrap
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict

from ..node.protocol.capabilities import Capabilities
from ..node.protocol.errors import Failure
from ..ssh import openssh, remote_node
from ..vendors import cost
from . import output
from .deployment import RESTING, Deployment, Json, Replica

NOT_GENERATING = 3
_PROBE_SECONDS = 20
_PARTS = ("unit", "container")


def run(args: Namespace) -> int:
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(Deployment.read, args.stack)
        from ..inference import openai_api  # noqa: F401  # slow, so done while Pulumi works

        deployment = reading.result()
    chosen = deployment.select(args.model)
    names = [host["name"] for host in deployment.hosts]
    with ThreadPoolExecutor(len(names)) as pool:
        visits = list(pool.map(lambda name: _visit(deployment, name, chosen), names))
    nodes = [node for node, _ in visits]
    found = {(each["hosts"][0], each["slot"]): each for _, own in visits for each in own}
    replicas = [found[each.hosts[0], each.slot] for each in chosen]
    report = {
        "model": chosen[0].name,
        "endpoint": deployment.endpoint,
        "supervisor": replicas[0]["supervisor"],
        "generation": replicas[0]["generation"],
        "replicas": replicas,
        "nodes": nodes,
    }
    if deployment.rented:
        report["rented"] = {n: cost.so_far(vm, time.time()) for n, vm in deployment.rented.items()}
    (output.print_json if args.json else show)(report)
    expected = [each for each in replicas if each["running"]] or replicas
    well = all(each["generation"]["ok"] or _rests(each["supervisor"]) for each in expected)
    return 0 if well else NOT_GENERATING


def _visit(deployment: Deployment, host: str, chosen: list[Replica]) -> tuple[Json, list[Json]]:
    """Describes a host, and the replicas whose head it is."""
    own = [each for each in chosen if each.hosts[0] == host]
    try:
        with (
            deployment.session(host, **openssh.NO_SECRETS) as session,
            ThreadPoolExecutor(len(own) + 1) as pool,
        ):
            session.open()
            describing = pool.submit(_node, session, host)
            generations = list(pool.map(lambda each: _generation(session, each, describing), own))
            node = describing.result()
    except Failure as error:
        node, generations = _silent(host, error), [_not_generating(error)] * len(own)
    supervisors = (_supervisor(node, each) for each in own)
    return node, [
        asdict(replica) | {"supervisor": supervisor, "generation": generation}
        for replica, supervisor, generation in zip(own, supervisors, generations, strict=True)
    ]


def _node(session: openssh.Session, host: str) -> Json:
    try:
        found: Json = remote_node.call(session, "status")
    except Failure as error:
        return _silent(host, error)
    only = {part: found["slots"].get("", {}).get(part) for part in _PARTS}  # a stack with `model`
    return {"name": host, "reachable": True} | only | found


def _silent(host: str, error: Failure) -> Json:
    return {"name": host, "reachable": False, "problems": [str(error)], "slots": {}}


def _supervisor(node: Json, replica: Replica) -> Json | None:
    supervisor: Json | None = node["slots"].get(replica.slot, {}).get("supervisor")
    return supervisor


def _rests(supervisor: Json | None) -> bool:
    return bool(supervisor and supervisor.get("on_demand") and supervisor["phase"] in RESTING)


def _generation(session: openssh.Session, replica: Replica, node: Future[Json]) -> Json:
    from ..inference import openai_api

    if not replica.running:
        return _not_generating(replica.paused)
    if replica.on_demand and _rests(_supervisor(node.result(), replica)):
        return _not_generating("It loads on demand.")
    try:
        with (
            session.tunnel(replica.port) as port,  # past the gateway, which would hide a replica
            openai_api.connect(f"http://127.0.0.1:{port}/v1") as client,
        ):
            started, steps = time.monotonic(), None
            if replica.capabilities.task == "embed":
                openai_api.embed(client, replica.model, [openai_api.PROMPT], _PROBE_SECONDS)
            else:
                steps = openai_api.probe(client, replica.model, _PROBE_SECONDS).tokens_per_step
            seconds = time.monotonic() - started
    except Failure as error:
        return _not_generating(str(error).removesuffix(openai_api.ASK_STATUS).strip())
    accepted = None if steps is None else steps > 1
    return {"ok": True, "seconds": seconds, "tokens_per_step": steps, "drafts_accepted": accepted}


def _not_generating(reason: object) -> Json:
    return {"ok": False, "error": str(reason)}


def show(report: Json) -> None:
    replicas = report["replicas"]
    if replicas[0]["slot"]:
        output.print_table(("Endpoint", report["endpoint"]), *_costs(report))
        print()
        headings = ("model", "hosts", "phase", "restarts", "context", "generating")
        output.print_table(headings, *map(_replica_row, replicas))
    else:
        about = [("Model", report["model"]), ("Endpoint", report["endpoint"])]
        output.print_table(*about, *_facts(replicas[0]).items(), *_costs(report))
    print()
    columns = ("node", "unit", "container", "GPU", "memory available")
    output.print_table(columns, *map(_node_row, report["nodes"]))
    print()
    for node in (each for each in report["nodes"] if each.get("sudo")):
        logins = ", ".join(f"{user} ({why})" for user, why in node["sudo"].items())
        output.say(f"Root through our sudo rule on {node['name']}: {logins}")
    for node in report["nodes"]:
        for problem in node["problems"]:
            output.say(f"\n{node['name']}: {problem}")
    for replica in replicas:
        who = f"{replica['slot']} on {replica['hosts'][0]}: " if replica["slot"] else ""
        for remark in _remarks(replica):
            output.say(f"\n{who}{remark}")


def _costs(report: Json) -> list[tuple[str, str]]:
    return [(f"Rented {name}", cost.describe(vm)) for name, vm in report.get("rented", {}).items()]


def _facts(replica: Json) -> dict[str, str]:
    supervisor, generation, facts = replica["supervisor"], replica["generation"], {}
    if supervisor:
        facts["Phase"] = ": ".join(filter(None, (supervisor["phase"], supervisor["detail"])))
        facts["Restarts"] = str(supervisor["restarts"])
    facts["Context"] = Capabilities(**replica["capabilities"]).summary
    if not generation["ok"]:
        facts["Generating"] = f"no. {generation['error']}"
    else:
        facts["Generating"] = f"yes, in {generation['seconds']:.1f} s"
        if steps := generation["tokens_per_step"]:
            verdict = "accepted" if generation["drafts_accepted"] else "none accepted"
            facts["Drafts"] = f"{verdict}, {steps:.2f} tokens per step"
    return facts


def _remarks(replica: Json) -> Iterator[str]:
    supervisor = replica["supervisor"] or {}
    yield from (f"Warning: {warning}" for warning in supervisor.get("warnings", ()))
    if supervisor.get("failure"):
        yield f"Last failure:\n{textwrap.indent(supervisor['failure'], '  ')}"


def _replica_row(replica: Json) -> tuple[str, ...]:
    facts, tokens = _facts(replica), replica["capabilities"]["prompt_length"]
    generating = facts["Generating"] + (f"; drafts {facts['Drafts']}" if "Drafts" in facts else "")
    cells = (facts.get("Phase", "-"), facts.get("Restarts", "-"), f"{tokens:,}" if tokens else "-")
    shown = generating if replica["running"] else "no: paused by `running: false`"
    return replica["name"], "+".join(replica["hosts"]), *cells, shown


def _node_row(node: Json) -> tuple[str, ...]:
    if not node["reachable"]:
        return node["name"], "no answer", "-", "-", "-"
    slots = node["slots"].values()
    states = (
        ", ".join(f"{each[part]['name']} {each[part]['state']}" for each in slots if each[part])
        or "-"
        for part in _PARTS
    )
    gpus = ", ".join(map(_gpu, node["gpus"])) or "-"
    return node["name"], *states, gpus, _share(node["memory"]["available"], node["memory"]["total"])


def _gpu(gpu: Json) -> str:
    if gpu["memory_total"] is None or gpu["memory_used"] is None:
        return str(gpu["name"])
    return f"{gpu['name']} ({_share(gpu['memory_used'], gpu['memory_total'])} used)"


def _share(part: int, whole: int) -> str:
    return f"{part / 2**30:.1f} of {whole / 2**30:.1f} GiB"
