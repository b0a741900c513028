"""Steps under the real Pulumi engine, through the relay, to real sshds on loopback.

It needs no lab: a script plays `node`, and each host is behind a TCP proxy that can fall silent.
"""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import asyncssh
import pulumi
import pytest

from lab import toolchain
from lab.plugins import loopback, workspace
from lab.system import wait_until, write
from trtllm_deploy._steps import host
from trtllm_deploy._steps.step import Step
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import PROGRESS

pytestmark = pytest.mark.skipif(
    not (loopback.SSHD and toolchain.find()), reason="needs sshd and Pulumi"
)

# steps.json has each step's host and the script that its `node` runs.
PROGRAM = """
import json, pathlib, pulumi
from trtllm_deploy._steps import host
from trtllm_deploy._steps.step import Step
from trtllm_deploy.ssh import route, runner

route.KEEPALIVE.update(ServerAliveInterval="1", ServerAliveCountMax="4")
route.CONNECT_SECONDS, runner.PATIENCE_SECONDS = 5, 1
parent = pulumi.ComponentResource("test:index:Hosts", "hosts")
plain = dict.fromkeys(["host_key", "private_key", "key_passphrase", "sudo_password"], "")
plain |= {"docker_group": False, "purge": False, "lease": None}
hosts = {name: host.claim(name, parent=parent, ssh=name, **plain) for name in "ab"}
for name, (on, script) in json.loads(pathlib.Path("steps.json").read_text()).items():
    after = [hosts[on].installed]
    step = Step(name, hosts[on], "do", script, parent=parent, job=name, waits_for=after)
    pulumi.export(name, step.result)
"""
LOGIN = f"""
cd
case $SSH_ORIGINAL_COMMAND in
"{paths.NODE} do "*) eval "$({sys.executable} -Ic 'import json; print(json.loads(input()))')" ;;
"python3 -Ic "*) cat >/dev/null; echo '{{"warnings": []}}' ;;
"tail "*) ;;
*) PATH={Path(sys.executable).parent}:$PATH; eval "$SSH_ORIGINAL_COMMAND" ;;
esac
"""
UNTIL_GO = "until [ -e go ]; do sleep 0.1; done; echo {}"


class Wire:
    """Forwards to a port. While `up` is not set, it accepts connections and passes nothing."""

    def __init__(self, port):
        self.up, self.sockets, self._port = threading.Event(), [], port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.up.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        for each in self.sockets:
            with contextlib.suppress(OSError):  # the end of the first has closed it already
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            self.sockets = [self.listener.accept()[0]]
            self.sockets.append(socket.create_connection(("127.0.0.1", self._port)))
            for ends in (self.sockets, self.sockets[::-1]):
                threading.Thread(target=self._copy, args=list(ends), daemon=True).start()

    def _copy(self, source, sink):
        try:
            while (data := source.recv(65536)) and self.up.wait():
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass


class Project:
    def __init__(self, folder, server):
        self.folder, self.home = folder, server.folder
        self.wires = {name: Wire(server.port) for name in "ab"}
        self.env = workspace.project(folder, "trtllm", PROGRAM) | {"SSH_AUTH_SOCK": "/gone"}
        self.env |= {"PATH": f"{folder}/bin:{self.env['PATH']}", "XDG_CACHE_HOME": str(folder)}
        ports = {name: wire.listener.getsockname()[1] for name, wire in self.wires.items()}
        config = [f"Host {name}\n Port {port}\n" for name, port in ports.items()]
        config.append(f"Host *\n HostName 127.0.0.1\n IdentityFile {server.folder}/user\n")
        write(folder / "config", "".join(config) + " UserKnownHostsFile /dev/null\n")
        launcher = f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n'
        write(folder / "bin/ssh", launcher, 0o755)
        self.pulumi("stack", "init", "team").communicate()

    def pulumi(self, *arguments):
        command = ["pulumi", "--non-interactive", "--color=never", *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **streams)

    def start_up(self, *flags, **steps):
        for mark in ("go", "started"):
            (self.home / mark).unlink(missing_ok=True)
        write(self.folder / "steps.json", json.dumps(steps))
        return self.pulumi("up", "--yes", "--skip-preview", *flags)

    def up(self, *flags, **steps):
        return ended(self.start_up(*flags, **steps))

    def relay(self):
        state = json.loads(ended(self.pulumi("stack", "export", "--show-secrets")))
        resources = state["deployment"]["resources"]
        (relay,) = (each for each in resources if each["urn"].endswith("::trtllm-relay"))
        return json.loads(relay["outputs"]["address"]["plaintext"])

    def logins(self):
        return (self.home / "sshd.log").read_text().count("Accepted publickey")


