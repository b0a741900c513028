"""Any change of hosts ends with the new thing running and the old gone. The tests run in order."""

import pytest

from lab import spec
from lab.observe import DRAFT, QWEN, chat, containers, models, ranks
from lab.snapshot import snapshot

IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13"


@pytest.fixture(scope="module")
def before(lab):
    """The cable is in another port on each of the first two, and the logins differ."""
    lab.boot(
        spec.spark("spark-a", gpus=2),
        spec.spark("spark-b", cabled_port=0, login="second"),
        spec.spark("spark-c"),
        spec.spark("spark-d", gpus=2),
    )
    return {host.name: snapshot(host) for host in lab.hosts}


@pytest.fixture(scope="module")
def stack(lab, before):
    return lab.stack("spark4")


def deploy(stack, *names, **aliases):
    hosts = [{"name": name, "ssh": aliases.get(name, name)} for name in names]
    stack.configure(hosts=hosts, serve={"port": 8355})
    return stack.up()


def running(lab):
    """What each host runs, if anything."""
    units = "systemctl list-unit-files --no-legend 'trtllm-[mo]*' | cut -d' ' -f1"
    found = {host.name: containers(host) + host.ssh(units).stdout.split() for host in lab.hosts}
    return {name: " ".join(each) for name, each in found.items() if each}


HEAD, WORKER = "trtllm-multinode trtllm-multinode.service", "trtllm-multinode"


def test_four_sparks_serve_from_one_download(lab, stack):
    stack.up()
    assert lab["spark-a"].starts()[-1]["ranks"] == 4
    assert all(ranks(host) for host in lab.hosts)
    assert chat(lab["spark-a"])
    assert lab.internet.uplink_bytes() < 200e6  # one image is 156 MB


def test_removed_hosts_are_left_as_they_were(lab, stack, before):
    deploy(stack, "spark-a", "spark-b")
    assert running(lab) == {"spark-a": HEAD, "spark-b": WORKER}
    assert all(snapshot(lab[name]) == before[name] for name in ("spark-c", "spark-d"))
    assert chat(lab["spark-a"])


def test_reordering_moves_the_head(lab, stack):
    deploy(stack, "spark-b", "spark-a")
    assert running(lab) == {"spark-b": HEAD, "spark-a": WORKER}
    assert not lab["spark-a"].ssh("ls /etc/trtllm-deploy/*/key", check=False).ok
    assert chat(lab["spark-b"])


def test_renaming_and_a_new_address_restart_nothing(lab, stack):
    head, worker = lab["spark-b"], lab["spark-a"]
    starts = len(head.starts())
    worker.move("10.77.0.50")
    lab.user.alias(worker)
    deploy(stack, "left", "spark-a", left="spark-b")
    assert running(lab) == {"spark-b": HEAD, "spark-a": WORKER}
    assert len(head.starts()) == starts
    assert chat(head)


def test_swapping_in_another_machine_clears_the_old_one(lab, stack, before):
    deploy(stack, "left", "spark-a", left="spark-c")
    assert running(lab) == {"spark-c": HEAD, "spark-a": WORKER}
    assert snapshot(lab["spark-b"]) == before["spark-b"]
    assert chat(lab["spark-c"])


def test_two_nodes_become_one(lab, stack, before):
    stack.configure(model="nvidia/Qwen3-8B-FP8", speculative=None)
    deploy(stack, "spark-a")
    host = lab["spark-a"]
    assert running(lab) == {"spark-a": "trtllm-openai trtllm-openai.service"}
    assert models(host) == ["nvidia/Qwen3-8B-FP8"]
    assert snapshot(lab["spark-c"]) == before["spark-c"]
    assert "192.168.20" not in host.ssh("ip address").stdout
    assert "trtllm-deploy" not in host.ssh("cat /home/nvidia/.ssh/authorized_keys").stdout


def test_one_becomes_two_with_a_new_image_fetched_while_the_old_model_serves(lab, stack):
    head = lab["spark-a"]
    hosts = [{"name": "spark-a"}, {"name": "spark-d"}]
    stack.configure(hosts=hosts, image=IMAGE, model=QWEN, speculative={"model": DRAFT})
    stack.configure(gpu=None, gpusPerHost=2)
    served_meanwhile = []
    with stack.start_up() as up:
        for line in up.stdout:
            if "trtllm-send-image-spark-d created" in line and not served_meanwhile:
                served_meanwhile = models(head)
    assert up.returncode == 0
    assert served_meanwhile == ["nvidia/Qwen3-8B-FP8"]
    assert running(lab) == {"spark-a": HEAD, "spark-d": WORKER}
    assert (models(head), head.starts()[-1]["version"]) == ([QWEN], "1.3.0rc13")
    assert head.starts()[-1]["ranks"] == 4


def test_a_reinstalled_machine_stops_the_run_until_its_key_is_accepted(lab, stack):
    fresh = lab.replace("spark-d", trust=False)
    untouched = snapshot(fresh)
    up = stack.up("--refresh", check=False)
    assert f"ssh-keygen -R {fresh.address}" in up.errors[0]
    assert snapshot(fresh) == untouched
    lab.user.trust(fresh)
    stack.up()
    assert running(lab) == {"spark-a": HEAD, "spark-d": WORKER}
    assert chat(lab["spark-a"])
