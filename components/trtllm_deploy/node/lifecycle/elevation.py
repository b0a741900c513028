"""Becomes root for the first install. This is the only code that sees the sudo password.

It runs from source, which is slow to compile, so it imports little.
"""

import json
import os
import pwd
import re
import sys
from typing import Any

from ..diagnosis.messages import guarded
from ..host import system
from ..protocol.errors import Failure

AS_ROOT = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from node.lifecycle import installation; installation.as_root()"
)


def as_user(archive: str, document: dict[str, Any]) -> None:
    sys.exit(guarded("install", lambda: _elevate(archive, document)))


def _elevate(archive: str, document: dict[str, Any]) -> int:
    """Runs `as_root` through sudo, with only the flags that every version of sudo-rs has.

    The password is first tried alone. If it were wrong, sudo would try the request as a password.
    """
    password = document.pop("password")
    user = pwd.getpwuid(os.getuid()).pw_name
    stdin = json.dumps({**document, "user": user})
    if user == "root":
        sudo = []
    elif (plain := system.attempt("sudo", "-k", "-n", "true")).returncode == 0:
        sudo = ["sudo", "-k", "-n"]
    else:
        sudo = ["sudo", "-k", "-S"]
        remedy = (
            "Run `pulumi config set --secret sudoPassword`, "
            f"or set `sudoPassword-{document['host']}` for this host alone."
        )
        if "password" not in plain.stderr and "authentication" not in plain.stderr:
            raise Failure(f"{user} cannot use sudo: {plain.stderr.strip()}")
        if not password:
            raise Failure(f"sudo asks {user} for a password. {remedy}")
        if (tried := system.attempt(*sudo, "true", stdin=password + "\n")).returncode:
            if any(each in tried.stderr for each in ("sudoers", "not allowed", "I'm afraid")):
                raise Failure(f"{user} may not use sudo. Log in as someone who may.")
            raise Failure(f"sudo rejects the password for {user}. {remedy}")
        stdin = f"{password}\n{stdin}"
    done = system.attempt(*sudo, sys.executable, "-I", "-c", AS_ROOT, archive, stdin=stdin)
    said = re.sub(r"^\[sudo[^]]*\][^:]*: ", "", done.stderr)  # without the password prompt
    print(done.stdout, end="")
    print(said, end="", file=sys.stderr)
    return done.returncode
