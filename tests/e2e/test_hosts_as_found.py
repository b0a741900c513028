"""Sparks that were set up by hand, and Pulumi on the head itself."""

import re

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


def test_what_is_in_the_way_is_refused_with_the_command_that_frees_it(new_spark):
    """The guide leaves a fabric, and the image on the worker."""
    stack, (head, worker) = new_spark.stack, new_spark.hosts
    for host in new_spark.hosts:
        host.ssh("rm -rf /home/nvidia/.cache; docker images -q | xargs -r docker rmi")
    head.ssh(NETPLAN, "12", "14")
    worker.ssh(f"set -e; docker pull {IMAGE}{NETPLAN}", "13", "15")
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


def test_from_the_head_their_fabric_image_and_weights_are_used_and_outlast_a_purge(lab, new_spark):
    pair, stack, (head, worker) = new_spark, new_spark.stack, new_spark.hosts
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
    said = a_worker_that_fails_and_hangs_ends_the_start_and_sockets_only_warn(lab, head, worker)
    assert "share the subnet 192.168.200.0/24" in said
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


def a_worker_that_fails_and_hangs_ends_the_start_and_sockets_only_warn(lab, head, worker):
    up = ("pulumi", "up", "--yes", "--stack", "spark")
    worker.fault("no-rdma")
    worker.fault("worker-error", "CUDA out of memory. Tried to allocate 1.00 GiB")
    failed = lab.run(*up, on=head, check=False)
    assert not failed.ok and "Traceback" not in failed.output, failed.output
    assert "kvCacheFraction" in failed.output.partition("Remedy:")[2]
    worker.clear("worker-error")
    said = lab.run(*up, "--skip-preview", on=head).output
    assert re.search("(?i)warning: .*sockets", said)
    return failed.output + said
