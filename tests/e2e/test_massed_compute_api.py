"""The rules about money, under the real engine and against the stand-in API."""

import json
import os
import signal
import subprocess
import threading

import pytest

from lab import massed_compute as api
from lab.plugins import loopback, workspace

PROGRAM = """
import os
import pulumi
from trtllm_deploy.rented_vm import RentedVm, keeping_vms
from trtllm_deploy.settings import MassedCompute

machine = MassedCompute(product=os.environ["PRODUCT"], image=184)
access = {"token": os.environ["TOKEN"], "private_key": os.environ["KEY"]}
for name, opts in keeping_vms(dict.fromkeys(os.environ["HOSTS"].split(), machine)).items():
    vm = RentedVm(name, machine=machine, **access, opts=opts)
    pulumi.export(f"{name}-uuid", vm.uuid)
pulumi.export("ssh", vm.ssh)
pulumi.export("price", vm.hourly_price)
"""
UP = ("up", "--yes", "--skip-preview")
DESTROY = ("destroy", "--yes", "--skip-preview")


class Project:
    def __init__(self, folder, cloud):
        self.folder = folder
        self.env = workspace.project(folder, "rented", PROGRAM)
        self.env |= {"MASSED_COMPUTE_API_BASE_URL": cloud.url, "TOKEN": api.TOKEN, "HOSTS": "gpu"}
        self.env |= {"PRODUCT": "gpu_1x_h100", "KEY": loopback.make_key(folder / "key").read_text()}
        self.run("stack", "init", "test")

    def start(self, *arguments):
        return subprocess.Popen(
            ["pulumi", "--non-interactive", *arguments],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, fails=False):
        with self.start(*arguments) as process:
            said = process.communicate()[0]
        assert bool(process.returncode) == fails, said
        assert not any(word in said for word in (api.PASSWORD, api.TOKEN, "Traceback")), said
        return said


@pytest.fixture
def cloud():
    with api.greeter() as address, api.serve(api.Cloud(lambda vm: address)) as running:
        yield running


@pytest.fixture
def project(tmp_path, cloud):
    return Project(tmp_path, cloud)


def test_one_vm_at_a_time_from_preview_to_destroy(project, cloud):
    working, project.env = project.env, project.env | {"TOKEN": "", "KEY": ""}
    assert "gpu_1x_h100" in project.run("preview", "--diff")
    assert cloud.calls == []

    project.env = working
    cloud.faults["POST /instance/launch"].append("lost")
    project.run(*UP)
    (first,) = cloud.vms
    outputs = json.loads(project.run("stack", "output", "--json"))
    assert outputs == {"ssh": f"Ubuntu@{first.address}", "price": 2.73, "gpu-uuid": first.uuid}

    # A teammate with another key and a newer token.
    cloud.tokens = {"rotated"}
    project.env |= {"KEY": loopback.make_key(project.folder / "mate").read_text()}
    project.env |= {"TOKEN": "rotated"}
    assert "replace" not in project.run("up", "--yes")
    assert cloud.vms == cloud.billing == [first]

    cloud.vms.clear()
    project.run(*UP, "--refresh")
    (second,) = cloud.vms

    boot, billing_at_launch = cloud.on_launch, []
    cloud.on_launch = lambda vm: billing_at_launch.extend(cloud.billing) or boot(vm)
    project.env["PRODUCT"], cloud.stock["gpu_2x_h100"] = "gpu_2x_h100", 0
    assert "out of stock" in project.run(*UP, fails=True)
    assert cloud.billing == [second]
    cloud.stock["gpu_2x_h100"] = 1
    project.run(*UP)
    assert (billing_at_launch, [vm.product for vm in cloud.billing]) == ([], ["gpu_2x_h100"])

    state = subprocess.check_output(
        ["pulumi", "stack", "export", "--show-secrets"], cwd=project.folder, env=project.env
    )
    assert api.PASSWORD.encode() not in state
    for saved in (project.folder / "state").rglob("*.json"):
        assert not any(word in saved.read_text() for word in (api.TOKEN, "rotated", "PRIVATE"))

    cloud.tokens = {"newest"}
    assert "config set --secret massedComputeToken --stack test" in project.run(
        *DESTROY, fails=True
    )
    project.run("config", "set", "--secret", "massedComputeToken", "newest")
    project.run(*DESTROY)
    assert (cloud.billing, cloud.keys) == ([], [])


def test_a_renamed_host_keeps_its_vm(project, cloud):
    def vms(hosts):
        project.env["HOSTS"] = hosts
        project.run(*UP)
        outputs = json.loads(project.run("stack", "output", "--json"))
        return [outputs[f"{name}-uuid"] for name in hosts.split()]

    one, two = vms("one two")
    assert vms("two first") == [two, one]
    assert vms("first") == [one]
    assert ([vm.uuid for vm in cloud.billing], len(cloud.vms)) == ([one], 2)


def descendants(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = [tuple(map(int, line.split())) for line in table.splitlines()]
    found = [pid]
    for parent in found:
        found.extend(child for child, its_parent in pairs if its_parent == parent)
    return found


@pytest.mark.parametrize(("then", "billing"), [(UP, 1), (DESTROY, 0)], ids=["up", "destroy"])
def test_a_run_killed_during_the_launch_loses_no_vm(project, cloud, then, billing):
    boot, launching, killed = cloud.on_launch, threading.Event(), threading.Event()

    def slow_launch(vm):
        launching.set()
        killed.wait()
        return boot(vm)

    cloud.on_launch, cloud.unlisted = slow_launch, 1
    with project.start(*UP) as process:
        while not launching.wait(0.1):
            assert process.poll() is None, process.stdout.read()
        for pid in descendants(process.pid):
            os.kill(pid, signal.SIGKILL)
    killed.set()
    project.run("cancel", "--yes")
    project.run(*then)
    assert (len(cloud.vms), len(cloud.billing)) == (1, billing)
