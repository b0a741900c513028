"""The shipped spark stack, as its first `up` leaves it, and the command on it."""

import json

from lab import guides
from lab.observe import CACHE, DRAFT, QWEN, chat, inspect, models
from lab.selftest import having, report, selftest


def draft_lengths(head):
    return [each["options"]["speculative_config"]["max_draft_len"] for each in head.starts()]


def test_up_serves_with_eagle3_on_both_hosts(spark):
    head, printed = spark.head, spark.first_up.stdout
    assert "Speculation is active" in printed
    assert "1,024" in printed  # how long a prompt may be
    assert printed.index("Loading: ") < printed.index("model-activate created")
    assert models(head) == [QWEN]
    assert chat(head)
    assert head.starts()[-1]["ranks"] == 2
    outputs = spark.stack.outputs()
    assert (outputs["endpoint"], outputs["model"]) == ("http://127.0.0.1:8355/v1", QWEN)
    assert outputs["tunnel"] == "ssh -N -L 8355:127.0.0.1:8355 spark-a"
    assert outputs["hosts"] == {host.name: f"nvidia@{host.address}" for host in spark.hosts}


def test_the_image_and_the_weights_are_downloaded_once_for_both_hosts(spark):
    (head, worker), first_up = spark.hosts, spark.first_up
    listing = f"cd {CACHE}/hub; find -L models--*/snapshots -type f -printf '%p %s %u\\n' | sort"
    files = head.ssh(listing).stdout
    assert files == worker.ssh(listing).stdout
    assert DRAFT.replace("/", "--") in files
    assert {line.split()[-1] for line in files.splitlines()} == {"nvidia"}
    shards = [each["path"] for each in first_up.hub_requests if each["method"] == "GET"]
    shards = [path for path in shards if "/resolve/" in path and path.endswith(".safetensors")]
    assert len(shards) == len(set(shards)) == files.count(".safetensors ")
    assert 0.9 < first_up.copies_of_the_image(worker) < 1.1


def test_hosts_are_distinct_debian_13_machines_with_ordinary_logins(lab, spark):
    hosts = spark.hosts
    assert len({host.host_key for host in hosts}) == 2
    assert len({host.ssh("cat /etc/machine-id").stdout for host in hosts}) == 2
    assert {host.ssh(". /etc/os-release; echo $VERSION_ID").stdout for host in hosts} == {"13\n"}
    assert lab.run("ssh", "spark-a", "whoami; sudo -n whoami").stdout == "nvidia\nroot\n"


def test_sparks_run_networkmanager_and_needrestart(spark):
    for host in spark.hosts:
        assert "enP7s7:connected" in host.ssh("nmcli -t -f DEVICE,STATE device").stdout
        assert "NEEDRESTART-VER" in host.ssh("needrestart -b -l -r l").stdout


def test_the_head_has_the_containerd_store_on_its_own_file_system(spark):
    hosts = spark.hosts
    stores = [host.ssh("docker info -f '{{.Driver}}'").stdout for host in hosts]
    assert stores == ["overlayfs\n", "overlay2\n"]
    devices = (host.ssh("stat -c %d /var/lib/{docker,containerd}").stdout.split() for host in hosts)
    assert [len(set(each)) for each in devices] == [2, 1]


def test_it_is_the_guides_deployment_but_for_the_listed_differences(spark):
    head, worker = hosts = spark.hosts
    shared = guides.server(head.starts()[-1]) | guides.fabric(head, worker)
    on_head, on_worker = (guides.container(host, "trtllm-multinode") for host in hosts)
    assert on_worker.items() <= on_head.items()
    assert guides.differences(guides.SPARK, on_head | shared) == guides.listed("docs/spark.md")
    assert guides.differences(guides.SPARK, on_worker | shared) <= guides.listed("docs/spark.md")
    for host in hosts:
        assert "docker" in host.ssh('id -Gn "$LOGIN"').stdout.split()
    names = head.ssh('docker exec trtllm-multinode bash -c "mpirun -np 2 hostname"').stdout
    assert sorted(names.split()) == ["spark-a", "spark-b"]


