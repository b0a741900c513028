"""Says in a preview what `up` will do to each model, and after `up` how long a prompt may be."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi import Input, Output

from ..node import protocol
from ..plan import forecast
from ..plan.forecast import Roster, Where
from ..plan.placement import Placed
from ..settings import gpu_named
from . import console, records, rollout
from .handles import Group, Replica
from .inputs import once_declared, shared
from .step import Step, combine


@dataclass(frozen=True)
class Change:
    """A replica, with its `activate` step and what that is given."""

    name: str
    group: Group
    placed: Input[Placed]
    replica: Replica
    step: Step
    request: dict[str, Any]
    container: Output[str]


def add(change: Change) -> None:
    changes: list[Change] = shared("changes", [])
    changes.append(change)
    if len(changes) > 1:
        return
    roster = once_declared(lambda: _roster(changes))
    limits = once_declared(lambda: _prompt_limits(changes))

    def report(old: records.Inputs | None) -> Output[Any] | None:
        if pulumi.runtime.is_dry_run():
            return roster.apply(lambda new: _foretell(changes, old, new))
        return None if old is None else combine(_say_new, limits, old.get("limits", []))

    value = {"roster": roster.apply(protocol.encode_request), "limits": limits}
    records.keep("trtllm-models", value, report, once_declared(lambda: [c.step for c in changes]))


def foresee(name: str, step: Step, describe: Callable[..., list[str]], *values: Any) -> None:
    """For a step that has `in_preview=records.past().hooks`. Logs what its change means.

    `describe` gets the step's former request, which is empty for a new one, and then `values`.
    """

    def say(_: str, *known: Any) -> None:
        if (old := records.past().inputs.get(name)) is not None:
            for phrase in describe(json.loads(old.get("stdin", "{}")), *known):
                console.info(f"{phrase[0].upper()}{phrase[1:]}.")

    if pulumi.runtime.is_dry_run():
        combine(say, step.urn, *values)


def _roster(changes: list[Change]) -> Roster:
    """A replica with Outputs among its arguments is listed on a GPU that no other has."""
    replicas = {}
    for each in changes:
        placed, hosts = each.placed, [host.name for host in each.group.hosts]
        if isinstance(placed, Placed):
            count = len(rollout.of(placed.entry.name).replicas) or 1
            places = {host: placed.on(host, count) for host in hosts}
        else:
            places = dict.fromkeys(hosts, protocol.Place(each.replica.slot, [-1]))
        model = each.replica.name if isinstance(each.replica.name, str) else each.name
        replicas[each.name] = Where(model, places)
    return Roster(replicas)


def _prompt_limits(changes: list[Change]) -> Output[list[str]]:
    lines = [
        combine(lambda name, found: f"{name}: {found.summary}", each.name, each.measured)
        for each in (change.replica for change in changes)
    ]
    return combine(lambda known: list(dict.fromkeys(known)), lines)


def _say_new(lines: list[str], said: list[str]) -> None:
    for line in lines:
        if line not in said:
            console.info(line)


async def _foretell(changes: list[Change], stored: records.Inputs | None, new: Roster) -> None:
    old = new if stored is None else protocol.decode(Roster, json.loads(stored.get("roster", "{}")))
    steps = {each.name: await _step(each) for each in changes if each.name in new.replicas}
    cards = {m.host.name: gpu_named(m.gpu) for each in changes for m in each.group.machines}
    room = {
        host: ((card and card.memory) or 0) * protocol.SHAREABLE for host, card in cards.items()
    }
    for sentence in forecast.sentences(old, new, steps, room):
        console.info(sentence)


async def _step(change: Change) -> forecast.Step:
    """Compares what `activate` was given when it last succeeded with what it is given now."""
    inputs = records.past().inputs.get(f"{change.name}-activate")
    if inputs is None:
        return forecast.Step.UNTOUCHED
    old, new = json.loads(inputs.get("stdin", "{}")), change.request
    if new["running"] is False:
        return forecast.Step.STOPS if old.get("running") else forecast.Step.UNTOUCHED
    if not old.get("running"):
        return forecast.Step.STARTS
    if old.get("planned") != new["planned"] or new.keys() - old.keys() >= {"engine_metrics"}:
        return forecast.Step.RESTARTS
    if not (new["planned"] and await change.container.is_known()):
        return forecast.Step.CHECKED
    same = re.search(rf"--container {await change.container.future()}\b", inputs["create"])
    return forecast.Step.STAYS if same else forecast.Step.RESTARTS
