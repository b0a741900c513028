"""`trtllm-deploy autostop`: destroys a stack of rented VMs that no client has used for a while.

It runs on the user's side, from cron or CI, so that the vendor's token never goes to a VM.
"""

import json
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

from ..node.protocol.errors import Failure
from ..ssh import remote_node
from ..vendors import cost
from . import output
from .deployment import Deployment, Json
from .project import pulumi

_LEFT = "The stack was left as it is, and any VM goes on billing."


def run(args: Namespace) -> int:
    result: Json = {"destroyed": False, "idleMinutes": None, "rented": {}}
    if _is_empty(args.stack):
        said = ["Nothing is deployed."]
    else:
        deployment, (seconds, since) = _look(args.stack)
        said = [f"Idle for {seconds // 60:.0f} of {args.idle_minutes} minutes, since {since}."]
        if not seconds:
            said = [f"In use: {since}."]
        result["idleMinutes"] = seconds / 60
        if seconds >= args.idle_minutes * 60:
            result["destroyed"] = _destroy(args)
            said.append(
                "Destroyed." if result["destroyed"] else "With --yes it would be destroyed."
            )
        for name, vm in deployment.rented.items():
            result["rented"][name] = figures = cost.so_far(vm, time.time())
            ran = f"{cost.spent(figures)}." if result["destroyed"] else cost.describe(figures)
            said.append(f"{name} ran {ran}" if result["destroyed"] else f"{name} has run {ran}")
    if args.json:
        output.print_json(result)
    else:
        output.say("\n".join(said))
    return 0


def _is_empty(stack: str | None) -> bool:
    """By its resources: after a failed `up`, a stack has a VM and no outputs."""
    state = json.loads(pulumi("stack", "export", stack=stack))
    return not (state.get("deployment") or {}).get("resources")


def _look(stack: str | None) -> tuple[Deployment, tuple[float, str]]:
    """The least idle host's seconds, and its last sign of use."""

    def ask(host: str) -> tuple[float, str]:
        with deployment.session(host) as session:
            answer = remote_node.call(session, "idleness")
        return answer["seconds"], f"{answer['since']} on {host}"

    try:
        deployment = Deployment.read(stack)
    except Failure as error:
        raise Failure(f"Cannot tell whether the stack is idle. {error}\n{_LEFT}") from None
    names = [each["name"] for each in deployment.hosts]
    if own := [name for name in names if name not in deployment.rented]:
        raise Failure(
            f"autostop is for a stack whose hosts are all rented, and {own[0]} is not. To free "
            "the GPUs of your own hosts, give models `load: onDemand` and `idleMinutes`."
        )
    try:
        with ThreadPoolExecutor(len(names)) as pool:
            return deployment, min(pool.map(ask, names))
    except Failure as error:
        raise Failure(f"Cannot tell whether the stack is idle. {error}\n{_LEFT}") from None


def _destroy(args: Namespace) -> bool:
    if not (args.yes or output.confirm("The stack is idle. Destroy it, and erase its VMs?")):
        return False
    failure = "The stack is idle, but `pulumi destroy` failed. Its VMs may still be billing."
    pulumi("destroy", "--yes", "--skip-preview", stack=args.stack, failure=failure)
    return True
