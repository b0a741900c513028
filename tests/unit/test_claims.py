"""Whose host it is, through the real providers, and the folder of the SSH agents."""

import copy

import pytest

from lab.memory.stacks import Stack
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.providers.cleanup import CleanupProvider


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
