"""The Massed Compute providers against the stand-in API, called as the engine calls them."""

import os
import shutil
import socket
import subprocess
import sys
import time
import traceback

import pytest

from lab import massed_compute as api
from lab.plugins.loopback import make_key
from trtllm_deploy.providers import massed_compute as providers
from trtllm_deploy.providers.base import Failed
from trtllm_deploy.vendors import launches, renting
from trtllm_deploy.vendors import massed_compute_api as client

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDh8ZHV0sUuJ1xUeYQnXzJqU0m1bqk0w3xVb2oQy7Q9d me@laptop"
ORDER = {"token": api.TOKEN, "product": "gpu_1x_h100", "image": 184.0, "region": "any"}
LAUNCH, TERMINATE, LIST = "POST /instance/launch", "POST /instance/terminate", "GET /instance"
LEASE, INSTANCE, BOOT = (
    providers.LeaseProvider(),
    providers.InstanceProvider(),
    providers.BootProvider(),
)


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr(launches, "POLL_SECONDS", 0.01)
    monkeypatch.setattr("sys.tracebacklimit", 1000, raising=False)  # The providers lower it.
    with api.greeter() as address, api.serve(api.Cloud(lambda vm: address)) as running:
        monkeypatch.setenv("MASSED_COMPUTE_API_BASE_URL", running.url)
        yield running


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(launches, "APPEAR_SECONDS", 0)
    for name in ("BOOT_SECONDS", "END_SECONDS"):
        monkeypatch.setattr(renting, name, 0)


def lease(**changes):
    return LEASE.create(ORDER | {"label": "gpu"} | changes)


def launch(held, **changes):
    return INSTANCE.create(ORDER | {"lease": held.id, "public_keys": [KEY]} | changes)


def boot(instance):
    return BOOT.create({"token": api.TOKEN, "uuid": instance.id, "lease": instance.outs["lease"]})


def failure(action):
    """All that the user could be shown, which never has a secret in it."""
    with pytest.raises(Failed) as caught:
        action()
    shown = "".join(traceback.format_exception(caught.value, limit=0))
    assert api.PASSWORD not in shown
    assert "0123456789" not in shown
    return shown


@pytest.mark.parametrize(
    "dialect",
    [
        api.Dialect(),
        api.Dialect("list", numeric_key_ids=True, refuses_second_terminate=True, running="Running"),
        api.Dialect(lists_terminated=True, running="pending"),
    ],
)
def test_a_vm_is_rented_and_given_back(cloud, dialect):
    cloud.dialect, cloud.unlisted, cloud.booting, cloud.ending = dialect, 2, 2, 3
    held = lease()
    instance = launch(held)
    booted = boot(instance)
    (vm,) = cloud.billing
    assert vm.name.startswith("gpu-")
    assert vm.public_keys == [KEY]
    assert booted.outs == {"uuid": vm.uuid, "ssh": f"Ubuntu@{vm.address}", "hourly_price": 2.73}
    assert INSTANCE.read(instance.id, instance.outs).id == vm.uuid

    cloud.faults[TERMINATE].append("lost")
    INSTANCE.delete(instance.id, instance.outs)
    assert cloud.billing == []
    LEASE.delete(held.id, held.outs)
    assert cloud.keys == []


@pytest.mark.parametrize("fault", ["lost", "late-502", "garbled", 429])
def test_a_troubled_launch_ends_with_one_vm(cloud, fault):
    cloud.unlisted = 2
    cloud.faults[LAUNCH].append(fault)
    assert [launch(lease()).id] == [vm.uuid for vm in cloud.vms]


@pytest.mark.parametrize("status", [307, 408, 500, 503])
def test_a_launch_that_may_have_worked_is_not_sent_again(cloud, impatient, status):
    cloud.faults[LAUNCH].append(status)
    assert "has appeared" in failure(lambda: launch(lease()))
    assert cloud.calls.count(LAUNCH) == 1


def test_the_next_up_waits_for_a_launch_that_was_not_recorded(cloud):
    cloud.unlisted, held = 3, lease()
    first = launch(held)
    assert launch(held).id == first.id
    assert len(cloud.vms) == 1


def test_destroy_finds_a_launch_that_was_not_recorded(cloud):
    cloud.unlisted, held = 3, lease()
    launch(held)
    LEASE.delete(held.id, held.outs)
    assert [vm.status for vm in cloud.vms] == ["terminated"]


def launch_and_be_killed(cloud, monkeypatch, held):
    """The launch works, but its reply is lost and the run ends before the VM is listed."""
    cloud.faults[LAUNCH].append("lost")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(launches, "poll", lambda *_: sys.exit())
        launch(held)


