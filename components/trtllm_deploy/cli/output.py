"""Results go to stdout, and everything else to stderr."""

import json
import sys
from collections.abc import Sequence

from ..node.protocol.errors import pasteable

stack = ""  # the one that the user named, which the commands in our messages must name too


def say(text: str) -> None:
    print(pasteable(text, stack), flush=True)


def note(text: str) -> None:
    print(pasteable(text, stack), file=sys.stderr, flush=True)


def confirm(question: str) -> bool:
    """False if there is no terminal to ask in."""
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False), flush=True)


def print_table(*rows: Sequence[str]) -> None:
    rows = tuple([pasteable(cell, stack) for cell in row] for row in rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def figure(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
