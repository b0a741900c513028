"""SSH and sudo as people have them, and secrets that stay secret. The tests run in order."""

import dataclasses
import json
import threading
import time

import pytest

from lab import hub, spec
from lab.observe import chat
from lab.snapshot import snapshot
from lab.system import run, wait_until

PASSWORDS = {"h100": 'it\'s a "canary" $PASS %s', "gate": "another canary"}
PASSPHRASE = "canary passphrase"


@pytest.fixture(scope="module")
def host(lab):
    """Behind a jump host, on another port, and unknown to known_hosts."""
    host, _ = lab.boot(*(spec.h100(name, sudo_password=each) for name, each in PASSWORDS.items()))
    host.ssh("echo Port 2222 >/etc/ssh/sshd_config.d/port.conf; systemctl restart ssh")
    host.ssh("sed -i '1i echo Welcome' /home/Ubuntu/.bashrc")
    host.fault("behind-jump")
    lab.user.known_hosts.write_text("")
    lab.user.alias(host, Port=2222, ProxyJump="gate")
    return host


@pytest.fixture(scope="module")
def before(host):
    return snapshot(host)


@pytest.fixture(scope="module")
def stack(lab, before):
    return lab.stack("h100")


@pytest.fixture
def agent(lab):
    socket = lab.user.home / "agent"
    with lab.popen("ssh-agent", "-D", "-a", socket) as process:
        wait_until(socket.exists, "the agent")
        yield {"SSH_AUTH_SOCK": str(socket)}
        process.terminate()


def keygen(lab, name, *options):
    key = lab.user.home / name
    run("ssh-keygen", "-q", "-f", key, *(options or ("-t", "ed25519", "-N", "")))
    return key


def error(stack):
    up = stack.up(check=False)
    assert not up.ok
    assert "Traceback" not in up.output
    return up.errors[0]


def with_new_login_details(stack, host):
    """Makes a Command log in, which an `up` with nothing to do would not."""
    starts = len(host.starts())
    stack.configure(stallSeconds=int(stack.settings().get("stallSeconds", 100)) + 1)
    assert stack.up().changes["model-activate"] == "update"
    assert len(host.starts()) == starts


def test_a_wrong_login_gets_the_copy_id_line_and_the_capital_u(stack):
    stack.configure(hosts=[{"name": "h100", "ssh": "ubuntu@h100"}])
    message = error(stack)
    assert "ssh-copy-id ubuntu@h100" in message
    assert "`Ubuntu`" in message
    stack.configure(hosts=[{"name": "h100"}])


def test_sudo_without_the_right_password_says_which_secret_to_set(stack, host, before):
    assert "pulumi config set --secret sudoPassword" in error(stack)
    stack.secret("sudoPassword", PASSWORDS["gate"])
    assert "rejects the password" in error(stack)
    assert snapshot(host) == before


def test_no_secret_shows_anywhere_on_failure_or_success(lab, stack, host):
    key = keygen(lab, "ci", "-t", "rsa", "-N", PASSPHRASE)
    host.authorize(key.with_suffix(".pub").read_text())
    lab["gate"].authorize(key.with_suffix(".pub").read_text())
    secrets = {
        "sshPrivateKey": key.read_text(),
        "sshKeyPassphrase": PASSPHRASE,
        "sudoPassword-h100": PASSWORDS["h100"],
        "hfToken": hub.TOKEN,
    }
    for name, value in secrets.items():
        stack.secret(name, value)
    stack.configure(model=hub.GATED)
    lab.user.key.rename(lab.user.home / "own")

    seen, done = set(), threading.Event()

    def watch_processes():
        while not done.wait(0.03):
            seen.update(run("ps", "-eww", "-o", "args").stdout.splitlines())

    watcher = threading.Thread(target=watch_processes)
    watcher.start()
    try:
        host.fault("fail-start")
        failed = stack.up(check=False)
        host.clear("fail-start")
        said = failed.output + stack.up().output
    finally:
        done.set()
        watcher.join()
    assert "no earlier release" in failed.errors[0]
    assert any("hf download" in line for line in seen)
    files = "/etc /var/lib/trtllm-deploy /run/trtllm-deploy /var/lib/docker/containers /home"
    canaries = ["canary", hub.TOKEN, key.read_text().splitlines()[-3]]
    for canary in canaries:
        assert canary not in "\n".join([said, *seen, json.dumps(stack.export())])
        assert canary not in host.ssh("journalctl -o verbose").stdout
        assert host.ssh(f'grep -rlsF -D skip -e "$1" {files}', canary, check=False).stdout == ""
    assert "[secret]" not in failed.errors[0]


def test_an_encrypted_key_works_from_an_agent_that_has_many(lab, stack, host, agent):
    for name in ("sshPrivateKey", "sshKeyPassphrase"):
        stack.pulumi("config", "rm", name)
    key = lab.user.home / "ci"
    lab.user.alias(host, Port=2222, ProxyJump="gate", IdentityFile=key)
    lab.user.alias(lab["gate"], IdentityFile=key)
    stack.configure(stallSeconds=99)
    assert f"ssh-add {key}" in error(stack)

    lab.run("ssh-add", *(keygen(lab, f"other{number}") for number in range(8)), env=agent)
    askpass = lab.user.home / "askpass"
    askpass.write_text(f"#!/bin/sh\necho {PASSPHRASE}\n")
    askpass.chmod(0o700)
    lab.run(
        "ssh-add", key, env=agent | {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
    )
    with_new_login_details(dataclasses.replace(stack, env=agent), host)


def test_a_stale_agent_and_a_new_token_do_no_harm(lab, stack, host):
    lab.user.alias(host, Port=2222, ProxyJump="gate", IdentityFile=lab.user.home / "own")
    lab.user.alias(lab["gate"], IdentityFile=lab.user.home / "own")
    stack.secret("hfToken", hub.TOKEN_WITHOUT_ACCESS)  # the model is cached
    with_new_login_details(dataclasses.replace(stack, env={"SSH_AUTH_SOCK": "/gone"}), host)


def test_a_second_stack_is_refused_and_its_destroy_is_harmless(lab, stack, host):
    other = lab.stack("qwen-fp8")
    other.configure(hosts=[{"name": "h100"}])
    other.secret("sudoPassword", PASSWORDS["h100"])
    message = error(other)
    assert "trtllm/h100 holds this host" in message
    assert "node uninstall" in message
    other.destroy()
    assert chat(host, 8000)


def test_a_teammate_previews_and_updates_without_a_restart(lab, stack, host):
    teammate = lab.teammate()
    teammate.alias(host, Port=2222, ProxyJump="gate")
    theirs = dataclasses.replace(stack, user=teammate)
    assert theirs.preview(offline=True).changes == {}
    with_new_login_details(theirs, host)
    assert "ssh-ed25519" not in stack.file.read_text()


def test_a_silent_host_behind_a_jump_does_not_hold_destroy_up(lab, stack, host):
    host.fault("silent")
    started = time.monotonic()
    destroy = stack.destroy(check=False)
    assert time.monotonic() - started < 30  # the promised deadline, not a measure of speed
    assert "FORGET_UNREACHABLE" in destroy.errors[0]
    host.clear("silent")


def test_a_teammate_destroys(lab, stack, host, before):
    dataclasses.replace(stack, user=lab.teammate()).destroy()
    assert [each for each in snapshot(host) ^ before if "authorized_keys" not in each] == []
