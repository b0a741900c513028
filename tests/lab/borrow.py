"""For commands that boot the lab, use it and leave nothing behind."""

import contextlib
import signal
import subprocess
import sys
from collections.abc import Iterator

from .core import Lab, exclusive
from .prepare import obstacle
from .system import LabError, say
from .toolchain import ToolchainError

INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def borrowed(command: str) -> Iterator[Lab]:
    """Hold the lab and remove it at the end. A failure or a signal ends the program."""
    if reason := obstacle():
        sys.exit(f"{command}: cannot run here: {reason}")
    for number in INTERRUPTIONS:
        signal.signal(number, signal.default_int_handler)
    try:
        with exclusive():
            lab = Lab()
            try:
                yield lab
            finally:
                for number in INTERRUPTIONS:  # a second Ctrl-C would leave half a lab
                    signal.signal(number, signal.SIG_IGN)
                lab.down()
    except KeyboardInterrupt:
        say("interrupted, and nothing is left running")
        sys.exit(128 + signal.SIGINT)
    except (LabError, ToolchainError, subprocess.TimeoutExpired) as error:
        sys.exit(f"{command}: {error}")
