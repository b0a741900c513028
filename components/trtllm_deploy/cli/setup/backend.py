"""Pulumi itself: the CLI, the backend, the passphrase and the project's virtualenv."""

import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from ...node.protocol.errors import Failure
from ...vendors import pulumi_cli
from .. import project
from ..project import pulumi
from .shell import folder
from .stacks import Stacks
from .terminal import ask, say

PASSPHRASE, PASSPHRASE_FILE = "PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"


def install_pulumi() -> None:
    if not pulumi_cli.is_too_old(found := pulumi_cli.installed()):
        return
    from pulumi.automation import PulumiCommand
    from semver import VersionInfo

    version = pulumi_cli.TESTED
    root = Path.home() / ".pulumi/versions" / version
    say(f"installing Pulumi {version} in {root}{found and f', as {found} is too old'}")
    try:
        PulumiCommand.install(str(root), VersionInfo.parse(version))
    except (OSError, subprocess.CalledProcessError) as error:
        raise Failure(
            f"Could not download Pulumi ({error}). "
            "Install it (https://www.pulumi.com/docs/install/) and retry."
        ) from None
    os.environ["PATH"] = f"{root}/bin:{os.environ['PATH']}"


def open_stacks(stack: str, stacks: list[str], interactive: bool) -> Path | None:
    """Creates the stacks and selects `stack`. Returns the passphrase's file, if it needs one."""
    stack_file = Path(f"Pulumi.{stack}.yaml")
    salted = bool(re.search(b"^encryptionsalt:", stack_file.read_bytes(), re.M))
    url = _log_in()
    known = Stacks(url)
    known.require_own(stack, interactive=interactive)
    in_cloud = url.startswith("http")  # Pulumi Cloud encrypts secrets with its own keys.
    file = None if in_cloud and not salted else _choose_passphrase(stack_file, salted, interactive)
    known.select(stack)
    # Selecting an existing stack does not test the passphrase. Encrypting a value does.
    with tempfile.TemporaryDirectory() as scratch:
        copy = str(shutil.copy(stack_file, scratch))
        wrong = f"That is not the passphrase of {stack_file}. Give it in {PASSPHRASE}."
        trial = ["--config-file", copy, "--secret", "trial", "x"]
        pulumi("config", "set", *trial, stack=stack, failure=wrong)
    if file and PASSPHRASE in os.environ:
        _save_passphrase(file)
    for other in sorted(set(stacks) - {stack}):
        try:
            known.create(other)
        except Failure:
            say(f"left out the stack {other}. To try again: `trtllm-deploy setup --stack {other}`")
    return file


def install_program() -> None:
    """Pulumi fills only a virtualenv that is missing, and not one left by a failed install."""
    runtime = project.definition().get("runtime")
    options = runtime.get("options") or {} if isinstance(runtime, dict) else {}
    if not (virtualenv := options.get("virtualenv")):
        return
    python = Path(virtualenv, "bin/python")
    check = [str(python), "-I", "-c", "import trtllm_deploy"]
    if python.exists() and not subprocess.run(check, capture_output=True).returncode:
        return
    say(f"installing the project's requirements in {virtualenv}")
    failure = "Could not install requirements.txt. Mend the cause below, and run this again."
    pulumi("install", "--no-plugins", failure=failure)


def _log_in() -> str:
    """Keeps the user's backend, or else makes a local one. Returns its URL."""
    credentials = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi", "credentials.json")
    try:
        saved = json.loads(credentials.read_text()).get("current")
    except (OSError, ValueError):
        saved = None
    cloud = os.environ.get("PULUMI_ACCESS_TOKEN") and "https://api.pulumi.com"
    url = os.environ.get("PULUMI_BACKEND_URL") or saved or cloud
    url = url or f"file://{folder('XDG_STATE_HOME', '.local/state')}"
    if not saved:
        pulumi("login", url, failure=f"Could not log in to {url}.")
    elif saved != url:
        say(f"PULUMI_BACKEND_URL differs from your login, {saved}: keep it set in new terminals.")
    say(f"Pulumi keeps its state in {url}")
    return url


def _choose_passphrase(stack_file: Path, salted: bool, interactive: bool) -> Path:
    """Puts a passphrase in the environment. Returns the file from which new terminals read it."""
    file = folder() / "passphrase"
    if PASSPHRASE in os.environ:
        return file
    if os.environ.get(PASSPHRASE_FILE) or file.exists():
        os.environ[PASSPHRASE_FILE] = os.environ.get(PASSPHRASE_FILE) or str(file)
        return Path(os.environ[PASSPHRASE_FILE])
    if salted and not interactive:
        raise Failure(f"{stack_file} has a passphrase already. Give it in {PASSPHRASE}.")
    if salted:
        os.environ[PASSPHRASE] = ask(f"The passphrase that {stack_file} was made with", hidden=True)
        return file
    question = "A passphrase for Pulumi's secrets (your usual one, or Enter for a new one)"
    answer = ask(question, hidden=True) if interactive else ""
    os.environ[PASSPHRASE] = answer or secrets.token_urlsafe(32)
    _save_passphrase(file)  # Before anything is encrypted with it.
    return file


def _save_passphrase(file: Path) -> None:
    if not file.exists():
        file.touch(0o600)
        file.write_text(f"{os.environ[PASSPHRASE]}\n")
        say(f"saved the passphrase in {file}. Back it up: the stacks cannot be read without it.")
        say(f"new terminals use it for every Pulumi project; {PASSPHRASE} overrides it.")
    elif file.read_text().rstrip("\n") != os.environ[PASSPHRASE]:
        say(f"{PASSPHRASE} differs from {file}: keep it set in new terminals.")
