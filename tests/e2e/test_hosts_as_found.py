"""Sparks that were set up by hand, and Pulumi on the head itself. The tests run in order."""

import pytest

from lab import spec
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
    """As the guide leaves them. Only the worker has the image, and weights that belong to root."""
    head, worker = lab.boot(
        spec.spark("spark-a", sudo_password="one", docker_group=True),
        spec.spark("spark-b", sudo_password="two"),
    )
    head.ssh(NETPLAN, "12", "14")
    worker.ssh(NETPLAN, "13", "15")
    download = f"-v {CACHE}:/root/.cache/huggingface {IMAGE} hf download {QWEN}"
    worker.ssh(
        f"runuser -u nvidia mkdir /home/nvidia/.cache; docker run --rm --net host {download}"
    )
    return head, worker


@pytest.fixture(scope="module")
def before(pair):
    return [snapshot(host) for host in pair]


@pytest.fixture(scope="module")
def stack(lab, before):
    stack = lab.stack("spark")
    stack.secret("sudoPassword", "one")
    stack.secret("sudoPassword-spark-b", "two")
    return stack


def test_what_is_in_the_way_is_refused_with_the_command_that_frees_it(stack, pair):
    head, worker = pair
    worker.ssh(f"docker run -d --rm --name trtllm-multinode {IMAGE} sleep inf")
    head.ssh("systemd-run -q -u squatter python3 -m http.server 8355")
    head.ssh("printf '[Service]\\nExecStart=true\\n' >/etc/systemd/system/trtllm-openai.service")
    head.ssh("systemctl daemon-reload")
    said = "\n".join(stack.up("--continue-on-error", check=False).errors)
    assert "docker rm -f trtllm-multinode" in said
    assert "systemctl disable --now trtllm-openai" in said
    assert "8355" in said
    stack.destroy()
    assert worker.ssh("docker rm -f trtllm-multinode").stdout
    head.ssh("systemctl stop squatter; rm /etc/systemd/system/trtllm-openai.service")
    head.ssh("systemctl daemon-reload")


def test_a_fabric_that_clashes_with_their_netplan_is_refused(stack):
    ports = [{"enp1s0f1np1": f"192.168.100.{number}/24"} for number in (1, 2)]
    names = ("spark-a", "spark-b")
    stack.configure(hosts=[{"name": n, "fabric": p} for n, p in zip(names, ports, strict=True)])
    up = stack.up(check=False)
    assert "/etc/netplan/40-cx7.yaml" in "".join(up.errors)
    assert "Traceback" not in up.output
    stack.configure(hosts=[{"name": name} for name in names])


def test_from_the_head_their_ports_image_and_weights_are_used_as_they_are(lab, stack, pair):
    head = pair[0]
    asked, downloaded = len(lab.internet.hub_requests()), lab.internet.uplink_bytes()
    stack.configure(purgeOnDestroy=True)
    lab.user.alias(head, HostName="localhost")
    up = lab.run("pulumi", "up", "--yes", "--stack", "spark", on=head)
    assert "share the subnet 192.168.200.0/24" in up.output
    assert chat(head)
    assert [host.ssh("ls /etc/netplan").stdout for host in pair] == ["40-cx7.yaml\n"] * 2
    assert lab.internet.uplink_bytes() - downloaded < 1e6
    assert not [r for r in lab.internet.hub_requests()[asked:] if f"{QWEN}/resolve" in r["path"]]
    assert [host.ssh(f"find {CACHE} -user root").stdout for host in pair] == ["", ""]


def test_a_purge_takes_only_what_the_stack_brought(lab, stack, pair, before):
    head, worker = pair
    lab.user.alias(head)
    stack.destroy()
    assert [snapshot(host) for host in pair] == before
    assert head.ssh(f"docker images -q; ls {CACHE}/hub", check=False).stdout == ""
    assert worker.ssh("docker images -q").stdout
    assert worker.ssh(f"ls -d {CACHE}/hub/models*").stdout.count("models--") == 1
    assert worker.ssh(f"cat {CACHE}/hub/*FP4/snapshots/*/*.safetensors | wc -c").stdout != "0\n"
