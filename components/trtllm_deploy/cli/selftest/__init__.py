"""`trtllm-deploy selftest`: checks a deployment the way its clients use it."""

import contextlib
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

import httpx

from ...inference import model_checks
from ...inference.model_checks import Features, Outcome
from ...inference.openai_api import Json
from ...node.protocol.errors import Failure, pasteable
from .. import connection, output
from ..deployment import Deployment
from . import alert_checks, endpoint_checks, replica_checks

FAILED = 3


def run(args: Namespace) -> int:
    done: list[Json] = []
    for row in _chosen(args):
        if not args.json:
            _show(row, first=not done or done[-1]["subject"] != row["subject"])
        done.append(row)
    passed, failed, skipped = (
        sum(row["result"] == result for row in done) for result in ("pass", "fail", "skip")
    )
    if args.json:
        output.print_json({"ok": not failed, "checks": done})
    else:
        print(f"\n{passed} passed, {failed} failed, {skipped} skipped")
    if failed:
        output.note("For a bug report, `trtllm-deploy report` collects the logs and settings.")
    return FAILED if failed else 0


def _chosen(args: Namespace) -> Iterator[Json]:
    if args.alerts and (args.url or args.model):
        raise Failure("--alerts tests the stack's alerts alone. Leave out --url and --model.")
    if args.url:
        return _of_url(args)
    deployment = Deployment.read(args.stack)
    if args.alerts:
        return (_row("alerts", *each) for each in alert_checks.rows(deployment))
    return rows(deployment, args.model)


def rows(deployment: Deployment, model: str | None = None) -> Iterator[Json]:
    """Each check's result, as soon as it is known."""
    chosen = deployment.select(model)
    running = [each for each in chosen if each.running]
    for name, paused in {each.name: each.paused for each in chosen if not each.running}.items():
        yield _row(name, "replicas", Outcome("skip" if running else "fail", paused))
    if not running:
        return
    models = replica_checks.read(deployment, running)
    with contextlib.ExitStack() as closing:
        client: httpx.Client | None
        try:
            client = closing.enter_context(endpoint_checks.connect(deployment, list(models)))
            reached = endpoint_checks.lists(client, list(models))
        except Failure as error:
            client, reached = None, model_checks.failed(error, endpoint_checks.UNREACHABLE)
        yield _row("endpoint", "reachable", reached)
        if client:
            yield _row(
                "endpoint", "closed-routes", endpoint_checks.closed_routes(deployment, client)
            )
        for name, replicas in models.items():
            yield _row(name, "replicas", replica_checks.serving(replicas))
            yield _row(name, "rdma", replica_checks.rdma(replicas))
            if not model and all(each.rests for each in replicas):  # waking it may stop another
                remedy = f"To wake and check it, run `trtllm-deploy selftest --model {name}`."
                yield _row(name, "chat", Outcome("skip", "It is asleep.", remedy))
            elif client:
                yield from _of_model(client, name, replica_checks.features(replicas))


def _of_url(args: Namespace) -> Iterator[Json]:
    """The server's settings are unknown, so only what it answers can fail a check."""
    with connection.connect(args) as (client, model):
        yield from _of_model(client, model, Features())


def _of_model(client: httpx.Client, name: str, features: Features) -> Iterator[Json]:
    return (_row(name, *each) for each in model_checks.run(client, name, features))


def _row(subject: str, check: str, outcome: Outcome) -> Json:
    return {"subject": subject, "check": check, **asdict(outcome)}


def _show(row: Json, *, first: bool) -> None:
    if first:
        print(row["subject"])
    result = "FAIL" if row["result"] == "fail" else row["result"]
    start = f"  {result}  {row['check']:<13}  "
    for text in (row["detail"], row["remedy"]):
        for line in textwrap.wrap(
            pasteable(text, output.stack), 100 - len(start), break_on_hyphens=False
        ):
            print(start + line, flush=True)
            start = " " * len(start)
