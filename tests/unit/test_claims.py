"""Whose host it is and who has root on it, through the real providers."""

import pytest

from lab.memory.stacks import Stack
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Absent, Failure
from trtllm_deploy.providers.cleanup import FORGET, CleanupProvider


@pytest.fixture
def stack(host):
    deployed = Stack(host, "spark")
    deployed.up()
    return deployed


def take_over(host):
    other = Stack(host, "other")
    other.up(take_over=host.module("host.ledger").read().stack)
    return other


def test_a_takeover_must_name_the_holder(host, stack):
    with pytest.raises(Failure, match="holds this host") as refusal:
        Stack(host, "other").up(take_over="1")
    assert "pulumi destroy" not in str(refusal.value)


def test_a_takeover_stops_the_former_holders_services_and_keeps_its_data(host, stack):
    ledger = host.module("host.ledger")
    ledger.hold("gateway", "api")
    ledger.own("gateway", host.path("/var/lib/ca"))
    host.write("/var/lib/ca/root.crt", "trusted")
    ledger.write("gateway", host.path("/var/lib/ca/keys"), "their keys")
    ledger.note("gateway", "container", "proxy")
    start = host.module("host.docker").run_command("proxy", "--detach")
    host.run(*start, host.serving().image, "sleep", "infinity")
    host.module("serving.links.far_end").link_admit(protocol.Admit("first", "ssh-ed25519 AAAA"))
    assert "AAAA" in host.read("/home/ada/.ssh/authorized_keys")

    take_over(host)
    assert list(host.docker.containers) == ["trtllm-openai"]
    assert host.docker.starts[0] == host.serving()
    assert not {"/var/lib/ca/keys", "/home/ada/.ssh/authorized_keys"} & host.snapshot()
    assert host.read("/var/lib/ca/root.crt") == "trusted"


def test_a_takeover_stops_the_models_that_the_new_stack_lacks(host):
    theirs = Stack(host, "spark")
    theirs.models = {"chat": {}, "code": {}}
    theirs.up()
    other = Stack(host, "other")
    other.models = {"chat": {}}
    other.up(take_over=host.module("host.ledger").read().stack)
    host.reboot()
    host.sleep(30)
    assert list(host.docker.containers) == ["trtllm-model-chat"]
    assert host.verb("inspect")["findings"] == []


def test_a_lost_ledger_is_rebuilt_without_a_restart(host, stack):
    for file in host.root.rglob("ledger.json"):
        file.write_text("{")
    with pytest.raises(Failure, match="TAKE_OVER=unknown"):
        Stack(host, "spark").up()
    stack.refresh()
    stack.up(take_over="unknown")
    assert host.docker.starts == [host.serving()]


def test_a_cleanup_whose_part_changes_removes_the_former_part(host, stack):
    _, inputs, outputs = stack.state["model"]
    moved = inputs | {"claim": inputs["claim"] | {"part": "model@chat"}}
    with stack.running():
        serial = CleanupProvider().update("id", outputs, moved).outs["serial"]
    assert serial != outputs["serial"]
    assert host.docker.containers == {}


def delete(stack, name, error, env=(), **changes):
    def fail(*_, **__):
        raise error

    stack.session.run = fail
    with stack.running(env):
        CleanupProvider().delete("id", stack.state[name][2] | changes)


def test_the_remedy_for_an_unreachable_host_lets_go_of_that_host_and_destroys_nothing(stack):
    with pytest.raises(Failure, match=f"`export {FORGET}=h100`") as failure:
        delete(stack, "cleanup", Absent("No answer."), {FORGET: "another"})
    assert "destroy" not in str(failure.value)
    for value in ("h100", "1"):
        delete(stack, "cleanup", Absent("No answer."), {FORGET: value})
        assert "Let go of h100" in stack.said


@pytest.mark.parametrize(
    ("name", "error"), [("model", Absent("Off.")), ("model", Failure()), ("cleanup", Failure())]
)
def test_a_cleanup_on_a_rented_vm_fails_unless_the_whole_vm_is_gone(stack, name, error):
    with pytest.raises(Failure, match=FORGET):
        delete(stack, name, error, rented=True)
    delete(stack, "cleanup", Absent("Off."), rented=True)


def with_root(host):
    rules = [line.split()[0] for line in host.read(paths.SUDOERS).splitlines()]
    assert rules == list(host.verb("status", user=rules[0])["sudo"])
    return rules


def test_only_the_logins_that_the_stack_names_keep_root(host):
    for user in ("bob", "eve"):
        host.add_user(user)
    in_group = host.module("lifecycle.docker_group").has
    host.install(user="ada", docker_group=True, logins=["eve"])
    host.install(user="bob", docker_group=True, logins=["ada", "eve"])
    assert (with_root(host), in_group("ada")) == (["ada", "bob"], True)
    (warning,) = host.install(user="bob", docker_group=True)["warnings"]
    assert warning.startswith("ada has lost the sudo rule")
    assert (with_root(host), in_group("ada"), in_group("bob")) == (["bob"], False, True)


def test_the_first_login_has_root_only_while_other_hosts_log_in_as_it(host):
    host.add_user("bob")
    host.install(user="ada")
    host.install(user="bob")
    host.verb("link-admit", protocol.Admit("first", "ssh-ed25519 AAAA"), user="bob")
    host.install(user="bob")
    assert with_root(host) == ["ada", "bob"]
    link = protocol.Cleanup("trtllm/test", protocol.link_login_part("first"), "first")
    host.verb("cleanup", link, user="bob")
    assert with_root(host) == ["bob"]
