"""Several models on one in-memory host: slots, draining, and making room."""

import pytest

from lab.memory.slots import GIB, PORTS, assign, begin, deploy, place, starts, takes_requests
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure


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
    change = begin(head, "chat", env={"CHANGED": "1"})
    head.sleep(30)
    assert "CHANGED" not in head.serving(PORTS["chat"]).env
    assert (takes_requests(head, "chat"), takes_requests(head, "small")) == (False, True)
    head.open_requests.clear()
    change.result()
    assert head.serving(PORTS["chat"]).env["CHANGED"] == "1"
    assert takes_requests(head, "chat")


@pytest.mark.parametrize("clients", [0, 1])
def test_a_hung_engine_is_drained_of_its_clients_and_not_of_the_probe(host, clients):
    host.install()
    deploy(host, "chat", limits={"stall_seconds": 120})
    host.serving(PORTS["chat"]).env["ENGINE"] = "hangs"
    host.open_requests += [PORTS["chat"]] * (1 + clients)
    change = begin(host, "chat", env={"CHANGED": "1"}, limits={"stall_seconds": 120})
    host.sleep(25)
    assert len(starts(host)) == 2 - clients
    host.open_requests.clear()
    change.result()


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
    assign(host, place("", 0))
    host.deploy()
    assert list(host.docker.containers) == ["trtllm-openai"]


def test_a_model_waits_for_its_share_and_says_so(head):
    head.programs["nvidia-smi"] = lambda p: p.say("NVIDIA H100, 81559, 78000, GPU-0, 9.0") and 0
    assign(head, "chat", "small", place("new", 9 * GIB))
    with pytest.raises(Failure, match=r"gpuMemory is 9\.0 GiB, and only 3\.5 GiB are free"):
        deploy(head, "new", share=9 * GIB)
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
    assign(peer, place("chat", port=0))
    deploy(head, "chat", peers=[peer])
    peer.verb("cleanup", protocol.Cleanup("trtllm/test", "model@chat", "model"))  # Pulumi's delete
    head.sleep(30)
    assert head.serving(PORTS["chat"])
    assert peer.docker.containers["trtllm-model-chat"].command == ["sleep", "infinity"]
    assert peer.verb("status")["slots"]["chat"]["unit"] is None


def test_a_replica_returns_if_the_group_that_took_its_host_fails(replicas):
    head, peer = replicas
    assign(peer, place("chat", port=0))
    with pytest.raises(Failure, match="The server exited"):
        deploy(head, "chat", peers=[peer], env={"ENGINE": "crashes"})
    peer.sleep(10)
    assert peer.serving(PORTS["chat"])


def test_a_model_that_takes_a_whole_gpu_waits_for_one_that_is_stopping(host):
    host.install()
    deploy(host, "chat", share=0)
    assert assign(host, place("chat", 0, load="never"), place("new", 0)) == {"new": ["chat"]}
    host.open_requests.append(PORTS["chat"])
    changes = [begin(host, "chat", share=0, running=False), begin(host, "new", share=0)]
    host.sleep(30)
    assert starts(host) == ["chat"]
    host.open_requests.clear()
    for each in changes:
        each.result()
    assert list(host.docker.containers) == ["trtllm-model-new"]


def test_a_model_serves_while_it_waits_out_a_neighbours_whole_drain(head):
    assert assign(head, place("chat", 60 * GIB), place("small", 10 * GIB)) == {"chat": ["small"]}
    head.open_requests.append(PORTS["small"])
    changes = [begin(head, "chat", share=60 * GIB), begin(head, "small", share=10 * GIB)]
    head.sleep(290)
    assert takes_requests(head, "chat") and starts(head) == ["chat", "small"]
    for each in changes:
        each.result()
    assert starts(head)[2:] == ["small", "chat"]


def test_a_model_whose_neighbour_never_moves_is_left_serving(head):
    assign(head, place("chat", 60 * GIB), place("small", 10 * GIB))
    with pytest.raises(Failure, match=r"(?s)needs the room of small.*is serving"):
        begin(head, "chat", share=60 * GIB).result()
    assert takes_requests(head, "chat") and starts(head) == ["chat", "small"]


