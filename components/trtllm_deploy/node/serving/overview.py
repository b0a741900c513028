"""What `trtllm-deploy status` and `logs` show. Nothing here changes the host."""

import os
import time
from typing import Any

from ..host import docker, ledger, machine, sudoers, systemd
from ..protocol import Slot
from ..protocol.errors import Failure
from . import releases


def status() -> dict[str, Any]:
    """Describes the host, and each slot that has a unit or a container on it."""
    states, gpus, problems = {}, [], []
    try:
        states = docker.containers()
    except Failure as error:
        problems.append(str(error))
    try:
        gpus = machine.gpus()
        problems += filter(None, [machine.low_clock(gpus)])
    except Failure as error:
        problems.append(str(error))
    units, memory = releases.units(), machine.meminfo()
    slots = {*units, *filter(None, map(Slot.of_container, states))}
    described = {slot.name: _describe(slot, units.get(slot), states) for slot in slots}
    return {
        "slots": described,
        "gpus": gpus,
        "memory": {"available": memory["MemAvailable"], "total": memory["MemTotal"]},
        "sudo": sudoers.holders(),
        "problems": problems,
    }


def _describe(slot: Slot, unit: str | None, states: dict[str, str]) -> dict[str, Any]:
    """Only a slot's head has a unit and a supervisor."""
    containers = ({"name": name, "state": states[name]} for name in slot.containers & set(states))
    return {
        "unit": unit and {"name": unit, "state": systemd.state(unit)},
        "container": next(containers, None),
        "supervisor": releases.status(slot) if unit else None,
    }


def logs(source: str, lines: str = "200", since: str = "", follow: str = "") -> None:
    """`logs gateway|slot:NAME [LINES [SECONDS_AGO [follow]]]`, from the journal.

    A slot's head has the lines of every rank.
    """
    options = ["--lines", lines, "--output", "short-iso", "--no-hostname", "--no-pager"]
    if since:
        options.append(f"--since=@{int(time.time() - float(since))}")
    if follow:
        options.append("--follow")
    os.execvp("journalctl", ["journalctl", "--quiet", *_matches(source), *options])


def _matches(source: str) -> list[str]:
    if source == "gateway":
        if "gateway" not in ledger.read().owners:
            raise Failure("This host runs no gateway.")
        return [f"--identifier=trtllm-gateway{part}" for part in ("", "-health", "-adapter")]
    unit = releases.units().get(Slot(source.removeprefix("slot:")))
    if not unit:
        raise Failure("No such model is deployed on this host. Run `pulumi up`.")
    return ["--unit", unit]
