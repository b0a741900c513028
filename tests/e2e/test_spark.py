"""The shipped spark stack, from a preview to a destroy. The tests share it, and run in order."""

import json

import pytest

from lab import guides
from lab.observe import CACHE, DRAFT, QWEN, chat, containers, inspect, models
from lab.snapshot import snapshot


@pytest.fixture(scope="module")
def before(lab, spark):
    return {host.name: snapshot(host) for host in lab.hosts}


def test_preview_needs_no_network_and_no_key(lab, spark, before):
    key = lab.user.key.rename(lab.user.home / "away")
    try:
        preview = spark.preview("--diff", offline=True)
    finally:
        key.rename(lab.user.key)
    assert set(preview.changes.values()) == {"create"}
    assert "max_draft_len" in preview.stdout
    assert "1,024" in preview.output
    assert {host.name: snapshot(host) for host in lab.hosts} == before


def test_up_serves_with_eagle3_and_fetches_once(lab, spark, before):
    head, worker = lab.hosts
    up = spark.up()
    assert "Speculation is active" in up.stdout
    assert up.stdout.index("Loading: ") < up.stdout.index("model-activate created")
    assert models(head) == [QWEN]
    assert chat(head)
    (start,) = head.starts()
    assert start["ranks"] == 2
    outputs = spark.outputs()
    assert (outputs["endpoint"], outputs["model"]) == ("http://127.0.0.1:8355/v1", QWEN)
    assert outputs["tunnel"] == "ssh -N -L 8355:127.0.0.1:8355 spark-a"
    assert outputs["hosts"] == {host.name: f"nvidia@{host.address}" for host in lab.hosts}

    listing = f"cd {CACHE}/hub; find -L models--*/snapshots -type f -printf '%p %s %u\\n' | sort"
    files = head.ssh(listing).stdout
    assert files == worker.ssh(listing).stdout
    assert DRAFT.replace("/", "--") in files
    assert {line.split()[-1] for line in files.splitlines()} == {"nvidia"}
    shards = [r["path"] for r in lab.internet.hub_requests() if r["method"] == "GET"]
    shards = [path for path in shards if path.endswith(".safetensors")]
    assert len(shards) == len(set(shards)) == files.count(".safetensors ")
    size = int(head.ssh("docker images -q | xargs docker inspect -f '{{.Size}}'").stdout)
    assert lab.internet.uplink_bytes() < 1.1 * size  # with tar and packet headers


def test_it_is_the_guides_deployment_but_for_the_listed_differences(lab):
    head, worker = lab.hosts
    shared = guides.server(head.starts()[-1]) | guides.fabric(head, worker)
    on_head, on_worker = (guides.container(host, "trtllm-multinode") for host in lab.hosts)
    assert on_worker.items() <= on_head.items()
    assert guides.differences(guides.SPARK, on_head | shared) == guides.listed("docs/spark.md")
    assert guides.differences(guides.SPARK, on_worker | shared) <= guides.listed("docs/spark.md")
    for host in lab.hosts:
        assert "docker" in host.ssh('id -Gn "$LOGIN"').stdout.split()
    names = head.ssh('docker exec trtllm-multinode bash -c "mpirun -np 2 hostname"').stdout
    assert sorted(names.split()) == ["spark-a", "spark-b"]


def test_the_engine_and_the_groups_keys_are_closed(lab):
    head, worker = lab.hosts
    assert not lab.run("curl", "-m3", f"http://{head.address}:8355/health", check=False).ok
    mounts = [each["Source"] for each in inspect(head, "trtllm-multinode")["Mounts"]]
    assert not [each for each in mounts if ".ssh" in each or each.endswith("/copy")]
    for key, command in (("mpi", "id"), ("mpi", "load"), ("copy", "id"), ("copy", "ask install")):
        ssh = f"ssh -F /etc/trtllm-deploy/{key}/config 192.168.200.13 {command}"
        assert "may not do that" in head.ssh(ssh, check=False).stderr
    assert not worker.ssh("ls /etc/trtllm-deploy/*/key", check=False).ok


def test_a_second_up_changes_nothing_even_with_a_refresh(lab, spark):
    assert spark.up().changes == {}
    assert spark.up("--refresh").changes == {}
    assert len(lab["spark-a"].starts()) == 1


def test_a_changed_option_restarts_once_and_downloads_nothing(lab, spark):
    head, downloaded = lab["spark-a"], lab.internet.uplink_bytes()
    applied = head.ssh("stat -c %y /run/systemd/network/*").stdout
    spark.configure(speculative=spark.settings()["speculative"] | {"draftLength": 4})
    diff = spark.preview("--diff", offline=True).stdout
    assert "~ max_draft_len : 3 => 4" in " ".join(diff.split())
    changed = spark.up().changes.keys() - {"default"}  # the provider, which is given the config
    assert changed == {"model-cleanup", "model-activate", "model-ready"}
    assert [s["options"]["speculative_config"]["max_draft_len"] for s in head.starts()] == [3, 4]
    assert lab.internet.uplink_bytes() - downloaded < 10_000
    assert head.ssh("stat -c %y /run/systemd/network/*").stdout == applied


def test_the_command_reports_chats_and_tunes(lab, spark):
    def command(*arguments):
        return lab.run("trtllm-deploy", *arguments, "--stack", "spark").stdout

    status = json.loads(command("status", "--json"))
    assert status["supervisor"]["phase"] == "serving"
    assert [each["container"]["state"] for each in status["nodes"]] == ["running", "running"]
    assert "Application startup complete" in command("logs")
    assert command("chat", "Paris is great because").strip()

    written = spark.file.read_bytes()
    assert "pulumi config set" in command("tune", "speculative.draftLength", "2")
    assert spark.file.read_bytes() == written
    assert lab["spark-a"].starts()[-1]["options"]["speculative_config"]["max_draft_len"] == 4
    assert spark.preview().changes == {}


def test_destroy_leaves_only_the_downloads(lab, spark, before):
    spark.destroy()
    for host in lab.hosts:
        assert containers(host) == []
        assert snapshot(host) == before[host.name]
        assert host.ssh(f"ls {CACHE}/hub").stdout.count("models--") == 2


def test_with_everything_cached_up_needs_no_internet(lab, spark):
    lab.internet.cut()
    up = spark.up()
    assert "its own index" in up.stdout
    assert chat(lab["spark-a"])
