"""A replica that gives up its port, or a peer's GPU, cuts no request. On in-memory hosts."""

import pytest

from lab.memory.slots import GIB, PORTS, assign, begin, deploy, place, takes_requests
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Failure

OLD, NEW, SMALL = PORTS["chat"], 9000, {"share": 10 * GIB}


@pytest.fixture
def lone(host):
    """A model's only replica, which takes 4 s to load and is to move to another port."""
    host.install()
    deploy(host, "chat", **SMALL)
    host.docker.load_seconds = 4
    assign(host, place("chat", port=NEW, **SMALL))
    return host


def routed(host):
    """The ports to which a gateway would send requests."""
    return {int(each.partition(":")[0]) for each in host.module("serving.gateway.health").up()}


def test_the_old_port_serves_until_the_new_one_does_and_then_drains(lone):
    lone.open_requests.append(OLD)
    change = begin(lone, "chat", port=NEW, **SMALL)
    for _ in range(150):
        assert routed(lone) and all(map(lone.serving, routed(lone)))
        lone.sleep(0.1)
    assert routed(lone) == {NEW} and lone.serving(OLD)
    lone.open_requests.clear()
    change.result()
    assert list(lone.docker.containers) == ["trtllm-model-chat"]
    assert routed(lone) == {NEW}


def test_if_the_new_release_fails_the_old_one_has_its_supervisor_again(lone):
    with pytest.raises(Failure, match="previous release was restored"):
        deploy(lone, "chat", port=NEW, env={"ENGINE": "crashes"}, **SMALL)
    assert (list(lone.docker.containers), routed(lone)) == (["trtllm-model-chat"], {OLD})


@pytest.mark.parametrize(
    "neighbour", [place("new", 60 * GIB), place("new", GIB, port=OLD)], ids=["memory", "port"]
)
def test_it_restarts_in_place_if_a_neighbour_is_to_have_the_room(lone, neighbour):
    assign(lone, place("chat", port=NEW, **SMALL), neighbour)
    change = begin(lone, "chat", port=NEW, **SMALL)
    lone.sleep(2)
    assert not lone.serving(OLD) and not routed(lone)
    change.result()


@pytest.mark.parametrize("then", ["again", "revert", "pause", "remove"])
def test_a_killed_handover_leaves_nothing_after_the_next_run(lone, then):
    change = begin(lone, "chat", port=NEW, **SMALL)
    lone.sleep(2)
    change.kill()
    lone.systemd.units["trtllm-deploy-activate-chat"].main.kill()
    assert len(lone.docker.containers) == 2
    port = OLD if then == "revert" else NEW
    if then == "remove":
        assign(lone)
        lone.verb("cleanup", protocol.Cleanup("trtllm/test", "model@chat", "model"))
    else:
        assign(lone, place("chat", port=port, **SMALL))
        deploy(lone, "chat", port=port, running=then != "pause", **SMALL)
    serves = then in ("again", "revert")
    assert list(lone.docker.containers) == ["trtllm-model-chat"] * serves
    assert list(routed(lone)) == [port] * serves
    assert not [each for each in lone.snapshot() if "_old" in each]


@pytest.fixture
def spanning(pair):
    """`chat` has the whole GPU of both hosts, and an open request."""
    head, peer = pair
    deploy(head, "chat", share=0, peers=[peer])
    head.open_requests.append(OLD)
    return pair


@pytest.mark.parametrize("spans", [False, True], ids=["on the peer", "on both"])
def test_a_removed_model_that_spans_hosts_drains_before_its_successor_starts(spanning, spans):
    head, peer = spanning
    assign(head, *[place("new", 0)] * spans)
    assign(peer, place("new", 0, port=0 if spans else PORTS["new"]))
    change = begin(head if spans else peer, "new", share=0, peers=[peer] * spans)
    head.sleep(60)
    assert list(peer.docker.containers) == ["trtllm-model-chat"]
    assert not takes_requests(head, "chat")
    head.open_requests.clear()
    change.result()
    assert list(peer.docker.containers) == ["trtllm-model-new"]


def test_a_head_that_is_down_does_not_hold_up_the_successor(spanning):
    head, peer = spanning
    head.power_off()
    assign(peer, place("new", 0))
    change = begin(peer, "new", share=0)
    peer.sleep(20)
    assert peer.serving(PORTS["new"])
    change.result()


def test_a_model_that_stays_asks_its_peers_nothing(spanning):
    head, _ = spanning
    assign(head, place("chat", 0))
    head.sleep(30)
    assert not [each for each in head.steps if "needs_room" in each]
