"""A new H100 whose runs are cut short, and which a purge leaves as it was found."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from lab import cgroups, deployed, spec
from lab.deployed import mended
from lab.observe import CACHE, chat, job, models, supervisor
from lab.snapshot import snapshot
from lab.system import wait_until
from lab.user import TMP


@pytest.fixture(scope="module")
def untouched(lab):
    """The host with two GPUs, its stack, and its snapshot with images and weights."""
    new = deployed.begin(lab, "h100", spec.h100(gpus=2))
    return new, snapshot(new.head, caches=True)


@pytest.fixture
def h100(lab, untouched):
    with mended(lab):
        yield untouched[0]


def test_a_snapshot_shows_what_is_left_and_a_reboot_keeps_only_the_disk(h100):
    host = h100.head
    before, boot = snapshot(host), host.ssh("cat /proc/sys/kernel/random/boot_id").stdout
    host.ssh("touch /etc/kept; ip address add 192.168.201.15/24 dev ens3")
    host.ssh("systemd-run -q -u lost sleep inf")
    kinds = [line.split()[0] for line in snapshot(host) - before]
    assert sorted(kinds) == ["address", "file", "unit"]
    host.reboot()
    assert host.ssh("cat /proc/sys/kernel/random/boot_id").stdout != boot
    assert [line.split()[1] for line in snapshot(host) - before] == ["/etc/kept"]
    host.ssh("rm /etc/kept")


def test_a_transfer_outlives_a_killed_up_and_a_lost_connection(lab, h100):
    stack, host = h100.stack, h100.head
    lab.internet.throttle(2)
    pull = stack.kill_up(lambda: job(host, "pull-*"))
    stack.refresh("--clear-pending-creates")
    with stack.start_up() as up:
        for line in up.stdout:
            if "Pulling" in line:
                break
        assert job(host, "pull-*") == pull
        host.fault("reset-ssh")
        lab.internet.restore()
        output = up.stdout.read()
    assert up.returncode == 0, output
    assert "pending" not in output
    assert deployed.downloads(lab).copies_of_the_image(host) < 1.1
    assert chat(host, 8000)


def test_reverting_a_setting_undoes_a_switch_that_a_killed_up_did_not_record(h100):
    stack, host = h100.stack, h100.head
    starts = len(host.starts())
    stack.configure(options={"kv_cache_config": {"free_gpu_memory_fraction": 0.8}})
    stack.kill_up(lambda: job(host, "activate"))
    wait_until(lambda: host.starts()[starts:] and not job(host, "activate"), "the switch")
    stack.configure(options=None)
    stack.up()
    assert ["kv_cache_config" in each["options"] for each in host.starts()[starts:]] == [
        True,
        False,
    ]


@contextlib.contextmanager
def loading_a_change(h100):
    """Yields an `up` whose new release has begun to load, and the number of starts with it."""
    starts = len(h100.head.starts()) + 1
    h100.head.fault("slow-load", 4)
    h100.stack.configure(env={"CHANGED": str(starts)})
    with h100.stack.start_up() as up:
        wait_until(lambda: len(h100.head.starts()) == starts, "the switch")
        yield up, starts


def test_a_host_that_freezes_in_a_step_ends_the_run_and_the_next_up_carries_on(h100):
    stack, host = h100.stack, h100.head
    with loading_a_change(h100) as (up, starts):
        host.fault("silent")
        output = up.communicate(timeout=120)[0]  # the promised deadline, not a measure of speed
    assert up.returncode and "h100 cannot be reached" in output
    assert "`pulumi up --stack h100` continues" in output
    host.clear()
    stack.up()
    assert (len(host.starts()), supervisor(host)["phase"]) == (starts, "serving")


def test_after_kill_9_ssh_ends_and_the_next_run_says_what_to_type(h100):
    def ours():
        pids = (cgroups.path("controller") / "cgroup.procs").read_text().split()
        names = (Path(f"/proc/{pid}/comm") for pid in pids)
        running = [each.read_text() for each in names if each.exists()]
        files = set(TMP.glob("trtllm-deploy-*")) - earlier
        return [*files, *filter(re.compile("python|ssh").match, running)]

    earlier = set(TMP.glob("trtllm-deploy-*"))  # `kill_up` also kills what would remove these
    stack, host = h100.stack, h100.head
    with loading_a_change(h100) as (up, starts):
        assert ours()
        os.kill(up.pid, signal.SIGKILL)
    wait_until(lambda: not ours(), "the program, its providers and their connections to end", 20)

    assert "pulumi cancel" in stack.up(check=False).output
    advice = stack.preview().output
    stack.paste(advice, "cancel --yes")
    stack.paste(advice, "clear-pending-creates")
    stack.up()
    assert (len(host.starts()), supervisor(host)["phase"]) == (starts, "serving")
    assert not list(stack.user.home.glob(".cache/trtllm-deploy/killed-*"))


def test_the_two_gpu_example_serves_from_the_hub_and_a_folder_and_a_purge_takes_it_all(
    h100, untouched
):
    stack, host = h100.stack, h100.head
    starts = len(host.starts())
    stack.imitate("h100-tp2")
    first = stack.up()
    assert "model-all-reduce-h100" in first.steps and "all-reduce" not in str(first.warnings)
    assert (models(host, 8000), host.starts()[-1]["ranks"]) == ([stack.settings()["model"]], 2)

    repository = stack.settings()["model"].replace("/", "--")
    host.ssh(f"cp -rL {CACHE}/hub/models--{repository}/snapshots/* /srv/my-model")
    stack.configure(model="/srv/my-model", purgeOnDestroy=True)
    stack.up()
    assert models(host, 8000) == [stack.outputs()["model"]] == ["my-model"]
    assert len(host.starts()) == starts + 2
    stack.destroy()
    host.ssh("rm -r /srv/my-model")
    assert snapshot(host, caches=True) == untouched[1]