@pytest.mark.parametrize("then", ["up", "destroy"])
def test_a_lost_launch_that_appears_late_is_found(cloud, monkeypatch, then):
    cloud.delay, held, clock = 301, lease(), time.time
    launch_and_be_killed(cloud, monkeypatch, held)
    monkeypatch.setattr("time.time", lambda: clock() + 300)
    if then == "up":
        assert [launch(held).id] == [vm.uuid for vm in cloud.vms]
    else:
        LEASE.delete(held.id, held.outs)
        assert (len(cloud.vms), cloud.billing, cloud.keys) == (1, [], [])


@pytest.mark.parametrize("then", ["refresh", "destroy"])
def test_an_answered_launch_that_appears_late_is_not_taken_for_gone(cloud, then):
    cloud.delay = 0.5
    instance = launch(lease())
    if then == "refresh":
        assert INSTANCE.read(instance.id, instance.outs).id == instance.id
    else:
        INSTANCE.delete(instance.id, instance.outs)
        assert cloud.billing == []


def test_a_launch_that_outlasts_the_wait_is_never_silent(cloud, monkeypatch, capsys):
    cloud.delay, held = 3600, lease()
    launch_and_be_killed(cloud, monkeypatch, held)
    later = time.time() + launches.APPEAR_SECONDS
    monkeypatch.setattr("time.time", lambda: later)
    cloud.delay = 0
    second = launch(held)
    assert "If one appears later, it will bill" in capsys.readouterr().err
    cloud.vms[0].listed_from = 0
    INSTANCE.read(second.id, second.outs)
    assert f"{cloud.vms[0].uuid} ({held.id}) is unused and billing" in capsys.readouterr().err
    LEASE.delete(held.id, held.outs)
    assert (cloud.billing, cloud.keys) == ([], [])


def test_a_refused_launch_leaves_nothing_to_wait_for(cloud):
    held = lease()
    failure(lambda: launch(held, image=1))
    assert [key["public_key"] for key in cloud.keys] == [KEY]


@pytest.mark.parametrize(("cents", "text"), [(274, "costs $2.74 an hour"), (None, "no price")])
def test_a_dearer_or_unpriced_vm_is_not_launched(cloud, cents, text):
    held = lease(max_hourly_price=2.73)
    cloud.prices["gpu_1x_h100"] = cents
    assert text in failure(lambda: lease(max_hourly_price=2.73))
    assert text in failure(lambda: launch(held, max_hourly_price=2.73))
    assert (cloud.vms, cloud.keys) == ([], [])
    launch(held)
    assert len(cloud.billing) == 1


def test_a_new_price_limit_leaves_a_running_vm_alone(cloud):
    held = lease()
    assert not LEASE.diff(held.id, held.outs, held.outs | {"max_hourly_price": 1}).changes


def test_other_vms_and_keys_are_left_alone(cloud):
    other = launch(lease())
    cloud.vms.append(api.Vm("gpu"))
    boot(other)
    keys, held = list(cloud.keys), lease()
    mine = launch(held)
    boot(mine)
    assert cloud.keys == keys
    INSTANCE.delete(mine.id, mine.outs)
    LEASE.delete(held.id, held.outs)
    assert [vm.uuid for vm in cloud.billing] == [other.id, cloud.vms[1].uuid]
    assert cloud.keys == keys


def test_a_vm_renamed_in_the_dashboard_is_still_terminated(cloud):
    boot(instance := launch(lease()))
    cloud.vms[0].name = "renamed"
    INSTANCE.delete(instance.id, instance.outs)
    assert cloud.billing == []


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"token": "wrong-0123456789"}, "The token is not valid"),
        ({"token": ""}, "massedComputeToken is missing"),
        ({"token": "a\n0123456789"}, "is not a token"),
        ({"token": api.READ_ONLY_TOKEN}, "The token is read-only"),
        ({"product": "gpu_2x_h100"}, "gpu_2x_h100 is out of stock"),
        ({"product": "h100"}, "In stock: gpu_1x_h100 (any, us-central-3)."),
        ({"region": "moon"}, "out of stock in moon"),
        ({"image": 1}, "not every image fits"),
        ({"public_keys": [], "private_key": "junk"}, "sshPrivateKey cannot be read"),
    ],
)
def test_mistakes_launch_nothing(cloud, change, text):
    cloud.stock["gpu_2x_h100"] = 0
    assert text in failure(lambda: launch(lease(**change), **change))
    assert cloud.vms == []


def test_an_account_without_billing_is_told_so(cloud):
    cloud.faults[LAUNCH].append(402)
    assert "automatic recharge" in failure(lambda: launch(lease()))


