"""Finds the commands and settings that the product's messages name, by reading its source."""

import ast
import functools
import re
from pathlib import Path

import trtllm_deploy

PACKAGE = Path(trtllm_deploy.__file__).parent
VARIABLE = "\u2026"  # Stands for each {expression} of an f-string.


def _texts(node):
    match node:
        case ast.Expr(ast.Constant()):  # A docstring.
            pass
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr(parts):
            yield "".join(p.value if isinstance(p, ast.Constant) else VARIABLE for p in parts)
            for part in parts:
                if isinstance(part, ast.FormattedValue):
                    yield from _texts(part.value)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _texts(child)


@functools.cache
def _sources():
    files = PACKAGE.rglob("*.py")
    return {str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in files}


@functools.cache
def messages():
    """Each string of the source, with its file."""
    return [(file, text) for file, tree in _sources().items() for text in _texts(tree)]


def find(pattern):
    """Each distinct match in a string of the source, as `re.findall` gives it."""
    found = sorted({each for _, text in messages() for each in re.findall(pattern, text)})
    assert found, f"No message matches {pattern} any more."
    return found


def commands(start):
    """Commands in backticks, or from the start of a line of their own to its end."""
    quoted, alone = rf"`({start}\b[^`]*)`", rf"(?m:^ +({start}\b[^`\n]*)$)"
    return sorted({"".join(each) for each in find(f"{quoted}|{alone}")})


def calls(pattern, *folders):
    """Each call of a function whose dotted name matches: its place, and its arguments' text."""
    for file, tree in _sources().items():
        if file.startswith(folders or ""):
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and re.fullmatch(pattern, ast.unparse(node.func)):
                    yield file, node.lineno, ", ".join(map(ast.unparse, node.args))
