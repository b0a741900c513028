"""Runs OpenSSH's programs on this machine."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ..node.protocol.errors import Absent, Failure


def run(
    *argv: str | Path,
    stdin: str = "",
    seconds: float = 30,
    late: str = "",
    env: Mapping[str, str] | None = None,
) -> "subprocess.CompletedProcess[str]":
    """`late` is the message for a timeout. The program has no terminal, so it cannot prompt."""
    try:
        return subprocess.run(
            argv,
            input=stdin,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            start_new_session=argv[0] != "ssh",  # ssh does not prompt, and must get Ctrl-C
        )
    except FileNotFoundError:
        raise Failure(f"{argv[0]} is not installed. Install the OpenSSH client.") from None
    except subprocess.TimeoutExpired:
        check = "Check your SSH agent, and any `Match exec` in ~/.ssh/config."
        raise Absent(late or f"{argv[0]} did not finish within {seconds:.0f} s. {check}") from None
