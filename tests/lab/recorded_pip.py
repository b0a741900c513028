"""Pulumi runs `python -m pip list` for each operation, which takes a seventh of an idle `up`.

Python looks for `pip` in the project's folder first, so a file there can repeat pip's own answer.
"""

import functools
import sys
from pathlib import Path

from .system import run, write

LIST = ["list", "-v", "--format", "json"]
PROGRAM = """\
import sys

if sys.argv[1:] != {arguments!r}:
    sys.exit(f"The tests have no recording of pip {{sys.argv[1:]}}")
print({answer!r})
"""


def install(project: Path) -> None:
    """For a project that uses this virtualenv."""
    write(project / "pip.py", PROGRAM.format(arguments=LIST, answer=_answer()))


@functools.cache
def _answer() -> str:
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *LIST).stdout
