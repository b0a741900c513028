"""Loads on demand: follows each model and its queue, and tells the hosts what `decide` says.

HAProxy holds a request for a model that takes none, and asks here, again and again, whether it is
to go on waiting. Each supervisor sleeps until its host is told that it is wanted.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...protocol import Route
from ..links.reports import Sleeper
from .decision import Model, decide

WAIT_SECONDS = 600
QUEUE_LENGTH = 256  # for each model
RETRY_AFTER = 5
FAILURE_SECONDS = 300  # for how long requests get a failure's diagnosis, and cause no new try
ABSENCE_SECONDS = 10  # a request waits this long for a slot that is being restarted
_HEARD_SECONDS = 1.5  # a request that has not been asked about for this long has left
_ASLEEP, _GONE = ("asleep", "asking"), ("stopped", "gave-up")


@dataclass(frozen=True)
class Traffic:
    """What HAProxy says of a model."""

    open: int = 0
    total: int = 0  # since its last reload
    routed: bool = False


@dataclass
class _Tracked:
    model: Model
    waiting: dict[str, float] = field(default_factory=dict)  # when each request was last heard of
    asked: float | None = None  # by a client. `model.asked` also counts an `up`
    total: int = 0
    failure: Sleeper | None = None
    failed_at: float = 0


class Scheduler:
    def __init__(self) -> None:
        self._models: dict[str, _Tracked] = {}
        self._lock, self._has_news = threading.Lock(), False

    def step(
        self,
        routes: Sequence[Route],
        replicas: Mapping[str, Sequence[Sleeper]],
        traffic: Mapping[str, Traffic],
        now: float,
    ) -> dict[str, Model]:
        """Takes in the news, by name, and returns each model with the decision about it."""
        with self._lock:
            known, self._models, self._has_news = self._models, {}, True
            for route in routes:
                own = replicas.get(route.name, ())
                new = _Tracked(Model(route.name, route.demand, available=False))
                each = known.get(route.name, new)
                each.model.demand, self._models[route.name] = route.demand, each
                _follow_replicas(each, own, now)
                _follow_traffic(each, traffic.get(route.name, Traffic()), now)
                proving = any(replica.phase == "asking" for replica in own)
                asks = [each.asked, (each.model.asked or now) if proving else None]
                each.model.asked = min((t for t in asks if t is not None), default=None)
            models = {name: each.model for name, each in self._models.items()}
            decision = decide(list(models.values()), now)
            for name, model in models.items():
                model.awake, model.closed = name in decision.awake, name in decision.closed
                model.dismissed &= model.awake
            return models

    def answer(self, question: Mapping[str, Any], now: float) -> dict[str, Any]:
        """For a waiting request, and for the verbs `load` and `unload`."""
        with self._lock:
            if not (each := self._models.get(question["model"])):
                patience = ABSENCE_SECONDS if self._has_news else 6 * ABSENCE_SECONDS
                return {"wait": True} if question["waited"] < patience else _absent()
            if question["request"] == "unload":
                return _unload(each, question["waited"])
            if question["request"] == "load":
                return _load(each, question["waited"], now)
            return _wait(each, question["request"], question["waited"], now)


def _follow_replicas(each: _Tracked, replicas: Sequence[Sleeper], now: float) -> None:
    model, present = each.model, [r for r in replicas if r.phase not in _GONE]
    working = [r for r in present if r.phase != "failed"]
    if working and not model.available:  # this unit has restarted, or the host is back
        model.awake = any(r.wished for r in working)
        model.last_used = now if model.awake else None
    if present and not working and model.awake:
        each.failure, each.failed_at, each.asked = present[0], now, None
    was_changed = each.failure and all(r.release != each.failure.release for r in replicas)
    if was_changed or now > each.failed_at + FAILURE_SECONDS:
        each.failure = None
    model.available = bool(working)
    model.occupies = any(r.wished or r.phase not in _ASLEEP for r in present)
    if not (model.awake and working and all(r.phase == "serving" for r in working)):
        model.serving_since = None
        model.last_used = model.last_used if model.awake else None
    elif model.serving_since is None:
        model.serving_since, model.load_seconds = now, working[0].load_seconds
        each.failure = None


def _follow_traffic(each: _Tracked, traffic: Traffic, now: float) -> None:
    model = each.model
    model.busy, model.routed = bool(traffic.open), traffic.routed
    if traffic.open or (model.serving_since and traffic.total not in (0, each.total)):
        model.last_used = now
    each.total = traffic.total
    each.waiting = {key: at for key, at in each.waiting.items() if now < at + _HEARD_SECONDS}
    if each.asked is None or model.serving_since is None or model.closed or not traffic.routed:
        return
    # A client that was told to retry gets the time to do so.
    was_used = (model.last_used or 0) >= model.serving_since
    let_through = now > max(each.waiting.values(), default=0) + _HEARD_SECONDS / 4
    if let_through and (was_used or now > model.serving_since + 2 * RETRY_AFTER):
        each.asked, model.last_used = None, now


def _wait(each: _Tracked, request: str, waited: float, now: float) -> dict[str, Any]:
    name = each.model.name
    if each.failure:
        message = f"{name} failed to load.\n{each.failure.diagnosis}"
        return _refusal("model_load_failed", message, each.failed_at + FAILURE_SECONDS - now)
    if not each.model.available and waited > ABSENCE_SECONDS:
        return _absent()
    if each.asked is None:
        each.asked = now
    if request not in each.waiting and len(each.waiting) >= QUEUE_LENGTH:
        return _refusal("model_loading", f"{QUEUE_LENGTH} requests already wait for {name}.")
    if waited > WAIT_SECONDS and request != "load":
        return _refusal("model_loading", f"{name} has not loaded within {WAIT_SECONDS} s.")
    each.waiting[request] = now
    return {"wait": True}


def _load(each: _Tracked, waited: float, now: float) -> dict[str, Any]:
    model = each.model
    if not waited:
        each.failure, model.dismissed = None, False
    if model.serving_since is not None and model.routed and not model.closed:
        model.last_used = now
        return {}
    return _wait(each, "load", waited, now)


def _unload(each: _Tracked, waited: float) -> dict[str, Any]:
    """It is done once the model's memory is free, or a request has woken it again."""
    model = each.model
    if not waited:
        model.dismissed = model.awake
    return {"wait": True} if model.dismissed or (model.occupies and not model.awake) else {}


def _absent() -> dict[str, Any]:
    message = "The model is still being deployed, or its host does not answer."
    return _refusal("model_not_ready", message)


def _refusal(code: str, message: str, retry_after: float = RETRY_AFTER) -> dict[str, Any]:
    return {"code": code, "message": message, "retry_after": max(1, round(retry_after))}
