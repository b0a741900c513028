"""The subcommands that read a stack, with the real Pulumi, a real sshd and the stand-in engine.

It needs no lab: the program only records what it is asked to deploy, and a script plays `node`.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import httpx
import pytest

from lab import toolchain
from lab.engine.loopback import Loopback
from lab.plugins import loopback, workspace
from lab.vocabulary import vocabulary
from trtllm_deploy.node import protocol
from trtllm_deploy.node.host import machine
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.serving import releases
from trtllm_deploy.ssh.ssh_config import Hop, Login

pytestmark = pytest.mark.skipif(
    not (loopback.SSHD and toolchain.find()), reason="needs sshd and Pulumi"
)

MODEL = "openai/gpt-oss-20b"
SLOT = {
    "unit": {"name": protocol.SINGLE, "state": "active"},
    "container": {"name": protocol.SINGLE, "state": "running"},
    "supervisor": releases.Status(phase="serving", restarts=2, failure="Died\nCause: memory"),
}
ASLEEP = releases.Status(phase="asleep", on_demand=True)
STATUS = {
    "slots": {"": SLOT, "lazy": SLOT | {"supervisor": ASLEEP}},
    "gpus": [machine.Gpu("NVIDIA H100", 80 << 30, 73 << 30)],
    "memory": {"available": 100 << 30, "total": 120 << 30},
    "problems": [],
    "sudo": {"ada": "logs in for the stack"},
}
PROGRAM = """
import json, pathlib, time, pulumi

length = (pulumi.Config().get_object("speculative") or {}).get("draftLength")
if not pulumi.runtime.is_dry_run():
    with open("deployed", "a") as deployed:
        print(length, file=deployed)
    if length == 13:
        raise pulumi.RunError("13 is unlucky")
    if length == 99:
        pathlib.Path("stuck").touch()
        time.sleep(60)
pulumi.ComponentResource("test:index:Release", f"drafts-{length}")
for name, value in json.loads(pathlib.Path("outputs.json").read_text()).items():
    pulumi.export(name, value)
