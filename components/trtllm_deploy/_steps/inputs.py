"""Checks arguments that may be Outputs: plain values at once, and Outputs when they are known."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pulumi

from ..settings import Findings
from . import console
from .step import combine, plainly

T = TypeVar("T")

_per_program: "WeakKeyDictionary[Any, dict[str, Any]]" = WeakKeyDictionary()


def when_known(function: Callable[..., T], *values: Any) -> pulumi.Input[T]:
    """Calls the function now, or in an `apply` if a value holds an Output. Shows no traceback."""

    def call(*known: Any) -> T:
        with plainly():
            return function(*known)

    return combine(call, *values) if _holds_output(values) else call(*values)


def once_declared(function: Callable[[], T]) -> pulumi.Output[T]:
    """Calls the function when the program has declared its resources."""
    return pulumi.Output.from_input(None).apply(lambda _: function())


def field_of(value: pulumi.Input[Any], path: str) -> Any:
    """An attribute such as "serve.port", as a plain value if `value` is one."""
    return when_known(operator.attrgetter(path), value)


def _holds_output(value: object) -> bool:
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if isinstance(each, pulumi.Output) or hasattr(each, "__await__"):
            return True
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            pending += each.values() if isinstance(each, Mapping) else each
    return False


def shared(key: str, initial: T) -> T:
    """State that the components of one program share. The Automation API may run several."""
    state = _per_program.setdefault(pulumi.runtime.get_root_resource(), {})
    return state.setdefault(key, initial)  # type: ignore[no-any-return]


def report(found: Findings, resource: pulumi.Resource | None = None) -> None:
    """Raises the errors together, or logs the warnings that have not been logged yet."""
    if found.errors:
        raise console.refusal("\n".join(found.errors))
    logged: list[str] = shared("warnings", [])
    for warning in found.warnings:
        if not any(each.endswith(warning) for each in logged):  # it may have had a key's prefix
            logged.append(warning)
            console.warn(warning, resource)