def ended(process, *, ok=True):
    output = process.communicate(timeout=180)[0]
    assert (process.returncode == 0) == ok and "Traceback" not in output, output
    return output


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write(home / "login", LOGIN)
    with loopback.sshd(home, f"ForceCommand sh {home}/login") as server:
        yield Project(tmp_path_factory.mktemp("project"), server)
        (home / "go").touch()  # ends any step that a failed test left


def test_an_up_logs_in_once_to_each_host_and_an_unchanged_one_never(project):
    before = project.logins()
    said = """echo '{"warnings": ["Run `pulumi up`."], "text": "é"}'"""
    steps = {f"step{n}": ["ab"[n % 2], said] for n in range(6)}
    # The steps then fill the SDK's four threads, and hooks need one.
    output = project.up("--parallel=1", **steps)
    assert "Run `pulumi up --stack team`." in output and '"é"' in output
    assert project.logins() == before + 2
    assert "updated" not in project.up(**steps)
    assert project.logins() == before + 2
    # Otherwise a preview serialises the whole state again for each step.
    previewed = json.loads(ended(project.pulumi("preview", "--json", "--show-sames")))["steps"]
    states = [(each["oldState"], each["newState"]) for each in previewed]
    hooks = [
        (old["resourceHooks"], new["resourceHooks"])
        for old, new in states
        if "stdin" in old.get("inputs", {})
    ]
    assert len(hooks) == len(steps) and all(old == new for old, new in hooks)
    assert project.relay()["password"] not in ended(project.pulumi("stack", "export"))


def test_a_failure_is_shown_without_the_progress_and_other_steps_finish(project):
    fail = "until [ -e started ]; do sleep 0.1; done; echo 'Try `trtllm-deploy gc`.' >&2; exit 1"
    fail = f"echo {PROGRESS} bad Half way >&2; {fail}"
    up = project.start_up(bad=["a", fail], slow=["b", f"touch started; {UNTIL_GO}"])
    next(line for line in up.stdout if "error" in line)
    (project.home / "go").touch()
    output = ended(up, ok=False).partition("Diagnostics:")
    assert "slow created" in output[0]
    assert "Try `trtllm-deploy gc --stack team`." in output[2] and "Half way" not in output[2]


def test_a_silent_step_outlasts_the_deadline_and_a_reset_and_keeps_others_out(project):
    script = f"echo {PROGRESS} slow Half way >&2; echo >>started; sleep 7; {UNTIL_GO}"
    up = project.start_up(slow=["a", script])
    next(line for line in up.stdout if "Half way" in line)
    project.wires["a"].reset()

    async def log_in(password):
        await asyncssh.connect("127.0.0.1", port, password=password, known_hosts=None, config=None)

    port = int(project.relay()["port"])
    for password in ("", "guess"):
        with pytest.raises(asyncssh.PermissionDenied):
            asyncio.run(log_in(password))
    (project.home / "go").touch()
    ended(up)
    assert (project.home / "started").read_text() == "\n\n"


def test_a_frozen_host_ends_the_run_with_its_name_and_the_next_up_carries_on(project):
    script = f"echo >>started; {UNTIL_GO}"
    up = project.start_up(first=["a", script], second=["b", script])
    started = project.home / "started"
    wait_until(lambda: started.exists() and started.read_text() == "\n\n", "both steps", 120)
    project.wires["a"].up.clear()
    output = ended(up, ok=False)
    assert "a cannot be reached at 127.0.0.1" in output
    assert "Stopped waiting for this step, since a does not answer" in output
    assert "`pulumi up --stack team` continues" in output

    project.wires["a"].up.set()
    with socket.create_server(("127.0.0.1", port := int(project.relay()["port"]))):
        up = project.start_up(first=["a", script], second=["b", script])
        (project.home / "go").touch()
        assert "second created" in ended(up)
    assert project.relay()["port"] != port
    assert not os.path.lexists(project.relay()["agent"])


def test_an_inline_program_frees_the_relay_for_its_next_run(project, tmp_path, monkeypatch):
    def program():
        plain = dict.fromkeys(["host_key", "private_key", "key_passphrase", "sudo_password"], "")
        parent = pulumi.ComponentResource("test:index:Hosts", "hosts")
        options = {"docker_group": False, "purge": False, "lease": None}
        on = host.claim("b", parent=parent, ssh="b", **plain, **options)
        Step("step", on, "do", "echo {}", parent=parent, waits_for=[on.installed])

    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    stack = workspace.inline_stack(tmp_path, program)
    stack.workspace.env_vars |= {"PATH": project.env["PATH"], "PULUMI_PYTHON_CMD": sys.executable}
    assert stack.up().summary.resource_changes["create"] > 1
    assert list(stack.up().summary.resource_changes) == ["same"]
