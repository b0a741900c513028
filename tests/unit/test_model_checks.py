"""Each of selftest's checks of a model passes, and fails, against the stand-in engine."""

from dataclasses import replace

import httpx
import pytest

from lab.engine.loopback import Loopback
from lab.observe import TINYLLAMA
from lab.vocabulary import vocabulary
from trtllm_deploy.inference import model_checks, openai_api
from trtllm_deploy.inference.model_checks import Features

QWEN = "nvidia/Qwen3-8B-FP8"
EVERYTHING = Features(True, True, True, True)
PARSERS = ("--tool_parser", "qwen3", "--reasoning_parser", "qwen3")
SETTINGS = {
    "tool-calls": "serve.toolParser",
    "reasoning": "serve.reasoningParser",
    "long-prompt": "contextLength",
}
OPTIONS = {
    "guided_decoding_backend": "xgrammar",
    "speculative_config": {"decoding_type": "NGram", "max_draft_len": 3},
}


def check(host, features=EVERYTHING):
    with openai_api.connect(host.url) as client:
        return dict(model_checks.run(client, "any", features))


def having(result, outcomes):
    return {name for name, each in outcomes.items() if each.result == result}


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    host = Loopback(tmp_path_factory.mktemp("host"))
    with host.serving(QWEN, *PARSERS, options=OPTIONS):
        yield host


def test_a_model_with_every_feature_passes_every_check(complete):
    outcomes = check(complete)
    assert len(having("pass", outcomes)) == len(outcomes) == 7
    assert outcomes["long-prompt"].detail.endswith("Its limit is 8192.")


@pytest.mark.parametrize(
    ("fault", "name", "cause", "remedy"),
    [
        ("garbage", "chat", "it said '! ! !", "BF16"),
        ("zombie=400", "chat", "Executor has been shut down", "trtllm-deploy status"),
        ("cut-stream", "streaming", "No answer from", "proxy"),
        ("prefill-oom", "long-prompt", "CUDA out of memory", "serve.kvCacheFraction"),
        ("unguided", "json-output", "Despite `response_format`", "llguidance"),
        ("bad-draft", "drafts", "1.00 tokens per step", "speculative.model"),
    ],
)
def test_a_fault_fails_its_own_check_alone(complete, fault, name, cause, remedy):
    fault, _, content = fault.partition("=")
    complete.fault(fault, content)
    try:
        outcomes = check(complete)
    finally:
        complete.clear(fault)
    assert having("fail", outcomes) == {name}
    assert cause in outcomes[name].detail and remedy in outcomes[name].remedy


@pytest.mark.parametrize(
    ("model", "flag", "name", "cause"),
    [
        (QWEN, "--tool_parser=kimi_k2", "tool-calls", "<tool_call>"),
        (TINYLLAMA, "--reasoning_parser=deepseek-r1", "reasoning", "whole answer for reasoning"),
        (TINYLLAMA, "--reasoning_parser=qwen3", "reasoning", "found no reasoning"),
        (TINYLLAMA, "--max_seq_len=512", "long-prompt", "over 512 tokens"),
    ],
)
def test_a_setting_that_does_not_fit_fails_its_check(tmp_path, model, flag, name, cause):
    host = Loopback(tmp_path)
    with host.serving(model, *(PARSERS[2:] if model == QWEN else ()), flag, options=OPTIONS):
        outcomes = check(host, Features("tool" in flag, "reasoning" in flag))
    assert having("fail", outcomes) == {name}
    assert cause in outcomes[name].detail and SETTINGS[name] in outcomes[name].remedy


def test_raw_markers_and_an_ignored_format_fail_with_the_setting_that_mends_them(tmp_path):
    host = Loopback(tmp_path, "1.2.1")
    with host.serving(QWEN, "--max_num_tokens=1024"):
        outcomes = check(host, Features())
    assert having("pass", outcomes) == {"chat", "streaming", "long-prompt"}
    assert having("fail", outcomes) == {"tool-calls", "json-output", "reasoning"}
    assert all(setting in outcomes[name].remedy for name, setting in SETTINGS.items())
    assert "options.guided_decoding_backend" in outcomes["json-output"].remedy
    assert outcomes["long-prompt"].detail.endswith("Its limit is 1024.")


def test_a_prompt_within_the_stated_limit_must_be_taken(complete):
    outcomes = check(complete, replace(EVERYTHING, prompt_length=32768))
    assert having("fail", outcomes) == {"long-prompt"}


@pytest.mark.parametrize(("unlike", "result"), [([0, 3], "pass"), ([9, 0], "fail")])
def test_embeddings_must_put_like_texts_closer(unlike, result):
    reply = {"data": [{"embedding": each} for each in ([1, 0], [2, 1], unlike)]}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=reply))
    client = httpx.Client(base_url="http://engine/v1", transport=transport)
    assert having(result, dict(model_checks.run(client, "e", Features(embeds=True)))) == {
        "embeddings"
    }


def test_a_base_model_is_checked_through_completions(tmp_path):
    host = Loopback(tmp_path)
    (host.cache(TINYLLAMA) / "tokenizer_config.json").write_text("{}")
    with host.serving(TINYLLAMA):
        outcomes = check(host, Features())
    assert having("pass", outcomes) == {"chat", "streaming", "long-prompt"}
    assert not having("fail", outcomes)


def test_gpt_oss_needs_no_parser(tmp_path):
    host = Loopback(tmp_path, "1.3.0rc13")
    host.environment["TIKTOKEN_ENCODINGS_BASE"] = str(vocabulary().parent)
    with host.serving("openai/gpt-oss-20b", options=OPTIONS):
        assert len(having("pass", check(host))) == 7
