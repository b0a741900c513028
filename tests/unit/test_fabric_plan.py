"""Which ports and addresses join a group, and the containers that follow from them."""

import dataclasses
from ipaddress import IPv4Interface

import pytest

from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.plan import addressing, containers

LEFT, LEFT2, RIGHT, RIGHT2 = "enp1s0f0np0", "enP2p1s0f0np0", "enp1s0f1np1", "enP2p1s0f1np1"
THEIRS = "/etc/netplan/40-cx7.yaml"
FRESH_A = ["192.168.200.12/24", "192.168.201.14/24"]
FRESH_B = ["192.168.200.13/24", "192.168.201.15/24"]


def spark(*addresses, cabled=(RIGHT, RIGHT2), claimed="", lan="192.168.1.163/24"):
    """The addresses go to the cabled ports in turn."""
    given = {port: [address] for port, address in zip(cabled, addresses, strict=False)}
    ports = [
        protocol.Port(name, True, name in cabled, given.get(name, []), claimed * (name in cabled))
        for name in sorted([LEFT, LEFT2, RIGHT, RIGHT2])
    ]
    return protocol.Survey("ada", 22, [protocol.Port("enP7s7", False, True, [lan]), *ports])


def wire(a, b, /, **wanted):
    return addressing.wire({"a": a, "b": b}, {"a": {}, "b": {}} | wanted)


def on(addresses, ports=(RIGHT, RIGHT2)):
    return dict(zip(ports, addresses, strict=False))


@pytest.mark.parametrize(
    ("cabled_a", "cabled_b"),
    [
        ((RIGHT, RIGHT2), (RIGHT, RIGHT2)),
        ((LEFT, LEFT2), (LEFT, LEFT2)),
        ((LEFT, LEFT2), (RIGHT, RIGHT2)),
        ((RIGHT, RIGHT2, LEFT, LEFT2), (RIGHT, RIGHT2, LEFT, LEFT2)),
    ],
    ids=["right port", "left port", "crossed", "two cables"],
)
def test_new_sparks_get_a_subnet_for_each_half_of_one_cable(cabled_a, cabled_b):
    wiring = wire(spark(cabled=cabled_a), spark(cabled=cabled_b))
    assert wiring.used == wiring.ours == {"a": on(FRESH_A, cabled_a), "b": on(FRESH_B, cabled_b)}
    assert list(wiring.used["a"]) == list(cabled_a[:2])  # the first goes in the hostfile
    assert len(wiring.warnings) == (2 if len(cabled_a) == 4 else 0)


@pytest.mark.parametrize(
    ("a", "b", "warning"),
    [
        (["10.0.0.1/30", "10.0.1.1/30"], ["10.0.0.2/30", "10.0.1.2/30"], None),
        (["192.168.100.10/24"], ["192.168.100.11/24"], f"a has a cable in {RIGHT2}, which"),
        (
            ["192.168.200.12/24", "192.168.200.14/24"],
            ["192.168.200.13/24", "192.168.200.15/24"],
            "share the subnet 192.168.200.0/24",
        ),
        (["169.254.127.30/16"], ["169.254.44.136/16"], "link-local"),
    ],
    ids=["two subnets", "one half only", "the guide's shared subnet", "link-local"],
)
def test_ports_that_work_are_used_as_they_are(a, b, warning):
    wiring = wire(spark(*a, claimed=THEIRS), spark(*b, claimed=THEIRS))
    assert wiring.used == {"a": on(a), "b": on(b)}
    assert wiring.ours == {"a": {}, "b": {}}
    assert (warning in wiring.warnings[0]) if warning else not wiring.warnings


def test_fixed_addresses_win_over_link_local_ones():
    wiring = wire(spark("169.254.1.1/16", "10.0.0.1/24"), spark("169.254.1.2/16", "10.0.0.2/24"))
    assert wiring.used == {"a": {RIGHT2: "10.0.0.1/24"}, "b": {RIGHT2: "10.0.0.2/24"}}


@pytest.mark.parametrize(
    "by_hand",
    [FRESH_A, FRESH_B, ["192.168.200.12/24", "192.168.200.14/24"], ["10.0.0.1/30", "10.0.1.2/30"]],
)
def test_a_new_spark_joins_the_subnets_of_one_set_up_by_hand(by_hand):
    wiring = wire(spark(), spark(*by_hand, claimed=THEIRS))
    assert (wiring.used["b"], wiring.ours["b"]) == (on(by_hand), {})
    new = [IPv4Interface(each) for each in wiring.ours["a"].values()]
    assert [each.network for each in new] == [IPv4Interface(each).network for each in by_hand]
    assert len({*map(str, new), *by_hand}) == 4


def test_explicit_addresses_are_written_only_where_they_are_missing():
    wanted = {"a": on(["10.9.0.1/24"]), "b": on(["10.9.0.2/24"])}
    wiring = wire(spark("10.9.0.1/24", claimed=THEIRS), spark(), **wanted)
    assert (wiring.used, wiring.ours) == (wanted, {"a": {}, "b": wanted["b"]})


