"""State in the early format, through the real providers. tests/compat upgrades real hosts."""

import copy
import dataclasses

import pytest

from lab.memory.stacks import Stack
from trtllm_deploy.node import migration, protocol
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.ssh.ssh_config import Hop, Login


@pytest.fixture
def old(host):
    """A deployed stack whose claim has no id, neither in state nor on the host."""
    stack = Stack(host, "spark")
    stack.up()
    del stack.state["claim"]
    for _, inputs, outputs in filter(lambda each: each[0], stack.state.values()):
        for props in (inputs, outputs):
            props.pop("claimId", None)
            props.get("claim", {}).pop("id", None)
    with host.module("host.ledger").edit() as ledger:
        ledger.stack = "trtllm/spark"
    return stack


def test_of_two_states_with_one_name_the_first_to_upgrade_keeps_the_host(host, old):
    twin = Stack(host, "spark")
    twin.state = copy.deepcopy(old.state)
    old.up()
    twin.destroy()
    assert "holds this host" in twin.said
    assert host.docker.starts == [host.serving()]


def test_a_new_state_does_not_inherit_a_claim_by_its_name(host, old):
    with pytest.raises(Failure, match="TAKE_OVER=trtllm/spark pulumi up --refresh"):
        Stack(host, "spark").up()


def test_the_run_that_upgrades_can_also_rename_and_remove_a_part(host, old):
    old.name, old.models = "production", {"chat": {}}
    old.up()
    assert set(host.module("host.ledger").read().owners) == {"host", "model@chat"}
    assert "trtllm-openai" not in host.docker.containers


def test_a_stored_jump_host_is_kept_for_a_teammate_who_lacks_its_alias():
    host, jump = Hop("spark", "192.0.2.1", 22, "ada", "key"), Hop("gate", "192.0.2.9", 22, "bob")
    stored = {"name": "a", "host": dataclasses.asdict(host), "machine": "m"}
    stored["jump"] = dataclasses.asdict(jump) | {"host_key": "pinned"}
    props = migration.of_state({"login": stored})
    assert protocol.decode(Login, props["login"]) == Login("a", host, [jump], "m")
    assert migration.of_state(props) == props
