"""`setup`, for a newcomer with an empty home and a fresh copy of the checkout."""

import json
import os
import pty
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from pulumi import automation

from lab import toolchain
from lab.plugins import workspace
from lab.previews import without_secrets
from trtllm_deploy import GpuHost
from trtllm_deploy._steps.engine_version import require_recent_pulumi
from trtllm_deploy.vendors import pulumi_cli

CHECKOUT = Path(__file__).resolve().parents[2]
COMMAND = Path(sys.prefix, "bin/trtllm-deploy")
PASSWORD = 'it\'s $a "canary" %s \\n'


class Newcomer:
    def __init__(self, folder):
        self.home, self.checkout = folder / "my home", folder / "my checkout"
        self.home.mkdir()
        (self.checkout / "scripts").mkdir(parents=True)
        for name in ("Pulumi.yaml", "__main__.py", "scripts/setup"):
            shutil.copy(CHECKOUT / name, self.checkout / name)
        for name in ("Pulumi.spark.yaml", "Pulumi.h100.yaml", "Pulumi.gpt-oss.yaml"):
            (self.checkout / name).write_text(without_secrets(CHECKOUT / name))
        # The tests' own virtualenv is borrowed, so nothing may be installed into it.
        (self.checkout / ".venv").symlink_to(sys.prefix)
        (self.checkout / "scripts/venv").symlink_to(shutil.which("true"))
        toolchain.ensure()
        self.env = toolchain.environment(self.home / ".pulumi")
        self.env |= {"HOME": str(self.home), "SHELL": "/bin/bash"}
        self.passphrase = self.home / ".config/trtllm-deploy/passphrase"

    def setup(self, *flags, stdin="", **variables):
        return self._run(["scripts/setup", *flags], variables, input=stdin)

    def setup_in_terminal(self, *answers):
        """Types each answer once its question is on the screen."""
        keyboard, terminal = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        with subprocess.Popen(["scripts/setup"], cwd=self.checkout, env=self.env, **streams) as run:
            os.close(terminal)
            with os.fdopen(keyboard, "r+b", buffering=0) as screen:
                shown = b""
                for question, answer in answers:
                    start = len(shown)
                    while not (question.encode() in shown[start:] and shown.endswith(b": ")):
                        shown += screen.read(4096)
                    screen.write(f"{answer}\n".encode())
                assert run.wait(60) == 0, shown + screen.read(4096)
                return (shown + screen.read(4096)).decode()

    def new_terminal(self, command):
        done = self._run(["bash", "--login", "-c", command], {"PATH": os.defpath}, input="")
        assert done.returncode == 0, done.stdout
        return done.stdout

    def config(self, stack):
        values = self.new_terminal(f"pulumi config --stack {stack} --show-secrets --json")
        return {key.removeprefix("trtllm:"): v for key, v in json.loads(values).items()}

    def run(self, command, folder):
        return self._run(command, {}, folder, input="")

    def _run(self, command, variables, folder=None, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = self.env | variables
        return subprocess.run(command, cwd=folder or self.checkout, env=env, **streams, **options)


@pytest.fixture
def newcomer(tmp_path):
    return Newcomer(tmp_path)


def test_pulumi_then_works_in_a_new_terminal_and_a_second_run_changes_nothing(newcomer):
    flags = ["--host", "me@left", "--host=spark-b=right:2222", "--secret", "sudoPassword-spark-b=-"]
    first = newcomer.setup(*flags, stdin=PASSWORD + "\n")
    assert first.returncode == 0, first.stdout
    assert PASSWORD not in first.stdout

    assert "to create" in newcomer.new_terminal("pulumi preview && trtllm-deploy --help")
    stacks = json.loads(newcomer.new_terminal("pulumi stack ls --json"))
    assert {"spark", "h100", "gpt-oss"} <= {stack["name"] for stack in stacks}
    config = newcomer.config("spark")
    assert [host["ssh"] for host in config["hosts"]["objectValue"]] == ["me@left", "right:2222"]
    assert config["sudoPassword-spark-b"] == {"value": PASSWORD, "secret": True}
    ours, shipped = (
        yaml.safe_load((folder / "Pulumi.spark.yaml").read_text())["config"]["trtllm:options"]
        for folder in (newcomer.checkout, CHECKOUT)
    )
    assert ours == shipped
    assert stat.S_IMODE(newcomer.passphrase.stat().st_mode) == 0o600
    assert not (newcomer.checkout / ".pulumi").exists()

    files = [newcomer.passphrase, newcomer.home / ".profile", *newcomer.checkout.glob("*.yaml")]
    before = [file.read_text() for file in files]
    assert newcomer.setup().returncode == 0
    assert [file.read_text() for file in files] == before

    # A teammate has the stack file and the state, but not the passphrase.
    newcomer.passphrase.unlink()
    assert "has a passphrase already" in newcomer.setup().stdout
    assert "not the passphrase" in newcomer.setup(PULUMI_CONFIG_PASSPHRASE="guess").stdout
    assert not newcomer.passphrase.exists()


def test_in_a_terminal_it_asks_and_keeps_an_existing_login(newcomer, tmp_path):
    (tmp_path / "team").mkdir()
    subprocess.run(["pulumi", "login", f"file://{tmp_path}/team"], env=newcomer.env, check=True)
    shown = newcomer.setup_in_terminal(
        ("Which stack", "h100"),
        ("passphrase", "my own words"),
        ("ssh to h100", "-oNot=AHost"),
        ("is no SSH destination", "Ubuntu@gpu"),
        ("sudo password", ""),
        ("Hugging Face", "hf_canary"),
        ("qwen3-30b-a3b", "qwen3-235b-a22b-nvfp4"),
        ("is for gpu gb10", "qwen3-8b-fp8"),
    )
    assert "hf_canary" not in shown
    assert newcomer.passphrase.read_text() == "my own words\n"
    assert (tmp_path / "team/.pulumi/stacks/trtllm/h100.json").exists()
    config = newcomer.config("h100")
    assert config["hosts"]["objectValue"][0]["ssh"] == "Ubuntu@gpu"
    assert config["hfToken"]["value"] == "hf_canary"
    assert config["recipe"]["value"] == "qwen3-8b-fp8"


def test_a_recipe_replaces_the_model_and_keeps_the_port_and_a_copy_of_the_file(newcomer):
    done = newcomer.setup("--recipe", "GPT-OSS-120b")
    assert done.returncode == 0, done.stdout
    config = newcomer.config("spark")
    assert config.keys() == {"hosts", "gpu", "recipe", "serve"}
    assert config["recipe"]["value"] == "gpt-oss-120b"
    assert config["serve"]["objectValue"] == {"port": 8355}
    [copy] = newcomer.checkout.glob("Pulumi.spark.yaml.*.bak")
    assert "draftLength: 3" in copy.read_text()


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--stack", "sparc"], "The stacks are: gpt-oss h100 spark"),
        (["--secret", "hfToken=hf_canary"], "takes KEY=FILE"),
        (["--token=hf_canary"], "--token is not a flag"),
        (["--host"], "--host needs a value"),
        (["--host", "spark-c=there"], "no place among the hosts of spark (spark-a spark-b)"),
        (["--secret", "token=-"], "token is not a secret. They are: hfToken"),
    ],
)
def test_mistakes_are_named(newcomer, flags, text):
    done = newcomer.setup(*flags, stdin="hf_canary")
    assert done.returncode == 1
    assert text in done.stdout
    assert "hf_canary" not in done.stdout


