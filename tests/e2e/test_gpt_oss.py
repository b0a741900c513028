"""gpt-oss and harmony, on one Spark."""

import json

import pytest

from lab import deployed
from lab.observe import CACHE, chat, models, recovers, supervisor
from lab.system import wait_until


@pytest.fixture(scope="module")
def gpt_oss(lab):
    return deployed.serve(lab, "gpt-oss")


def test_it_serves_from_a_third_of_its_files_and_restarts_offline(lab, gpt_oss):
    host, paths = gpt_oss.head, [each["path"] for each in gpt_oss.first_up.hub_requests]
    assert models(host) == ["openai/gpt-oss-20b"]
    assert [path for path in paths if path.endswith(".safetensors")]
    assert not [path for path in paths if "/original/" in path or "/metal/" in path]
    lab.internet.cut()
    recovers(host, lambda: host.ssh("systemctl restart trtllm-openai"))
    lab.internet.restore()


def test_harmony_comes_raw_or_by_channel(lab, gpt_oss):
    command = ("trtllm-deploy", "harmony", "--stack", "gpt-oss", "Paris is great because")
    assert "<|channel|>analysis<|message|>" in lab.run(*command).stdout
    reply = json.loads(lab.run(*command, "--json").stdout)["channels"]
    assert reply["analysis"]
    assert reply["final"]


def test_a_lost_vocabulary_breaks_chat_and_a_refresh_repairs_it(gpt_oss):
    host = gpt_oss.head
    host.ssh(f"rm {CACHE}/harmony/*; systemctl restart trtllm-openai")
    wait_until(lambda: "vocab" in json.dumps(supervisor(host)), "the supervisor to say why")
    gpt_oss.stack.up("--refresh")
    assert chat(host)
