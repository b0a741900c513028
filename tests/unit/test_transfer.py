"""Long copies, with real processes. The watcher looks more often than it does on a host."""

import itertools
import os
import sys
import types

import pytest

from trtllm_deploy.node.artifacts import progress, transfer
from trtllm_deploy.node.host import system
from trtllm_deploy.node.protocol.errors import Failure

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")
STALL = 8  # looks


@pytest.fixture(autouse=True)
def looks(monkeypatch):
    """Each look takes a second by the watcher's clock, and 50 ms or so by ours."""
    taken, wait = [], system.wait

    def look(condition, _seconds):
        taken.append(None)
        return wait(condition, 0.01)

    monkeypatch.setattr(system, "wait", look)
    monkeypatch.setattr(transfer, "STALL_SECONDS", STALL)
    for module in (transfer, progress):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: len(taken)))
    return taken


def sh(script, *arguments):
    return ["sh", "-c", script, *arguments]


def test_a_pipeline_delivers(tmp_path):
    transfer.run("Copying", ["echo", "layers"], sh('cat > "$0"', tmp_path / "out"))
    assert (tmp_path / "out").read_text() == "layers\n"


def test_a_stall_ends_every_process_and_says_how_to_resume(tmp_path):
    stuck = [sh('echo $$ > "$0"; exec sleep 60', tmp_path / name) for name in ("save", "load")]
    with pytest.raises(Failure, match=r"Copying made no progress for 8 s.*pulumi up"):
        transfer.run("Copying", *stuck)
    for name in ("save", "load"):
        with pytest.raises(ProcessLookupError):
            os.kill(int((tmp_path / name).read_text()), 0)


def test_a_growing_log_is_not_progress():
    trickle = itertools.count(step=100).__next__
    with pytest.raises(Failure, match="no progress"):
        transfer.follow(progress.Meter("Pulling"), lambda: False, lambda: 0, trickle)


def test_unpacking_after_the_last_byte_is_progress(looks):
    meter, disk = progress.Meter("Pulling"), lambda: -len(looks) * 10**6
    transfer.follow(meter, lambda: len(looks) > 2 * STALL, lambda: 10**9, disk)
    assert len(looks) > 2 * STALL


def test_slow_but_steady_outlasts_the_limit_and_shows_rate_and_time_left(looks, monkeypatch):
    shown = []
    monkeypatch.setattr(progress.jobs, "progress", shown.append)
    meter = progress.Meter("Pulling", total=5 * 10**9)
    transfer.follow(meter, lambda: len(looks) > 2 * STALL, lambda: len(looks) * 100_000)
    assert "Pulling: 1.0 MB of 5.0 GB, 0.1 MB/s, 13 h 53 min left" in shown


def test_the_rate_is_recent_and_leaves_out_what_was_there_before(looks, monkeypatch):
    shown, done = [], 9 * 10**9
    monkeypatch.setattr(progress.jobs, "progress", shown.append)
    meter = progress.Meter("Downloading", total=10**10, done=done)
    for second in range(100):
        looks.append(None)
        meter.show(done := done + (10**7 if second < 50 else 10**6))
    assert shown[1] == "Downloading: 9.0 GB of 10.0 GB, 10.0 MB/s, 99 s left"
    assert shown[-1].endswith(" 1.0 MB/s, 8 min left")


STEADY = """
import time
with open("/dev/null", "wb") as sink:
    for _ in range(50):
        sink.write(bytes(1 << 20))
        time.sleep(0.02)
"""


@on_linux
def test_bytes_that_a_program_passes_along_are_progress(looks):
    transfer.run("Copying", [sys.executable, "-Sc", STEADY])
    assert looks


@pytest.mark.parametrize(
    "pipeline",
    [
        [sh("echo broken >&2; exit 1"), ["cat"]],
        [["yes"], sh("echo broken >&2; exit 1")],
        [sh("seq 100000; echo broken; exit 1")],
    ],
    ids=["the sender", "the receiver", "after a long log"],
)
def test_any_failing_stage_fails_the_copy_with_the_end_of_its_output(pipeline):
    with pytest.raises(Failure, match=r"(?s)Copying failed.*broken") as failure:
        transfer.run("Copying", *pipeline)
    assert len(str(failure.value).splitlines()) < 40


@on_linux
def test_a_full_disk_is_explained():
    with pytest.raises(Failure, match=r"(?i)disk"):
        transfer.run("Copying", ["echo", "layers"], sh("LC_ALL=C cat > /dev/full"))


def test_a_missing_program_is_named():
    with pytest.raises(Failure, match="no-such-rsync is not installed"):
        transfer.run("Copying", ["sleep", "60"], ["no-such-rsync"])
