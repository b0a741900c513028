"""Small Pulumi programs under the real engine, on a throwaway backend."""

from collections.abc import Callable
from pathlib import Path

from pulumi import automation

from .. import toolchain


def variables(folder: Path) -> dict[str, str]:
    """The toolchain's environment, with a Pulumi home and a backend inside `folder`."""
    toolchain.ensure()
    (folder / "state").mkdir(exist_ok=True)
    return toolchain.environment(folder / "pulumi-home") | {
        "PULUMI_BACKEND_URL": (folder / "state").as_uri(),
        "PULUMI_CONFIG_PASSPHRASE": "",
        "SSH_AUTH_SOCK": "",
    }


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
