"""The Pulumi CLI: which releases this package works with, and what a provider asks of it."""

import re
import subprocess

TESTED = "3.277.0"
OLDEST = "3.244.0"  # The first whose error hooks see every provider error.
UPGRADE = (
    f"trtllm-deploy needs Pulumi {OLDEST} or newer. Run `trtllm-deploy setup`, which installs "
    "one, or see https://www.pulumi.com/docs/install/"
)


def installed() -> str:
    """The version of the `pulumi` on PATH, or "" if there is none."""
    return _output("version")


def setting(key: str, stack: str) -> str:
    """A value in the stack file as it is now. It is "" if a passphrase would have to be typed."""
    return _output("config", "get", key, "--stack", stack, "--non-interactive")


def _output(*arguments: str) -> str:
    try:
        return subprocess.run(["pulumi", *arguments], capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def is_too_old(version: str) -> bool:
    found, oldest = ([int(n) for n in re.findall(r"\d+", text)[:3]] for text in (version, OLDEST))
    return found < oldest