"""
LOGIN = f"""
cd
case $SSH_ORIGINAL_COMMAND in
"{paths.NODE} status") printf %s {shlex.quote(protocol.encode(STATUS))} ;;
"{paths.NODE} logs slot: 1 '' ''") tail -n 1 [0-9]*.log ;;
"{paths.NODE} logs slot: all 1800 follow") exec yes more ;;
*) eval "$SSH_ORIGINAL_COMMAND" ;;
esac
"""


class Project:
    def __init__(self, folder):
        self.folder, self.env = folder, workspace.project(folder, "trtllm", PROGRAM)
        self.env |= {"XDG_CACHE_HOME": str(folder / "cache"), "HTTPS_PROXY": "http://127.0.0.1:1"}
        self.env.pop("TIKTOKEN_ENCODINGS_BASE", None)

    def pulumi(self, *arguments, stdin=""):
        where = {"cwd": self.folder, "env": self.env}
        return subprocess.check_output(["pulumi", *arguments], input=stdin, text=True, **where)

    def start(self, line):
        command = [Path(sys.executable).with_name("trtllm-deploy"), *shlex.split(line)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        where = {"cwd": self.folder, "env": self.env}
        return subprocess.Popen(command, text=True, start_new_session=True, **pipes, **where)

    def run(self, line, status=0):
        process = self.start(line)
        out, err = process.communicate(timeout=300)
        assert process.returncode == status and "Traceback" not in err, err
        return out, err

    def deployed(self):
        """The draft lengths that were deployed since the last call."""
        lengths = (self.folder / "deployed").read_text().split()
        (self.folder / "deployed").write_text("")
        return lengths


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    host, project = Loopback(tmp_path_factory.mktemp("host")), Project(tmp_path_factory.mktemp("p"))
    host.environment["TIKTOKEN_ENCODINGS_BASE"] = str(vocabulary().parent)
    shutil.copytree(vocabulary().parent, host.folder / ".cache/huggingface/harmony")
    (host.folder / "login").write_text(LOGIN)
    at_home = "ForceCommand sh ~/login"
    with loopback.sshd(host.folder, at_home) as server, host.serving(MODEL):
        target, key = f"{server.user}@127.0.0.1:{server.port}", server.key("host.pub").strip()
        head = Login("head", Hop(target, "127.0.0.1", server.port, server.user, key))
        absent = Login("absent", Hop("127.0.0.1:1", "127.0.0.1", 1, server.user, key))
        outputs = {"model": MODEL, "endpoint": host.url, "logins": [asdict(head), asdict(absent)]}
        place = {"hosts": ["head"], "slot": "", "port": host.port}
        about = {"model": MODEL, "aliases": [], "running": True, "replicas": [place]}
        outputs["models"] = {MODEL: about, "spare": about | {"running": False}}
        outputs["models"]["spare"]["replicas"] = [place | {"slot": "spare", "port": 1}]
        outputs["models"]["lazy"] = about | {"load": "onDemand"}
        outputs["models"]["lazy"]["replicas"] = [place | {"slot": "lazy", "port": 1}]
        about["capabilities"] = {"prompt_length": 8192, "limited_by": "serve.maxNumTokens"}
        (project.folder / "outputs.json").write_text(json.dumps(outputs))
        project.pulumi("stack", "init", "main")
        project.pulumi("config", "set", "--secret", "sshPrivateKey", stdin=server.key("user"))
        project.pulumi("config", "set", "--path", "speculative.draftLength", "3")
        project.pulumi("up", "--yes", "--skip-preview")
        project.pulumi("stack", "init", "empty")
        project.deployed()
        project.host = host
        yield project


def test_a_stack_that_was_never_deployed(project):
    assert "`pulumi up`" in project.run("status", status=1)[1]
    assert "no stack named" in project.run("logs --stack absent", status=1)[1]


def test_status_shows_each_node_and_goes_by_generation(project):
    out = project.run("status -s main")[0]
    for part in ("73.0 of 80.0 GiB used", "  Cause: memory", "none accepted", "absent cannot be"):
        assert part in out
    assert "up to 8,192 tokens" in out and "asleep" in project.run("status -s main --model lazy")[0]
    assert "on head: ada (logs in for the stack)" in out
    project.host.fault("zombie", "400")
    report = json.loads(project.run("status -s main --json", status=3)[0])
    project.host.clear("zombie")
    assert (
        report["supervisor"]["phase"] == "serving" and "shut down" in report["generation"]["error"]
    )
    assert [node["reachable"] for node in report["nodes"]] == [True, False]


@pytest.mark.parametrize("command", ["chat Hi", "bench", "harmony Hi", "tune --yes", "selftest"])
def test_a_paused_model_is_said_to_be_paused(project, command):
    said = project.run(f"{command} -s main --model spare", 3 if command == "selftest" else 1)
    assert "spare is paused by `running: false`" in "".join(said)


def test_logs_end_quietly_when_the_reader_leaves(project):
    assert (
        project.run("logs -s main --lines 1")[0].splitlines() == project.host.log.splitlines()[-1:]
    )
    with project.start(f"logs -s main -f --since 30m --model {MODEL}") as logs:
        assert logs.stdout.readline() == "more\n"
        logs.stdout.close()
        assert (logs.wait(30), logs.stderr.read()) == (141, "")


def test_harmony_takes_the_vocabulary_from_the_head(project):
    reply = json.loads(project.run("--stack main harmony --json the single word pong")[0])
    assert reply["channels"]["final"] == "pong"
    assert (project.folder / "cache/trtllm-deploy/harmony/o200k_base.tiktoken").exists()


def test_a_tunnel_lasts_until_it_is_ended(project):
    assert "cannot be used" in project.run("tunnel -s main", status=1)[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with project.start(f"tunnel -s main --port {port}") as tunnel:
        url = tunnel.stdout.readline().strip()
        try:
            assert httpx.get(f"{url}/models", trust_env=False).json()["data"][0]["id"] == MODEL
        finally:
            tunnel.terminate()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/models", trust_env=False)


def test_with_no_terminal_tune_restarts_nothing_unasked(project):
    assert "add --yes" in project.run("tune -s main", status=1)[1]
    assert project.deployed() == []


def test_tune_goes_past_a_failure_and_puts_everything_back(project):
    before = (project.folder / "Pulumi.main.yaml").read_bytes()
    out, err = project.run("tune --yes -s main speculative.draftLength 13 none --rounds 1")
    assert err.startswith("The endpoint will restart") and "13 is unlucky" in err
    assert "failed" in out and "pulumi config rm --stack main --path speculative\n" in out
    assert project.deployed() == ["13", "None", "3"]
    assert (project.folder / "Pulumi.main.yaml").read_bytes() == before
    assert project.pulumi("stack", "--show-name").strip() == "empty"


def test_ctrl_c_in_the_middle_of_an_update_puts_the_stack_back(project):
    with project.start("tune --yes -s main speculative.draftLength 99 2") as tune:
        while not (project.folder / "stuck").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                tune.wait(0.1)
        os.killpg(tune.pid, signal.SIGINT)
        assert tune.wait(120) == 130, tune.stderr.read()
    assert project.deployed() == ["99", "3"]


def test_tune_does_not_deploy_someones_pending_change(project):
    project.pulumi("config", "set", "-s", "main", "--path", "speculative.draftLength", "4")
    try:
        assert "differs from what is deployed" in project.run("tune --yes -s main", status=1)[1]
    finally:
        project.pulumi("config", "set", "-s", "main", "--path", "speculative.draftLength", "3")
    assert project.deployed() == []
