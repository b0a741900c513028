"""Sparks that were set up by hand, and Pulumi on the head itself."""

import pytest

from lab import deployed, spec
from lab.observe import CACHE, QWEN, chat
from lab.snapshot import snapshot

IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc12"
NETPLAN = """
umask 077; mkdir -p /etc/netplan
cat >/etc/netplan/40-cx7.yaml <<END
network:
  version: 2
  ethernets:
    enp1s0f1np1: {addresses: [192.168.200.$1/24]}
    enP2p1s0f1np1: {addresses: [192.168.200.$2/24]}
END
netplan apply
"""


@pytest.fixture(scope="module")
def pair(lab):
    """As the guide leaves them: with a fabric, and the image on the worker."""
    pair = deployed.begin(
        lab,
        "spark",
        spec.spark("spark-a", sudo_password="one", docker_group=True),
        spec.spark("spark-b", sudo_password="two"),
    )
    head, worker = pair.hosts
    head.ssh(NETPLAN, "12", "14")
    worker.ssh(f"set -e; docker pull {IMAGE}{NETPLAN}", "13", "15")
    pair.stack.secret("sudoPassword", "one")
    pair.stack.secret("sudoPassword-spark-b", "two")
    return pair


def test_what_is_in_the_way_is_refused_with_the_command_that_frees_it(pair):
    stack, (head, worker) = pair.stack, pair.hosts
    worker.ssh(f"docker run -d --rm --name trtllm-multinode {IMAGE} sleep inf")
    head.ssh("systemd-run -q -u squatter python3 -m http.server 8355")
    head.ssh("printf '[Service]\\nExecStart=true\\n' >/etc/systemd/system/trtllm-openai.service")
    head.ssh("systemctl daemon-reload")
    said = stack.failed_up("--continue-on-error")
    assert "docker rm -f trtllm-multinode" in said
    assert "systemctl disable --now trtllm-openai" in said
    assert "8355" in said
    stack.destroy()
    assert worker.ssh("docker rm -f trtllm-multinode").stdout
    assert head.path("/etc/systemd/system/trtllm-openai.service").exists()
    head.ssh("systemctl stop squatter; rm /etc/systemd/system/trtllm-openai.service")
    head.ssh("systemctl daemon-reload")


def test_from_the_head_their_fabric_image_and_weights_are_used_and_outlast_a_purge(lab, pair):
    stack, (head, worker) = pair.stack, pair.hosts
    download = f"-v {CACHE}:/root/.cache/huggingface {IMAGE} hf download {QWEN}"
    worker.ssh(
        f"runuser -u nvidia mkdir /home/nvidia/.cache; docker run --rm --net host {download}"
    )
    before = [snapshot(host) for host in pair.hosts]
    netplan = [host.ssh("ls /etc/netplan").stdout for host in pair.hosts]
    asked, downloaded = len(lab.internet.hub_requests()), lab.internet.uplink_bytes()

    shipped = stack.settings()["hosts"]
    ports = [{"fabric": {"enp1s0f1np1": f"192.168.100.{number}/24"}} for number in (1, 2)]
    stack.configure(hosts=[host | port for host, port in zip(shipped, ports, strict=True)])
    assert "/etc/netplan/40-cx7.yaml" in stack.failed_up()

    stack.configure(hosts=shipped, purgeOnDestroy=True)
    lab.user.alias(head, HostName="localhost")
    up = lab.run("pulumi", "up", "--yes", "--stack", "spark", on=head)
    assert "share the subnet 192.168.200.0/24" in up.output
    assert chat(head)
    assert [host.ssh("ls /etc/netplan").stdout for host in pair.hosts] == netplan
    assert lab.internet.uplink_bytes() - downloaded < 1e6
    weights = [r["path"] for r in lab.internet.hub_requests()[asked:] if QWEN in r["path"]]
    assert not [path for path in weights if path.endswith(".safetensors")]
    assert [host.ssh(f"find {CACHE} -user root").stdout for host in pair.hosts] == ["", ""]

    lab.user.alias(head)
    stack.destroy()
    assert [snapshot(host) for host in pair.hosts] == before
    assert head.ssh(f"docker images -q; ls {CACHE}/hub", check=False).stdout == ""
    assert worker.ssh("docker images -q").stdout
    assert worker.ssh(f"ls -d {CACHE}/hub/models*").stdout.count("models--") == 1
    assert worker.ssh(f"cat {CACHE}/hub/*FP4/snapshots/*/*.safetensors | wc -c").stdout != "0\n"
