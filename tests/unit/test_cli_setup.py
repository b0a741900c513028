"""What the command does about the computer that it runs on: an old Pulumi, a shell, a Mac."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from pulumi import automation

from trtllm_deploy.cli import main
from trtllm_deploy.cli.setup import backend, shell
from trtllm_deploy.vendors import pulumi_cli


@pytest.fixture
def pulumi(tmp_path, monkeypatch):
    """Puts on PATH a `pulumi` that knows its version and fails at everything else."""
    for name in ("HOME", "PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "ZDOTDIR"):
        monkeypatch.delenv(name, raising=False)

    def install(version):
        script = f'[ "$1" = version ] && echo {version} || {{ echo no such flag >&2; exit 1; }}'
        (tmp_path / "pulumi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "pulumi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("version", "text"),
    [("v3.99.1", "Pulumi v3.99.1 is too old"), (f"v{pulumi_cli.OLDEST}", "no such flag")],
)
def test_a_failure_of_an_old_pulumi_is_blamed_on_its_version(pulumi, capsys, version, text):
    pulumi(version)
    assert main(["status"]) == 1
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(("version", "installs"), [(None, 1), ("v3.243.9", 1), ("v3.244.0", 0)])
def test_pulumi_is_installed_only_if_missing_or_old(pulumi, monkeypatch, version, installs):
    roots = []
    monkeypatch.setattr(automation.PulumiCommand, "install", lambda root, _: roots.append(root))
    if version:
        pulumi(version)
    backend.install_pulumi()
    assert len(roots) == installs
    assert os.environ["PATH"].split(":")[:-1] == [f"{root}/bin" for root in roots]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("zsh", [".zshrc"]),
        ("fish", [".config/fish/conf.d/trtllm-deploy.fish"]),
        ("bash", [".bash_login", ".bashrc"]),
    ],
)
def test_each_shell_reads_the_environment_once(pulumi, tmp_path, monkeypatch, name, files):
    pulumi("v3.277.0")
    monkeypatch.setenv("SHELL", f"/bin/{name}")
    (tmp_path / ".bash_login").write_text("# mine")
    for _ in range(2):
        shell.write_environment(tmp_path / "command", None, edit_profile=True)
    assert [(tmp_path / file).read_text().count("\ntest -f ") for file in files] == [1] * len(files)
    assert (tmp_path / ".bash_login").read_text().startswith("# mine")


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"trtllm-deploy {metadata.version('trtllm-deploy')}\n"


def test_without_openai_harmony_only_its_command_is_missing():
    program = """
import importlib, pkgutil, sys
sys.modules["openai_harmony"] = None
from trtllm_deploy import cli, stack
for module in pkgutil.iter_modules(cli.__path__):
    if module.name != "harmony":
        importlib.import_module(f"trtllm_deploy.cli.{module.name}")
sys.exit(cli.main(["harmony", "Hello"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: The harmony command needs the package openai-harmony")
