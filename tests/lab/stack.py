"""Drives one stack with the real Pulumi CLI, and reports the steps that its engine took."""

import contextlib
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from . import cgroups
from .system import STATE, Result, wait_until
from .user import PROJECT, Environment, User

SCREEN_LINES = 24
UNCHANGED = {"same", "read", "refresh"}
REPLACING = {"create-replacement", "delete-replaced"}


@dataclass(frozen=True)
class Operation(Result):
    """A finished up, preview, refresh or destroy."""

    steps: dict[str, str]
    """Each resource's name, and `same`, `create`, `update`, `replace`, `delete` or `refresh`."""
    errors: list[str]
    warnings: list[str]
    events: list[dict[str, Any]]

    @property
    def changes(self) -> dict[str, str]:
        return {name: op for name, op in self.steps.items() if op not in UNCHANGED}

    @property
    def own_changes(self) -> dict[str, str]:
        """Without the dynamic provider, which is given all config and so changes with any."""
        return {name: op for name, op in self.changes.items() if name != "default"}


@dataclass(frozen=True)
class Stack:
    """`dataclasses.replace` gives the same stack for another user, folder or environment."""

    name: str
    user: User
    project: Path = PROJECT
    env: Environment | None = None

    @property
    def file(self) -> Path:
        return self.project / f"Pulumi.{self.name}.yaml"

    def pulumi(self, *arguments: str, stdin: str = "", check: bool = True) -> Result:
        command = self._command(*arguments)
        return self.user.run(*command, stdin=stdin, check=check, env=self.env, cwd=self.project)

    def up(self, *flags: str, check: bool = True) -> Operation:
        return self._operate("up", "--yes", "--skip-preview", *flags, check=check)

    def failed_up(self, *flags: str) -> str:
        """The errors of an `up` that has to fail, with no traceback and each within one screen."""
        up = self.up(*flags, check=False)
        assert not up.ok and "Traceback" not in up.output, up.output
        assert all(len(each.splitlines()) <= SCREEN_LINES for each in up.errors), up.output
        return "\n".join(up.errors)

    def preview(self, *flags: str, check: bool = True, offline: bool = False) -> Operation:
        return self._operate("preview", *flags, check=check, offline=offline)

    def refresh(self, *flags: str, check: bool = True) -> Operation:
        return self._operate("refresh", "--yes", "--skip-preview", *flags, check=check)

    def destroy(self, *flags: str, check: bool = True) -> Operation:
        return self._operate("destroy", "--yes", "--skip-preview", *flags, check=check)

    def start_up(self, *flags: str) -> "subprocess.Popen[str]":
        """Begin an `up`, for a test that watches or kills it."""
        command = self._command("up", "--yes", "--skip-preview", *flags)
        return self.user.popen(*command, env=self.env, cwd=self.project)

    def kill_up(self, when: Callable[[], Any]) -> Any:
        """Kills an `up` once `when` gives something true, and unlocks the stack."""
        with self.start_up() as up:
            try:
                return wait_until(when, "the moment to kill up", 180)
            finally:
                cgroups.remove("controller")  # with its plugins, which have their own groups
                up.wait()
                self.pulumi("cancel", "--yes")

    def paste(self, message: str, word: str) -> Result:
        """Runs the command in a message that has `word` in it."""
        command = next(each for each in re.findall("`(.*?)`", message) if word in each)
        unattended = {"PULUMI_SKIP_CONFIRMATIONS": "true", "PULUMI_OPTION_SKIP_PREVIEW": "true"}
        env = {**unattended, **(self.env or {})}
        return self.user.run("env", *shlex.split(command), env=env, cwd=self.project)

    def settings(self) -> dict[str, Any]:
        config = yaml.safe_load(self.file.read_text()).get("config") or {}
        return {key.removeprefix("trtllm:"): value for key, value in config.items()}

    def configure(self, **keys: object) -> None:
        """Replace top-level settings. None removes one."""
        document = yaml.safe_load(self.file.read_text())
        merged = document.get("config", {}) | {f"trtllm:{key}": keys[key] for key in keys}
        document["config"] = {key: value for key, value in merged.items() if value is not None}
        self.file.write_text(yaml.safe_dump(document, sort_keys=False))

    @contextlib.contextmanager
    def trying(self, **keys: object) -> Iterator[None]:
        """The stack file has these settings within the context, and is put back after it."""
        written = self.file.read_text()
        self.configure(**keys)
        try:
            yield
        finally:
            self.file.write_text(written)

    def imitate(self, example: str) -> None:
        """Take an example's settings in place of this stack's."""
        theirs = Stack(example, self.user).settings()
        self.configure(**dict.fromkeys(self.settings()) | theirs)

    def secret(self, key: str, value: str) -> None:
        self.pulumi("config", "set", "--secret", key, stdin=value)

    def outputs(self) -> dict[str, Any]:
        return dict(json.loads(self.pulumi("stack", "output", "--json", "--show-secrets").stdout))

    def export(self) -> dict[str, Any]:
        """The state as it is stored, with its secrets encrypted."""
        return dict(json.loads(self.pulumi("stack", "export").stdout))

    def _command(self, *arguments: str) -> list[str]:
        return ["pulumi", "--non-interactive", "--color=never", *arguments, "--stack", self.name]

    def _operate(self, *arguments: str, check: bool, offline: bool = False) -> Operation:
        env = {"PULUMI_DEBUG_COMMANDS": "true", **(self.env or {})}
        with tempfile.NamedTemporaryFile(dir=STATE, suffix=".jsonl") as log:
            command = self._command(*arguments, "--event-log", log.name)
            done = self.user.run(*command, check=check, env=env, cwd=self.project, offline=offline)
            events = [json.loads(line) for line in Path(log.name).read_text().splitlines()]
        said = [event["diagnosticEvent"] for event in events if "diagnosticEvent" in event]
        return Operation(
            done.returncode,
            done.stdout,
            done.stderr,
            steps=_steps(events),
            errors=[each["message"] for each in said if each["severity"] == "error"],
            warnings=[each["message"] for each in said if each["severity"] == "warning"],
            events=events,
        )


def _steps(events: list[dict[str, Any]]) -> dict[str, str]:
    steps: dict[str, str] = {}
    for event in events:
        if step := event.get("resourcePreEvent", {}).get("metadata"):
            name = step["urn"].rpartition("::")[2]
            if step["op"] not in UNCHANGED or steps.get(name, "same") in UNCHANGED:
                steps[name] = "replace" if step["op"] in REPLACING else step["op"]
    return steps
