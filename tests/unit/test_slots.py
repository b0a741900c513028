"""Several models on one in-memory host: slots, draining, and making room."""

import pytest

from lab.memory import requests
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

GIB = 2**30
PORTS = {"chat": 10001, "small": 10002, "new": 10003}


def settings(slot, *, share=30 * GIB, **more):
    container = {"slot": slot, "gpus": [0], "memory_share": share}
    return {"name": slot, "port": PORTS[slot], "container": container, **more}


def deploy(host, slot, **more):
    return host.deploy(**settings(slot, **more))


def assign(host, *slots):
    host.verb("assign", protocol.Assign(list(slots)))


def starts(host):
    return [each.name.removeprefix("trtllm-model-") for each in host.docker.starts]


def takes_requests(host, slot):
    own = host.module("protocol").Slot(slot)
    return host.module("serving.releases").takes_requests(own)


@pytest.fixture
def head(host):
    host.install()
    assign(host, "chat", "small")
    deploy(host, "chat")
    deploy(host, "small")
    return host


def test_changing_one_model_leaves_the_other_running(head):
    deploy(head, "small", env={"CHANGED": "1"})
    with pytest.raises(Failure, match="previous release was restored"):
        deploy(head, "small", env={"ENGINE": "crashes"})
    assert starts(head).count("chat") == 1
    assert head.serving(PORTS["small"]).env["CHANGED"] == "1"
    assert head.systemd.reloads == 1  # a reload can take the GPUs from running containers


def test_every_slot_comes_back_after_a_reboot(head):
    head.reboot()
    head.sleep(10)
    slots = head.verb("status")["slots"]
    assert {name: each["supervisor"]["phase"] for name, each in slots.items()} == {
        "chat": "serving",
        "small": "serving",
    }


def test_a_change_waits_for_open_requests_and_takes_no_new_ones(head):
    head.open_requests.append(PORTS["chat"])
    container, activate = requests.model(head, **settings("chat", env={"CHANGED": "1"}))
    head.verb("stage", container)
    change = head.start("activate", activate, job="activate-chat", container=container.id)
    head.sleep(30)
    assert "CHANGED" not in head.serving(PORTS["chat"]).env
    assert (takes_requests(head, "chat"), takes_requests(head, "small")) == (False, True)
    head.open_requests.clear()
    change.result()
    assert head.serving(PORTS["chat"]).env["CHANGED"] == "1"
    assert takes_requests(head, "chat")


def test_a_request_that_never_ends_does_not_hold_up_a_change_for_ever(head):
    head.open_requests.append(PORTS["chat"])
    deploy(head, "chat", env={"CHANGED": "1"})
    assert head.serving(PORTS["chat"]).env["CHANGED"] == "1"


def test_a_removed_model_makes_room_for_its_successor(head):
    assign(head, "chat", "new")
    deploy(head, "new")
    head.reboot()  # before Pulumi has deleted the removed one
    head.sleep(30)
    assert [name for name, port in PORTS.items() if head.serving(port)] == ["chat", "new"]


def test_a_removed_model_returns_if_its_successor_fails(head):
    assign(head, "chat", "new")
    with pytest.raises(Failure, match="This replica of new is not serving"):
        deploy(head, "new", env={"ENGINE": "crashes"})
    head.sleep(10)
    assert head.serving(PORTS["small"])


def test_a_stack_moves_from_model_to_models_and_back(host):
    host.install()
    host.deploy()
    assign(host, "chat")
    deploy(host, "chat")
    assert list(host.docker.containers) == ["trtllm-model-chat"]
    host.deploy()
    assert list(host.docker.containers) == ["trtllm-openai"]


def test_a_model_waits_for_its_share_and_says_so(head):
    assign(head, "chat", "small", "new")
    with pytest.raises(Failure, match=r"gpuMemory is 90\.0 GiB, and only 79\.6 GiB are free"):
        deploy(head, "new", share=90 * GIB)
    assert starts(head) == ["chat", "small"]


def test_only_what_serves_is_kept(head):
    for number in range(3):
        deploy(head, "chat", share=GIB + number, env={"CHANGE": str(number)})
    assert len(list(head.path(protocol.Slot("chat").releases).iterdir())) == 1
    assert len(list(head.path(paths.CONTAINERS).iterdir())) == 2


def test_a_full_disk_does_not_stop_the_supervisor(head):
    head.disk_full = True
    head.docker.kill("trtllm-model-chat")
    head.sleep(30)
    assert head.serving(PORTS["chat"])
    assert head.verb("status")["slots"]["chat"]["supervisor"]["restarts"] == 1


@pytest.fixture
def replicas(world):
    """Two hosts, each with a replica of `chat`."""
    hosts = world.host("spark-a"), world.host("spark-b")
    for each in hosts:
        each.install()
        assign(each, "chat")
        deploy(each, "chat")
    return hosts


def test_two_replicas_become_one_that_spans_their_hosts(replicas):
    head, peer = replicas
    deploy(head, "chat", peers=[peer])
    peer.verb("cleanup", protocol.Cleanup("trtllm/test", "model@chat", "model"))  # Pulumi's delete
    head.sleep(30)
    assert head.serving(PORTS["chat"])
    assert peer.docker.containers["trtllm-model-chat"].command == ["sleep", "infinity"]
    assert peer.verb("status")["slots"]["chat"]["unit"] is None


def test_a_replica_returns_if_the_group_that_took_its_host_fails(replicas):
    head, peer = replicas
    with pytest.raises(Failure, match="The server exited"):
        deploy(head, "chat", peers=[peer], env={"ENGINE": "crashes"})
    peer.sleep(10)
    assert peer.serving(PORTS["chat"])


def test_a_model_that_takes_a_whole_gpu_waits_for_one_that_is_stopping(host):
    host.install()
    assign(host, "chat", "new")
    deploy(host, "chat", share=0)
    host.open_requests.append(PORTS["chat"])
    changes = []
    for slot, running in (("chat", False), ("new", True)):  # Pulumi runs both at once
        container, activate = requests.model(host, **settings(slot, share=0, running=running))
        host.verb("stage", container)
        changes.append(host.start("activate", activate, job=slot, container=container.id))
    host.sleep(30)
    assert starts(host) == ["chat"]
    host.open_requests.clear()
    for each in changes:
        each.result()
    assert list(host.docker.containers) == ["trtllm-model-new"]


def test_two_models_swap_their_gpus(host):
    host.install()
    assign(host, "chat", "small")
    for order in (("chat", "small"), ("small", "chat")):
        changes = []
        for gpu, slot in enumerate(order):
            own = settings(slot) | {"container": {"slot": slot, "gpus": [gpu]}}
            container, activate = requests.model(host, **own)
            host.verb("stage", container)
            changes.append(host.start("activate", activate, job=slot, container=container.id))
        for each in changes:
            each.result()
    assert sorted(starts(host)) == ["chat", "chat", "small", "small"]


def test_after_a_failed_move_to_model_is_reverted_a_change_stops_no_neighbour(head):
    with pytest.raises(Failure, match="Nothing is serving"):
        head.deploy(env={"ENGINE": "crashes"})
    head.sleep(10)
    deploy(head, "chat", env={"CHANGED": "1"})  # `assign` has not changed, so it does not run
    assert head.serving(PORTS["small"])


def test_a_program_may_put_a_named_model_beside_one_with_no_name(host):
    host.install()
    host.deploy()
    host.deploy(**settings("chat") | {"container": {"slot": "chat", "gpus": [1]}})
    assert host.serving() and host.serving(PORTS["chat"])
