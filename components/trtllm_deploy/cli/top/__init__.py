"""`trtllm-deploy top`"""

import contextlib
import time
from argparse import Namespace

from rich.console import Console
from rich.live import Live

from ...inference.openai_api import Json
from ...node.protocol.errors import Failure
from .. import output
from ..deployment import Deployment
from . import feeds, summary, view

FIRST_REPORT_SECONDS = 20
NO_TOKENS = "Tokens are counted only by a gateway, which `models` or `expose: lan` adds."


def run(args: Namespace) -> int:
    deployment, console = Deployment.read(args.stack), Console()
    report: Json = {"endpoint": deployment.endpoint, "seconds": args.history, "note": ""}
    with contextlib.ExitStack() as stack:
        hosts = {
            each["name"]: stack.enter_context(feeds.Feed(deployment, each["name"]))
            for each in deployment.hosts
        }
        try:
            past = feeds.recorded(deployment, args.history)
        except Failure as error:
            past, report["note"] = {}, str(error)
        if not deployment.has_gateway:
            report["note"] = f"{report['note']} {NO_TOKENS}".strip()
        history = [summary.of(deployment, when, samples) for when, samples in past.items()]
        for feed in hosts.values():
            feed.heard.wait(FIRST_REPORT_SECONDS)

        def update() -> Json:
            now = time.time()
            samples = {name: feed.samples for name, feed in hosts.items()}
            history[:] = [each for each in history if each["time"] > now - args.history]
            history.append(summary.of(deployment, now, samples))
            problems = {name: feed.problem for name, feed in hosts.items() if feed.problem}
            return report | history[-1] | {"problems": problems, "history": history}

        is_live = console.is_terminal and not args.json
        end = time.monotonic() + (args.seconds or (float("inf") if is_live else 2 * feeds.PAUSE))
        screen = stack.enter_context(Live(screen=True, auto_refresh=False)) if is_live else None
        while time.monotonic() < end:
            latest = update()
            if screen:
                screen.update(view.render(latest, console.width), refresh=True)
            time.sleep(feeds.PAUSE)
        latest = update()
    if args.json:
        output.print_json(latest)
    else:
        console.print(view.render(latest, console.width))
    return 0
