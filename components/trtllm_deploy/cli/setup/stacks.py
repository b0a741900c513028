"""Creates a project's stacks, and takes over none that another folder made."""

import json
from pathlib import Path

from ...node.protocol import digest
from ...node.protocol.errors import Failure
from .. import output, project
from ..project import pulumi
from .shell import folder
from .terminal import say


class Stacks:
    """The project's stacks on one backend.

    Pulumi knows a stack by its project's name, so two copies of a project share their stacks. A
    stack is this folder's if it is selected here, or if `setup` made it here.
    """

    def __init__(self, backend: str) -> None:
        self._backend, self._project = backend, project.definition()["name"]
        listed = json.loads(pulumi("stack", "ls", "--json", failure="Could not list the stacks."))
        self._existing = {each["name"] for each in listed}
        for each in listed:
            if each.get("current"):
                self._mark(each["name"]).touch()

    def require_own(self, stack: str, *, interactive: bool) -> None:
        if stack not in self._existing or self._mark(stack).exists():
            return
        found = (
            f"The project {self._project} has a stack {stack} already, which was not set up in "
            "this folder. If this folder shared it, `pulumi up` and `pulumi destroy` here would "
            "change that deployment."
        )
        if interactive:
            say(found)
        if not (interactive and output.confirm("Share it?")):
            raise Failure(
                f"{found} Nothing was changed.\n"
                f"To share it, run `pulumi stack select {stack}`, and then this again.\n"
                "For a separate deployment, start a new project: `trtllm-deploy init --help`"
            )

    def select(self, stack: str) -> None:
        self.create(stack)
        pulumi("stack", "select", stack, failure=f"Could not select the stack {stack}.")
        self._mark(stack).touch()

    def create(self, stack: str) -> None:
        """Does nothing if the stack exists."""
        if stack not in self._existing:
            failure = f"Could not create the stack {stack}."
            pulumi("stack", "init", "--no-select", stack, failure=failure)
            self._mark(stack).touch()

    def _mark(self, stack: str) -> Path:
        """Outside the project, so that a copy of the folder does not have it."""
        marks = folder("XDG_STATE_HOME", ".local/state") / "set-up"
        marks.mkdir(exist_ok=True)
        return marks / digest(self._backend, self._project, stack, str(Path.cwd()))
