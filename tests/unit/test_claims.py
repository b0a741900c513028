"""Whose host it is, through the real providers, and the folder of the SSH agents."""

import copy
import os
import subprocess
import sys

import pytest

from lab.memory.stacks import Stack
from lab.system import wait_until
from trtllm_deploy._steps import hooks
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.providers.cleanup import CleanupProvider
from trtllm_deploy.ssh import local_tools, socket_folder


@pytest.fixture
def old(host):
    """A stack that 0.1.0 deployed, about to be run with today's code."""
    stack = Stack(host, "spark", released=True)
    stack.up()
    stack.released = False
    return stack


def test_of_two_states_from_0_1_0_with_one_name_the_first_to_upgrade_keeps_the_host(host, old):
    twin = Stack(host, "spark")
    twin.state = copy.deepcopy(old.state)
    old.up()
    twin.destroy()
    assert "holds this host" in twin.said
    assert host.docker.starts == [host.serving()]


def test_a_new_state_does_not_inherit_a_claim_of_0_1_0_by_its_name(host, old):
    with pytest.raises(Failure, match="TAKE_OVER=trtllm/spark pulumi up --refresh"):
        Stack(host, "spark").up()


def test_the_run_that_upgrades_can_also_rename_and_remove_a_part(host, old):
    old.name, old.models = "production", {"chat": {}}
    old.up()
    assert set(host.module("host.ledger").read().owners) == {"host", "model@chat"}
    assert "trtllm-openai" not in host.docker.containers


def test_a_takeover_must_name_the_holder(host, old):
    old.up()
    with pytest.raises(Failure, match="holds this host"):
        Stack(host, "other").up(take_over="1")


def test_a_lost_ledger_is_rebuilt_without_a_restart(host, old):
    for file in host.root.rglob("ledger.json"):
        file.write_text("{")
    for run in (old.up, old.destroy):
        with pytest.raises(Failure, match="TAKE_OVER=unknown"):
            run()
    old.refresh()
    old.up(take_over="unknown")
    assert host.docker.starts == [host.serving()]


def test_a_cleanup_whose_part_changes_removes_the_former_part(host, old):
    old.up()
    _, inputs, outputs = old.state["model"]
    moved = inputs | {"claim": inputs["claim"] | {"part": "model@chat"}}
    with old.running():
        serial = CleanupProvider().update("id", outputs, moved).outs["serial"]
    assert serial != outputs["serial"]
    assert host.docker.containers == {}


def test_the_agents_folder_differs_between_states_and_survives_a_rename_or_an_upgrade():
    def folder(*claim):
        return hooks._folder(protocol.Claim(*claim), "h100")

    assert folder("trtllm/a", "1") == folder("trtllm/b", "1") != folder("trtllm/a", "2")
    released = f"/tmp/trtllm-deploy-{protocol.digest('trtllm', 'a', 'h100')}"
    assert folder("trtllm/a") == folder("trtllm/b", "1", "trtllm/a") == released


def test_a_second_run_leaves_the_folder_of_the_first_alone(tmp_path):
    folder = tmp_path / "agents"
    with socket_folder.held(folder):
        (folder / "host").touch()
        with pytest.raises(Failure, match="Wait for it"), socket_folder.held(folder):
            pass
        assert (folder / "host").exists()
    assert not folder.exists()


def test_another_users_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(Failure, match="sudo rm -r"), socket_folder.held(tmp_path):
        pass


def test_the_folder_goes_when_its_process_is_killed(tmp_path):
    program = (
        "import os, pathlib, sys; from trtllm_deploy.ssh.socket_folder import held\n"
        "with held(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -9
    wait_until(lambda: not tmp_path.exists(), "the folder to go", 10)


def test_a_local_program_that_hangs_ends_in_an_error():
    with pytest.raises(Failure, match="sleep did not finish"):
        local_tools.run("sleep", "60", seconds=0.05)
