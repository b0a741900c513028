"""The `trtllm-deploy` command. Each subcommand's module is imported only when it runs."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from ..node.protocol.errors import Failure
from . import arguments, output


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else list(argv))
    output.stack = args.stack or ""
    for number in (signal.SIGTERM, signal.SIGHUP):  # like Ctrl-C: close tunnels, end a tuning run
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        return int(importlib.import_module(f".{args.command}", __name__).run(args))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `logs | head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Failure, OSError) as error:
        output.note(f"error: {error}")
        return 1
