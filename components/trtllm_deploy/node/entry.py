"""Where the zipapp starts. It becomes root first, so that the rest is imported only once."""

import gc
import os
import sys

# sudo empties the environment, so these variables from sshd are passed on as arguments.
FROM_SSHD = {"gate": ["SSH_ORIGINAL_COMMAND"], "survey": ["SSH_CONNECTION"]}


def start() -> int:
    verb, *arguments = sys.argv[1:] or [""]
    arguments += [os.environ[name] for name in FROM_SSHD.get(verb, []) if name in os.environ]
    if verb and os.geteuid():
        os.execvp("sudo", ["sudo", "-n", sys.argv[0], verb, *arguments])
    gc.set_threshold(50_000)  # importing makes many objects, and none is garbage
    from . import main

    return main.main(verb, arguments)
