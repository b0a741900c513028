"""The package away from this checkout, and on machines that do not exist at preview."""

import contextlib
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
from trtllm_deploy.node.protocol import paths


def copy_source(folder):
    """What the package is built from, as it is now and not as it was last committed."""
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


def init(venv, package, folder):
    """Installs the package, and has it write a project."""
    tools, project, source = venv / "bin", folder / "project", copy_source(folder / "source")
    run(tools / "pip", "uninstall", "--yes", "trtllm-deploy")
    run(tools / "pip", "install", "--no-compile", package(source))
    run(tools / "trtllm-deploy", "init", "h100", project)
    (project / ".venv").symlink_to(venv)
    run(tools / "pip", "install", "--requirement", project / "requirements.txt")
    assert list(venv.glob("lib/*/site-packages/trtllm_deploy/py.typed"))
    shutil.rmtree(source)
    return project


@pytest.fixture(scope="module")
def cloud(lab):
    """Each VM is a new machine, and may get the address of the one before."""
    lab.boot()
    with vendor(lab, "rented") as running:
        yield running


@contextlib.contextmanager
def vendor(lab, name):
    def boot(vm):
        (host,) = lab.add(spec.h100(name), introduce=False)
        for key in vm.public_keys:
            host.authorize(key)
        return host.address

    cloud = massed_compute.Cloud(on_launch=boot, on_terminate=lambda _: lab[name].remove())
    with contextlib.ExitStack() as serving:
        with lab.network():
            serving.enter_context(massed_compute.serve(cloud))
        yield cloud


def with_token(stack, cloud, key):
    stack.secret(key, massed_compute.TOKEN)
    return dataclasses.replace(stack, env={"MASSED_COMPUTE_API_BASE_URL": cloud.url})


@pytest.fixture(scope="module")
def rented(lab, cloud, venv, tmp_path_factory):
    """The example, in a project that the package wrote when installed from a wheel."""
    project = init(venv, wheel, tmp_path_factory.mktemp("wheel"))
    shutil.copy(CHECKOUT / "examples/Pulumi.rented.yaml", project)
    return with_token(new_stack(lab, "rented", project), cloud, "massedComputeToken")


def command(stack, *arguments):
    own = stack.project / ".venv/bin/trtllm-deploy"
    return stack.user.run(own, *arguments, cwd=stack.project, env=stack.env).stdout


def autostop(stack):
    return json.loads(command(stack, "autostop", "--idle-minutes", "1", "--yes", "--json"))


def test_from_a_wheel_a_rented_vm_serves_and_comes_back(lab, cloud, rented):
    rented.configure(monitoring={"prometheus": False})
    up, outputs = rented.up(), rented.outputs()
    own = json.loads(outputs["metricsTargets"])[0]
    scrape = f"curl -s {own['targets'][0]}{own['labels']['__metrics_path__']}"
    assert "trtllm_deploy_rented_cost_dollars{}" in lab["rented"].ssh(scrape).stdout
    assert models(lab["rented"], 8000) == [TINYLLAMA]
    assert outputs["hourlyPrice"] == 2.73
    assert massed_compute.PASSWORD not in up.output + json.dumps(rented.export())

    lab["rented"].remove()
    cloud.vms.clear()
    rented.up("--refresh")
    assert chat(lab["rented"], 8000)

    (vm,), (host,) = cloud.billing, rented.settings()["hosts"]
    rented.configure(hosts=[host | {"name": "renamed"}])
    rented.up()
    assert (cloud.vms, cloud.billing) == ([vm], [vm])
    assert command(rented, "chat", "Hello").strip()
    busy = autostop(rented)
    assert (busy["destroyed"], busy["idleMinutes"] < 1) == (False, True)


def test_from_git_a_project_deploys(lab, cloud, venv, tmp_path):
    (host,) = lab.add(spec.h100())
    stack = new_stack(lab, "h100", init(venv, git, tmp_path))
    stack.up()
    assert command(stack, "chat", "Hello").strip()
    stack.destroy("--remove")
    assert containers(host) == []


def test_a_users_own_program_takes_an_address_that_is_unknown_at_preview(lab, cloud, tmp_path):
    shutil.copy(CHECKOUT / "examples/library/__main__.py", tmp_path)
    (tmp_path / "Pulumi.yaml").write_text((CHECKOUT / "Pulumi.yaml").read_text())
    (tmp_path / ".venv").symlink_to(sys.prefix)
    with vendor(lab, "own") as account:
        stack = with_token(new_stack(lab, "own", tmp_path), account, "token")
        assert stack.preview(offline=True).changes["qwen-activate"] == "create"
        stack.up()
        assert models(lab["own"], 8000) == ["nvidia/Qwen3-8B-FP8"]
        assert stack.outputs()["tunnel"].endswith(f"Ubuntu@{lab['own'].address}")
        lab["own"].ssh("rm /home/Ubuntu/.ssh/authorized_keys")  # destroy needs no login
        stack.destroy()
    assert account.billing == []


def test_autostop_ends_the_vm_that_has_been_idle_meanwhile(lab, cloud, rented):
    """The supervisor's probes have gone on, and do not count as use."""

    def idle_seconds():
        return json.loads(lab["rented"].ssh(f"{paths.NODE} idleness").stdout)["seconds"]

    cloud.tokens = {"rotated"}
    rented.secret("massedComputeToken", "rotated")
    time.sleep(max(0, 60 - idle_seconds()))
    stopped = autostop(rented)
    assert (stopped["destroyed"], stopped["rented"]["renamed"]["cost"] > 0) == (True, True)
    assert (cloud.billing, cloud.keys, autostop(rented)["rented"]) == ([], [], {})
