"""What the group's two keys may do on a peer. No program is really started."""

import importlib
import io
import json
import os

import pytest

from trtllm_deploy.node import cache, docker, gate, spec
from trtllm_deploy.node.errors import Absent, Failure

ORTED = """ orted -mca ess "env" -mca orte_hnp_uri "1.0;tcp://192.168.200.12:5" """
RSYNC = "rsync --server -ltpRe.iLsfxCIvu --partial-dir .partial . ./"


@pytest.fixture(autouse=True)
def started(claimed_home, monkeypatch):
    programs = []
    monkeypatch.setattr(os, "execvp", lambda _, argv: programs.append(list(argv)))
    monkeypatch.setenv("SSH_ORIGINAL_COMMAND", "")
    return programs


@pytest.mark.parametrize(
    ("key", "command", "argv"),
    [
        *(
            ("mpi", f"exec {name} {ORTED}", ["exec", "-i", name, "bash", "-c", ORTED])
            for name in (spec.MULTI, spec.REHEARSAL)
        ),
        ("host", "save org/image:1", ["save", "--", "org/image:1"]),
        ("host", "save --help", ["save", "--", "--help"]),
        ("host", "load", ["load"]),
    ],
)
def test_what_is_allowed_reaches_docker_as_text(started, key, command, argv):
    gate.gate(key, command)
    assert started == [["docker", *argv]]


def test_rsync_is_held_to_the_cache(started):
    gate.gate("host", RSYNC)
    assert started == [["rrsync", "-no-lock", str(cache.hub())]]
    assert os.environ["SSH_ORIGINAL_COMMAND"] == RSYNC


@pytest.mark.parametrize(
    ("key", "command"),
    [
        *(("mpi", each) for each in ("", "load", "save image", "ask present", RSYNC)),
        *(("mpi", f"exec {each}") for each in ("their-database true", spec.MULTI)),
        *(("host", each) for each in ("", "true", f"exec {spec.MULTI} true", "rsync a b")),
        *(("host", each) for each in ("ask uninstall", "ask present now", "load -i x", "save a b")),
        ("other", "load"),
    ],
)
def test_anything_else_is_refused(started, key, command):
    with pytest.raises(Failure, match="may not"):
        gate.gate(key, command)
    assert started == []


def test_every_question_has_a_function_behind_it():
    for question, module in gate.QUESTIONS.items():
        assert callable(getattr(importlib.import_module(f"trtllm_deploy.node.{module}"), question))


@pytest.mark.parametrize(
    ("outcome", "answer"),
    [
        ("abc", {"result": "abc"}),
        (Failure("Broken."), {"error": "Broken.", "absent": False}),
        (Absent("No Docker."), {"error": "No Docker.", "absent": True}),
    ],
)
def test_an_answer_tells_the_head_whether_waiting_may_help(monkeypatch, capsys, outcome, answer):
    def fingerprint(_image):
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    monkeypatch.setattr(docker, "fingerprint", fingerprint)
    monkeypatch.setattr("sys.stdin", io.StringIO(spec.encode(spec.Pull("org/image:1"))))
    gate.gate("host", "ask has_image")
    assert json.loads(capsys.readouterr().out) == answer
