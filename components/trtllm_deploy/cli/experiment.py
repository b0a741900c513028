"""Deploys variants of a stack through the Automation API, and then the stack as it was.

Each variant is a copy of the stack file, so not even a kill can leave the file changed.
"""

import contextlib
import shutil
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pulumi import automation

from ..node.protocol.errors import Failure
from . import output, project


@dataclass(frozen=True)
class Change:
    setting: str
    value: str | None  # None leaves the setting out

    def __str__(self) -> str:
        return f"no {self.setting}" if self.value is None else f"{self.setting}={self.value}"

    def command(self, stack: str, *flags: str) -> list[str]:
        """The arguments with which `pulumi` makes this change."""
        where = ["--stack", stack, *flags, "--path", self.setting]
        if self.value is None:
            return ["config", "rm", *where]
        return ["config", "set", *where, *["--"] * self.value.startswith("-"), self.value]


class _Workspace(automation.LocalWorkspace):
    def select_stack(self, stack_name: str) -> None:
        """Does nothing: every call names its stack, so the user's selection can stay as it is."""


class Experiment:
    def __init__(self, stack: str | None) -> None:
        name = stack or project.pulumi("stack", "--show-name").strip()
        self._original = project.stack_file(name)
        self.stack = automation.Stack.select(name, _Workspace(work_dir=str(project.folder())))
        self._changed = self._unsure = False
        with _as_failure():
            if self.stack.preview(color="never").change_summary.keys() - {"same"}:
                raise Failure(
                    f"{self._original.name} differs from what is deployed, so the endpoint could "
                    "not be put back as it is. Run `pulumi up` first."
                )

    def __enter__(self) -> "Experiment":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._changed:
            return
        with _uninterrupted():
            with contextlib.suppress(OSError):  # the terminal may be gone
                output.note("Putting the stack back as it was")
            try:
                self._up(self._original)
            except Failure as error:
                remedy = f"Run `pulumi up --refresh --stack {self.stack.name}`."
                raise Failure(f"{error}\nThe stack was not put back. {remedy}") from None

    def deploy(self, change: Change) -> dict[str, Any]:
        """Deploy the stack with this one change, and return its outputs."""
        with tempfile.TemporaryDirectory() as folder:
            variant = Path(shutil.copyfile(self._original, Path(folder, self._original.name)))
            project.pulumi(*change.command(self.stack.name, "--config-file", str(variant)))
            with _uninterrupted(then_stop=True):
                self._changed = True
                return self._up(variant)

    def _up(self, config: Path) -> dict[str, Any]:
        refresh, self._unsure = self._unsure, True  # after a failure, state may lag behind the host
        with _as_failure():
            result = self.stack.up(
                config_file=str(config),
                refresh=refresh or None,
                message="trtllm-deploy tune",
                color="never",
                show_secrets=False,
            )
        self._unsure = False
        return {name: each.value for name, each in result.outputs.items()}


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except automation.CommandError as error:
        said = str(error).strip()
        diagnostics = said.partition("Diagnostics:")[2].partition("\nResources:")[0]
        raise Failure(diagnostics.strip() or said) from None


@contextlib.contextmanager
def _uninterrupted(*, then_stop: bool = False) -> Iterator[None]:
    """Defers Ctrl-C. Pulumi gets the signal too, and needs time to save its state and unlock."""
    heard = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.signal(number, lambda *_: heard.append(True)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
        if heard and then_stop:
            raise KeyboardInterrupt
