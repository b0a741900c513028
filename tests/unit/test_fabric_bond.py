"""Fabric ports that are members of a bond, from the survey to the plan."""

import json

import pytest

from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.plan import addressing

PORTS = ("enp1s0f0np0", "enp1s0f1np1")
BOND = {"spark-a": {"bond0": "10.20.0.1/24"}, "spark-b": {"bond0": "10.20.0.2/24"}}
UNSTATED = {"spark-a": {}, "spark-b": {}}


def survey(host, number, *, bonded=PORTS, rdma=PORTS, netplan="", addressed=True):
    up = {"flags": ["LOWER_UP"], "mtu": 1500, "addr_info": []}
    address = {"family": "inet", "local": f"10.20.0.{number}", "prefixlen": 24}
    links = [up | {"ifname": n} | ({"master": "bond0"} if n in bonded else {}) for n in PORTS]
    links.append(up | {"ifname": "bond0", "addr_info": [address] if addressed else []})
    devices = "\n".join(f"roce{n} port 1 ==> {name} (Up)" for n, name in enumerate(rdma))
    host.programs |= {
        "ip": lambda process: process.say(json.dumps(links)),
        "netplan": lambda process: process.say(netplan),
        "ibdev2netdev": lambda process: process.say(devices),
    }
    return protocol.decode(protocol.Survey, host.verb("survey"))


def surveys(pair, **options):
    return {host.name: survey(host, n, **options) for n, host in enumerate(pair, 1)}


@pytest.mark.parametrize(
    "netplan",
    ["", f"network:\n  bonds:\n    bond0:\n      addresses: 10.20.0.1/24\n      ports: {PORTS}"],
    ids=["by hand", "in netplan"],
)
@pytest.mark.parametrize(
    "wanted", [UNSTATED, {name: {PORTS[0]: f"10.9.0.{n}/24"} for n, name in enumerate(BOND, 1)}]
)
def test_a_bond_is_named_with_the_line_that_uses_it(pair, netplan, wanted):
    with pytest.raises(Failure) as refusal:
        addressing.wire(surveys(pair, netplan=netplan), wanted)
    for line, (host, fabric) in zip(str(refusal.value).splitlines(), BOND.items(), strict=True):
        assert f"bond0 on {host} is a bond or bridge of {' and '.join(PORTS)}" in line
        assert f"`fabric: {{bond0: {fabric['bond0']}}}`" in line


@pytest.mark.parametrize(("rdma", "wanted"), [(PORTS, BOND), (["bond0"], UNSTATED)])
def test_a_bond_that_is_named_or_has_rdma_is_used_as_it_is(pair, rdma, wanted):
    plan = addressing.wire(surveys(pair, rdma=rdma), wanted)
    assert (plan.used, plan.ours, plan.warnings) == (BOND, UNSTATED, [])


def test_a_bond_is_never_given_an_address(pair):
    with pytest.raises(Failure, match="give bond0 an address"):
        addressing.wire(surveys(pair, addressed=False), BOND)


def test_a_port_outside_the_bond_is_used(pair):
    plan = addressing.wire(surveys(pair, bonded=PORTS[1:]), UNSTATED)
    assert ([list(each) for each in plan.ours.values()], plan.warnings) == ([[PORTS[0]]] * 2, [])
