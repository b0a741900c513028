"""The order in which the replicas of one name are changed.

First, those that take no requests start, side by side. Then the others restart, one at a time. So
a first `up` waits for one load, and a replica goes down only after another was just seen to serve.
"""

from dataclasses import dataclass, field
from typing import Protocol

import pulumi

from .inputs import once_declared, shared
from .step import Resources, Step, combine


class Declare(Protocol):
    def __call__(self, verb: str, waits_for: Resources, after: pulumi.Input[str]) -> Step: ...


@dataclass
class _Member:
    declare: Declare
    wanted: str
    hindered: pulumi.Output[bool]
    start: Step | None = None


@dataclass
class Rollout:
    replicas: list[_Member] = field(default_factory=list)
    _last: list[pulumi.Resource] = field(default_factory=list)

    def join(self, declare: Declare, wanted: str, hindered: pulumi.Output[bool]) -> Step:
        """Declares a replica's steps, and returns its `activate`.

        `wanted` changes whenever the replica is to restart, and then all are looked at again. It is
        empty for one that may depend on another: that one only takes its turn. `hindered` says
        whether it needs the room of another slot.
        """
        self.replicas.append(member := _Member(declare, wanted, hindered))
        anyone = once_declared(lambda: " ".join(each.wanted for each in self._together()))
        for each in self._together():
            each.start = each.start or each.declare("start", (), anyone)
        previous = self._last

        def earlier() -> list[pulumi.Resource]:
            starts = (each.start for each in ([member] if previous else self.replicas))
            return [*previous, *filter(None, starts)]

        activate = declare("activate", once_declared(earlier), anyone)
        self._last = [activate]
        return activate

    def if_unhindered(self) -> Resources:
        """The last step, unless a replica may wait for another model. That could make a cycle."""
        waits = [each.hindered if each.wanted else True for each in self.replicas]
        return combine(lambda known: [] if any(known) else self._last, waits)

    def _together(self) -> list[_Member]:
        independent = [each for each in self.replicas if each.wanted]
        return independent if len(independent) > 1 else []


def of(name: str) -> Rollout:
    """Models with no name have nothing to do with each other."""
    rollouts: dict[str, Rollout] = shared("rollouts", {})
    return rollouts.setdefault(name, Rollout()) if name else Rollout()
