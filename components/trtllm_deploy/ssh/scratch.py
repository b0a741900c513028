"""Temporary files that are removed even if this process is killed."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/tmp")  # not TMPDIR: on macOS it is too long for a socket's path
PREFIX = "trtllm-deploy-"


@contextlib.contextmanager
def removed_afterwards(path: Path) -> Iterator[Path]:
    """A child does the removing, once our end of its stdin closes."""
    with subprocess.Popen(
        ["sh", "-c", 'read _; exec rm -rf -- "$0"', path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield path


def private_folder() -> contextlib.AbstractContextManager[Path]:
    return removed_afterwards(Path(tempfile.mkdtemp(prefix=PREFIX, dir=ROOT)))
