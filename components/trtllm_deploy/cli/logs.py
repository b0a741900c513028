"""`trtllm-deploy logs`"""

import contextlib
import sys
from argparse import Namespace

from .deployment import Deployment


def run(args: Namespace) -> int:
    with contextlib.closing(Deployment.read(args.stack).logs(args.lines, args.follow)) as lines:
        for line in lines:
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
    return 0
