"""What MpiGroup refuses, in a program and in a stack file, and groups side by side."""

import dataclasses
import json

import pulumi
import pytest

from lab.system import CHECKOUT
from trtllm_deploy import GpuHost, MpiGroup, TrtllmContainer
from trtllm_deploy.node import protocol
from trtllm_deploy.plan.addressing import Wiring
from trtllm_deploy.ssh.relay_address import Address

OLD_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12"
RING_FABRIC = {
    "a": {"p0": "10.0.0.1/24", "p1": "10.0.2.2/24"},
    "b": {"p0": "10.0.1.1/24", "p1": "10.0.0.2/24"},
    "c": {"p0": "10.0.2.1/24", "p1": "10.0.1.2/24"},
}
SECRETS = {"apiKey": "k" * 20}
later = pulumi.Output.from_input


def group(names="ab", **arguments):
    return MpiGroup("g", hosts=[GpuHost(name, ssh=name) for name in names], **arguments)


def pair(a, b):
    return {"a": {"p0": a}, "b": {"p0": b}}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"fabric": pair("10.0.0.1", "10.0.0.2/24")}, "add the prefix"),
        ({"fabric": pair("10.0.0.1/24", "10.0.0.1/24")}, "given 2 times"),
        ({"fabric": pair("10.0.0.1/24", "10.0.1.2/24")}, "shares no subnet"),
        ({"fabric": {"a": {"p0": "10.0.0.1/24"}}}, "no fabric on b"),
        ({"fabric": {"a": {"p0; reboot": "10.0.0.1/24"}}}, "name an interface"),
        ({"fabric": ["10.0.0.1/24"]}, "must map each host"),
        ({"names": "aA"}, "the name a is given 2 times"),
        ({"ring": True}, "a ring has 3 hosts, not 2"),
        ({"names": "abc", "fabric": RING_FABRIC | {"c": {"p0": "10.0.2.1/24"}}}, "from b to c"),
        *(({"host_numbers": each}, "different number") for each in ([1, 1], [0, 64], [0, 1, 1])),
    ],
)
def test_mistakes_are_refused(preview, arguments, words):
    with pytest.raises(pulumi.RunError, match=words):
        preview(lambda: group(**arguments))


def test_an_address_may_come_from_another_resource_and_is_checked_then(preview):
    resources = preview(lambda: group(fabric=pair(later(" 10.0.0.1/24"), "10.0.0.2/24")))
    assert json.loads(resources["g-wiring"].inputs["wanted"]) == pair("10.0.0.1/24", "10.0.0.2/24")
    with pytest.raises(pulumi.RunError, match="add the prefix"):
        preview(lambda: group(fabric=later(pair("10.0.0.1", "10.0.0.2/24"))))


@pytest.mark.parametrize("arguments", [{"ring": True}, {"fabric": RING_FABRIC}])
def test_the_first_preview_refuses_an_old_image_on_a_ring(preview, arguments):
    with pytest.raises(pulumi.RunError, match=r"use 1\.3\.0rc27 or later"):
        preview(lambda: TrtllmContainer("t", on=group("abc", **arguments), image=OLD_IMAGE))


def test_a_ring_that_up_finds_refuses_an_old_image_before_the_pull(preview):
    lan = {"lan0": "10.9.0.1/24"}
    members = [protocol.Peer(name, "ada", 22, "", RING_FABRIC[name], lan=lan) for name in "abc"]
    layout = protocol.encode(Wiring(members, RING_FABRIC, []))
    state = json.loads((CHECKOUT / "tests/compat/released/0.1.0/spark.json").read_text())
    resources = state["deployment"]["resources"]
    login = next(each["outputs"]["login"] for each in resources if "identity" in each["urn"])
    relay, created = dataclasses.asdict(Address(20000, "agent", "", "", "")), []

    def outputs(resource):
        created.append(resource.name)
        result = {"mpi": "", "host": ""} if "keygen" in resource.name else {"lacking": True}
        stored = {"layout": layout, "login": login, "address": relay, "serial": "0"}
        return stored | {"stdout": json.dumps(result)}

    with pytest.raises(pulumi.RunError, match="cannot route over a ring"):
        preview(lambda: TrtllmContainer("t", on=group("abc"), image=OLD_IMAGE), outputs)
    assert "g-wiring" in created
    assert "t-pull" not in created


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"image": OLD_IMAGE}, "cannot route over a ring"),
        ({"serve": {}}, "3 does not divide the 64 attention heads"),
        ({"speculative": {"model": "org/draft"}}, "Eagle3 cannot run with it"),
        ({"hosts": list("abcdef")}, "a ring has 3 hosts, not 6"),
    ],
)
def test_a_stack_file_for_a_ring_that_cannot_serve_is_refused(preview_stack, changes, words):
    with pytest.raises(pulumi.RunError, match=words):
        preview_stack("examples/Pulumi.ring.yaml", **changes)


def test_two_pairs_may_each_have_a_subnet_of_their_own_beside_a_host_with_none(preview_stack):
    addresses = {"a": "10.0.0.1/24", "b": "10.0.0.2/24", "c": "10.0.1.1/24", "d": "10.0.1.2/24"}
    hosts = [*({"name": n, "fabric": {"p0": each}} for n, each in addresses.items()), "e"]
    models = [
        {"name": "big", "model": "org/big", "hosts": list("abcd"), "replicas": 2},
        {"name": "small", "model": "org/small", "hosts": ["e"]},
    ]
    resources = preview_stack("examples/Pulumi.team.yaml", SECRETS, hosts=hosts, models=models)
    inputs = [resources[f"group@{head}-wiring"].inputs for head in "ac"]
    assert [json.loads(each["numbers"]) for each in inputs] == [{"a": 0, "b": 1}, {"c": 2, "d": 3}]
    assert [list(json.loads(each["wanted"])) for each in inputs] == [["a", "b"], ["c", "d"]]
