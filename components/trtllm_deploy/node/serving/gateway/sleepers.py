"""Connects the scheduler to HAProxy and the hosts, and has the verbs `load` and `unload`."""

import json
import socket
import threading
import time
from typing import Any

from ...diagnosis.messages import describe
from ...host import system
from ...protocol import Route, Upstream
from ...protocol.errors import Failure
from .. import wishes
from ..links import reports
from ..links.reports import Sleeper
from . import SOCKET, haproxy, state
from .config.backends import backend_name
from .on_demand import Scheduler, Traffic

PAUSE, IDLE_PAUSE = 0.05, 0.5


def _routes() -> list[Route]:
    now = state.applied()
    return [each for each in now.gateway.routes if each.on_demand] if now else []


class Sleepers:
    def __init__(self) -> None:
        self.closed: set[str] = set()  # the upstreams that are to get no new requests
        self._scheduler, self._asked, self._any_awake = Scheduler(), threading.Event(), True
        self._has_wishes = False

    def answer(self, question: str) -> str:
        answer = self._scheduler.answer(json.loads(question), time.monotonic())
        self._asked.set()
        return json.dumps(answer)

    def keep(self) -> None:
        while True:
            self._asked.clear()
            try:
                is_changing = self._step(_routes())
            except Exception as error:  # the health checks go on meanwhile
                print(f"Nothing is loaded on demand: {describe(error)}", flush=True)
                time.sleep(1)
                continue
            time.sleep(PAUSE)
            self._asked.wait(0 if is_changing else IDLE_PAUSE)

    def _step(self, routes: list[Route]) -> bool:
        """Returns whether a model is being woken or put to sleep."""
        if not (routes or self._has_wishes):
            return False
        here, everyone = reports.here(), reports.everyone()
        heard = {each.host: each.report for each in everyone if each.is_fresh}

        def sleeper(upstream: Upstream) -> Sleeper | None:
            report = heard.get(upstream.host) if upstream.remote else here
            return report.sleepers.get(upstream.slot) if report else None

        replicas = {r.name: list(filter(None, map(sleeper, r.upstreams))) for r in routes}
        traffic = _traffic(routes) if routes and self._any_awake else {}
        models = self._scheduler.step(routes, replicas, traffic, time.monotonic())
        self._any_awake = any(each.awake for each in models.values())
        known = [(models[r.name], each) for r in routes for each in r.upstreams if sleeper(each)]
        self.closed = {each.id for model, each in known if model.closed or not model.awake}
        wishes.store({each.slot: model.awake for model, each in known if not each.remote})
        for host in (each.host for each in everyone):  # a silent host may come back rebooted
            own = [(each.slot, model.awake) for model, each in known if each.host == host]
            system.write(reports.wishes_for(host), json.dumps(own))
        self._has_wishes = bool(routes)
        return any(m.asked or m.closed or (m.occupies and not m.routed) for m in models.values())


def _traffic(routes: list[Route]) -> dict[str, Traffic]:
    if not (backends := haproxy.MAIN.backends()):
        raise Failure("HAProxy does not answer.")
    return {
        route.name: Traffic(int(row["scur"]), int(row["stot"]), row["act"] != "0")
        for route in routes
        if (row := backends.get(backend_name(route)))
    }


def load(request: dict[str, str]) -> None:
    """Returns once the model takes requests."""
    _ask_until_done(request["model"], "load")


def unload(request: dict[str, str]) -> None:
    """Returns once the model has finished its open requests, and has freed its memory."""
    _ask_until_done(request["model"], "unload")


def _ask_until_done(name: str, verb: str) -> None:
    names = [each.name for each in _routes()]
    if name not in names:
        others = f"These do: {', '.join(names)}." if names else "No model of this stack does."
        raise Failure(f"{name} does not load on demand. {others}")
    started, question = time.monotonic(), {"model": name, "request": verb, "waited": 0.0}
    while (answer := _ask(question)).get("wait"):
        time.sleep(0.2)
        question["waited"] = time.monotonic() - started
    if answer:
        raise Failure(answer["message"])


def _ask(question: dict[str, Any]) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as unit:
            unit.settimeout(30)
            unit.connect(str(SOCKET))
            unit.sendall(f"{json.dumps(question)}\n".encode())
            with unit.makefile() as answer:
                return json.loads(answer.readline())
    except (OSError, ValueError):
        raise Failure("The gateway's unit does not answer. Run `pulumi up --refresh`.") from None
