"""Counts requests and tokens from the journal, where the gateway and the engines log each.

The lines name a key's label, and hold no key, prompt or answer. Only the gateway's have tokens,
from each answer's `usage`. The engine's own counters miss some routes, and include our probe.
"""

import contextlib
import itertools
import json
import math
import re
import subprocess
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .. import protocol
from ..host import system
from ..protocol import Sample, Slot
from ..serving import releases
from ..serving.gateway import state

GATEWAY = "trtllm-gateway"
OUTCOMES = ("ok", "refused", "failed", "cancelled")
_GENERATES = r"/v1/(?:chat/completions|completions|responses|messages|embeddings)"
TOKENS = ("prompt_tokens", "completion_tokens")
RATE_SECONDS = 10
_ACCESS = re.compile(rf'INFO: +\S+ - "POST {_GENERATES}\S* HTTP/[\d.]+" (\d+)')


class Request(NamedTuple):
    slot: str | None  # None for a line of the gateway's
    key: str
    model: str
    outcome: str
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float = 0
    ended: float = 0


def _outcome(status: int, ended: str = "") -> str:
    """`ended` is HAProxy's termination state. It starts with who ended the request early."""
    if ended.startswith(("C", "c")):
        return "cancelled"
    if status >= 500 or ended.startswith(("S", "s")):
        return "failed"
    return "refused" if status >= 400 else "ok"


def _tags(models: Mapping[str, str]) -> dict[str, str]:
    """The slot that logs under each of the journal's identifiers."""
    return {Slot(slot).unit(name): slot for slot in models for name in Slot(slot).containers}


def parse(tag: str, message: str, models: Mapping[str, str]) -> Request | None:
    if tag != GATEWAY:
        if not (found := _ACCESS.search(message)):
            return None
        slot = _tags(models)[tag]
        return Request(slot, "", models[slot], _outcome(int(found[1])))
    with contextlib.suppress(ValueError, LookupError, TypeError):  # HAProxy's other messages
        line = json.loads(message)
        if re.fullmatch(_GENERATES, line["route"]):
            key, model = ("" if line[name] == "-" else line[name] for name in ("key", "model"))
            outcome = _outcome(line["status"], line["ended"])
            prompt, completion = map(line.get, TOKENS)
            return Request(None, key, model, outcome, prompt, completion, line["ms"] / 1000)
    return None


def _entries(tags: list[str], *options: str) -> Iterator[Any]:
    fields = ("--output=json", "--output-fields=MESSAGE,SYSLOG_IDENTIFIER", "--quiet")
    command = ["journalctl", *fields, *(f"--identifier={tag}" for tag in tags), *options]
    with system.start(command, subprocess.PIPE, stderr=subprocess.DEVNULL) as journal:
        try:
            yield from map(json.loads, journal.stdout or ())
        finally:
            journal.kill()


def _read(tags: list[str], models: Mapping[str, str], *options: str) -> Iterator[Request]:
    for entry in _entries(tags, *options):
        message = entry.get("MESSAGE")  # a list of bytes if it is not text
        if isinstance(message, str) and (
            found := parse(entry["SYSLOG_IDENTIFIER"], message, models)
        ):
            yield found._replace(ended=_time(entry))


def _time(entry: Any) -> float:
    return int(entry["__REALTIME_TIMESTAMP"]) / 1e6


def usage(request: protocol.Usage) -> dict[str, object]:
    """The gateway's counts or, where there is no gateway, the engines'."""
    has_gateway, since = bool(state.applied()), time.time() - request.seconds
    tags = [GATEWAY] if has_gateway else list(_tags(request.models))
    rows = defaultdict[tuple[str, str], Counter[str]](Counter)
    for each in _read(tags, request.models, f"--since=@{max(since, 0):.0f}"):
        rows[each.key, each.model].update(_amounts(each))
    first, columns = next(_entries(tags), None), (*OUTCOMES, *TOKENS, "uncounted")
    return {
        "by_key": has_gateway,
        "since": max(since, _time(first)) if first else since,
        "rows": [
            {"key": key, "model": model} | {each: row[each] for each in columns}
            for (key, model), row in sorted(rows.items())
        ],
    }


