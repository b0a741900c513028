"""Loading on demand: the real scheduler, in a model of the hosts, HAProxy and their delays."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest

from trtllm_deploy.node.protocol import Demand, Route
from trtllm_deploy.node.serving.gateway import on_demand
from trtllm_deploy.node.serving.gateway.decision import TURN_SECONDS, Model, decide
from trtllm_deploy.node.serving.gateway.on_demand import Scheduler, Traffic
from trtllm_deploy.node.serving.links.reports import Sleeper

TICK = 0.25


@dataclass
class Slot:
    """A supervisor, and HAProxy's backend for it."""

    route: Route
    load_seconds: float = 3
    broken: bool = False
    proving: bool = False
    phase: str = "asleep"
    until: float = 0
    loads: int = 0
    routed: bool = False
    total: int = 0
    open: list = field(default_factory=list)

    def tick(self, wished, now):
        if self.phase in ("asleep", "asking"):
            self.phase = "loading" if wished else "asking" if self.proving else "asleep"
            self.until, self.loads = now + self.load_seconds, self.loads + wished
        elif self.phase == "stopping":
            self.phase = "asleep" if now >= self.until else "stopping"
        elif not wished:
            assert not (self.open or self.routed), "a request would be cut"
            assert self.phase != "loading", "a load was wasted"
            self.phase, self.until = "stopping", now + 1
        elif self.phase == "loading" and now >= self.until:
            self.phase, self.proving = "failed" if self.broken else "serving", False


@dataclass(eq=False)
class Request:
    model: str
    seconds: float
    came: float
    ends: float = 0
    outcome: object = None


class World:
    """News and wishes each take `lag` ticks to arrive."""

    def __init__(self, slots, lag=1):
        self.slots = {each.route.name: each for each in slots}
        self.scheduler, self.now, self.waiting = Scheduler(), 1000.0, []
        self.news = deque([{}] * (lag + 1), lag + 1)
        self.wishes = deque([set()] * (lag + 1), lag + 1)

    def ask(self, model, seconds=1):
        self.waiting.append(request := Request(model, seconds, self.now))
        return request

    def run(self, seconds):
        for _ in range(int(seconds / TICK)):
            self.tick()

    def tick(self):
        self.now += TICK
        slots, wished = self.slots, self.wishes[0]
        for name, slot in slots.items():
            slot.tick(name in wished, self.now)
            for request in [each for each in slot.open if each.ends <= self.now]:
                slot.open.remove(request)
                request.outcome = "answered"
        used = Counter()
        for slot in slots.values():
            used.update({} if slot.phase in ("asleep", "asking") else slot.route.demand.shares)
        assert max(used.values(), default=0) <= 1 + 1e-9, "memory is overcommitted"
        self.news.append(
            {
                n: [Sleeper(s.phase, "r", n in wished, "Cause", s.load_seconds)]
                for n, s in slots.items()
            }
        )
        self.waiting = [each for each in self.waiting if self._waits(each)]
        traffic = {n: Traffic(len(s.open), s.total, s.routed) for n, s in slots.items()}
        routes = [each.route for each in slots.values()]
        models = self.scheduler.step(routes, self.news[0], traffic, self.now)
        self.wishes.append({name for name, each in models.items() if each.awake})
        for name, model in models.items():
            serves = [each.phase for each in self.news[0].get(name, ())] == ["serving"]
            slots[name].routed = serves and model.awake and not model.closed

    def _waits(self, request):
        if (slot := self.slots[request.model]).routed:
            assert slot.phase == "serving"
            request.ends, slot.total = self.now + request.seconds, slot.total + 1
            slot.open.append(request)
            return False
        answer = self.say(request.model, str(id(request)), self.now - request.came)
        request.outcome = None if answer.get("wait") else answer
        return not request.outcome

    def say(self, model, request, waited=0):
        question = {"model": model, "request": request, "waited": waited}
        return self.scheduler.answer(question, self.now)

    @property
    def awake(self):
        return "".join(name for name, each in self.slots.items() if each.phase != "asleep")


def slot(name, share=0.6, idle=0, **fields):
    shares = share if isinstance(share, dict) else {"gpu": share}
    return Slot(Route(name, [], on_demand=True, demand=Demand(shares, idle)), **fields)


