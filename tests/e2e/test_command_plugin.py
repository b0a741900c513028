"""Holds whichever command plugin is in use to what pulumi-command 1.2.1 was seen to do."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pulumi
import pytest
from pulumi import automation
from pulumi_command import remote

from lab import toolchain
from lab.plugins import loopback, workspace

pytestmark = pytest.mark.skipif(not loopback.SSHD, reason="sshd is not installed")

STRANGER = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDh8ZHV0sUuJ1xUeYQnXzJqU0m1bqk0w3xVb2oQy7Q9d"
REPLACE = "create-replacement replace delete-replaced"
DELETE_FIRST = "delete-replaced replace create-replacement"


def script(word, status=0):
    return f'echo "{word} $(cat)" | tee -a "$HOME/trace"' + (f"; exit {status}" if status else "")


@dataclass(frozen=True)
class Step:
    """`change` is laid over the inputs so far; `ran` is what the step adds to the host's trace."""

    title: str
    engine: str
    ran: str = ""
    stdout: str | None = None
    change: dict = field(default_factory=dict)
    verb: str = "up"
    fails: bool = False


def reruns(title, ran, **change):
    return Step(title, "update", ran, ran, change)


# Recorded with the official plugin, Pulumi 3.277.0 and OpenSSH.
STEPS = [
    Step("first preview", "create", verb="preview"),
    Step("first up", "create", "create 1", "create 1"),
    Step("nothing changed", "same", "", "create 1"),
    Step("refresh", "refresh", "", "create 1", verb="refresh"),
    Step("new stdin, previewed", "update", "", "create 1", {"stdin": "2"}, "preview"),
    reruns("new stdin, no update script", "create 2"),
    reruns("new delete script", "create 2", delete=script("remove")),
    reruns("update script added", "update 2", update=script("update")),
    reruns("new dial time-out", "update 2", connection={"per_dial_timeout": 5}),
    reruns("the same stdin made secret", "update 2", secret=True),
    reruns("new secret stdin", "update 3", stdin="3"),
    Step(
        "new trigger", REPLACE, "create 4,remove 3", "create 4", {"triggers": ["t2"], "stdin": "4"}
    ),
    Step(
        "new trigger, delete first",
        DELETE_FIRST,
        "remove 4,create 5",
        "create 5",
        {"triggers": ["t3"], "stdin": "5", "delete_first": True},
    ),
    Step("renamed", "create delete", "create 6,remove 5", "create 6", {"name": "b", "stdin": "6"}),
    Step(
        "bad update", "update", "update 6", "create 6", {"update": script("update", 3)}, fails=True
    ),
    Step("bad update taken back", "same", "", "create 6", {"update": script("update")}),
    Step(
        "wrong host key",
        "update",
        "",
        "create 6",
        {"connection": {"host_key": STRANGER, "dial_error_limit": 1}},
        fails=True,
    ),
    Step("host key taken back", "same", "", "create 6", {"connection": {"per_dial_timeout": 5}}),
    Step("destroy", "delete", "remove 6", verb="destroy"),
    Step("bad create", "create", "create 6", None, {"create": script("create", 3)}, fails=True),
    Step("destroy after a bad create", "", verb="destroy"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with loopback.sshd(tmp_path_factory.mktemp("sshd")) as running:
        yield running


def login(server, **changes):
    fields = {"host": "127.0.0.1", "port": server.port, "user": server.user}
    return fields | {"private_key": server.key("user")} | changes


def perform(stack, verb, **options):
    """Whether the operation failed, and the engine's events."""
    events = []
    try:
        getattr(stack, verb)(on_event=events.append, **options)
    except automation.CommandError:
        return True, events
    return False, events


def saved_stdout(folder):
    """Reads the state file, as each call of the CLI costs a third of a second."""
    state = json.loads((folder / "state/.pulumi/stacks/plugins/test.json").read_text())
    resources = state["checkpoint"].get("latest", {}).get("resources", [])
    commands = [r for r in resources if r["type"] == "command:remote:Command"]
    return commands[0]["outputs"]["stdout"] if commands else None


def test_the_recorded_steps(server, tmp_path):
    inputs = {"name": "a", "create": script("create"), "delete": script("delete")}
    inputs |= {"stdin": "1", "triggers": ["t1"], "connection": {}}

    def program():
        remote.Command(
            inputs["name"],
            **{key: inputs.get(key) for key in ("create", "update", "delete", "triggers")},
            stdin=pulumi.Output.secret(inputs["stdin"]) if "secret" in inputs else inputs["stdin"],
            connection=remote.ConnectionArgs(**login(server, **inputs["connection"])),
            opts=pulumi.ResourceOptions(delete_before_replace=inputs.get("delete_first")),
        )

    stack, trace = workspace.inline_stack(tmp_path, program), server.folder / "trace"
    for step in STEPS:
        inputs |= step.change
        trace.write_text("")
        failed, events = perform(stack, step.verb)
        begun = [event.resource_pre_event.metadata for event in events if event.resource_pre_event]
        engine = " ".join(each.op.value for each in begun if each.type == "command:remote:Command")
        seen = (failed, engine, ",".join(trace.read_text().splitlines()), saved_stdout(tmp_path))
        assert seen == (step.fails, step.engine, step.ran, step.stdout), step.title


@contextlib.contextmanager
def agent(*keys):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path has to be short.
        path = Path(folder, "agent")
        with subprocess.Popen(
            ["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL
        ) as process:
            try:
                while not path.exists():
                    time.sleep(0.01)
                env = os.environ | {"SSH_AUTH_SOCK": str(path)}
                subprocess.run(["ssh-add", "-q", *keys], env=env, check=True)
                yield str(path)
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def said(server, tmp_path_factory):
    """What the engine heard about each of many Commands, run side by side in one update."""
    folder, key = tmp_path_factory.mktemp("refusals"), server.folder / "user"
    others = [loopback.make_key(folder / f"other-{number}") for number in range(7)]
    locked = loopback.make_key(folder / "locked", passphrase="words").read_text()
    proxy = remote.ProxyConnectionArgs(**login(server, host_key=server.key("host.pub")))
    with agent(key) as tidy, agent(*others, key) as crowded, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        connections = {
            "agent": {"private_key": None, "agent_socket_path": tidy},
            "crowded agent": {"private_key": None, "agent_socket_path": crowded},
            "dead agent": {"agent_socket_path": "/nonexistent"},
            "other key": {"private_key": others[0].read_text()},
            "locked key": {"private_key": locked},
            "needless passphrase": {"private_key_password": "words"},
            "pinned": {"host_key": server.key("host.pub")},
            "mismatch": {"host_key": STRANGER},
            "rsa host key": {"host_key": server.key("host-rsa.pub")},
            "empty host key": {"host_key": ""},
            "closed port": {"port": closed.getsockname()[1]},
            "proxy": {"proxy": proxy},
            "mismatch behind proxy": {"proxy": proxy, "host_key": STRANGER},
        }
        commands = {name: {"connection": change} for name, change in connections.items()}
        commands["fails"] = {"create": 'echo "why" >&2; exit 1', "logging": "none"}
        commands["killed"] = {"create": "kill -9 $$"}
        commands["quiet"] = {"logging": "none"}
        commands["variable"] = {"environment": {"NAME": "value"}}
        if not toolchain.official_plugin("command"):  # The official one would hang.
            commands["long line"] = {"create": "printf %070000d 0"}

        def program():
            for name, given in commands.items():
                to = login(server, dial_error_limit=1, **given.get("connection", {}))
                inputs = {"create": "echo hello"} | given
                remote.Command(name, **inputs | {"connection": remote.ConnectionArgs(**to)})

        stack = workspace.inline_stack(folder, program)
        _, events = perform(stack, "up", continue_on_error=True, parallel=4, color="never")
    heard = dict.fromkeys(commands, "")
    for event in events:
        if (note := event.diagnostic_event) and (name := (note.urn or "").split("::")[-1]) in heard:
            heard[name] += note.message
    return heard


@pytest.mark.parametrize("name", ["agent", "pinned", "proxy"])
def test_it_logs_in_and_streams_the_output(said, name):
    assert said[name].strip() == "hello"


def test_logging_can_be_turned_off(said):
    assert said["quiet"] == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("crowded agent", "Too many authentication failures"),
        ("dead agent", "dial unix /nonexistent: connect: no such file or directory"),
        ("other key", "ssh: unable to authenticate"),
        ("locked key", "passphrase protected"),
        ("needless passphrase", "not password protected"),
        ("mismatch", "after 1 failed attempts: ssh: handshake failed: ssh: host key mismatch"),
        ("rsa host key", "no common algorithm for host key"),
        ("empty host key", "failed to parse host key"),
        ("closed port", "Dial 1/1 failed: retrying"),
        ("closed port", "connect: connection refused"),
        ("mismatch behind proxy", "proxy: after 1 failed attempts: ssh: handshake failed: EOF"),
        ("fails", 'Process exited with status 1: running "echo \\"why\\" >&2; exit 1":\nwhy'),
        ("killed", "Process exited with status 137 from signal KILL"),
        ("variable", 'could not set environment variable "NAME"'),
        ("long line", "64 KiB"),
    ],
)
def test_it_refuses(said, name, text):
    if name not in said:
        pytest.skip("the official plugin hangs on this")
    assert text in said[name]
