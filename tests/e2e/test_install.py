"""The package away from this checkout, and on machines that do not exist at preview."""

import dataclasses
import json
import shutil
import sys
import time

import pytest

from lab import massed_compute, spec
from lab.observe import TINYLLAMA, chat, containers, models
from lab.previews import without_secrets
from lab.stack import Stack
from lab.system import CHECKOUT, run


@pytest.fixture
def source(tmp_path):
    """What the package is built from, as it is now and not as it was last committed."""
    folder = tmp_path / "source"
    shutil.copytree(CHECKOUT / "components", folder / "components")
    for name in ("pyproject.toml", "Pulumi.yaml", "__main__.py", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    for file in CHECKOUT.glob("Pulumi.*.yaml"):
        (folder / file.name).write_text(without_secrets(file))
    return folder


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def git(source):
    author = ("-c", "user.name=lab", "-c", "user.email=lab@example.com", "-c", "commit.gpgsign=0")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Release"]):
        run("git", "-C", source, *command)
    return f"git+{source.as_uri()}"


def new_stack(lab, name, project):
    lab.run("pulumi", "stack", "init", "--non-interactive", name, cwd=project)
    return Stack(name, lab.user, project)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An empty virtualenv. What the package depends on stays in it for the second install."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder


def init(venv, package, template, project):
    """Installs the package, and has it write a project."""
    tools = venv / "bin"
    run(tools / "pip", "uninstall", "--yes", "trtllm-deploy")
    run(tools / "pip", "install", "--no-compile", package)
    run(tools / "trtllm-deploy", "init", template, project)
    (project / ".venv").symlink_to(venv)
    run(tools / "pip", "install", "--requirement", project / "requirements.txt")
    assert list(venv.glob("lib/*/site-packages/trtllm_deploy/py.typed"))


@pytest.fixture(scope="module")
def host(lab):
    return lab.boot(spec.h100())[0]


@pytest.mark.parametrize("package", [wheel, git])
def test_a_project_outside_the_checkout_deploys(lab, host, venv, source, tmp_path, package):
    project = tmp_path / "project"
    init(venv, package(source), "h100", project)
    shutil.rmtree(source)

    stack = new_stack(lab, "h100", project)
    stack.up()
    assert lab.run(project / ".venv/bin/trtllm-deploy", "chat", "Hello", cwd=project).stdout.strip()
    stack.destroy("--remove")
    assert containers(host) == []


@pytest.fixture
def cloud(lab):
    """Each VM is a new machine, and may get the address of the one before."""
    lab.boot()

    def boot(vm):
        (host,) = lab.add(spec.h100("rented"), introduce=False)
        for key in vm.public_keys:
            host.authorize(key)
        return host.address

    vendor = massed_compute.Cloud(on_launch=boot, on_terminate=lambda _: lab["rented"].remove())
    with lab.network(), massed_compute.serve(vendor):
        yield vendor


def rented(stack, cloud, key):
    stack.secret(key, massed_compute.TOKEN)
    return dataclasses.replace(stack, env={"MASSED_COMPUTE_API_BASE_URL": cloud.url})


def test_a_rented_vm_serves_comes_back_and_never_outlasts_destroy(lab, cloud):
    stack = rented(lab.stack("rented"), cloud, "massedComputeToken")
    stack.configure(monitoring={"prometheus": False})
    up = stack.up()
    own = json.loads(stack.outputs()["metricsTargets"])[0]
    scrape = f"curl -s {own['targets'][0]}{own['labels']['__metrics_path__']}"
    assert "trtllm_deploy_rented_cost_dollars{}" in lab["rented"].ssh(scrape).stdout
    assert models(lab["rented"], 8000) == [TINYLLAMA]
    assert stack.outputs()["hourlyPrice"] == 2.73
    assert massed_compute.PASSWORD not in up.output + json.dumps(stack.export())

    lab["rented"].remove()
    cloud.vms.clear()
    stack.up("--refresh")
    assert chat(lab["rented"], 8000)

    def autostop(minutes):
        command = ("autostop", "--stack", "rented", "--idle-minutes", minutes, "--yes", "--json")
        return json.loads(lab.run("trtllm-deploy", *command, env=stack.env).stdout)

    (vm,), (host,) = cloud.billing, stack.settings()["hosts"]
    stack.configure(hosts=[host | {"name": "renamed"}])
    stack.up()
    assert (cloud.vms, cloud.billing) == ([vm], [vm])
    assert chat(lab["rented"], 8000)
    busy = autostop("1")
    assert (busy["destroyed"], busy["idleMinutes"] < 1) == (False, True)

    cloud.tokens = {"rotated"}
    stack.secret("massedComputeToken", "rotated")
    time.sleep(60 * (1 - busy["idleMinutes"]))  # the supervisor's probes go on meanwhile
    stopped = autostop("1")
    assert (stopped["destroyed"], stopped["rented"]["renamed"]["cost"] > 0) == (True, True)
    assert (cloud.billing, cloud.keys, autostop("1")["rented"]) == ([], [], {})


def test_a_users_own_program_takes_an_address_that_is_unknown_at_preview(lab, cloud, tmp_path):
    shutil.copy(CHECKOUT / "examples/library/__main__.py", tmp_path)
    (tmp_path / "Pulumi.yaml").write_text((CHECKOUT / "Pulumi.yaml").read_text())
    (tmp_path / ".venv").symlink_to(sys.prefix)
    stack = rented(new_stack(lab, "own", tmp_path), cloud, "token")
    assert stack.preview(offline=True).changes["qwen-activate"] == "create"
    stack.up()
    assert models(lab["rented"], 8000) == ["nvidia/Qwen3-8B-FP8"]
    assert stack.outputs()["tunnel"].endswith(f"Ubuntu@{lab['rented'].address}")
    lab["rented"].ssh("rm /home/Ubuntu/.ssh/authorized_keys")  # destroy needs no login
    stack.destroy()
    assert cloud.billing == []
