"""Claims a host and sends `node` to it.

This is not a Command, because a Command's stdin is saved in Pulumi's state, and `node` is too large
for that: Pulumi encrypts the state again after every step.
"""

import base64
import json
import os

from ..node import protocol
from ..node.protocol.errors import Failure
from ..ssh import remote_node
from . import base
from .base import Props, Sender, plainly, warn

# Runs as the login user, before there is a `node` to run.
BOOTSTRAP = (
    "import base64,json,sys,tempfile;d=json.load(sys.stdin);f=tempfile.NamedTemporaryFile();"
    'f.write(base64.b64decode(d["code"]));f.flush();sys.path.insert(0,f.name);'
    "from node.lifecycle import elevation;elevation.as_user(f.name,d)"
)


class InstallProvider(Sender):
    def send(self, props: Props) -> None:
        code = base64.b64encode(remote_node.archive()).decode()
        take_over = os.environ.get(protocol.TAKE_OVER, "")  # not a setting, so that it applies once
        unsaved = {"code": code, "password": props["password"], "take_over": take_over}
        stdin = json.dumps(props["request"] | unsaved)
        with plainly(), base.session(props) as session:
            done = session.run("python3", "-Ic", BOOTSTRAP, stdin=stdin, seconds=120)
            if done.returncode:
                raise Failure(done.stderr.strip())
            for warning in remote_node.result(done.stdout)["warnings"]:
                warn(warning)
