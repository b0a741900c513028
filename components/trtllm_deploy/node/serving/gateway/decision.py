"""Which on-demand models are to be awake. It is a pure function of what is known of each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...protocol import Demand

TURN_SECONDS = 30  # for how long a busy model keeps taking requests while another waits


@dataclass
class Model:
    name: str
    demand: Demand
    awake: bool = False  # by the last decision
    closed: bool = False  # by the last decision
    occupies: bool = False  # it holds memory, as it does until it has stopped
    available: bool = True  # it can be started
    dismissed: bool = False  # it was unloaded by hand
    asked: float | None = None  # when the oldest request that it has yet to serve came
    load_seconds: float = 0  # of its last start
    serving_since: float | None = None
    last_used: float | None = None  # None if it was loaded only to be proved
    busy: bool = False  # it has open requests
    routed: bool = False  # the gateway is sending it new ones


@dataclass(frozen=True)
class Decision:
    awake: set[str]
    closed: set[str]  # awake only to finish the requests that they have


def decide(models: Sequence[Model], now: float) -> Decision:
    """Models are woken in the order in which they were asked for.

    One that has to wait keeps its room from those after it, so a large model cannot starve.
    """
    awake = [each for each in models if each.awake and each.available]
    closing = [each for each in awake if _is_done(each, now)]
    staying = [each for each in awake if each not in closing]
    staying.sort(key=lambda m: (not m.closed, not _may_yield(m, now), m.last_used or 0, m.name))
    victims = _victims(staying, [])  # `up` may have made the room smaller
    woken: list[Model] = []
    promised: list[Model] = []
    for model in _queue(models):
        taken = [each for each in models if each.awake or each.occupies]
        if not model.occupies and not _crowded(model, [*taken, *promised]):
            woken.append(model)
        elif not _crowded(model, promised):
            others = [each for each in staying if each not in victims]
            victims += _victims(others, [*promised, model])
        promised.append(model)
    closing += [each for each in victims if _may_yield(each, now)]
    drained = [each for each in closing if each.closed and not (each.busy or each.routed)]
    return Decision(_names(awake + woken) - _names(drained), _names(closing) - _names(drained))


def _queue(models: Sequence[Model]) -> list[Model]:
    waiting = [m for m in models if m.asked is not None and m.available and not m.awake]
    return sorted(waiting, key=lambda each: (each.asked, each.name))


def _has_served_its_queue(model: Model) -> bool:
    since = model.serving_since
    return since is not None and (model.asked is None or model.asked > since)


def _may_yield(model: Model, now: float) -> bool:
    """A client's short pause between requests is not worth two loads."""
    is_idle = not model.busy and now > (model.last_used or 0) + model.load_seconds / 10
    has_had_its_turn = now > (model.serving_since or 0) + TURN_SECONDS
    return _has_served_its_queue(model) and (is_idle or has_had_its_turn)


def _is_done(model: Model, now: float) -> bool:
    if model.dismissed:
        return _has_served_its_queue(model)
    if model.serving_since is None or model.asked is not None or model.busy:
        return False
    return model.last_used is None or 0 < model.demand.idle_seconds < now - model.last_used


def _victims(candidates: Sequence[Model], fixed: Sequence[Model]) -> list[Model]:
    """The first of the candidates that have to go for the rest to fit beside `fixed`."""
    victims, rest = [], list(candidates)
    for each in candidates:
        rest.remove(each)
        if _crowded(each, [*rest, *fixed]):
            victims.append(each)
        else:
            rest.append(each)
    return victims


def _crowded(model: Model, others: Iterable[Model]) -> bool:
    """Whether one of its GPUs cannot hold it beside the others."""
    taken = Counter[str]()
    for each in {other.name: other for other in others}.values():
        taken.update(each.demand.shares)
    shares = model.demand.shares.items()
    return any(taken[gpu] and taken[gpu] + share > 1 + 1e-9 for gpu, share in shares)


def _names(models: Iterable[Model]) -> set[str]:
    return {each.name for each in models}
