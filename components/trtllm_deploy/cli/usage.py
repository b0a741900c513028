"""`trtllm-deploy usage`"""

import time
from argparse import Namespace
from datetime import datetime

from ..inference.openai_api import Json
from ..node import protocol
from ..ssh import remote_node
from . import output
from .deployment import Deployment

_OUTCOMES = ("ok", "refused", "failed", "cancelled")
_TOKENS = {"prompt": "prompt_tokens", "generated": "completion_tokens"}


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    host, notes = deployment.hosts[0]["name"], []
    with deployment.session(host) as session:
        request = protocol.Usage(args.since, deployment.headed_by(host))
        counted = remote_node.call(session, "usage", request, seconds=600)
    if counted["since"] > time.time() - args.since + 60:
        notes.append("The host's journal goes back no further than that.")
    rows = [row | {"requests": sum(row[each] for each in _OUTCOMES)} for row in counted["rows"]]
    if not counted["by_key"]:
        notes.append("With no gateway, these are the engine's counts: it has no keys or tokens.")
    elif uncounted := sum(row["uncounted"] for row in rows):
        notes.append(f"The tokens of {uncounted:,} requests are left out: their answers gave none.")
    for row in rows:
        if not counted["by_key"] or (row["uncounted"] and not row["prompt_tokens"]):
            row |= dict.fromkeys(_TOKENS.values())
    since = datetime.fromtimestamp(counted["since"]).astimezone()
    report = {
        "since": since.isoformat(timespec="seconds"),
        "requests": rows,
        "tokens": _by_model([row for row in rows if row["prompt_tokens"]]),
        "notes": notes,
    }
    (output.print_json if args.json else _show)(report)
    return 0


def _by_model(rows: list[Json]) -> dict[str, Json]:
    return {
        model: {
            name: sum(row[column] for row in rows if row["model"] == model)
            for name, column in _TOKENS.items()
        }
        for model in dict.fromkeys(row["model"] for row in rows)
    }


def _show(report: Json) -> None:
    print(f"Since {report['since']}\n")
    counts = ("requests", *_OUTCOMES, *_TOKENS.values())
    headings = ("key", "model", "requests", *_OUTCOMES, "prompt tokens", "generated tokens")
    rows = [
        (row["key"] or "-", row["model"] or "-", *(_number(row[each]) for each in counts))
        for row in report["requests"]
    ]
    output.print_table(headings, *rows) if rows else print("No requests.")
    for note in report["notes"]:
        output.note(f"\n{note}")


def _number(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
