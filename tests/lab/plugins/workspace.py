"""Small Pulumi programs under the real engine, on a throwaway backend."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from pulumi import automation

from .. import recorded_pip, toolchain


def variables(folder: Path) -> dict[str, str]:
    """The toolchain's environment, with a Pulumi home and a backend inside `folder`."""
    toolchain.ensure()
    (folder / "state").mkdir(exist_ok=True)
    return toolchain.environment(folder / "pulumi-home") | {
        "PULUMI_BACKEND_URL": (folder / "state").as_uri(),
        "PULUMI_CONFIG_PASSPHRASE": "",
        "SSH_AUTH_SOCK": "",
    }


def project(folder: Path, name: str, program: str) -> dict[str, str]:
    """Writes a project that uses this virtualenv, and returns the environment to run it in."""
    runtime = f"runtime:\n  name: python\n  options:\n    virtualenv: {sys.prefix}\n"
    (folder / "Pulumi.yaml").write_text(f"name: {name}\n{runtime}")
    (folder / "__main__.py").write_text(program)
    recorded_pip.install(folder)
    return os.environ | variables(folder)


def inline_stack(folder: Path, program: Callable[[], None]) -> automation.Stack:
    """The program runs in the test's process, which saves starting Python at every step."""
    env = variables(folder)
    installed = toolchain.find()
    assert installed
    (folder / "bin").symlink_to(installed)  # The Automation API looks for ROOT/bin/pulumi.
    options = automation.LocalWorkspaceOptions(
        work_dir=str(folder), env_vars=env, pulumi_command=automation.PulumiCommand(str(folder))
    )
    return automation.create_stack("test", "plugins", program, opts=options)