def init(folder):
    """A new project, and the prefix of its keys."""
    subprocess.run([COMMAND, "init", "h100", folder], check=True)
    (folder / ".venv").symlink_to(sys.prefix)
    return yaml.safe_load((folder / "Pulumi.yaml").read_text())["name"]


def test_projects_from_init_share_no_stack_and_take_the_manuals_keys(newcomer, tmp_path):
    one, two = init(tmp_path / "one"), init(tmp_path / "two")
    stack = yaml.safe_load(without_secrets(CHECKOUT / "Pulumi.h100.yaml"))
    stack["config"]["trtllm:hosts"] = ["gpu"]  # A host's short form.
    file = tmp_path / "two/Pulumi.h100.yaml"
    file.write_text(yaml.safe_dump(stack))
    (tmp_path / "token").write_text("hf_canary\n")
    flags = ["--yes", "--no-profile", "--host", "me@there", "--secret", "hfToken=token"]
    for folder in ("one", "two"):
        done = newcomer.run([COMMAND, "setup", folder, *flags], tmp_path)
        assert done.returncode == 0, done.stdout
    config = yaml.safe_load(file.read_text())["config"]
    assert config[f"{two}:hosts"] == [{"name": "gpu", "ssh": "me@there"}]
    assert list(config[f"{two}:hfToken"]) == ["secure"]
    assert not (newcomer.home / ".profile").exists()
    stacks = newcomer.home / ".local/state/trtllm-deploy/.pulumi/stacks"
    assert {each.parent.name for each in stacks.glob("*/h100.json")} == {one, two}

    file.write_text(file.read_text().replace(f"{two}:model:", "trtllm:model:"))
    preview = ["sh", "-c", ". ~/.config/trtllm-deploy/env && pulumi preview"]
    assert "to create" in newcomer.run(preview, file.parent).stdout


def test_a_copy_of_a_project_shares_its_stack_only_when_told_to(newcomer, tmp_path):
    init(tmp_path / "one")
    setup = [COMMAND, "setup", "--yes", "--no-profile"]
    assert newcomer.run(setup, tmp_path / "one").returncode == 0
    copy = shutil.copytree(tmp_path / "one", tmp_path / "copy", symlinks=True)
    for _ in range(2):
        refused = newcomer.run(setup, copy)
        assert refused.returncode == 1 and "`pulumi stack select h100`" in refused.stdout
    assert newcomer.run(["pulumi", "stack", "select", "h100"], copy).returncode == 0
    assert newcomer.run(setup, copy).returncode == 0


def test_a_failed_install_is_tried_again(newcomer, tmp_path):
    folder = tmp_path / "project"
    subprocess.run([COMMAND, "init", "h100", folder], check=True)
    (folder / "requirements.txt").write_text("./unreachable\n")
    for _ in range(2):  # The first leaves a virtualenv, which Pulumi then takes for complete.
        done = newcomer.run([COMMAND, "setup", "--yes", "--no-profile"], folder)
        assert done.returncode == 1 and "Could not install requirements.txt" in done.stdout
        assert "./unreachable" in done.stdout and "ModuleNotFoundError" not in done.stdout


def test_the_program_refuses_an_engine_that_is_too_old(tmp_path, monkeypatch):
    def program():
        require_recent_pulumi.cache_clear()
        GpuHost("gpu", ssh="gpu")

    monkeypatch.setattr(pulumi_cli, "OLDEST", "9.0.0")
    with pytest.raises(automation.CommandError, match=r"(?s)version 3\.\d+.*trtllm-deploy setup"):
        workspace.inline_stack(tmp_path, program).preview()
