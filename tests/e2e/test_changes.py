"""Changes to a serving pair: bad ones, drift, a pause, a new image and model, and two destroys."""

import dataclasses
import json
import re
import time

from lab.observe import CACHE, DRAFT, QWEN, chat, containers, models, supervisor
from lab.system import wait_until
from trtllm_deploy.node.artifacts.copying import STREAM_BYTES

THEIRS = "caddy:2.10.2"  # an image that the stack did not pull
OLD, NEW = (f"nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc{number}" for number in (12, 13))
MODEL = "nvidia/Qwen3-8B-FP8"
NODE = "/usr/local/lib/trtllm-deploy/node"
FORGET = "TRTLLM_DEPLOY_FORGET_UNREACHABLE"
# Replaces a library as a package upgrade does, and then runs what apt runs.
UPGRADE = """set -e
library=$(realpath /usr/lib/*-linux-gnu/libz.so.1); cp "$library" "$library.new"
mv "$library.new" "$library"; needrestart -r a -l 2>&1"""
LOSSY_DOCKER = """#!/bin/bash
[ "$1" = save ] || exec /usr/bin/docker "$@"
/usr/bin/docker "$@" >/tmp/saved.tar
largest=$(tar -tvf /tmp/saved.tar | sort -nk3 | awk 'END {print $NF}')
tar --delete -f /tmp/saved.tar "$largest" && cat /tmp/saved.tar && rm /tmp/saved.tar
"""


def set_fraction(stack, fraction):
    options = stack.settings()["options"]
    options["kv_cache_config"]["free_gpu_memory_fraction"] = fraction
    stack.configure(options=options)


def fractions(head):
    return [
        each["options"]["kv_cache_config"]["free_gpu_memory_fraction"] for each in head.starts()
    ]


def received(host):
    links = json.loads(host.ssh("ip -json -stats link show").stdout)
    return {each["ifname"]: each["stats64"]["rx"]["bytes"] for each in links}


def test_a_bad_change_is_rolled_back_and_state_does_not_claim_it(spark):
    stack, head = spark.stack, spark.head
    starts = len(head.starts())
    set_fraction(stack, 0.00001)
    said = stack.failed_up()
    assert "Impossible to fit in any sequence in kvCache" in said
    assert "Remedy:" in said
    assert "previous release was restored" in said
    assert "Loading:" not in said
    assert chat(head)
    assert stack.outputs()["endpoint"] == "http://127.0.0.1:8355/v1"
    assert stack.preview().changes["model-activate"] == "update"
    assert fractions(head)[starts:] == [0.00001, 0.9]
    set_fraction(stack, 0.9)  # the next test finds that this restarts nothing


def test_a_refresh_repairs_files_on_disk_without_a_restart_or_a_download(lab, spark):
    head, worker = spark.hosts
    starts, asked = len(head.starts()), len(lab.internet.hub_requests())
    shards = f"{CACHE}/hub/*FP4/snapshots/*/model-0000%d-*.safetensors"
    head.ssh(f"rm $(realpath {shards % 1})")
    worker.ssh(f"truncate -s 10 {shards % 2}; rm /etc/netplan/60-trtllm-deploy.yaml")
    up = spark.stack.up("--refresh")
    assert "spark-a has drifted" in up.output
    assert "60-trtllm-deploy.yaml was removed" in up.output
    sums = f"cat {CACHE}/hub/*FP4/snapshots/*/*.safetensors | sha256sum"
    assert head.ssh(sums).stdout == worker.ssh(sums).stdout
    assert worker.path("/etc/netplan/60-trtllm-deploy.yaml").exists()
    assert len(head.starts()) == starts
    assert not [r for r in lab.internet.hub_requests()[asked:] if r["path"].endswith("safetensors")]


def test_a_refresh_repairs_a_stopped_and_edited_unit_and_a_removed_image(lab, spark):
    stack, head, downloaded = spark.stack, spark.head, lab.internet.uplink_bytes()
    unit = head.path("/etc/systemd/system/trtllm-multinode.service")
    text = unit.read_text()
    unit.write_text(text.replace("on-failure", "no"))
    head.ssh("systemctl disable --now trtllm-multinode; docker images -q | xargs docker rmi")
    stack.up("--refresh")
    assert unit.read_text() == text
    assert head.ssh("systemctl is-enabled trtllm-multinode").ok
    assert chat(head)
    assert lab.internet.uplink_bytes() - downloaded < 1e6
    assert stack.up("--refresh").changes == {}


def test_running_false_frees_the_gpus_and_disables_the_unit(spark):
    stack, head = spark.stack, spark.head
    stack.configure(running=False)
    stack.up()
    assert not head.ssh("systemctl is-enabled trtllm-multinode", check=False).ok
    assert [containers(host) for host in spark.hosts] == [[], []]
    stack.configure(running=None)
    assert "model-fetch-model" not in stack.up().changes
    assert supervisor(head)["phase"] == "serving"


