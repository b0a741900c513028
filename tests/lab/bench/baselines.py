"""What the product is compared with: the guide's steps, the floor, and an empty program."""

from pathlib import Path

import yaml

from ..core import Lab
from ..stack import Stack
from ..system import STATE, LabError, wait_until, write
from . import measure

SCRIPT = Path(__file__).with_name("by_hand.sh")


def by_hand(lab: Lab, *arguments: str) -> None:
    lab.run("bash", SCRIPT, *arguments, timeout=3600)


def guide(lab: Lab) -> float:
    return measure.timed(lambda: _serve(lab, measure.PORT, "guide"))


def floor(lab: Lab, port: int) -> float:
    seconds = measure.timed(lambda: _serve(lab, port, "floor", str(port)))
    by_hand(lab, "clear")
    return seconds


def empty(lab: Lab) -> Stack:
    """A deployed stack with no resources, on the product's virtualenv, options and backend."""
    folder = STATE / "empty"
    project = yaml.safe_load((lab.project / "Pulumi.yaml").read_text()) | {"name": "empty"}
    write(folder / "Pulumi.yaml", yaml.safe_dump(project))
    write(folder / "__main__.py", "import pulumi\n")
    (folder / ".venv").symlink_to(lab.project / ".venv")
    lab.run("pulumi", "stack", "init", "--non-interactive", "empty", cwd=folder)
    stack = Stack("empty", lab.user, folder)
    measure.up(stack)
    return stack


def _serve(lab: Lab, port: int, *arguments: str) -> None:
    head = lab["spark-a"]
    by_hand(lab, *arguments)
    try:
        wait_until(lambda: measure.answers(head, port), f"the {arguments[0]}'s server", 30)
    except LabError as error:
        log = head.ssh("docker logs --tail 30 by-hand", check=False).output
        raise LabError(f"{error}:\n{log}") from None
