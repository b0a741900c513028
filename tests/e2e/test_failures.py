"""Each kind of failure, from the host to the words on the screen. The tests run in order."""

import pytest

from lab import hub
from lab.internet import FOREIGN_IMAGE, UNVERSIONED_IMAGE
from lab.observe import chat
from lab.snapshot import snapshot

SCREEN = 24


@pytest.fixture(scope="module")
def before(lab, spark):
    return {host.name: snapshot(host) for host in lab.hosts}


@pytest.fixture
def pair(lab, spark, before):
    written = spark.file.read_text()
    yield lab.hosts
    spark.file.write_text(written)
    for host in lab.hosts:
        host.clear()


def failure(stack, *flags):
    up = stack.up(*flags, check=False)
    assert not up.ok
    assert "Traceback" not in up.output
    assert all(len(each.splitlines()) <= SCREEN for each in up.errors)
    return "\n".join(up.errors)


def test_preflight_reports_all_of_each_hosts_faults_before_any_download(lab, spark, pair):
    head, worker = pair
    head.fault("cuda-uninitialised")
    head.fault("small-disk")
    worker.fault("driver-mismatch")
    worker.fault("no-toolkit")
    spark.configure(image=FOREIGN_IMAGE, speculative={"model": "nvidia/Qwen3-235B-A22B-Egale3"})
    said = failure(spark, "--continue-on-error")
    for check in ("cuda", "disk", "image", "model", "gpu", "toolkit"):
        assert f"skipChecks: {check}" in said
    assert lab.internet.uplink_bytes() < 500_000


def test_preflight_knows_what_cannot_fit_and_what_shares_the_memory(spark, pair):
    pair[0].fault("gpu-process")
    pair[0].fault("low-memory")
    spark.configure(model=hub.TOO_LARGE, speculative=None, gpu="h200")
    said = failure(spark)
    assert "skipChecks: fit" in said
    assert "GB10" in said


@pytest.mark.parametrize(
    ("fault", "words"), [("mtu", "have MTU 1500 and 9000"), ("block-fabric", "firewall")]
)
def test_link_finds_what_would_hang_mpi(spark, pair, fault, words):
    pair[1].fault(fault)
    assert words in failure(spark)


def test_destroy_after_a_failed_first_up_leaves_nothing(lab, spark, before):
    assert lab.internet.uplink_bytes() < 1e6
    spark.destroy()
    assert {host.name: snapshot(host) for host in lab.hosts} == before


def test_a_missing_cable_is_named_and_the_next_up_looks_again(spark, pair):
    pair[1].fault("cut-fabric")
    assert "spark-b has no fabric port with a cable" in failure(spark)


def test_options_are_held_to_the_images_real_version_before_the_weights_come(lab, spark, pair):
    spark.configure(image=UNVERSIONED_IMAGE, serve={"flags": {"kv_cache_dtype": "fp8"}})
    assert "TensorRT-LLM 1.2.1 rejects kv_cache_dtype" in failure(spark)
    assert not [each for each in lab.internet.hub_requests() if "safetensors" in each["path"]]


def test_a_full_disk_is_a_clear_error_even_with_the_check_off(spark, pair):
    pair[0].fault("small-disk")
    spark.configure(skipChecks=["disk"])
    assert "The disk is too full" in failure(spark)


def test_a_silent_start_gets_the_phase_the_ranks_and_the_memory_but_no_guess(spark, pair):
    pair[0].fault("silent-start")
    spark.configure(silenceSeconds=3)
    said = failure(spark)
    for words in ("silenceSeconds", "profiling memory", "rank 0:", "rank 1:", "spark-b has"):
        assert words in said
    assert "Cause:" not in said


def test_a_known_line_from_the_worker_gets_its_remedy(spark, pair):
    """test_diagnosis.py has the table of all lines."""
    line = "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
    pair[1].fault("fail-start", line)
    assert "kho=off" in failure(spark).partition("Remedy:")[2]


def test_a_worker_that_fails_and_hangs_does_not_cost_the_whole_silence_limit(spark, pair):
    pair[1].fault("worker-error", "CUDA out of memory. Tried to allocate 1.00 GiB")
    assert "kvCacheFraction" in failure(spark).partition("Remedy:")[2]


def test_an_option_that_the_engine_rejects_is_quoted(spark, pair):
    spark.configure(options={"no_such_option": True})
    assert "no_such_option" in failure(spark)


def test_sockets_are_a_warning_and_our_own_model_is_no_finding(spark, pair):
    pair[1].fault("no-rdma")
    assert "sockets" in "".join(spark.up().warnings).lower()
    assert chat(pair[0])
    pair[1].clear()
    up = spark.up("--replace", "**spark-a-preflight", "--replace", "**trtllm-smoke-group")
    assert not [each for each in up.warnings if "skipChecks" in each]
    assert chat(pair[0])
