"""`trtllm-deploy load` and `unload`: wakes an on-demand model, or puts it to sleep."""

from argparse import Namespace

from ..ssh import remote_node
from . import output
from .deployment import Deployment

SECONDS = 4 * 3600  # the supervisor limits a load, and the gateway an open request
_SAID = {"load": ("Loading", "is loaded"), "unload": ("Unloading", "is asleep")}


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    name, (doing, done) = deployment.running(args.name).name, _SAID[args.command]
    output.note(f"{doing} {name}.")
    with deployment.session(deployment.first_host) as session:
        remote_node.call(session, args.command, {"model": name}, SECONDS)
    print(f"{name} {done}.")
    return 0