def test_passing_errors_are_retried_and_lasting_ones_never_read_as_gone(cloud):
    instance = launch(lease())
    cloud.faults[LIST] = [429, 503, "lost"]
    assert INSTANCE.read(instance.id, instance.outs).id == instance.id
    for faults, text in (([503] * 4, "503"), (["garbled"], "not understood"), ([404], "404")):
        cloud.faults[LIST] = faults
        assert text in failure(lambda: INSTANCE.read(instance.id, instance.outs))


def test_a_vanished_vm_is_noticed(cloud, impatient):
    instance = launch(lease())
    cloud.vms.clear()
    gone = INSTANCE.read(instance.id, instance.outs)
    assert (gone.id, gone.outs) == ("", {})
    assert "up --refresh" in failure(lambda: boot(instance))
    INSTANCE.delete(instance.id, instance.outs)
    assert TERMINATE not in cloud.calls


@pytest.mark.parametrize(
    ("status", "said"), [("rented", "did not answer on SSH"), ("Stopped", "state 'stopped'")]
)
def test_a_vm_that_never_boots_is_terminated_and_the_next_up_tries_another(
    cloud, impatient, status, said
):
    held, working = lease(), cloud.on_launch
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cloud.on_launch = lambda vm: f"127.0.0.1:{closed.getsockname()[1]}"
        cloud.dialect = api.Dialect(running=status)
        shown = failure(lambda: launch(held))
    assert (said in shown, "bills no more" in shown, cloud.billing) == (True, True, [])
    cloud.on_launch, cloud.dialect = working, api.Dialect()
    assert [launch(held).id] == [vm.uuid for vm in cloud.billing]


def test_a_dead_vm_that_cannot_be_terminated_is_said_to_bill(cloud, impatient):
    cloud.dialect, cloud.faults[TERMINATE], held = api.Dialect(running="error"), [500] * 4, lease()
    assert "still billing" in failure(lambda: launch(held))
    LEASE.delete(held.id, held.outs)
    assert cloud.billing == []


def test_a_newer_token_never_makes_a_billing_vm_look_gone(cloud, monkeypatch):
    instance = launch(lease())
    cloud.tokens, cloud.strangers = {"rotated"}, {"stranger"}
    assert "--run-program" in failure(lambda: INSTANCE.delete(instance.id, instance.outs))
    monkeypatch.setenv("MASSED_COMPUTE_API_KEY", "stranger")
    assert "another account's" in failure(lambda: INSTANCE.delete(instance.id, instance.outs))
    monkeypatch.setenv("MASSED_COMPUTE_API_KEY", "rotated")
    INSTANCE.delete(instance.id, instance.outs)
    assert cloud.billing == []


def test_destroy_fails_while_the_vm_stays(cloud, impatient):
    instance = launch(lease())
    cloud.faults[TERMINATE] = [500] * 4
    assert "still billing" in failure(lambda: INSTANCE.delete(instance.id, instance.outs))
    cloud.ending = 100
    assert "still listed" in failure(lambda: INSTANCE.delete(instance.id, instance.outs))


def test_a_token_may_be_rotated_but_not_swapped_for_another_accounts(cloud):
    held = lease()
    launch(held)
    cloud.strangers.add("stranger")
    swapped, rotated = (held.outs | {"token": token} for token in ("stranger", "rotated"))
    assert "does not have" in failure(lambda: LEASE.update(held.id, held.outs, swapped))
    cloud.tokens = {"rotated"}
    assert LEASE.update(held.id, held.outs, rotated).outs["token"] == "rotated"
    cloud.vms.clear()
    assert LEASE.update(held.id, held.outs, rotated).outs["token"] == "rotated"


@pytest.mark.parametrize("passphrase", ["", "words"])
def test_the_key_is_the_public_half_of_the_private_one(cloud, tmp_path, passphrase):
    key = make_key(tmp_path / "key", passphrase=passphrase)
    instance = launch(lease(), public_keys=[], private_key=key.read_text())
    (registered,) = cloud.vms[0].public_keys
    assert registered.split()[:2] == key.with_suffix(".pub").read_text().split()[:2]
    assert "PRIVATE" not in str(instance.outs)


def test_or_else_the_one_that_ssh_would_use(cloud, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"IdentityFile {tmp_path}/key\n")
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    assert "no SSH key" in failure(lambda: launch(lease(), public_keys=[]))
    public = subprocess.check_output(["ssh-keygen", "-yf", make_key(tmp_path / "key")], text=True)
    launch(lease(), public_keys=[])
    assert [vm.public_keys for vm in cloud.vms] == [[public.strip()]]
