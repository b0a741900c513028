"""Three Sparks in a ring: finding the cables, their addresses, and what the ranks are told."""

import dataclasses
import itertools
import json

import pytest

from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.plan import addressing, containers
from trtllm_deploy.providers import wiring
from trtllm_deploy.settings.ring_checks import check_ring_image

SOCKETS = (("enp1s0f0np0", "enP2p1s0f0np0"), ("enp1s0f1np1", "enP2p1s0f1np1"))
PORTS = [*SOCKETS[0], *SOCKETS[1]]
RING = [["a0", "b1"], ["b0", "c1"], ["c0", "a1"]]  # each cable's ends: a host and its socket
PLAYBOOK = {
    host: {port: f"192.168.{each}/24" for port, each in zip(PORTS, ends.split(), strict=True)}
    for host, ends in {
        "a": "0.1 1.1 2.1 3.1",
        "b": "4.1 5.1 0.2 1.2",
        "c": "2.2 3.2 4.2 5.2",
    }.items()
}


@pytest.fixture
def wire(monkeypatch):
    """Runs the wiring resource's provider against hosts with these cables."""

    def run(cables=RING, names="abc", found=None, wanted=None, lan="10.0.0.{}/24", **props):
        cable_at = {end: cable for cable in cables for end in cable}

        def ports(host):
            yield protocol.Port("enP7s7", False, True, [lan.format(ord(host))])
            yield protocol.Port("lo", False, True, ["127.0.0.1/8"])
            for name in PORTS:
                has = [found[host][name]] if found else []
                device = f"roce{name[2:-3]}"
                yield protocol.Port(name, True, host + name[-1] in cable_at, has, device=device)

        def survey(host, _):
            return dataclasses.asdict(protocol.Survey("ada", 22, list(ports(host))))

        def neighbours(host, probe):
            def answers(port):
                others = {end[0] for end in cable_at.get(host + port[-1], [])} - {host}
                theirs = [a.split("/")[0] for h in others for p in ports(h) for a in p.addresses]
                return [each for each in probe.addresses if each in theirs]

            return {port: answers(port) for port in PORTS}

        def call_each(hosts, verb, requests):
            answer = {"survey": survey, "neighbours": neighbours}[verb]
            return {host: answer(host, requests.get(host)) for host in hosts}

        monkeypatch.setattr(wiring, "_call_each", call_each)
        hosts = [{"login": {"name": n, "machine": n, "host": {"host_key": n}}} for n in names]
        props |= {"hosts": hosts, "wanted": json.dumps(wanted or {name: {} for name in names})}
        return protocol.decode(addressing.Wiring, json.loads(wiring._wire(props)["layout"]))

    return run


@pytest.mark.parametrize("names", ["".join(each) for each in itertools.permutations("abc")])
def test_each_cable_gets_its_own_subnets_in_whatever_order_the_hosts_are_listed(wire, names):
    plan = wire(names=names)
    for (near, _), (far, _) in RING:
        links = protocol.linked_ports(plan.used[near], plan.used[far])
        assert links == list(zip(*SOCKETS, strict=True))
    assert (plan.ours, plan.warnings) == (plan.used, [])
    head, *peers = plan.members
    for peer in peers:
        login = dict([next(iter(peer.addresses.items()))])
        assert protocol.linked_ports(head.addresses, login)


@pytest.mark.parametrize("where", ["found", "wanted"])
def test_the_playbooks_addresses_are_a_ring(wire, where):
    plan = wire(**{where: PLAYBOOK})
    assert plan.used == PLAYBOOK
    assert plan.ours == (PLAYBOOK if where == "wanted" else {"a": {}, "b": {}, "c": {}})
    assert [each.address for each in plan.members[1:]] == ["192.168.0.2", "192.168.2.2"]
    assert [each.lan for each in plan.members] == [{"enP7s7": f"10.0.0.{ord(n)}/24"} for n in "abc"]


def test_ranks_meet_on_the_lan_and_nccl_picks_each_device_by_its_subnet(wire):
    model = protocol.Weights("org/model", "c1")
    wanted = containers.Wanted("org/image:1", "f1", {}, [], model, None, 8355, 3, False)
    made = containers.containers(wanted, wire().members)
    for name in ("NCCL_SOCKET_IFNAME", "OMPI_MCA_btl_tcp_if_include"):
        assert all(f"--env={name}=enP7s7" in each.arguments for each in made)
    for each in made:
        env = dict(word[6:].split("=", 1) for word in each.arguments if word.startswith("--env="))
        devices = set(env["NCCL_IB_HCA"].removeprefix("=").split(","))
        assert devices == {"rocep1s0f0", "roceP2p1s0f0", "rocep1s0f1", "roceP2p1s0f1"}
        assert (env["NCCL_IB_SUBNET_AWARE_ROUTING"], env["NCCL_IB_MERGE_NICS"]) == ("1", "0")


def test_two_hosts_of_a_ring_use_the_cable_between_them(wire):
    plan = wire(names="ab")
    assert [tuple(each) for each in plan.used.values()] == list(SOCKETS)
    assert [each.lan for each in plan.members] == [{}, {}]
    assert "No other host of its group answers there" in plan.warnings[0]


SWITCH = [[host + socket for host in "abc" for socket in "01"]]


def test_three_hosts_with_both_cables_in_a_switch_are_no_ring(wire):
    plan = wire(SWITCH)
    assert [(tuple(each.addresses), each.lan) for each in plan.members] == [(SOCKETS[1], {})] * 3


ONE_SUBNET = {h: {p: f"169.254.{ord(h)}.{n}/16" for n, p in enumerate(PORTS)} for h in "abc"}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"cables": RING[:2]}, "No cable was found between a and c"),
        ({"cables": [["a0", "b0"], ["b1", "c0"], ["c1", "a1"]]}, "a and b are joined by the same"),
        ({"cables": SWITCH, "ring": True}, "on a switch. Remove `ring`"),
        ({"lan": "10.0.{}.1/24"}, "must also share a LAN"),
        ({"found": ONE_SUBNET}, "Give each cable subnets of its own"),
    ],
)
def test_a_ring_that_cannot_work_is_refused(wire, given, said):
    with pytest.raises(Failure, match=said):
        wire(**given)


@pytest.mark.parametrize(
    ("tag", "errors", "warnings"),
    [
        *((tag, 1, 0) for tag in ("1.2.1", "1.3.0rc5", "1.3.0rc13", "1.3.0rc26")),
        *((tag, 0, 0) for tag in ("1.3.0rc27", "1.3.0rc100", "1.3.0", "1.4.0rc0", "1.10.0")),
        ("my-build", 0, 1),
    ],
)
def test_a_ring_needs_an_image_whose_nccl_routes_by_subnet(tag, errors, warnings):
    found = check_ring_image(f"nvcr.io/nvidia/tensorrt-llm/release:{tag}")
    assert (len(found.errors), len(found.warnings)) == (errors, warnings)
