"""SSH and sudo as people have them, and secrets that stay secret."""

import contextlib
import dataclasses
import json
import threading
import time
from pathlib import Path

import pytest

from lab import deployed, hub, spec
from lab.deployed import logs_in_without_a_restart
from lab.snapshot import snapshot
from lab.system import NAME, run, wait_until, write

PASSWORDS = {"h100": 'it\'s a "canary" $PASS %s', "gate": "another canary"}
PASSPHRASE = "canary passphrase"


@pytest.fixture(scope="module")
def guarded(lab):
    """A new host that wants a sudo password, is unknown to known_hosts and is behind a jump."""
    hosts = (spec.h100(name, sudo_password=each) for name, each in PASSWORDS.items())
    stack, host = deployed.begin(lab, "h100", *hosts).stack, lab["h100"]
    host.ssh("echo Port 2222 >/etc/ssh/sshd_config.d/port.conf; systemctl restart ssh")
    host.fault("behind-jump")
    lab.user.alias(host, Port=2222, ProxyJump="gate")
    host.ssh("sed -i '1i echo Welcome' /home/Ubuntu/.bashrc")
    lab.user.known_hosts.write_text("")
    return stack, host


@contextlib.contextmanager
def ssh_agent(lab):
    socket = lab.user.home / "agent"
    with lab.popen("ssh-agent", "-D", "-a", socket) as process:
        try:
            wait_until(socket.exists, "the agent")
            yield {"SSH_AUTH_SOCK": str(socket)}
        finally:
            process.terminate()


def keygen(lab, name, *options):
    key = lab.user.home / name
    run("ssh-keygen", "-q", "-f", key, *(options or ("-t", "ed25519", "-N", "")))
    return key


def encrypted_key(lab):
    """A key that every host accepts, in place of the user's usual one."""
    key = keygen(lab, "ci", "-t", "rsa", "-b", "2048", "-N", PASSPHRASE)
    for host in lab.hosts:
        host.authorize(key.with_suffix(".pub").read_text())
    lab.user.key.unlink()
    return key


@contextlib.contextmanager
def command_lines():
    """Collects what `ps` would show of this lab's processes."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.03):
            for process in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):  # it has just ended
                    line = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
                    if line and line not in seen and NAME in (process / "cgroup").read_text():
                        seen.add(line)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


def test_a_wrong_login_or_sudo_password_gets_its_remedy_and_changes_nothing(guarded):
    stack, host = guarded
    before = snapshot(host)
    stack.configure(hosts=[{"name": "h100", "ssh": "ubuntu@h100"}])
    message = stack.failed_up()
    assert "ssh-copy-id ubuntu@h100" in message
    assert "`Ubuntu`" in message

    stack.configure(hosts=[{"name": "h100"}])
    assert "pulumi config set --secret sudoPassword" in stack.failed_up()
    stack.secret("sudoPassword", PASSWORDS["gate"])
    assert "rejects the password" in stack.failed_up()
    assert snapshot(host) == before


def test_no_secret_shows_anywhere_on_failure_or_success(lab, guarded):
    stack, host = guarded
    key = encrypted_key(lab)
    secrets = {
        "sshPrivateKey": key.read_text(),
        "sshKeyPassphrase": PASSPHRASE,
        "sudoPassword-h100": PASSWORDS["h100"],
        "hfToken": hub.TOKEN,
    }
    for name, value in secrets.items():
        stack.secret(name, value)
    stack.configure(model=hub.GATED)

    with command_lines() as seen:
        host.fault("fail-start")
        failed = stack.up(check=False)
        host.clear("fail-start")
        said = failed.output + stack.up().output
    assert "no earlier release" in failed.errors[0]
    assert "[secret]" not in failed.errors[0]
    assert any("fetch-model" in line for line in seen)
    journal = host.ssh("journalctl -o verbose").stdout
    visible = "\n".join([said, *seen, json.dumps(stack.export()), journal])
    files = "/etc /var/lib/trtllm-deploy /run/trtllm-deploy /var/lib/docker/containers /home"
    for canary in ("canary", hub.TOKEN, key.read_text().splitlines()[-3]):
        assert canary not in visible
        assert host.ssh(f'grep -rlsF -D skip -e "$1" {files}', canary, check=False).stdout == ""

    stack.secret("hfToken", hub.TOKEN_WITHOUT_ACCESS)  # harmless, since the model is cached
    assert logs_in_without_a_restart(
        dataclasses.replace(stack, env={"SSH_AUTH_SOCK": "/gone"}), host
    )


def test_an_encrypted_key_works_through_a_jump_from_an_agent_that_has_many(lab, guarded):
    (stack, host), gate, key = guarded, lab["gate"], lab.user.home / "ci"
    stack.configure(sshPrivateKey=None, sshKeyPassphrase=None)
    lab.user.alias(host, Port=2222, ProxyJump="gate", IdentityFile=key)
    lab.user.alias(gate, IdentityFile=key)
    assert f"ssh-add {key}" in stack.failed_up()

    askpass = lab.user.home / "askpass"
    write(askpass, f"#!/bin/sh\necho {PASSPHRASE}\n", 0o700)
    with ssh_agent(lab) as agent:
        lab.run("ssh-add", *(keygen(lab, f"other{number}") for number in range(8)), env=agent)
        asking = {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
        lab.run("ssh-add", key, env=agent | asking)
        assert logs_in_without_a_restart(dataclasses.replace(stack, env=agent), host)


def test_a_certificate_logs_in_to_a_local_name_through_a_proxy_command_and_two_jumps(lab, guarded):
    (stack, host), key, authority = guarded, keygen(lab, "work"), keygen(lab, "authority")
    run("ssh-keygen", "-qs", authority, "-I", "me", "-n", "Ubuntu", f"{key}.pub")
    issued = key.with_name("work-cert.pub").rename(key.with_name("issued.pub"))
    trusted = f"cert-authority {authority.with_suffix('.pub').read_text()}"
    for each in lab.hosts:
        each.authorize(trusted)
    certified = {"IdentityFile": key, "CertificateFile": issued, "IdentitiesOnly": "yes"}
    lab.user.alias(lab["gate"], **certified)
    lab.user.alias(lab["gate"], "inner", ProxyJump="gate", HostName="localhost", **certified)
    lab.user.trust(lab["gate"])
    through = f"ssh -o StrictHostKeyChecking=accept-new -W {host.address}:%p inner"
    lab.user.alias(host, HostName="h100.local", Port=2222, ProxyCommand=through, **certified)
    assert logs_in_without_a_restart(stack, host)


def test_a_silent_host_behind_a_jump_does_not_hold_destroy_up(guarded):
    stack, host = guarded
    host.fault("silent")
    started = time.monotonic()
    destroy = stack.destroy(check=False)
    assert time.monotonic() - started < 30  # the promised deadline, not a measure of speed
    assert "FORGET_UNREACHABLE" in destroy.errors[0]
