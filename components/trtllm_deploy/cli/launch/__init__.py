"""`trtllm-deploy launch`: starts a coding agent on one of the stack's models."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from ...node.protocol.errors import Failure
from .. import output
from . import destination
from .clients import CLIENTS, KEY, Client
from .destination import Access

_NO_KEY = "none"  # With no key at all, a client asks for a login, or sends its maker's token.
_CA_FILE = "trtllm-ca.pem"


def run(args: Namespace) -> int:
    client = CLIENTS[args.client]
    if args.print:
        _print(client, args)
        return 0
    if not (program := shutil.which(args.client)):
        raise Failure(
            f"{client.title} is not on PATH. Install it: `npm install -g {client.package}`"
        )
    with destination.opened(args) as access, tempfile.TemporaryDirectory() as scratch:
        target = access.target
        settings = client.settings(target, os.environ)
        env = _environment(client, access, Path(scratch)) | settings.env
        output.note(f"Starting {client.title} on {target.model}, at {target.url}")
        return _supervise([program, *settings.command(args.arguments)], env)


def _environment(client: Client, access: Access, scratch: Path) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(client.displaced)}
    env[client.key_variable] = access.key or _NO_KEY
    if access.certificate:
        trusted = [access.certificate]
        with contextlib.suppress(KeyError, OSError):  # the CAs that the user has added stay
            trusted.append(Path(env[client.ca_variable]).read_text("ascii", "ignore"))
        (scratch / _CA_FILE).write_text("\n".join(trusted))
        env[client.ca_variable] = str(scratch / _CA_FILE)
    direct = (env.get("no_proxy") or env.get("NO_PROXY"), urlsplit(access.target.url).hostname)
    if direct[0] != "*":
        env["no_proxy"] = env["NO_PROXY"] = ",".join(filter(None, direct))
    return env


def _supervise(command: list[str], env: Mapping[str, str]) -> int:
    """Runs the client to its end. Ctrl-C is the client's to act on, and must not end the tunnel."""
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with subprocess.Popen(command, env=env) as process:
            try:
                status = process.wait()
            finally:
                process.terminate()
    finally:
        signal.signal(signal.SIGINT, before)
    return status if status >= 0 else 128 - status


def _print(client: Client, args: Namespace) -> None:
    access = destination.described(args)
    target, settings = access.target, client.settings(access.target, {})
    command = [args.client, *settings.command(args.arguments)]
    if args.json:
        about = {"url": target.url, "model": target.model, "contextLength": target.context}
        variables = {"env": settings.env, "keyVariable": client.key_variable}
        certificate = {"caVariable": client.ca_variable, "caCertificate": access.certificate}
        output.print_json(about | variables | certificate | {"command": command})
        return
    print(f"# URL {target.url}, model {target.model}, context length {target.context}")
    if access.needs_tunnel:
        output.say("# That URL works while `trtllm-deploy tunnel` runs.")
    if access.key:
        output.say(f"# First set {KEY}. `trtllm-deploy keys add LABEL` makes a key.")
    if access.certificate:
        print(f"printf %s {shlex.quote(access.certificate)} > {_CA_FILE}")
        print(f'export {client.ca_variable}="$PWD/{_CA_FILE}"')
    key = f'"${{{KEY}:?}}"' if access.key else _NO_KEY
    print(f"export {client.key_variable}={key}")
    for name, value in settings.env.items():
        print(f"export {name}={shlex.quote(value)}")
    print(shlex.join(command))
