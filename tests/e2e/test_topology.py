"""Any change of hosts ends with the new deployment running and the old one gone."""

import pytest

from lab import deployed, spec
from lab.observe import DRAFT, QWEN, chat, containers, models, ranks
from lab.snapshot import snapshot

HEAD, WORKER = "trtllm-multinode trtllm-multinode.service", "trtllm-multinode"
SMALL = "nvidia/Qwen3-8B-FP8"


@pytest.fixture(scope="module")
def four(lab):
    odd_one = spec.spark("spark-b", cabled_port=0, login="second")
    return deployed.serve(lab, "spark4", odd_one, *(spec.spark(f"spark-{n}") for n in "acd"))


def deploy(stack, *names, **aliases):
    hosts = [{"name": name, "ssh": aliases.get(name, name)} for name in names]
    stack.configure(hosts=hosts)
    return stack.up()


def running(lab):
    """What each host runs, if anything."""
    units = "systemctl list-unit-files --no-legend 'trtllm-[mo]*' | cut -d' ' -f1"
    found = {host.name: containers(host) + host.ssh(units).stdout.split() for host in lab.hosts}
    return {name: " ".join(each) for name, each in found.items() if each}


def test_four_sparks_serve_from_one_download_and_shrink_to_two_with_a_new_head(lab, four):
    a, b, c, d = four.hosts
    assert a.starts()[-1]["ranks"] == 4
    assert all(ranks(host) for host in four.hosts)
    assert chat(a)
    assert 0.9 < four.first_up.copies_of_the_image(a) < 1.1

    four.stack.configure(serve={"port": 8355})
    deploy(four.stack, "spark-b", "spark-a")
    assert running(lab) == {"spark-b": HEAD, "spark-a": WORKER}
    assert four.left_behind(c) == four.left_behind(d) == set()
    assert not a.ssh("ls /etc/trtllm-deploy/*/key", check=False).ok
    assert chat(b)
    d.remove()


def test_a_new_name_and_address_restart_nothing(lab, four):
    worker, head = lab["spark-a"], lab["spark-b"]
    starts = head.starts()
    worker.move("10.77.0.50")
    lab.user.alias(worker)
    deploy(four.stack, "left", "spark-a", left="spark-b")
    assert running(lab) == {"spark-b": HEAD, "spark-a": WORKER}
    assert head.starts() == starts
    assert chat(head)


def test_a_reinstalled_machine_needs_its_key_accepted_and_a_new_one_clears_the_old(lab, four):
    old_head, fresh = lab["spark-b"], lab.replace("spark-a", trust=False)
    untouched = snapshot(fresh)
    assert f"ssh-keygen -R {fresh.address}" in four.stack.failed_up("--refresh")
    assert snapshot(fresh) == untouched
    lab.user.trust(fresh)

    deploy(four.stack, "left", "spark-a", left="spark-c")
    assert running(lab) == {"spark-c": HEAD, "spark-a": WORKER}
    assert four.left_behind(old_head) == set()
    assert chat(lab["spark-c"])
    old_head.remove()


def test_two_nodes_become_one_and_then_two_while_the_old_model_serves(lab, four):
    stack, old_head, host = four.stack, lab["spark-c"], lab["spark-a"]
    stack.configure(model=SMALL, speculative=None, serve={"port": 8355})
    deploy(stack, "spark-a")
    assert running(lab) == {"spark-a": "trtllm-openai trtllm-openai.service"}
    assert models(host) == [SMALL]
    assert four.left_behind(old_head) == set()
    assert "192.168.20" not in host.ssh("ip address").stdout
    assert "trtllm-deploy" not in host.ssh("cat /home/nvidia/.ssh/authorized_keys").stdout

    for each in (old_head, host):
        each.fit_gpus(2)
    image = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13"
    stack.configure(hosts=[{"name": "spark-a"}, {"name": "spark-c"}], gpu=None, gpusPerHost=2)
    stack.configure(image=image, model=QWEN, speculative={"model": DRAFT})
    served_meanwhile, output = [], ""
    with stack.start_up() as up:
        for line in up.stdout:
            output += line
            if "trtllm-send-image created" in line and not served_meanwhile:
                served_meanwhile = models(host)
    assert up.returncode == 0, output
    assert served_meanwhile == [SMALL]
    assert running(lab) == {"spark-a": HEAD, "spark-c": WORKER}
    start = host.starts()[-1]
    assert (models(host), start["version"], start["ranks"]) == ([QWEN], "1.3.0rc13", 4)
