"""Errors that are shown to people as they are, without a traceback."""

import re
import shlex

# Starts a line on a step's stderr that is no error. The job's name and its progress follow.
PROGRESS = "trtllm-deploy-progress:"
# A command in backticks that acts on a stack. Variables may be set before it.
_COMMAND = re.compile(
    r"`((?:\w+=(?:'[^'`]*'|[^\s'`])+ )*"
    r"(?:pulumi (?:up|preview|refresh|destroy|cancel|config|stack output)|trtllm-deploy [a-z]+)"
    r"(?: [^`<|>]*?)?)( [<|>][^`]*)?`"
)
_NEEDS_NO_FLAG = re.compile(r" --stack\b|^trtllm-deploy init\b")


class Failure(Exception):
    """Says what was found and what to try next."""


class Absent(Failure):
    """A machine or daemon does not answer. Unlike other failures, waiting may cure it."""


def pasteable(message: str, stack: str | None) -> str:
    """Adds `--stack` to the commands in a message, so that a pasted one acts on the right stack.

    Messages give their commands in backticks, with no stack. Whatever prints one calls this.
    """

    def complete(found: re.Match[str]) -> str:
        if not stack or _NEEDS_NO_FLAG.search(found[1]):
            return found[0]
        return f"`{found[1]} --stack {shlex.quote(stack)}{found[2] or ''}`"

    return _COMMAND.sub(complete, message)
