"""`trtllm-deploy keys`, with the real Pulumi CLI on a throwaway backend."""

import json

import pytest
import yaml

from lab.plugins import workspace
from trtllm_deploy import cli
from trtllm_deploy.cli.project import pulumi
from trtllm_deploy.settings import load

STACK = """\
config:
  # The team's models.
  trtllm:hosts: [a, b]
  trtllm:image: example.com/trtllm:1.2.1
  trtllm:expose: lan
  trtllm:models:
    - {name: chat, model: org/big, hosts: [a], aliases: [default]}
    - {name: small, model: org/small, hosts: [b]}
"""


@pytest.fixture
def keys(tmp_path, monkeypatch, capsys):
    for name, value in workspace.variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Pulumi.yaml").write_text("name: trtllm\nruntime: python\n")
    (tmp_path / "Pulumi.team.yaml").write_text(STACK)
    pulumi("stack", "init", "team")

    def run(*arguments, fails=False):
        assert cli.main(["keys", *arguments]) == int(fails)
        printed = capsys.readouterr()
        return printed.err if fails else printed.out

    run.file = tmp_path / "Pulumi.team.yaml"
    return run


def loaded():
    """What `pulumi up` would read."""
    config = json.loads(pulumi("config", "--json", "--show-secrets"))
    config = {key.removeprefix("trtllm:"): entry for key, entry in config.items()}
    secret = [key for key, entry in config.items() if entry["secret"]]
    return load({key: entry["value"] for key, entry in config.items()}, secret)


def test_keys_are_made_listed_replaced_and_revoked(keys):
    ann = keys("add", "ann").strip()
    limits = ("--model", "small", "--requests-per-minute", "60")
    ci = json.loads(keys("add", *limits, "ci", "--json", "--stack", "team"))["key"]
    assert loaded().secrets == {"apiKey-ann": ann, "apiKey-ci": ci}
    assert [line.split() for line in keys().splitlines()[1:]] == [
        ["ann", "all", "no", "limit", "never", "unknown"],
        ["ci", "small", "60", "never", "unknown"],
    ]
    text = keys.file.read_text()
    assert "# The team's models." in text
    assert not [key for key in (ann, ci) if key in text + keys("list", "--json")]

    new = keys("add", "ci", "--replace").strip()
    now = loaded()
    assert (now.secrets["apiKey-ci"], now.settings.keys[0].models) == (new, ["small"])
    assert new != ci

    keys("revoke", "ci", "--yes")
    assert loaded().secrets == {"apiKey-ann": ann}
    assert "trtllm:keys" not in yaml.safe_load(keys.file.read_text())["config"]


def test_a_refusal_changes_nothing(keys):
    keys("add", "ann")
    before = keys.file.read_text()
    for arguments, said in (
        (["add", "ann"], "--replace"),
        (["add", "a.b"], "label"),
        (["add", "ci", "--model", "smal"], "did you mean small"),
        (["revoke", "anne", "--yes"], "did you mean ann"),
        (["revoke", "ann", "--yes"], "the last key"),
    ):
        assert said in keys(*arguments, fails=True)
    assert keys.file.read_text() == before