@pytest.mark.parametrize(
    ("b", "port", "said"),
    [
        (spark("10.0.0.2/24", claimed=THEIRS), RIGHT, f"{THEIRS} has set up with 10.0.0.2/24"),
        (spark(claimed=THEIRS), RIGHT, THEIRS),
        (spark("10.0.0.2/24"), RIGHT, "someone else"),
        (spark(), LEFT, f"no cable in a port called {LEFT} .cabled: {RIGHT}, {RIGHT2}"),
        (spark(), "eth9", "no cable in a port called eth9"),
    ],
)
def test_an_explicit_fabric_that_clashes_with_the_host_is_refused(b, port, said):
    with pytest.raises(Failure, match=said):
        wire(spark(), b, a={RIGHT: FRESH_A[0]}, b={port: FRESH_B[0]})


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        (spark(cabled=()), spark(cabled=()), "(?s)a has no fabric port.*b has no fabric port"),
        (spark("10.0.0.1/24", "10.0.1.1/24"), spark("10.5.0.2/24", "10.5.1.2/24"), "no subnet"),
        (spark(), spark(claimed=THEIRS), THEIRS),
        (spark("10.0.0.1/32"), spark(), "no address left for b"),
    ],
)
def test_hosts_that_cannot_be_joined_are_refused(a, b, said):
    with pytest.raises(Failure, match=said):
        wire(a, b)


def test_the_same_netplan_file_pasted_on_both_hosts_is_refused():
    with pytest.raises(Failure, match=r"192\.168\.200\.12"):
        wire(spark(*FRESH_A, claimed=THEIRS), spark(*FRESH_A, claimed=THEIRS))


def test_new_addresses_never_land_in_the_subnet_that_ssh_comes_through():
    lan = IPv4Interface("192.168.200.50/24")
    try:
        used = wire(spark(lan=str(lan)), spark(lan="192.168.200.51/24")).used["a"]
    except Failure as refusal:
        assert "192.168.200" in str(refusal)
    else:
        assert not any(IPv4Interface(each).network.overlaps(lan.network) for each in used.values())


def test_64_hosts_get_distinct_addresses_and_the_first_two_keep_theirs():
    names = [f"spark-{number}" for number in range(64)]
    used = addressing.wire(dict.fromkeys(names, spark()), {name: {} for name in names}).used
    addresses = {IPv4Interface(each) for host in used.values() for each in host.values()}
    assert len(addresses) == 128
    assert {str(each.network) for each in addresses} == {"192.168.200.0/24", "192.168.201.0/24"}
    assert [used[name] for name in names[:2]] == [on(FRESH_A), on(FRESH_B)]


WANTED = containers.Wanted(
    "org/image:1", "f1", {}, [], protocol.Weights("org/model", "c1"), None, 8355, 2, False
)
A = protocol.Peer("a", "ada", 22, "ssh-ed25519 A", on(FRESH_A))
B = protocol.Peer("b", "bob", 22, "ssh-ed25519 B", on(FRESH_B))


def env(planned):
    pairs = (each.removeprefix("--env=") for each in planned.arguments if each.startswith("--env="))
    return dict(each.split("=", 1) for each in pairs)


def identity(wanted=WANTED, members=(A, B)):
    (shared,) = {each.id for each in containers.containers(wanted, members)}
    return shared


def test_only_the_head_has_peers_and_the_hostfile_follows_the_gpus():
    head, worker = containers.containers(dataclasses.replace(WANTED, ranks=8), [A, B])
    assert (head.peers, worker.peers) == (["192.168.200.13"], [])
    assert head.hostfile == worker.hostfile == "192.168.200.12 slots=4\n192.168.200.13 slots=4\n"
    assert env(head)["OMPI_MCA_btl_tcp_if_include"] == f"{RIGHT},{RIGHT2}"


def test_where_port_names_differ_nccl_gets_each_hosts_own_and_mpi_gets_subnets():
    crossed = dataclasses.replace(B, addresses=on(FRESH_B, (LEFT, LEFT2)))
    head, worker = map(env, containers.containers(WANTED, [A, crossed]))
    for name in ("NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"):
        assert (head[name], worker[name]) == (f"{RIGHT},{RIGHT2}", f"{LEFT},{LEFT2}")
    for name in ("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"):
        assert head[name] == worker[name] == "192.168.200.0/24,192.168.201.0/24"


def test_a_new_name_login_or_host_key_restarts_nothing():
    renamed = dataclasses.replace(B, name="c", user="eve", ssh_port=2222, host_key="ssh-ed25519 C")
    assert identity(members=[dataclasses.replace(A, name="z"), renamed]) == identity()


def test_whatever_a_rank_can_see_changes_the_id():
    changes = [
        {},
        {"fingerprint": "f2"},
        {"env": {"A": "1"}},
        {"model": protocol.Weights("org/model", "c2")},
        {"draft": protocol.Weights("org/draft", "c1")},
    ]
    ids = [identity(dataclasses.replace(WANTED, **each)) for each in changes]
    ids += [identity(members=[B, A]), identity(members=[])]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(("is_open", "address"), [(False, "127.0.0.1"), (True, "0.0.0.0")])
def test_one_node_publishes_on_loopback_unless_it_is_open(is_open, address):
    (only,) = containers.containers(dataclasses.replace(WANTED, is_open=is_open), [])
    assert only.arguments[only.arguments.index("--publish") + 1] == f"{address}:8355:8355"


def test_two_groups_on_one_switch_get_different_addresses():
    groups = [{"a": 0, "b": 2}, {"c": 1, "d": 3}]
    plans = [addressing.wire(dict.fromkeys(each, spark()), {}, each) for each in groups]
    addresses = [a for plan in plans for host in plan.used.values() for a in host.values()]
    assert len(set(addresses)) == 8
    assert addressing.wire({"a": spark(), "b": spark()}, {}, {"a": 0, "b": 1}) == wire(
        spark(), spark()
    )


def test_nccl_is_told_the_devices_in_use():
    named = [dataclasses.replace(each, devices={RIGHT: "mlx5_1"}) for each in (A, B)]
    for each in containers.containers(WANTED, named):
        assert "--env=NCCL_IB_HCA==mlx5_1" in each.arguments
    own = dataclasses.replace(WANTED, env={"NCCL_IB_HCA": "mlx5_0"})
    assert "=mlx5_1" not in str(containers.containers(own, named))
