"""`trtllm-deploy chat` and the probe of `status`, against the stand-in engine."""

import io
import json

import pytest

from lab.engine.loopback import Loopback
from lab.engine.model import THOUGHT
from trtllm_deploy.cli import main
from trtllm_deploy.inference import openai_api
from trtllm_deploy.node.protocol.errors import Failure

MODEL = "nvidia/Qwen3-8B-FP8"
PING = "Reply with the single word pong."
DRAFTS = {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}


@pytest.fixture
def host(tmp_path):
    return Loopback(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--reasoning_parser", "qwen3"]])
def test_shows_reasoning_apart_with_or_without_a_parser(host, capsys, monkeypatch, flags):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    with host.serving(MODEL, *flags, options=DRAFTS):
        assert main(["chat", "--url", host.url, PING]) == 0
        shown = capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(PING))
        assert main(["chat", "--url", host.url.removesuffix("/v1"), "--json"]) == 0
    assert (shown.out, shown.err.strip()) == ("pong\n", THOUGHT)
    reply = json.loads(capsys.readouterr().out)
    assert (reply["content"], reply["reasoning"].strip()) == ("pong", THOUGHT)


def test_passes_on_the_servers_refusal(host, capsys):
    with host.serving(MODEL, "--max_num_tokens", "4"):
        assert main(["chat", "--url", host.url, PING]) == 1
    assert "should not exceed max_num_tokens (4)" in capsys.readouterr().err


def test_a_base_model_generates_and_chat_says_why_it_cannot(host, capsys):
    (host.cache(MODEL) / "tokenizer_config.json").write_text("{}")
    with host.serving(MODEL), openai_api.connect(host.url) as client:
        assert openai_api.probe(client, MODEL, 30).content
        assert main(["chat", "--url", host.url, PING]) == 1
    assert "no chat template, as is usual for a base model" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0rc12"])
def test_reads_each_versions_shape_of_error(tmp_path, version):
    host = Loopback(tmp_path, version)
    with (
        host.serving(MODEL),
        openai_api.connect(host.url) as client,
        pytest.raises(Failure, match=r"answered 400: \[\{'type': 'missing'"),
    ):
        openai_api.chat(client, {"model": MODEL})


def test_harmony_is_not_sent_to_another_model(host, capsys):
    with host.serving(MODEL):
        assert main(["harmony", "--url", host.url, "Hi"]) == 1
    assert "Harmony is for gpt-oss" in capsys.readouterr().err and "POST" not in host.log


def test_explains_a_bad_address(host, capsys):
    for url, error in ((host.url, "No answer from"), ("localhost:8000", "is not a URL")):
        assert main(["chat", "--url", url, "Hi"]) == 1
        assert error in capsys.readouterr().err


def test_the_probe_sees_whether_drafts_are_accepted_and_leaves_the_port_free(host):
    for options, drafting in ((None, False), (DRAFTS, True)):
        with host.serving(MODEL, options=options), openai_api.connect(host.url) as client:
            assert (openai_api.probe(client, MODEL, 30).tokens_per_step > 1) == drafting


def test_the_probe_needs_real_text(host):
    with host.serving(MODEL), openai_api.connect(host.url) as client:
        host.fault("zombie", "empty")
        with pytest.raises(Failure, match="answered with no text"):
            openai_api.probe(client, MODEL, 30)
