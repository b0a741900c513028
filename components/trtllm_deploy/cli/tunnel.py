"""`trtllm-deploy tunnel`"""

import json
from argparse import Namespace
from urllib.parse import urlsplit

from . import output
from .deployment import Deployment


def run(args: Namespace) -> int:
    deployment = Deployment.read(args.stack)
    replica = deployment.select(args.model)[0]
    scheme, host, remote, model = "http", replica.hosts[0], replica.port, replica.model
    if replica.slot and not args.model:  # several models: the gateway has them all
        scheme, host = urlsplit(deployment.endpoint).scheme, deployment.first_host
        remote, model = deployment.port, replica.name
    with deployment.session(host) as session, session.tunnel(remote, args.port or remote) as port:
        url = f"{scheme}://127.0.0.1:{port}/v1"
        line = json.dumps({"endpoint": url, "model": model}) if args.json else url
        print(line, flush=True)  # one line, for a script to read
        output.note(f"Forwarding to {model} on {host}. Ctrl-C ends it.")
        raise session.explain(session.forwarder.communicate()[1])
