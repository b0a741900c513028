"""Which routes, port and keys a gateway has while an `up` changes them."""

import pytest

from trtllm_deploy.cli import keys
from trtllm_deploy.node.protocol import Gateway, Grant, Route, Upstream
from trtllm_deploy.node.serving.gateway import listening
from trtllm_deploy.node.serving.gateway.routing import with_leaving
from trtllm_deploy.plan import endpoints

HERE, THERE = Upstream("a", "chat", 9000), Upstream("b", "chat", 9000, remote=True)
LONE = Upstream("a", "", 8000)


@pytest.mark.parametrize("moved", [THERE, Upstream("a", "chat", 9001)])
def test_a_replica_that_moves_is_routed_to_until_it_is_gone(moved):
    planned, before = [Route("chat", [moved])], [Route("chat", [HERE])]
    both = with_leaving(planned, before, lambda _: True)
    assert both == [Route("chat", [moved, HERE])] == with_leaving(planned, both, lambda _: True)
    assert with_leaving(planned, both, lambda each: each != HERE) == planned


def test_a_removed_model_keeps_the_names_that_no_other_has_taken():
    planned = [Route("new", [THERE], ["default"])]
    before = [Route("chat", [HERE], ["default", "old"]), Route("default", [LONE])]
    assert with_leaving(planned, before, lambda _: True) == [
        *planned,
        Route("chat", [HERE], ["old"]),
    ]
    assert with_leaving(planned, before, lambda _: False) == planned


def test_a_slot_that_gets_another_model_has_one_route():
    planned, before = ([Route(name, [LONE], any_name=True)] for name in ("new", "old"))
    assert with_leaving(planned, before, lambda _: True) == planned


def test_replicas_share_a_route_that_is_paused_only_if_all_are():
    one, other = Route("chat", [HERE], ["x"], paused=True), Route("chat", [THERE], ["x", "y"])
    assert endpoints.routes([one, other]) == [Route("chat", [HERE, THERE], ["x", "y"])]
    assert endpoints.routes([one]) == [one]


@pytest.mark.parametrize(
    ("now", "engines", "port"),
    [
        (8001, {9000}, 8000),
        (8001, {8000}, 8001),  # an engine still has the new one
        (0, {8000}, 0),
        (9000, {8000}, 0),  # and is to take the old one
        (8000, {8000}, 8000),  # it was taken from an engine that has left
    ],
)
def test_the_port_while_an_engine_moves(now, engines, port):
    planned = Gateway("api", "haproxy", 8000, [Route("chat", [HERE])])
    assert listening.port(planned, now, engines) == port


OLD = [Grant("ann", "1"), Grant("bob", "2"), Grant("ci", "3"), Grant("dev", "4"), Grant("e", "5")]
NEW = [
    Grant("ann", "1"),
    Grant("bob", "6"),
    Grant("dev", "4", ["small"]),
    Grant("eve", "5"),
    Grant("fay", "7"),
]


def test_what_a_change_means_for_each_key():
    assert endpoints.key_changes(OLD, OLD) == []
    assert endpoints.key_changes(OLD, NEW) == [
        "the key ci stops working",
        "the key bob starts working, and its old value stops",
        "the key dev gets new limits",
        "the key e goes on working as eve",
        "the key fay starts working",
    ]


def test_keys_lists_what_the_gateway_accepts():
    late = Grant("late", "8", expires=50)
    rows = keys.compare([*NEW, late], [*OLD, late], now=100)
    assert [(each["name"], each["works"], each["status"]) for each in rows] == [
        ("ann", True, "works"),
        ("bob", True, "works, and is revoked at the next up"),
        ("bob", False, "starts at the next up"),
        ("ci", True, "works, and is revoked at the next up"),
        ("dev", True, "works, and changes at the next up"),
        ("e", True, "works, and changes at the next up"),
        ("fay", False, "starts at the next up"),
        ("late", False, "expired"),
    ]
    assert rows[4]["models"] == []
