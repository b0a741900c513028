"""The command behind scripts/bench."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..borrow import borrowed
from ..system import say
from . import agents, replicas, wake, weights
from .cold import Cold
from .measure import Reading, describe
from .warm import Warm


@dataclass(frozen=True)
class Row:
    target: float
    unit: str
    read: Callable[[Cold, Warm], Reading]


# Cold rows come first: each boots fresh hosts, which would end the pair that the others share.
ROWS = {
    "cold-bytes": Row(1.05, "x one copy", lambda cold, _: cold.uplink()),
    "cold-limit": Row(1.25, "x the uplink", lambda cold, _: cold.against_the_uplink()),
    "cold-time": Row(0.55, "x the guide", lambda cold, _: cold.against_the_guide()),
    "cold-4-nodes": Row(1.25, "x 2 nodes", lambda cold, _: cold.four_nodes()),
    "first-up-replicas": Row(1.25, "x one replica", lambda cold, _: replicas.first_up(cold.lab)),
    "cold-bytes-team": Row(1.05, "x one copy", lambda cold, _: cold.uplink_of_the_team()),
    "wake": Row(2, "s over a restart", lambda _, warm: wake.wake(warm.lab, warm.runs)),
    # These three are times. Their targets are 0.7, 0.9 and 0.9 of the baseline's speed.
    "copy": Row(1.43, "x plain TCP", lambda _, warm: weights.copy(warm.pair(), "tcp")),
    "copy-ssh": Row(1.11, "x the best ssh", lambda _, warm: weights.copy(warm.pair(), "ssh")),
    "one-file": Row(
        1.11,
        "x the uplink",
        lambda cold, warm: weights.one_file(warm.pair(), cold.transfer_seconds),
    ),
    "model-memory": Row(1.1, "x a tenth of it", lambda _, warm: weights.memory(warm.pair())),
    "model-change": Row(3, "s over the load", lambda _, warm: warm.changed_model()),
    "option": Row(1.3, "x (floor + empty)", lambda _, warm: warm.changed_option()),
    "unchanged": Row(1.2, "x the fair floor", lambda _, warm: warm.nothing_to_do("up")),
    "preview": Row(1.2, "x the fair floor", lambda _, warm: warm.nothing_to_do("preview")),
    "status": Row(2, "x (ssh + token)", lambda _, warm: warm.status()),
    "preview-20": Row(2, "x 2 hosts", lambda _, warm: warm.preview_of_twenty()),
    "rank-kill": Row(10, "s over the load", lambda _, warm: warm.killed_rank()),
    "rank-kill-traffic": Row(10, "s over the load", lambda _, warm: warm.killed_rank(traffic=True)),
    "supervisor-memory": Row(40, "MB", lambda _, warm: warm.supervisor("mb")),
    "supervisor-cpu": Row(1, "% of a core", lambda _, warm: warm.supervisor("cpu_percent")),
    "gateway-latency": Row(1, "ms over direct", lambda _, warm: warm.team.latency()),
    "gateway-streams": Row(200, "MB", lambda _, warm: warm.team.streams()),
    "rolling-errors": Row(0, "failed requests", lambda _, warm: warm.team.rolling_errors()),
    "affinity": Row(5, "% of turns moved", lambda _, warm: agents.affinity(warm.team)),
    "agents-latency": Row(10, "ms over direct", lambda _, warm: agents.latency(warm.team)),
    "unchanged-40": Row(2, "x 20 hosts", lambda _, warm: warm.growth.doubling("up")),
    "preview-40": Row(2, "x 20 hosts", lambda _, warm: warm.growth.doubling("preview")),
}


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Times the orchestration, not TensorRT-LLM, beside its baselines. It needs "
        "Linux, root and a quiet machine, and replaces a lab that is up.",
        epilog=f"The rows are: {', '.join(ROWS)}. docs/performance.md has the method.",
    )
    add = top.add_argument
    add("--only", nargs="+", choices=ROWS, default=ROWS, metavar="NAME", help="just these rows")
    add("--runs", type=count, default=5, metavar="N", help="runs for each median (default: 5)")
    add(
        "--transfer",
        type=count,
        default=62,
        metavar="SECONDS",
        help="one copy's time on the uplink (default: 62; the cold targets are for 60 or more)",
    )
    add("--json", action="store_true", help="print the rows as JSON")
    return top


def judge(name: str, reading: Reading) -> dict[str, Any]:
    row = ROWS[name]
    return {
        "name": name,
        "value": round(reading.value, 3),
        "target": row.target,
        "unit": row.unit,
        "met": reading.value <= row.target and reading.rest_met,
        "raw": {key: round(value, 3) for key, value in reading.raw.items()},
    }


def attempt(name: str, cold: Cold, warm: Warm) -> dict[str, Any]:
    """A row that fails does not end the others."""
    try:
        return judge(name, ROWS[name].read(cold, warm))
    except Exception as error:
        say(traceback.format_exc())
        return {"name": name, "met": False, "error": str(error).partition("\n")[0] or repr(error)}


def line(result: dict[str, Any]) -> str:
    if "error" in result:
        return "{name:<18} FAILED  {error}".format(**result)
    verdict = "met" if result["met"] else "MISSED"
    figures = "{name:<18}{value:>7.2f}  target {target:<5g}{unit:<18}".format(**result)
    return f"{figures}{verdict:<8}{describe(result['raw'])}"


def main() -> None:
    options = parser().parse_args()
    results = []
    with borrowed("bench") as lab:
        cold, warm = Cold(lab, options.transfer), Warm(lab, options.runs)
        for name in (name for name in ROWS if name in options.only):
            say(f"measuring {name}")
            results.append(attempt(name, cold, warm))
            say(line(results[-1]))
    print(json.dumps(results, indent=2) if options.json else "\n".join(map(line, results)))
    sys.exit(any("error" in each for each in results))


if __name__ == "__main__":
    main()