def test_a_change_survives_an_upgrade_and_gc_and_then_gc_frees_what_it_replaced(lab, spark):
    stack, (head, worker) = spark.stack, spark.hosts

    def gc(*flags):
        done = lab.run("trtllm-deploy", "gc", "--json", "--stack", "spark", *flags)
        return {host["name"]: host for host in json.loads(done.stdout)["hosts"]}

    def names(records, kind):
        return {each["name"].partition("@")[0] for each in records if each["kind"] == kind}

    worker.ssh("docker pull -q $1", THEIRS)
    lab.internet.restart_hub(shard_bytes=2 * STREAM_BYTES)  # each file fills two streams
    lab.internet.throttle(20)
    stack.configure(image=NEW, model=MODEL, speculative=None)
    before, starts = received(worker), len(head.starts())
    with stack.start_up() as up:
        # needrestart restarts systemd too, which would fail a container that is starting just then.
        assert any("smoke-group updated" in line for line in up.stdout)
        begun = f"ls {CACHE}/hub/*Qwen3-8B*/blobs/*.incomplete"
        wait_until(lambda: head.ssh(begun, check=False).ok, "the download to begin", 120)
        deferred = head.ssh(UPGRADE).stdout.partition("being deferred")[2]
        assert {"trtllm-multinode", "trtllm-deploy-fetch-model"} <= set(
            re.findall(r"restart (\S+)\.service", deferred)
        )
        assert [host["removed"] for host in gc("--yes").values()] == [[], []]
        assert len(head.starts()) == starts
        lab.internet.restore()
        output = up.stdout.read()
    assert up.returncode == 0, output
    carried = [name for name, count in received(worker).items() if count - before[name] > 60e6]
    assert sorted(carried) == ["enP2p1s0f1np1", "enp1s0f1np1"]

    assert [host["removed"] for host in gc().values()] == [[], []]  # nobody was there to ask
    after = gc("--yes")
    for host in (head, worker):
        removed = after[host.name]["removed"]
        assert (names(removed, "image"), names(removed, "weights")) == ({OLD}, {QWEN, DRAFT})
        assert len(names(removed, "compiled")) == 1
        assert OLD not in host.ssh("docker images --format {{.Repository}}:{{.Tag}}").stdout
        assert host.ssh(f"ls {CACHE}/hub").stdout.split() == ["models--nvidia--Qwen3-8B-FP8"]
    (theirs,) = (each for each in after[worker.name]["stored"] if each["state"] == "yours")
    assert (theirs["name"], theirs["size"] > 10e6) == (THEIRS, True)
    assert chat(head)
    for host in (head, worker):
        assert json.loads(host.ssh(f"{NODE} inspect").stdout) == {"findings": []}


def test_a_host_pulls_for_itself_when_docker_save_leaves_out_a_layer(spark):
    """The head has the containerd image store and the worker the classic one."""
    head, worker = spark.hosts
    for source, target, verb, image, version in (
        (worker, head, "pull", THEIRS, "caddy version"),
        (head, worker, "send-image", "prom/alertmanager:v0.28.1", "--version"),
    ):
        source.ssh('docker pull -q "$1"', image)
        source.ssh("install /dev/stdin /usr/local/bin/docker", stdin=LOSSY_DOCKER)
        request = json.dumps({"image": image, "peers": ["192.168.200.13"]})
        result = head.ssh(f"{NODE} {verb}", stdin=request)
        source.ssh("rm /usr/local/bin/docker")
        assert "from its registry instead" in json.loads(result.stdout)["warnings"][0]
        assert target.ssh('docker run --rm "$1" $2', image, version).ok


def test_the_gpt_oss_example_for_a_pair_serves(lab, spark):
    lab.internet.restart_hub()
    spark.stack.imitate("gpt-oss-120b")
    spark.stack.up()
    assert models(spark.head) == ["openai/gpt-oss-120b"]
    assert chat(spark.head)


def test_destroy_leaves_only_the_downloads_and_with_them_up_needs_no_internet(lab, spark):
    spark.stack.destroy()
    for host in spark.hosts:
        assert spark.left_behind(host) == set()
        assert host.ssh(f"ls {CACHE}/hub").stdout.count("models--") == 2

    lab.internet.cut()
    assert "its own index" in spark.stack.up().stdout
    assert chat(spark.head)


def test_destroy_gives_up_on_a_dead_host_and_can_be_told_to_forget_it(spark):
    stack, (head, worker) = spark.stack, spark.hosts
    worker.fault("freeze-sshd")  # test_access.py has a host that drops every packet
    started = time.monotonic()
    destroy = stack.destroy(check=False)
    assert time.monotonic() - started < 30  # the promised deadline, not a measure of speed
    assert f"`export {FORGET}=spark-b`" in destroy.errors[0]
    assert "Traceback" not in destroy.output

    dataclasses.replace(stack, env={FORGET: "spark-b"}).destroy()
    assert not stack.export()["deployment"].get("resources")
    assert spark.left_behind(head) == set()
    worker.clear()
    worker.ssh("/usr/local/lib/trtllm-deploy/node uninstall")
    assert spark.left_behind(worker) == set()
