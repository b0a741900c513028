"""A slot that loads on demand, on in-memory hosts. The tests play the gateway's part."""

import dataclasses
import json

import pytest

from lab.memory import requests
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

PORT = 10001


def assign(host, load="onDemand", port=PORT):
    place = protocol.Place("a", [0], 0, port, load, "a")
    host.verb("assign", protocol.Assign(protocol.Assignment([place])))


def wish(host, *slots):
    host.write(paths.RUNTIME / "awake.json", json.dumps({"a": "a" in slots}))
    host.sleep(2)


def phase(host):
    return host.verb("status")["slots"]["a"]["supervisor"]["phase"]


def begin(host, peers=(), **env):
    own = {"slot": "a", "gpus": [0]}
    container, request = requests.model(host, port=PORT, env=env, peers=peers, container=own)
    host.verb("stage", container)
    for each in peers:
        each.verb("stage", dataclasses.replace(container, peers=[]))
    request["on_demand"] = True
    change = host.start("activate", request, job="activate-a", container=container.id)
    host.sleep(2)
    return change


def prove(host, peers=()):
    change = begin(host, peers)
    wish(host, "a")
    change.result()
    wish(host)


@pytest.fixture
def head(host):
    host.install()
    assign(host)
    prove(host)
    return host


def test_a_new_release_waits_its_turn_for_as_long_as_that_takes(head):
    change = begin(head, CHANGED="1")
    head.sleep(125)
    assert (phase(head), len(head.docker.starts)) == ("asking", 1)
    head.docker.load_seconds = 4
    wish(head, "a")
    wish(head)  # too late to stop the proof
    change.result()
    head.sleep(2)
    assert (phase(head), len(head.docker.starts), head.docker.containers) == ("asleep", 2, {})


def test_it_sleeps_through_a_reboot_and_an_up_that_changes_nothing(head):
    head.reboot()
    head.sleep(2)
    begin(head).result()
    assert (phase(head), len(head.docker.starts)) == ("asleep", 1)


def test_no_open_request_is_cut_to_put_it_to_sleep(head):
    wish(head, "a")
    head.open_requests.append(PORT)
    wish(head)
    head.sleep(10)
    assert phase(head) == "stopping" and head.serving(PORT)
    head.open_requests.clear()
    head.sleep(1)
    assert (phase(head), head.docker.containers) == ("asleep", {})


def test_a_failed_load_is_not_tried_again_until_it_is_asked_for_anew(head):
    head.docker.load_seconds = 1000
    wish(head, "a")
    head.sleep(20)
    assert (phase(head), len(head.docker.starts), head.docker.containers) == ("failed", 2, {})
    head.docker.load_seconds = 0.1
    wish(head)
    wish(head, "a")
    assert head.serving(PORT)


def test_a_release_that_fails_its_proof_is_rolled_back_and_sleeps(head):
    change = begin(head, ENGINE="crashes")
    wish(head, "a")
    wish(head)
    with pytest.raises(Failure, match="previous release was restored"):
        change.result()
    assert phase(head) == "asleep"
    wish(head, "a")
    assert not head.serving(PORT).env


def test_it_wakes_for_good_once_it_is_to_run_always(head):
    assign(head, "always")
    head.sleep(3)
    assert head.serving(PORT)


def test_it_serves_on_until_the_gateway_knows_that_it_loads_on_demand(head):
    assign(head, "always")
    head.path(paths.RUNTIME / "awake.json").unlink()
    head.sleep(3)
    assign(head)
    head.sleep(3)
    assert phase(head) == "serving"
    wish(head)
    assert phase(head) == "asleep"


def test_it_sleeps_on_once_it_has_left_the_stack(head):
    head.verb("assign", protocol.Assign(protocol.Assignment()))
    head.sleep(3)
    head.reboot()
    head.sleep(3)
    assert (phase(head), len(head.docker.starts)) == ("asleep", 1)


def test_a_peer_that_was_away_when_it_fell_asleep_loses_its_rank_later(world):
    head, peer = world.host("spark-a"), world.host("spark-b")
    for each, port in ((head, PORT), (peer, 0)):
        each.install()
        assign(each, port=port)
    prove(head, [peer])
    assert peer.docker.containers == {}
    wish(head, "a")
    peer.reachable = False
    wish(head)
    assert list(peer.docker.containers) == ["trtllm-model-a"]
    peer.reachable = True
    head.sleep(11)
    assert peer.docker.containers == {}
