"""The lab itself: the guides' steps, done by hand, give a working server on its hosts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.snapshot import snapshot
from lab.spec import h100, spark
from lab.system import wait_until

SPARK_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12"
H100_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"
QWEN, TINYLLAMA = "nvidia/Qwen3-235B-A22B-FP4", "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
CACHE = "-v /home/$LOGIN/.cache/huggingface:/root/.cache/huggingface"
CUDA = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"

NETPLAN = """
umask 077; mkdir -p /etc/netplan
echo "network: {version: 2, ethernets: {enp1s0f1np1: {addresses: [$1/24]}}}" >/etc/netplan/40.yaml
netplan apply
"""
RSH_AGENT = """#!/bin/sh
host=$1; shift
exec ssh -i /mpi/key -o StrictHostKeyChecking=no "nvidia@$host" "$*"
"""
FORCED = 'restrict,command="sudo docker exec -i mn bash -c \\"$SSH_ORIGINAL_COMMAND\\""'
MPIRUN = (
    "mpirun --allow-run-as-root -H 192.168.200.12,192.168.200.13 --mca plm_rsh_agent /mpi/rsh "
    "--mca btl_tcp_if_include enp1s0f1np1 --mca oob_tcp_if_include enp1s0f1np1 --bind-to none"
)


@pytest.fixture(scope="module")
def hosts(lab):
    """The three hosts, each with its image and weights."""
    hosts = lab.boot(spark("spark-a"), spark("spark-b"), h100(sudo_password="pass word"))
    wanted = [(SPARK_IMAGE, QWEN), (SPARK_IMAGE, QWEN), (H100_IMAGE, TINYLLAMA)]
    script = f'docker pull "$1" && docker run --rm --network host {CACHE} "$1" hf download "$2"'
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host, what: host.ssh(script, *what), hosts, wanted))
    return hosts


def chat(host, port, model):
    url = f"http://127.0.0.1:{port}/v1"
    wait_until(lambda: host.ssh(f"curl -sf {url}/models", check=False).ok, "the server", 30)
    body = {"model": model, "messages": [{"role": "user", "content": "Paris is great because"}]}
    post = f'curl -sf {url}/chat/completions -H "Content-Type: application/json" -d "$1"'
    return json.loads(host.ssh(post, json.dumps(body)).stdout)["choices"][0]["message"]["content"]


def test_hosts_are_distinct_machines_with_ordinary_logins(lab, hosts):
    assert len({host.host_key for host in hosts}) == 3
    assert len({host.ssh("cat /etc/machine-id").stdout for host in hosts}) == 3
    assert lab.run("ssh", "spark-a", "id -Gn; sudo -n whoami").stdout == "nvidia sudo\nroot\n"
    assert "password is required" in lab.run("ssh", "h100", "sudo -n true", check=False).stderr
    assert lab.run("ssh", "h100", "sudo -S whoami", stdin="pass word\n").stdout == "root\n"


def test_only_hosts_reach_the_internet_and_only_through_the_uplink(lab, hosts):
    assert lab.internet.uplink_bytes() > 3 * 100e6
    assert "via" not in lab.run("ip", "route").stdout
    fetch = f"curl -sf https://huggingface.co/api/models/{TINYLLAMA}"
    lab.internet.cut()
    assert not hosts[0].ssh(fetch, check=False).ok
    lab.internet.restore()
    wait_until(lambda: hosts[0].ssh(fetch, check=False).ok, "the uplink", 5)


def test_two_sparks_serve_under_mpirun(lab, hosts):
    head, worker, _ = hosts
    head.ssh("mkdir /opt/mpi; ssh-keygen -q -t ed25519 -N '' -f /opt/mpi/key")
    worker.authorize(f"{FORCED} {head.path('/opt/mpi/key.pub').read_text()}")
    for host, address in ((head, "192.168.200.12"), (worker, "192.168.200.13")):
        host.ssh(NETPLAN, address)
        host.ssh("install -D /dev/stdin /opt/mpi/rsh", stdin=RSH_AGENT)
        host.ssh(
            "docker run -d --init --name mn --gpus '\"device=all\"' --network host "
            "--ulimit memlock=-1 --device /dev/infiniband -e HF_HUB_OFFLINE=1 -v /opt/mpi:/mpi "
            f"{CACHE} {SPARK_IMAGE} sleep inf"
        )
    names = head.ssh(f"docker exec mn {MPIRUN} hostname").stdout.split()
    assert sorted(names) == ["spark-a", "spark-b"]

    serve = f"trtllm-llmapi-launch trtllm-serve {QWEN} --tp_size 2 --port 8355"
    head.ssh(f"systemd-run -u serve docker exec mn {MPIRUN} {serve}")
    assert chat(head, 8355, QWEN)
    assert len(head.starts()) == 1
    worker.fault("kill-rank")
    wait_until(lambda: not head.ssh("systemctl is-active serve", check=False).ok, "the end", 15)


def test_a_reboot_keeps_the_disk_and_nothing_else(hosts):
    worker = hosts[1]
    worker.ssh(NETPLAN + "ip address add 192.168.201.15/24 dev enP2p1s0f1np1", "192.168.200.13")
    boot_id = worker.ssh("cat /proc/sys/kernel/random/boot_id").stdout
    worker.reboot()
    assert worker.ssh("cat /proc/sys/kernel/random/boot_id").stdout != boot_id
    wait_until(lambda: "192.168.200.13" in worker.ssh("ip address").stdout, "netplan", 10)
    assert "192.168.201.15" not in worker.ssh("ip address").stdout


def test_an_h100_serves_and_a_snapshot_shows_what_is_left(hosts):
    host = hosts[2]
    before = snapshot(host)
    host.ssh(
        f"docker run -d --name one --gpus all -p 127.0.0.1:8000:8000 -e HF_HUB_OFFLINE=1 {CACHE} "
        f"{H100_IMAGE} trtllm-serve {TINYLLAMA} --host 0.0.0.0"
    )
    assert chat(host, 8000, TINYLLAMA)
    assert snapshot(host) - before == {f"container one {H100_IMAGE}"}
    host.ssh("docker rm -f one")
    assert snapshot(host) == before


def test_only_a_container_that_asks_for_gpus_gets_the_driver(hosts):
    host, run = hosts[2], f'docker run --rm --entrypoint python3 $1 {H100_IMAGE} -c "$2"'
    assert host.ssh(run, "--gpus all", CUDA).stdout == "0\n"
    assert "libcuda.so.1: cannot open" in host.ssh(run, "", CUDA, check=False).stderr
    host.fault("cuda-uninitialised")
    assert host.ssh(run, "--gpus all", CUDA).stdout == "802\n"
    host.clear()
