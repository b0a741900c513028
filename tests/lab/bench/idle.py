"""Runs that have nothing to do: an unchanged `up`, a preview and `status`, at any size."""

import functools
import json
import shutil
from dataclasses import dataclass

from ..core import Lab
from ..observe import TINYLLAMA
from ..stack import Stack
from ..system import LabError, say
from . import baselines, measure
from .measure import Reading

ENGINE_PORT = 9000
# The login shell of a host that only repeats what a real one answered. It has no ledger.
REPLAY = """#!/bin/sh
case "$2" in echo*) exec sh -c "$2" ;; esac
cat >/dev/null
case "$2" in
  *uname*) echo 'replay True' ;;
  python3*) echo '{"warnings": []}' ;;
  */node\\ *) set -- $2; cat "/var/lib/replay/$2" ;;
esac
"""


def against_the_floor(lab: Lab, stack: Stack, runs: int, verb: str) -> Reading:
    """`verb` is `up` or `preview`. The ratio to an empty program is reported, with no target."""
    run, fair, empty = getattr(measure, verb), baselines.fair(lab), baselines.empty(lab)
    _require_unchanged(stack)
    raw = measure.medians(
        runs, ours_s=lambda: run(stack), fair_s=lambda: run(fair), empty_s=lambda: run(empty)
    )
    return Reading(raw["ours_s"] / raw["fair_s"], raw | {"x_empty": raw["ours_s"] / raw["empty_s"]})


def status(lab: Lab, stack: Stack, runs: int) -> Reading:
    """`outputs_s` is Pulumi's share: `status` must first read the stack's secret outputs."""

    def complete() -> None:
        if not measure.answers(lab["spark-a"]):
            raise LabError("The server does not answer")

    timed = measure.timed
    raw = measure.medians(
        runs,
        status_s=lambda: timed(lambda: lab.run("trtllm-deploy", "status", "--stack", stack.name)),
        ssh_s=lambda: timed(lambda: lab.run("ssh", "spark-a", "true")),
        completion_s=lambda: timed(complete),
        outputs_s=lambda: timed(stack.outputs),
    )
    return Reading(raw["status_s"] / (raw["ssh_s"] + raw["completion_s"]), raw)


@dataclass(frozen=True)
class Growth:
    """A stack against one of half its size. Each model has two replicas, on hosts of their own.

    This machine cannot run 40 hosts. So one model is deployed for real, and the large stacks are
    deployed to logins that replay its answers. The timed runs connect to no host.
    """

    lab: Lab
    runs: int
    hosts: int = 40

    def doubling(self, verb: str) -> Reading:
        run, (whole, half) = getattr(measure, verb), self._stacks
        raw = measure.medians(self.runs, whole_s=lambda: run(whole), half_s=lambda: run(half))
        return Reading(raw["whole_s"] / raw["half_s"], raw)

    @functools.cached_property
    def _stacks(self) -> list[Stack]:
        real = self.lab.up("team")
        real.configure(expose=None, models=[_model(0, ["spark-a", "spark-b"])])
        real.up()
        answers = {
            each["inputs"]["create"].split()[1]: _plain(each["outputs"]["stdout"])
            for each in _resources(real)
            if each["type"] == "command:remote:Command"
        }
        files = answers | {"shell": REPLAY, "login.pub": self.lab.user.public_key}
        for host in self.lab.hosts:
            folder = host.path("/var/lib/replay")
            folder.mkdir()
            for name, text in files.items():
                (folder / name).write_text(text + "\n")
            host.ssh(
                "cd /var/lib/replay && chmod +x shell && useradd -m -p '*' -s $PWD/shell replay && "
                "install -Dm644 login.pub ~replay/.ssh/authorized_keys"
            )
        return [self._replayed(real, size) for size in (self.hosts, self.hosts // 2)]

    def _replayed(self, real: Stack, size: int) -> Stack:
        say(f"deploying {size} hosts")
        shutil.copy(real.file, real.file.with_stem(f"Pulumi.grown-{size}"))
        stack, names = self.lab.stack(f"grown-{size}"), [f"node-{n}" for n in range(size)]
        for number, name in enumerate(names):
            self.lab.user.alias(self.lab.hosts[number % 2], name, User="replay")
        stack.configure(
            hosts=names,
            models=[_model(n, names[2 * n : 2 * n + 2]) for n in range(size // 2)],
        )
        up = ("pulumi", "up", "--yes", "--skip-preview", "--parallel=6", "--stack", stack.name)
        self.lab.run(*up, timeout=1800)  # sshd refuses more than 10 logins at once
        _require_unchanged(stack)
        return stack


def _model(number: int, hosts: list[str]) -> dict[str, object]:
    place = {"hosts": hosts, "replicas": len(hosts), "serve": {"port": ENGINE_PORT}}
    return {"name": f"m{number}", "model": TINYLLAMA, **place}


def _resources(stack: Stack) -> list[dict]:
    state = json.loads(stack.pulumi("stack", "export", "--show-secrets").stdout)
    return list(state["deployment"]["resources"])


def _plain(value: str | dict) -> str:
    return value if isinstance(value, str) else json.loads(value["plaintext"])


def _require_unchanged(stack: Stack) -> None:
    stack.pulumi("preview", "--expect-no-changes")
