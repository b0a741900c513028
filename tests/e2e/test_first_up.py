"""A new pair with one fault after another, until its first `up` succeeds."""

from lab import hub
from lab.internet import FOREIGN_IMAGE
from lab.observe import chat, job


def test_preflight_reports_all_of_each_hosts_faults_before_any_download(lab, new_spark):
    stack, (head, worker) = new_spark.stack, new_spark.hosts
    head.fault("cuda-uninitialised")
    head.fault("small-disk")
    worker.fault("driver-mismatch")
    worker.fault("no-toolkit")
    with stack.trying(image=FOREIGN_IMAGE, speculative={"model": "nvidia/Qwen3-235B-A22B-Egale3"}):
        said = stack.failed_up("--continue-on-error")
    for check in ("cuda", "disk", "image", "model", "gpu", "toolkit"):
        assert f"skipChecks: {check}" in said
    assert lab.internet.uplink_bytes() < 500_000


def test_preflight_knows_what_cannot_fit_and_what_shares_the_memory(new_spark):
    new_spark.head.fault("gpu-process")
    new_spark.head.fault("low-memory")
    with new_spark.stack.trying(model=hub.TOO_LARGE, speculative=None, gpu="h200"):
        said = new_spark.stack.failed_up()
    assert "skipChecks: fit" in said
    assert "GB10" in said


def test_each_up_checks_a_broken_fabric_again_and_destroy_leaves_nothing(lab, new_spark):
    stack, worker = new_spark.stack, new_spark.hosts[1]
    for fault, words in {
        "cut-fabric": "spark-b has no fabric port with a cable",
        "mtu": "have MTU 1500 and 9000",
        "block-fabric": "firewall",
    }.items():
        worker.fault(fault)
        assert words in stack.failed_up()
        worker.clear()
    stack.destroy()
    assert [new_spark.left_behind(host) for host in new_spark.hosts] == [set(), set()]


def test_destroy_after_a_killed_first_up_leaves_nothing(lab, new_spark):
    lab.internet.throttle(20)
    new_spark.stack.kill_up(lambda: job(new_spark.head, "pull-*"))
    new_spark.stack.destroy()
    assert [new_spark.left_behind(host) for host in new_spark.hosts] == [set(), set()]


def test_a_worker_that_fails_and_hangs_ends_the_start_and_sockets_only_warn(new_spark):
    stack, (head, worker) = new_spark.stack, new_spark.hosts
    worker.fault("no-rdma")
    worker.fault("worker-error", "CUDA out of memory. Tried to allocate 1.00 GiB")
    assert "kvCacheFraction" in stack.failed_up().partition("Remedy:")[2]
    worker.clear("worker-error")
    assert "sockets" in "".join(stack.up().warnings).lower()
    assert chat(head)
