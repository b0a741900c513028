"""`trtllm-deploy tunnel`"""

import json
from argparse import Namespace

from . import output
from .deployment import Deployment


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    wanted = args.port or deployment.port
    with deployment.head() as session, session.tunnel(deployment.port, wanted) as port:
        url = f"http://127.0.0.1:{port}/v1"
        opened = {"endpoint": url, "model": deployment.model}
        print(
            json.dumps(opened) if args.json else url, flush=True
        )  # one line, for a script to read
        output.note(f"Forwarding to {deployment.model} on {session.login.name}. Ctrl-C ends it.")
        raise session.explain(session.forwarder.communicate()[1])