@pytest.mark.parametrize("seed", range(15))
def test_memory_is_never_overcommitted_no_request_is_cut_and_every_request_ends(seed):
    dice = random.Random(seed)
    gpus = ["a/0", "a/1", "b/0"][: dice.randint(1, 3)]
    slots = [
        slot(
            name,
            dict.fromkeys(dice.sample(gpus, dice.randint(1, len(gpus))), dice.randint(2, 10) / 10),
            idle=dice.choice([0, 0, 20]),
            load_seconds=dice.uniform(1, 20),
            broken=dice.random() < 0.1,
            proving=dice.random() < 0.3,
        )
        for name in "abcde"[: dice.randint(2, 5)]
    ]
    world, requests = World(slots, lag=dice.randint(0, 4)), []
    eagerness = {name: dice.choice([0.002, 0.02, 0.4]) for name in world.slots}
    for _ in range(1200):
        asked = [name for name, chance in eagerness.items() if dice.random() < chance]
        requests += [world.ask(name, dice.choice([0.1, 2, 15])) for name in asked]
        if dice.random() < 0.005:
            world.say(dice.choice(slots).route.name, "unload")
        world.tick()
    while not all(each.outcome for each in requests) or any(each.proving for each in slots):
        world.tick()
        assert world.now < 1300 + 400, "a request or a proof never ends"
    for each in requests:
        if world.slots[each.model].broken:
            assert each.outcome["code"] == "model_load_failed"
        else:
            assert each.outcome == "answered" or "already wait" in each.outcome["message"]


def test_two_clients_that_never_pause_both_make_progress_with_few_loads():
    world = World([slot("a", load_seconds=6), slot("b", load_seconds=6)])
    current, answered = {name: world.ask(name) for name in "ab"}, Counter()
    for _ in range(1200):
        world.tick()
        for name, request in current.items():
            if request.outcome:
                answered[name, request.outcome] += 1
                current[name] = world.ask(name)
    assert answered.keys() == {("a", "answered"), ("b", "answered")}
    assert min(answered.values()) > 75
    assert sum(each.loads for each in world.slots.values()) <= 1 + 300 / TURN_SECONDS


def test_the_least_recently_used_makes_room_and_no_other():
    world = World([slot("a", 0.4), slot("b", 0.4), slot("c", 0.4)])
    for name in "abac":
        world.ask(name)
        world.run(10)
    assert world.awake == "ac"


def test_a_model_sleeps_when_it_is_idle_proved_or_unloaded():
    world = World([slot("a", 0.3, idle=60), slot("b", 0.3, proving=True), slot("c", 0.3)])
    world.run(1)
    world.ask("a", seconds=100)
    assert world.say("c", "load") == {"wait": True}
    world.run(150)
    assert (world.awake, world.slots["b"].loads, world.say("c", "load", 150)) == ("ac", 1, {})
    assert world.say("c", "unload") == {"wait": True}
    world.run(20)
    assert (world.awake, world.say("c", "unload", 20)) == ("", {})


def test_a_failure_is_told_and_not_tried_by_every_request():
    world = World([slot("a", broken=True)])
    for _ in range(5):
        request = world.ask("a")
        world.run(10)
        assert request.outcome["message"] == "a failed to load.\nCause"
    assert world.slots["a"].loads == 1
    world.slots["a"].broken = False
    world.say("a", "load")
    world.run(10)
    assert world.say("a", "load", 10) == {}


def test_past_the_wait_or_the_queue_a_request_is_refused_and_the_load_goes_on():
    world = World([slot("a", load_seconds=on_demand.WAIT_SECONDS + 20)])
    world.run(1)
    first = world.ask("a")
    world.run(1)
    answers = [world.say("a", str(number)) for number in range(on_demand.QUEUE_LENGTH)]
    assert [each.get("retry_after") for each in answers[-2:]] == [None, 5]
    world.run(on_demand.WAIT_SECONDS + 25)
    assert (first.outcome["code"], world.slots["a"].phase) == ("model_loading", "serving")


def test_a_restarted_scheduler_keeps_what_is_awake():
    world = World([slot("a"), slot("b")])
    request = world.ask("a", seconds=60)
    world.run(10)
    world.scheduler = Scheduler()
    world.run(100)
    assert (request.outcome, world.awake, world.slots["a"].loads) == ("answered", "a", 1)


def test_when_the_room_shrinks_a_model_yields():
    models = [
        Model(name, Demand({"gpu": 0.6}), awake=True, serving_since=1, last_used=used)
        for name, used in (("a", 9), ("b", 5))
    ]
    assert decide(models, 10).closed == {"b"}
