"""`trtllm-deploy setup`: prepares this computer for `pulumi up`. It contacts no GPU host."""

import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...node.protocol.errors import Failure
from ...settings import SECRETS, Host, parse_target
from ...settings.secrets import PER_HOST, clean_secret, secret_key
from .. import output, project
from ..project import Config, pulumi
from . import backend, recipe_choice, shell
from .terminal import ask, say


def run(args: Namespace) -> int:
    interactive = sys.stdin.isatty() and not args.yes
    secrets = {secret_key(key) or key: _clean(key, value) for key, value in args.secret}
    command = Path(sys.argv[0]).resolve()
    if file := os.environ.get(backend.PASSPHRASE_FILE):
        os.environ[backend.PASSPHRASE_FILE] = str(Path(file).absolute())
    os.environ["PULUMI_SKIP_UPDATE_CHECK"] = "true"
    os.chdir(args.folder)

    stacks = sorted(file.stem.removeprefix("Pulumi.") for file in Path().glob("Pulumi.*.yaml"))
    if not stacks:
        raise Failure(f"{Path.cwd()} has no stack file. Run `trtllm-deploy init spark` first.")
    stack, default = args.stack, stacks[0] if len(stacks) == 1 else "spark"
    if interactive and not stack:
        stack = ask(f"Which stack? One of: {' '.join(stacks)} [{default}]")
    if (stack := stack or default) not in stacks:
        raise Failure(f"There is no Pulumi.{stack}.yaml. The stacks are: {' '.join(stacks)}.")
    output.stack = stack
    if not shutil.which("ssh"):
        raise Failure("ssh is missing. Install the OpenSSH client.")

    backend.install_pulumi()
    passphrase_file = backend.open_stacks(stack, stacks, interactive)
    activate = shell.write_environment(command, passphrase_file, edit_profile=not args.no_profile)
    _prefix_keys(stack)
    if args.recipe:
        recipe_choice.use(Config(stack), args.recipe)
    config = Config(stack)
    hosts = _set_hosts(config, args.host, interactive)
    for key, value in _ask_secrets(hosts) if interactive and not secrets else secrets.items():
        config.set_secret(key, value)
    if interactive and not args.recipe:
        recipe_choice.offer(config)
    backend.install_program()
    say("checking the settings with a preview, which contacts no host")
    pulumi("preview", "--refresh=false", stack=stack, failure="The preview failed:")
    how = "In each terminal, first run" if args.no_profile else "Open a new terminal, or run"
    say(f"done. {how}: {activate}")
    say(f"then, in {Path.cwd()}: `pulumi up`")
    return 0


def _prefix_keys(stack: str) -> None:
    """So that `pulumi config set` reaches the keys of an example that was copied in."""
    file, name = Path(f"Pulumi.{stack}.yaml"), project.definition()["name"]
    text = file.read_text("utf-8")
    if (renamed := project.with_prefix(text, name)) != text:
        file.write_text(renamed, "utf-8")
        say(f"the keys in {file} now start with this project's name, {name}")


def _set_hosts(config: Config, flags: list[str], interactive: bool) -> list[Host]:
    stack = str(config.stack)
    try:
        entries = config.values["hosts"]
        hosts = [Host.model_validate(entry) for entry in entries]
    except (KeyError, TypeError, ValueError):
        raise Failure(
            f"The hosts in Pulumi.{stack}.yaml cannot be read. `pulumi preview` says why."
        ) from None
    chosen = _ask_hosts(hosts) if interactive and not flags else _place(stack, hosts, flags)
    changed = {index: ssh for index, ssh in chosen if ssh != hosts[index].ssh}
    for index, ssh in changed.items():
        entry = entries[index]
        entries[index] = ({"name": entry} if isinstance(entry, str) else entry) | {"ssh": ssh}
    if changed:  # As a whole, since `config set --path` cannot add a key to a host's short form.
        config.set("hosts", entries)
    return hosts


def _place(stack: str, hosts: list[Host], flags: list[str]) -> Iterator[tuple[int, str]]:
    """The index of the host that each --host is for: the one it names, or else the next."""
    names, index = [host.name for host in hosts], -1
    for flag in flags:
        name, _, destination = flag.rpartition("=")
        index = [*names, name].index(name) if name else index + 1
        if index >= len(hosts) or not hosts[index].ssh:
            raise Failure(
                f"{flag} has no place among the hosts of {stack} ({' '.join(names)}). "
                f"Edit Pulumi.{stack}.yaml."
            )
        yield index, _destination(destination)


def _ask_hosts(hosts: list[Host]) -> Iterator[tuple[int, str]]:
    for index, host in enumerate(hosts):
        question = f"How do you ssh to {host.name}? [{host.ssh}]"
        if host.ssh and (answer := ask(question, _destination)):
            yield index, answer


def _destination(text: str) -> str:
    try:
        return str(parse_target(text))
    except ValueError as error:
        raise Failure(f"{text!r} is no SSH destination: {error}.") from None


def _ask_secrets(hosts: list[Host]) -> Iterator[tuple[str, str]]:
    asked = {
        PER_HOST + h.name: f"The sudo password on {h.name}, if it asks" for h in hosts if h.ssh
    }
    if any(host.massed_compute for host in hosts):
        asked["massedComputeToken"] = "A full-access Massed Compute token"
    for key, what in (asked | {"hfToken": "A Hugging Face token, for gated models"}).items():
        if answer := ask(f"{what} (Enter to leave it as it is)", partial(_clean, key), hidden=True):
            yield key, answer


def _clean(typed: str, value: str) -> str:
    if not (key := secret_key(typed)):
        raise Failure(f"{typed} is not a secret. They are: {', '.join(SECRETS)}")
    try:
        return clean_secret(key, value)
    except ValueError as error:
        raise Failure(f"{key}: {error}.") from None