def _amounts(request: Request) -> dict[str, int]:
    """`uncounted` is an answer whose tokens are not known."""
    return {
        request.outcome: 1,
        "prompt_tokens": request.prompt_tokens or 0,
        "completion_tokens": request.completion_tokens or 0,
        "uncounted": request.prompt_tokens is None and request.outcome in ("ok", "cancelled"),
    }


def _period(answer: Request) -> float:
    """The time after its end over which an answer's tokens are spread.

    It is a multiple of the answer's own time, so that a steady load gives a steady rate.
    """
    seconds = max(answer.seconds, 0.001)
    return math.ceil(RATE_SECONDS / seconds) * seconds


def rate(answers: Iterable[Request], now: float) -> float:
    """Tokens generated each second."""
    recent = [each for each in answers if each.ended <= now < each.ended + _period(each)]
    return sum((each.completion_tokens or 0) / _period(each) for each in recent)


def last_request() -> dict[str, float | None]:
    """When a client's last request to a model of this host, or to its gateway, ended.

    `since` is when the journal begins, and is None if it cannot be read.
    """
    tags = [GATEWAY, *_tags(models := {slot.name: slot.name for slot in releases.units()})]
    asked = (each for each in _read(tags, models, "--reverse") if each.outcome != "refused")
    return {
        "time": next((each.ended for each in asked), None),
        "since": next(map(_time, _entries([])), None),
    }


class Counts:
    """The requests since the exporter started, and the rate of tokens."""

    def __init__(self, models: Mapping[str, str]) -> None:
        self._models, self._follower, self._lock = models, threading.Thread(), threading.Lock()
        self._counts = defaultdict[tuple[str | None, str, str], Counter[str]](Counter)
        self._recent: list[Request] = []

    def __call__(self) -> Iterator[Sample]:
        if not self._follower.is_alive():
            self._follower = threading.Thread(target=self._follow, daemon=True)
            self._follower.start()
        applied, now = state.applied(), time.time()
        routes = [route.name for route in applied.gateway.routes] if applied else []
        keys = [grant.label for grant in applied.grants] if applied else []
        with self._lock:
            # Prometheus sees no increase in a series' first sample, so each starts at 0.
            for slot, model in self._models.items():
                self._counts[slot, "", model].update()
            for key, model in itertools.product(keys or [""], routes):
                self._counts[None, key, model].update()
            counts = {labels: each.copy() for labels, each in self._counts.items()}
            recent = [each for each in self._recent if now < each.ended + _period(each)]
            self._recent = recent.copy()
        for (slot_name, key, model), amounts in counts.items():
            yield from _samples(slot_name, key, model, amounts)
        for model in routes:
            own = [each for each in recent if each.model == model]
            yield Sample("tokens_per_second", rate(own, now), {"model": model})

    def _follow(self) -> None:
        started, self._recent = time.time(), []
        since = f"--since=@{started - 6 * RATE_SECONDS:.0f}"
        tags = [GATEWAY, *_tags(self._models)]
        for each in _read(tags, self._models, "--follow", "--lines=all", since):
            with self._lock:
                if each.completion_tokens:
                    self._recent.append(each)
                if each.ended >= started:
                    self._counts[each.slot, each.key, each.model].update(_amounts(each))


def _samples(slot: str | None, key: str, model: str, amounts: Counter[str]) -> Iterator[Sample]:
    name, own = ("gateway", {"key": key}) if slot is None else ("engine", {"slot": slot})
    labels = own | {"model": model}
    for outcome in OUTCOMES:
        yield Sample(f"{name}_requests_total", amounts[outcome], labels | {"outcome": outcome})
    for kind in TOKENS if slot is None else ():
        yield Sample("tokens_total", amounts[kind], labels | {"kind": kind.removesuffix("_tokens")})