@pytest.mark.parametrize("what", ["gpus", "ports"])
def test_two_models_swap(host, what):
    host.install()
    for order in (("chat", "small"), ("small", "chat")):
        own = {
            slot: {"gpu": n, "share": 0} if what == "gpus" else {"port": 9000 + n}
            for n, slot in enumerate(order)
        }
        assign(host, *(place(slot, **own[slot]) for slot in order))
        for each in [begin(host, slot, **own[slot]) for slot in order]:
            each.result()
    assert sorted(starts(host)) == ["chat", "chat", "small", "small"]


def test_a_removed_model_serves_on_while_there_is_room(head):
    assign(head, "chat", place("new", 10 * GIB))
    deploy(head, "new", share=10 * GIB)
    assert takes_requests(head, "small")


def test_room_is_kept_for_all_the_models_that_start_side_by_side(head):
    assign(head, place("new", 10 * GIB), place("chat.2", 10 * GIB), "chat")
    deploy(head, "new", share=10 * GIB)  # it would fit beside `small` if it were the only one
    assert not head.serving(PORTS["small"])


def test_a_program_may_put_a_named_model_beside_one_with_no_name(host):
    host.install()
    deploy(host, "", share=0)
    deploy(host, "chat", share=0, gpu=1)
    assert host.serving() and host.serving(PORTS["chat"])


def test_the_first_pass_starts_a_replica_that_is_down_and_leaves_one_that_serves(replicas):
    serving, down = replicas
    down.run("systemctl", "stop", "trtllm-model@chat", user="root")
    for each in replicas:
        begin(each, "chat", "start", env={"CHANGED": "1"}).result()
    assert [dict(each.serving(PORTS["chat"]).env) for each in replicas] == [{}, {"CHANGED": "1"}]
    assert starts(serving) == ["chat"]


def test_the_first_pass_leaves_a_replica_that_needs_anothers_room_for_its_turn(host):
    host.install()
    deploy(host, "chat", share=60 * GIB)
    assign(host, place("chat", replicas=2), place("chat.2", name="chat", replicas=2))
    for verb in ("start", "activate"):
        for slot in ("chat", "chat.2"):
            begin(host, slot, verb).result()
    assert starts(host) == ["chat", "chat", "chat.2"]


def test_a_model_with_no_name_drains_too(host):
    host.install()
    deploy(host, "")
    host.open_requests.append(8000)
    change = begin(host, "", env={"CHANGED": "1"})
    host.sleep(200)
    assert not host.serving().env
    host.open_requests.clear()
    change.result()
    assert host.serving().env == {"CHANGED": "1"}


def test_a_change_that_is_stopped_leaves_no_mark(head):
    head.docker.load_seconds = 5
    change = begin(head, "chat", env={"CHANGED": "1"})
    head.sleep(3)
    assert head.read(protocol.Slot("chat").trial)
    head.run("systemctl", "stop", "trtllm-deploy-activate-chat.service", user="root")
    with pytest.raises(Failure, match="interrupted"):
        change.result()
    head.sleep(10)
    assert not head.read(protocol.Slot("chat").trial) and takes_requests(head, "chat")


def test_a_change_that_is_killed_while_it_drains_does_not_hide_the_model_for_ever(head):
    head.open_requests.append(PORTS["chat"])
    change = begin(head, "chat", env={"CHANGED": "1"})
    head.sleep(5)
    change.kill()
    head.systemd.units["trtllm-deploy-activate-chat"].main.kill()
    assert not takes_requests(head, "chat")
    head.sleep(340)
    assert takes_requests(head, "chat")


def test_an_engine_gets_a_network_of_its_own_again_after_a_prune(head):
    head.docker.networks.remove(protocol.NETWORK)
    head.reboot()
    head.sleep(10)
    assert head.serving(PORTS["chat"]).options["--network"] == [protocol.NETWORK]
