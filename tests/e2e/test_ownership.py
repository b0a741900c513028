"""A host has one owner, whatever the stacks are called and whoever runs them."""

import dataclasses

from lab.deployed import logs_in_without_a_restart
from lab.observe import chat, containers
from lab.system import STATE
from lab.team import KEY


def test_a_second_stack_is_refused_and_its_destroy_is_harmless(lab, h100):
    other = lab.stack("qwen-fp8")
    message = other.failed_up()
    assert "trtllm/h100 holds this host" in message
    assert "node uninstall" in message
    other.destroy("--remove")
    assert chat(h100.head, 8000)


def test_a_stack_of_the_same_name_is_refused_until_it_takes_the_host_over(h100):
    first, host = h100.stack, h100.head
    first.secret("apiKey", KEY)
    first.configure(expose="lan")
    first.up()
    first.configure(expose=None)
    starts = len(host.starts())
    assert "trtllm-gateway" in containers(host)
    (STATE / "other-backend").mkdir()
    twin = the_twin(first)
    twin.user.run("pulumi", "stack", "init", "h100", env=twin.env)

    assert "this stack's name, but another state" in twin.up(check=False).errors[0]
    assert "Nothing was removed" in twin.destroy().output
    assert "Took h100 over" in twin.paste(twin.up(check=False).errors[0], "TAKE_OVER").output
    assert containers(host) == ["trtllm-openai"]
    assert "gateway" not in host.ssh("systemctl list-units --no-legend 'trtllm-*'").stdout

    with first.trying(env={"CHANGED": "1"}):
        assert "holds this host" in first.up(check=False).output
    first.destroy()
    assert (len(host.starts()), bool(chat(host, 8000))) == (starts, True)


def the_twin(stack):
    return dataclasses.replace(stack, env={"PULUMI_BACKEND_URL": f"file://{STATE}/other-backend"})


def test_a_teammate_renames_previews_updates_without_a_restart_and_destroys(lab, h100):
    holder, host = the_twin(h100.stack), h100.head
    holder.pulumi("stack", "rename", "production")
    theirs = dataclasses.replace(holder, name="production", user=lab.teammate())
    assert "model-activate" not in theirs.up().changes
    assert "trtllm/production@" in host.path("/etc/trtllm-deploy/ledger.json").read_text()
    assert theirs.preview(offline=True).changes == {}
    assert logs_in_without_a_restart(theirs, host)
    assert "ssh-ed25519" not in theirs.file.read_text()
    theirs.destroy()
    assert [each for each in h100.left_behind(host) if "authorized_keys" not in each] == []
