"""A new pair with one fault after another, none of which lets its first `up` succeed."""

from lab.internet import FOREIGN_IMAGE
from lab.observe import job


def test_preview_needs_no_network_and_no_key(lab, new_spark):
    away = lab.user.key.rename(lab.user.home / "away")
    preview = new_spark.stack.preview("--diff", offline=True)
    away.rename(lab.user.key)
    assert set(preview.changes.values()) == {"create"}
    assert "max_draft_len" in preview.stdout
    assert "1024 tokens" in preview.output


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


def test_each_up_checks_a_broken_fabric_again(lab, new_spark):
    lab.internet.throttle(1)  # the image is pulled meanwhile, and the next test interrupts that
    stack, worker = new_spark.stack, new_spark.hosts[1]
    for fault, words in {
        "cut-fabric": "spark-b has no fabric port with a cable",
        "mtu": "have MTU 1500 and 9000",
        "block-fabric": "firewall",
    }.items():
        worker.fault(fault)
        assert words in stack.failed_up()
        worker.clear()


def test_destroy_after_failed_runs_and_a_killed_one_leaves_nothing(lab, new_spark):
    lab.internet.throttle(1)
    new_spark.stack.kill_up(lambda: job(new_spark.head, "pull-*"))
    new_spark.stack.destroy()
    assert [new_spark.left_behind(host) for host in new_spark.hosts] == [set(), set()]
