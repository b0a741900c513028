"""Checks arguments that may be Outputs: plain values at once, and Outputs when they are known."""

import asyncio
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pulumi
from pulumi.runtime.sync_await import _sync_await

from ..settings import Findings
from . import console, records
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


def begin_registering() -> None:
    """For the end of a program. Without it, the time of a large stack grows with its square.

    If no registration has begun when the program returns, Pulumi's SDK waits on all the Outputs
    instead, and goes through every one of them each time that one resolves.
    """
    _sync_await(asyncio.sleep(0))  # as the SDKs of Pulumi's providers do for an invoke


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


def report(found: Findings, *, notes: Sequence[str] = ()) -> None:
    """Raises the errors together. A warning or a note is shown until an `up` has shown it."""
    if found.errors:
        raise console.refusal("\n".join(found.errors))
    shared("notices", _Notices()).add(found.warnings, notes)


class _Notices:
    def __init__(self) -> None:
        self._seen: list[str] = []
        self._waiting: dict[str, Callable[[str], None]] | None = {}

    def add(self, warnings: Sequence[str], notes: Sequence[str]) -> None:
        for text in [*warnings, *notes]:
            if any(each.endswith(text) for each in self._seen):  # it may have had a key's prefix
                continue
            self._seen.append(text)
            show = console.warn if text in warnings else console.info
            if self._waiting is None:  # found in an `apply`, too late to be stored
                show(text)
                continue
            if not self._waiting:
                self._store(self._waiting)
            self._waiting[text] = show

    def _store(self, waiting: dict[str, Callable[[str], None]]) -> None:
        def close() -> list[str]:
            self._waiting = None
            return list(waiting)

        def show_new(old: records.Inputs | None) -> None:
            for text, show in waiting.items():
                if old is not None and text not in old.get("shown", ()):
                    show(text)

        records.keep("trtllm-notices", {"shown": once_declared(close)}, show_new)