def test_the_engine_and_the_groups_keys_are_closed(lab, spark):
    head, worker = spark.hosts
    assert not lab.run("curl", "-m3", f"http://{head.address}:8355/health", check=False).ok
    mounts = [each["Source"] for each in inspect(head, "trtllm-multinode")["Mounts"]]
    assert not [each for each in mounts if ".ssh" in each or each.endswith("/copy")]
    for key, command in (("mpi", "id"), ("mpi", "load"), ("copy", "id"), ("copy", "ask install")):
        ssh = f"ssh -F /etc/trtllm-deploy/{key}/config 192.168.200.13 {command}"
        assert "may not do that" in head.ssh(ssh, check=False).stderr
    assert not worker.ssh("ls /etc/trtllm-deploy/*/key", check=False).ok


def test_the_command_reports_and_chats(lab, spark):
    def command(*arguments):
        return lab.run("trtllm-deploy", *arguments, "--stack", "spark").stdout

    status = json.loads(command("status", "--json"))
    assert status["supervisor"]["phase"] == "serving"
    assert [each["container"]["state"] for each in status["nodes"]] == ["running", "running"]
    assert "Application startup complete" in command("logs")
    assert command("chat", "Paris is great because").strip()


def test_a_refresh_changes_nothing_and_the_checks_do_not_mistake_our_model_for_another(spark):
    starts, again = spark.head.starts(), ("spark-a-preflight", "trtllm-smoke-group")
    up = spark.stack.up("--refresh", *(f"--replace=**{name}" for name in again))
    assert up.changes == dict.fromkeys(again, "replace")
    assert spark.head.starts() == starts
    assert not [each for each in up.warnings if "skipChecks" in each]
    assert chat(spark.head)


def test_selftest_passes_and_a_report_does_without_a_host_that_is_away(lab, spark):
    stack, model = spark.stack, spark.stack.settings()["model"]
    checks = selftest(lab, stack)
    assert not having("fail", checks)
    assert "IB" in having("pass", checks)[f"{model} rdma"]
    assert {f"{model} drafts", "endpoint closed-routes"} <= having("pass", checks).keys()

    spark.hosts[1].fault("behind-jump")
    files = report(lab, stack)
    assert "spark-b cannot be reached" in files["problems.txt"]
    assert "Using network IB" in files["hosts/spark-a/logs/trtllm-multinode-last-start.log"]


def test_a_changed_option_restarts_once_and_downloads_nothing(lab, spark):
    stack, head = spark.stack, spark.head
    downloaded, starts = lab.internet.uplink_bytes(), len(head.starts())
    profiles = "stat -c %y /run/NetworkManager/system-connections/*"
    applied = head.ssh(profiles).stdout
    stack.configure(speculative=stack.settings()["speculative"] | {"draftLength": 4})
    diff = stack.preview("--diff", offline=True).stdout
    assert "~ max_draft_len : 3 => 4" in " ".join(diff.split())
    spark.hosts[1].fault("nccl-socket")  # for the next test
    changed = stack.up().own_changes.keys()
    assert changed == {"model-cleanup", "model-activate"}
    assert draft_lengths(head)[starts - 1 :] == [3, 4]
    assert lab.internet.uplink_bytes() - downloaded < 10_000
    assert head.ssh(profiles).stdout == applied


def test_selftest_fails_a_start_that_fell_back_to_sockets(lab, spark):
    model = spark.stack.settings()["model"]
    assert list(having("fail", selftest(lab, spark.stack))) == [f"{model} rdma"]


def test_tune_tries_a_value_and_puts_the_stack_back(lab, spark):
    stack, head = spark.stack, spark.head
    written, starts = stack.file.read_bytes(), len(head.starts())
    tune = ("tune", "speculative.draftLength", "2", "--rounds", "1", "--yes", "--stack", "spark")
    assert "pulumi config set" in lab.run("trtllm-deploy", *tune).stdout
    assert stack.file.read_bytes() == written
    assert draft_lengths(head)[starts:] == [2, 4]
    assert stack.preview().changes == {}
    assert not having("fail", selftest(lab, stack))  # only the last start counts
