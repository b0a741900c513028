"""Clocks, medians, and the one way in which every contender's server is asked."""

import http.client
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from .. import observe
from ..host import Host
from ..observe import QWEN
from ..stack import Stack
from ..system import say

PORT = 8355
_CHAT = {"model": QWEN, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@dataclass(frozen=True)
class Reading:
    """The figure that is held against a target, and those that it was worked out from."""

    value: float
    raw: dict[str, float]
    rest_met: bool = True  # the row's other targets, whose figures are in `raw`


def timed(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return time.monotonic() - started


def medians(runs: int, **contenders: Callable[[], float]) -> dict[str, float]:
    """The contenders take turns, so that a busy spell on this machine slows them alike."""
    rounds = []
    for number in range(1, runs + 1):
        rounds.append({name: contender() for name, contender in contenders.items()})
        say(f"run {number} of {runs}: {describe(rounds[-1])}")
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def describe(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in figures.items())


def up(stack: Stack) -> float:
    """Not `Stack.up`, whose event log would be timed too."""
    return timed(lambda: stack.pulumi("up", "--yes", "--skip-preview"))


def preview(stack: Stack) -> float:
    return timed(lambda: stack.pulumi("preview"))


def connect(head: Host, port: int = PORT) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with head.network():
        connection.connect()
    return connection


def answers(head: Host, port: int = PORT, *, hang_up: bool = False) -> bool:
    """Whether a chat request gets a token. With `hang_up`, the server is the first to close."""
    reply = observe.ask(head, port, _CHAT, hang_up=hang_up)
    return bool(reply and reply["usage"]["completion_tokens"])
