"""`trtllm-deploy logs`"""

import shlex
import subprocess
import sys
from argparse import Namespace

from ..node.protocol.errors import Failure
from ..ssh import openssh, remote_node
from . import output
from .deployment import Deployment

_LINES = 200


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    host, source = _gateway(deployment, args) if args.gateway else _replica(deployment, args)
    lines = args.lines or ("all" if args.since else _LINES)
    options = (str(lines), str(args.since or ""), "follow" if args.follow else "")
    with deployment.session(host) as session:
        _show(session, remote_node.command("logs", source, *options))
    return 0


def _gateway(deployment: Deployment, args: Namespace) -> tuple[str, str]:
    if args.model or args.host:
        raise Failure("There is one gateway for all models. Leave out --model and --host.")
    if not deployment.has_gateway:
        raise Failure("This stack has no gateway: clients reach its engine. Leave out --gateway.")
    return deployment.first_host, "gateway"


def _replica(deployment: Deployment, args: Namespace) -> tuple[str, str]:
    first, *others = deployment.select(args.model, args.host)
    if others:
        name = first.slot or first.name
        output.note(f"The log of {name} on {first.hosts[0]}. See --model and --host.")
    return first.hosts[0], f"slot:{first.slot}"


def _show(session: openssh.Session, remote: list[str]) -> None:
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with session.start(shlex.join(remote), **streams) as process:
        try:
            for line in process.stdout or ():
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
            said = process.communicate()[1].decode(errors="replace").strip()
        finally:
            process.terminate()
    if process.returncode:
        raise session.explain(said) if process.returncode == openssh.SSH_FAILED else Failure(said)
