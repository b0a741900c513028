"""Collects what a bug report needs from this host. It changes nothing.

The command removes the secrets afterwards. Files that hold keys are never read.
"""

import contextlib
import functools
import shlex
from typing import Any

from .. import protocol
from ..cluster import peers
from ..host import docker, system
from ..protocol import paths
from ..protocol.errors import Failure
from ..serving import engines, releases

SECONDS = 20
LONGEST_LOAD = 1800
FACTS = {
    "versions.txt": (
        "uname -a",
        "cat /etc/os-release /etc/dgx-release",
        "python3 --version",
        "systemctl --version",
        "docker version",
        "nvidia-ctk --version",
        f"readlink {paths.NODE}",
    ),
    "gpus.txt": ("nvidia-smi", "nvidia-smi topo -m"),
    "resources.txt": ("uptime", "cat /proc/meminfo", "df -h --local"),
    "network.txt": ("ip address", "ip route", "ibdev2netdev", "ss -ltn"),
    "docker.txt": (
        "docker info",
        "docker images",
        # Without the command column, which for other people's containers may hold secrets.
        "docker ps --all --format '{{.Names}} {{.Image}} {{.Status}}'",
    ),
    "units.txt": ("systemctl list-units --all --no-pager trtllm-*",),
    "ledger.txt": (f"cat {paths.LEDGER}",),
}


def report(request: protocol.Report) -> dict[str, Any]:
    wanted = {name: list(map(shlex.split, lines)) for name, lines in FACTS.items()}
    for name, options in _logs().items():
        journal = ["journalctl", "--no-pager", "--output=short-iso", f"--lines={request.lines}"]
        wanted[f"logs/{name}.log"] = [[*journal, *options]]
    with contextlib.suppress(Failure):  # docker.txt says why Docker does not answer
        for name in docker.containers():
            if not protocol.Slot.of_container(name):  # an engine's output is in its unit's log
                tail = ["docker", "logs", "--timestamps", f"--tail={request.lines}", name]
                wanted[f"logs/{name}-container.log"] = [tail]
    texts = peers.together([functools.partial(_transcript, each) for each in wanted.values()])
    return {"files": dict(zip(wanted, texts, strict=True)), "engines": engines.engines()}


def _logs() -> dict[str, list[str]]:
    """The options of journalctl for each log. Units that are gone count, such as a failed job."""
    logs = {"kernel": ["--dmesg"], "kernel-before-reboot": ["--dmesg", "--boot=-1"]}
    for unit in system.attempt("journalctl", "--field=_SYSTEMD_UNIT").stdout.split():
        if unit.startswith("trtllm-"):
            logs[unit.removesuffix(".service")] = [f"--unit={unit}"]
    for slot, unit in releases.units().items():  # a long run pushes its start out of the last lines
        status = releases.status(slot)
        loaded = status.launched + (status.load_seconds or LONGEST_LOAD) + 2
        period = [f"--since=@{status.launched:.6f}", f"--until=@{loaded:.0f}"]
        logs[f"{unit}-last-start"] = [f"--unit={unit}", *period]
    return logs


def _transcript(commands: list[list[str]]) -> str:
    """A command that fails or is missing leaves its error in the text."""
    done = [system.attempt(*each, seconds=SECONDS) for each in commands]
    return "\n".join(f"$ {shlex.join(each.args)}\n{each.stdout}{each.stderr}" for each in done)
