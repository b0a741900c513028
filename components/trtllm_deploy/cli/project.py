"""The Pulumi project that the command runs in: its name, the `pulumi` CLI, and a stack's config."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from ..node.protocol.errors import Failure
from ..settings.secrets import secret_key
from ..vendors import pulumi_cli

# The prefix of the keys in the manual and the examples. It works in a project of any name.
NAMESPACE = "trtllm"
VARIABLE = "TRTLLM_PROJECT"  # the folder that `setup` last ran in, for `launch`


def pulumi(*arguments: str, stack: str | None = None, stdin: str = "", failure: str = "") -> str:
    """Runs `pulumi`, and returns its output. Pass a secret in `stdin`, which `ps` does not show.

    `failure` says what it means if Pulumi fails. Without it, the likely cause is the wrong folder.
    """
    named = [f"--stack={stack}"] if stack else []
    end = [*arguments, "--"].index("--")
    command = ["pulumi", "--non-interactive", "--color=never"]
    command += [*arguments[:end], *named, *arguments[end:]]
    try:
        done = subprocess.run(command, capture_output=True, text=True, input=stdin)
    except FileNotFoundError:
        raise Failure(
            "pulumi is not on PATH. Run `trtllm-deploy setup`, which installs it."
        ) from None
    if not done.returncode:
        return done.stdout
    if failure:
        raise Failure(f"{failure}\n{done.stdout}{done.stderr}".strip())
    if (found := pulumi_cli.installed()) and pulumi_cli.is_too_old(found):
        raise Failure(f"Pulumi {found} is too old. {pulumi_cli.UPGRADE}")
    said = done.stderr.strip().removeprefix("error: ")
    raise Failure(f"{said}\nRun this in the Pulumi project's folder, and name a --stack.")


def folder() -> Path:
    """The project's folder, found as Pulumi finds it."""
    for each in (Path.cwd(), *Path.cwd().parents):
        if (each / "Pulumi.yaml").exists():
            return each
    raise Failure("There is no Pulumi.yaml here. Run this in the Pulumi project's folder.")


def definition() -> dict[str, Any]:
    """The content of Pulumi.yaml."""
    import yaml  # slow to import, and `status` does not need it

    file = folder() / "Pulumi.yaml"
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise Failure(f"{file} is not valid YAML: {error}") from None
    if not isinstance(content, dict) or "name" not in content:
        raise Failure(f"{file} has no `name`, which every Pulumi project needs. Add one.")
    return content


def stack_file(stack: str) -> Path:
    stacks = folder() / str(definition().get("stackConfigDir", ""))
    return stacks / f"Pulumi.{stack.rpartition('/')[2]}.yaml"


def with_prefix(text: str, project: str) -> str:
    """A stack file with its keys under the project's name, where `pulumi config` looks for them.

    A key that is under both names is left as it is, for the preview to refuse.
    """

    def rename(key: re.Match[str]) -> str:
        renamed = f"{key['indent']}{project}:{key['name']}:"
        return key[0] if renamed in text else renamed

    return re.sub(rf"(?m)^(?P<indent> +(# )?){NAMESPACE}:(?P<name>[\w-]+):", rename, text)


class Config:
    """A stack's config as it was when read. Names have no prefix, whichever the file uses."""

    def __init__(self, stack: str | None, *, reveal: bool = False) -> None:
        flags = ["--show-secrets"] if reveal else []
        self.stack = stack
        self.entries: dict[str, Any] = json.loads(pulumi("config", "--json", *flags, stack=stack))
        self.values: dict[str, Any] = {
            key.partition(":")[2]: entry.get("objectValue", entry.get("value"))
            for key, entry in self.entries.items()
        }

    @property
    def secrets(self) -> dict[str, str]:
        """By their usual spelling. They have values only with `reveal`."""
        named = ((secret_key(name), value) for name, value in self.values.items())
        return {name: value for name, value in named if name and value}

    def key(self, path: str) -> str:
        """What `pulumi config` must be given to reach a setting, such as serve.port."""
        name = re.split(r"[.\[]", path)[0]
        if f"{NAMESPACE}:{name}" in self.entries and definition()["name"] != NAMESPACE:
            return f"{NAMESPACE}:{path}"
        return path

    def set(self, name: str, value: object) -> None:
        """Replaces a whole setting."""
        whole = {"value": json.dumps(value), "objectValue": value}
        entry = {"value": value} if isinstance(value, str) else whole
        self._edit("set-all", "--json", json.dumps({self.key(name): entry}))

    def set_secret(self, name: str, value: str) -> None:
        self._edit("set", "--secret", self.key(name), stdin=value)

    def remove(self, *names: str) -> None:
        self._edit("rm-all", *map(self.key, names))

    def _edit(self, *arguments: str, stdin: str = "") -> None:
        pulumi("config", *arguments, stack=self.stack, stdin=stdin)
