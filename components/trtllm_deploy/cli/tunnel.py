"""`trtllm-deploy tunnel`"""

import json
from argparse import Namespace
from urllib.parse import urlsplit

from . import output
from .deployment import Deployment


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    replica, url = deployment.select(args.model)[0], urlsplit(deployment.endpoint)
    scheme, host, remote, model = "http", replica.hosts[0], replica.port, replica.model
    if not args.model and (replica.slot or url.hostname == "127.0.0.1"):  # where clients go
        scheme, host = url.scheme, deployment.first_host
        remote, model = deployment.port, replica.name
    with deployment.session(host) as session, session.tunnel(remote, args.port or remote) as port:
        local = f"{scheme}://127.0.0.1:{port}/v1"
        line = json.dumps({"endpoint": local, "model": model}) if args.json else local
        print(line, flush=True)  # one line, for a script to read
        output.note(f"Forwarding to {model} on {host}. Ctrl-C ends it.")
        raise session.wait()
