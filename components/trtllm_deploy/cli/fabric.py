"""`trtllm-deploy fabric`"""

import dataclasses
import textwrap
from argparse import Namespace

from ..inference.openai_api import Json
from ..node import protocol
from ..node.protocol.errors import Failure
from ..plan import link_speed
from ..ssh import remote_node
from . import output
from .deployment import Deployment

UNHEALTHY = 3
_SECONDS_PER_HOST = 300


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    heads = dict.fromkeys(each.hosts[0] for each in deployment.replicas if len(each.hosts) > 1)
    if not heads:
        raise Failure("No model of this stack spans hosts, so it has no fabric to measure.")
    output.note("Each link is kept full for a second in each direction.")
    answers = [_measure(deployment, head) for head in heads]
    links = [each for measured, _ in answers for each in measured]
    warnings = [each for _, said in answers for each in said]
    healthy = not warnings and all(each["verdict"] in ("ok", "unknown") for each in links)
    report = {"ok": healthy, "links": links, "warnings": warnings}
    (output.print_json if args.json else show)(report)
    return 0 if healthy else UNHEALTHY


def _measure(deployment: Deployment, head: str) -> tuple[list[Json], list[str]]:
    """The links of the group that this host leads, and its models' warnings about NCCL."""
    with deployment.session(head) as session:
        seconds = _SECONDS_PER_HOST * len(deployment.hosts)
        links = remote_node.call(session, "measure-links", seconds=seconds)["links"]
        status = remote_node.call(session, "status")
    supervisors = (slot["supervisor"] for slot in status["slots"].values())
    warnings = [each for it in filter(None, supervisors) for each in it["warnings"]]
    return (
        [_judged(each) for each in protocol.decode(list[protocol.LinkSpeed], links)],
        [f"{head}: {each}" for each in warnings if "NCCL" in each],
    )


def _judged(link: protocol.LinkSpeed) -> Json:
    verdict, advice = link_speed.judge(link)
    expected = link_speed.expected_gbits(link)
    return dataclasses.asdict(link) | {
        "expected_gbits": expected,
        "verdict": verdict,
        "advice": advice,
    }


def show(report: Json) -> None:
    headings = ("from", "to", "over", "Gbit/s", "expected", "latency µs", "verdict")
    output.print_table(headings, *map(_row, report["links"]))
    concerned: dict[str, list[str]] = {}
    for link in report["links"]:
        if link["advice"]:
            ends = f"{link['source']} to {link['target']}"
            concerned.setdefault(link["advice"], []).append(ends)
    for advice, links in concerned.items():
        print(f"\n{', '.join(dict.fromkeys(links))}:\n{textwrap.indent(advice, '  ')}")
    for warning in report["warnings"]:
        print(f"\nWarning: {warning}")


def _row(link: Json) -> tuple[str, ...]:
    return (
        f"{link['source']} {link['source_port']}",
        f"{link['target']} {link['target_port']}",
        link["transport"].upper() or "-",
        output.figure(link["gbits"]),
        output.figure(link["expected_gbits"], 0),
        output.figure(link["latency_us"]),
        link["verdict"],
    )
