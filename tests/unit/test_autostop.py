"""`autostop` destroys only what it knows to be idle."""

import contextlib
import json
import os
from argparse import Namespace

import pytest

from trtllm_deploy.cli import autostop
from trtllm_deploy.cli.deployment import Deployment
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Absent, Failure

LAUNCHED, NOW = "1970-01-01T01:00:00+00:00", 3 * 3600


class Stack:
    def __init__(self):
        self.idle, self.own, self.resources, self.destroyed = {"a": 4000, "b": 3600}, [], [{}], 0

    def pulumi(self, *arguments, **_):
        self.destroyed += arguments[0] == "destroy"
        return json.dumps({"deployment": {"resources": self.resources}})

    def read(self, _stack):
        vm = {"hourlyPrice": 2.5, "launchedAt": LAUNCHED}
        rented = {name: vm for name in self.idle if name not in self.own}
        return Deployment("", [], [{"name": name} for name in self.idle], rented=rented)

    def call(self, host, _verb):
        if self.idle[host] is None:
            raise Absent(f"{host} cannot be reached.")
        return {"seconds": self.idle[host], "since": "a request"}

    def run(self, *, yes=True):
        return autostop.run(Namespace(stack="rented", idle_minutes=60, yes=yes, json=False))


@pytest.fixture
def stack(monkeypatch):
    made = Stack()
    monkeypatch.setattr(autostop, "time", Namespace(time=lambda: NOW))
    monkeypatch.setattr(autostop, "pulumi", made.pulumi)
    monkeypatch.setattr(autostop.remote_node, "call", made.call)
    monkeypatch.setattr(Deployment, "read", made.read)
    monkeypatch.setattr(Deployment, "session", lambda _, host: contextlib.nullcontext(host))
    return made


def test_an_idle_stack_is_destroyed_and_its_cost_is_told(stack, capsys):
    assert (stack.run(), stack.destroyed) == (0, 1)
    assert "a ran for 2 h 0 min at $2.50 an hour, about $5.00." in capsys.readouterr().out


def test_one_host_in_use_keeps_them_all(stack, capsys):
    stack.idle["b"] = 3599
    assert (stack.run(), stack.destroyed) == (0, 0)
    assert "Idle for 59 of 60 minutes, since a request on b." in capsys.readouterr().out


def test_nothing_is_destroyed_unasked(stack):
    assert (stack.run(yes=False), stack.destroyed) == (0, 0)


def test_a_stack_that_is_already_gone_is_no_failure(stack):
    stack.resources = None
    assert (stack.run(), stack.destroyed) == (0, 0)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda stack: stack.idle.update(b=None), "Cannot tell.*b cannot be reached"),
        (lambda stack: stack.own.append("b"), "all rented, and b is not"),
    ],
)
def test_in_doubt_it_leaves_the_stack_and_fails(stack, spoil, said):
    spoil(stack)
    with pytest.raises(Failure, match=said):
        stack.run()
    assert stack.destroyed == 0


@pytest.fixture
def serving(host, monkeypatch):
    """A host whose model was deployed as its journal began, an hour ago."""
    host.install()
    host.deploy()
    module = host.module("monitoring.idleness")
    host.began = module.time.time() - 3600
    os.utime(host.module("protocol").Slot().current, (host.began + 1, host.began + 1))
    host.journal, host.clients = {"time": None, "since": host.began}, []
    monkeypatch.setattr(module.requests, "last_request", lambda: host.journal)
    monkeypatch.setattr(
        module.draining, "connections", lambda _: {host.clients.pop(0)} if host.clients else set()
    )
    return host


def idleness(host):
    answer = host.verb("idleness")
    return round(answer["seconds"] / 60), answer["since"]


def test_a_host_is_idle_since_its_last_sign_of_use(serving):
    assert idleness(serving) == (60, "a change of a model")
    serving.journal["time"] = serving.began + 600
    assert idleness(serving) == (50, "a request")
    serving.journal = {"time": None, "since": serving.began + 3000}
    assert idleness(serving) == (10, "the start of its journal")
    serving.journal["since"] = None
    with pytest.raises(Failure, match="journal"):
        idleness(serving)


def test_a_long_request_is_use_and_our_probes_are_not(serving):
    serving.clients = ["127.0.0.1:40000", "127.0.0.1:40000"]
    assert idleness(serving) == (0, "a request that is open")
    serving.clients = ["127.0.0.1:40000", "127.0.0.1:40002"]
    assert idleness(serving)[0] == 60


def test_a_load_or_a_download_is_use(serving):
    pull = serving.start("pull", protocol.Pull("org/image:2"), job="pull")
    serving.sleep(0.5)
    assert "`pulumi up`" in idleness(serving)[1]
    pull.result()
    serving.docker.load_seconds = 4
    starts = len(serving.docker.starts)
    serving.docker.kill(protocol.SINGLE)
    serving.wait(lambda: len(serving.docker.starts) > starts, 60)
    assert idleness(serving) == (0, "a model that is loading")
