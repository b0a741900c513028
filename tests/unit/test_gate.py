"""What the group's two keys may do on a peer. No program is really started."""

import io
import json
import os

import pytest

from trtllm_deploy.node import main, protocol
from trtllm_deploy.node.cluster import group
from trtllm_deploy.node.host import authorized_keys, docker, system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Absent, Failure

ORTED = """ orted -mca ess "env" -mca orte_hnp_uri "1.0;tcp://192.168.200.12:5" """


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
            for name in (protocol.MULTI, protocol.REHEARSAL)
        ),
        ("host", "save org/image:1", ["save", "--", "org/image:1"]),
        ("host", "save --help", ["save", "--", "--help"]),
        ("host", "load", ["load"]),
    ],
)
def test_what_is_allowed_reaches_docker_as_text(started, key, command, argv):
    main.gate(key, command)
    assert started == [["docker", *argv]]


@pytest.mark.parametrize("key", ["host", "link"])
@pytest.mark.parametrize("program", ["read-weights", "write-weights"])
def test_weights_go_through_our_own_program(started, key, program):
    main.gate(key, program)
    assert started == [[str(paths.NODE), program]]


@pytest.mark.parametrize(
    ("key", "command"),
    [
        *(("mpi", each) for each in ("", "load", "save image", "ask present", "read-weights")),
        *(("mpi", f"exec {each}") for each in ("their-database true", protocol.MULTI)),
        *(("host", each) for each in ("", "true", f"exec {protocol.MULTI} true", "rsync a b")),
        *(("host", each) for each in ("ask uninstall", "ask present now", "load -i x", "save a b")),
        *(("link", each) for each in ("ask start_rank", "save image", "write-weights x")),
        ("other", "load"),
    ],
)
def test_anything_else_is_refused(started, key, command):
    with pytest.raises(Failure, match="may not"):
        main.gate(key, command)
    assert started == []


def test_every_rpc_has_a_function_behind_it():
    for rpc in main.RPCS:
        assert callable(main.function(rpc))


@pytest.mark.parametrize(
    ("outcome", "answer"),
    [
        ("abc", {"result": "abc"}),
        (Failure("Broken."), {"error": "Broken.", "absent": False}),
        (Absent("No Docker."), {"error": "No Docker.", "absent": True}),
    ],
)
@pytest.mark.usefixtures("claimed_home")
def test_an_answer_tells_the_head_whether_waiting_may_help(monkeypatch, capsys, outcome, answer):
    def fingerprint(_image):
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    monkeypatch.setattr(docker, "fingerprint", fingerprint)
    monkeypatch.setattr(docker, "runs", lambda _: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(protocol.encode(protocol.Pull("org/image:1"))))
    main.gate("host", "ask has_image")
    assert json.loads(capsys.readouterr().out) == answer


def test_joining_and_leaving_a_group_keeps_a_links_key():
    link = f'restrict,command="{paths.NODE} gate link" ssh-ed25519 LINK\n'
    system.write(authorized_keys.path(), link)
    lines = [f'restrict,{group.FORCED_COMMAND}{use}" ssh-ed25519 KEY\n' for use in ("mpi", "host")]
    for wanted in (lines, lines, []):
        group.authorize(wanted)
        assert authorized_keys.path().read_text() == "".join([*wanted, link])
