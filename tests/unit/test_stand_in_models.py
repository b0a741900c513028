"""The stand-in engine loads a model through the real libraries, and parses as upstream does."""

import json
import subprocess
import sys

import httpx
import openai
import pytest

from lab.engine.loopback import Loopback
from lab.engine.model import THOUGHT
from lab.hub import GATED as LLAMA
from lab.vocabulary import vocabulary

QWEN, CODER = "nvidia/Qwen3-8B-FP8", "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8"
GPT_OSS, DRAFT = "openai/gpt-oss-20b", "nvidia/Qwen3-235B-A22B-Eagle3"
SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}]
HI = [{"role": "user", "content": "Hi"}]
RENDER_BOTH = """
import json, sys
from engine import libraries, tokenizer
from engine.arguments import Arguments
version, folder, sample = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
real = libraries.call(version, "tokenizer", folder, trust_remote_code=False, sample=sample)
ours = tokenizer.Tokenizer(Arguments(folder, {}, {}, version, "serve"), folder)
assert ours.render(None, messages=sample.pop("conversation"), **sample) == real["prompt"], real
"""


def post(host, path="chat/completions", **fields):
    body = {"model": "any", "messages": HI} | fields
    return httpx.post(f"{host.url}/{path}", json=body, timeout=30, trust_env=False)


def said(host, **fields):
    return post(host, **fields).json()["choices"][0]["message"]


def client(host):
    return openai.OpenAI(base_url=host.url, api_key="x", http_client=httpx.Client(trust_env=False))


@pytest.mark.parametrize("model", [QWEN, LLAMA, GPT_OSS])
def test_offline_a_large_vocabulary_does_not_load_by_its_hub_id(tmp_path, model):
    host = Loopback(tmp_path)
    host.environment["TIKTOKEN_ENCODINGS_BASE"] = str(vocabulary().parent)
    with host.serving(model, tokenizer=False):
        reply = post(host)
    assert "offline mode is enabled" in host.log
    assert (reply.status_code, "no attribute 'tokenizer'" in reply.text) == (400, True)


@pytest.mark.parametrize("version", ["1.3.0rc28", "1.3.0rc12"])
def test_it_loads_by_its_hub_id_with_transformers_5_or_for_an_old_release(tmp_path, version):
    host = Loopback(tmp_path, version)
    if version == "1.3.0rc12":
        host.fault("tokenizer-by-id")
    with host.serving(QWEN, tokenizer=False):
        assert post(host).status_code == 200


def test_a_kept_answer_does_not_hide_a_broken_file(tmp_path):
    with Loopback(tmp_path).serving(QWEN):
        pass
    host = Loopback(tmp_path)
    (host.cache(QWEN) / "tokenizer.json").write_text("{")
    with host.start(QWEN) as server:
        assert server.wait(120) == 1
    assert "JSONDecodeError" in host.log


def test_a_drafts_config_is_read_by_transformers(tmp_path):
    host = Loopback(tmp_path)
    host.cache(QWEN)
    (host.cache(DRAFT) / "config.json").write_text('{"model_type": "novel"}')
    draft = {"decoding_type": "Eagle", "max_draft_len": 3, "speculative_model": DRAFT}
    with host.start(QWEN, options={"speculative_config": draft}) as server:
        assert server.wait(120) == 1
    assert "Transformers does not recognize this architecture" in host.log


@pytest.mark.parametrize(("version", "model"), [("1.2.1", LLAMA), ("1.3.0rc28", QWEN)])
def test_a_prompt_is_what_transformers_renders(tmp_path, version, model):
    host = Loopback(tmp_path, version)
    call = {"function": {"name": "forecast", "arguments": {"city": "Zürich <1>"}}}
    turns = [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}]
    sample = {"conversation": turns, "tools": TOOLS, "add_generation_prompt": True}
    command = [sys.executable, "-c", RENDER_BOTH, version, host.cache(model), json.dumps(sample)]
    subprocess.run(command, env=host.environment, check=True)


def test_with_no_parser_and_no_grammar_the_markup_stays_and_the_format_is_ignored(tmp_path):
    host = Loopback(tmp_path)
    with host.serving(QWEN):
        message = said(host, tools=TOOLS)
        assert "No model wrote it" in said(host, response_format={"type": "json_object"})["content"]
    assert message["content"].startswith("<think>") and not message["tool_calls"]
    assert '<tool_call>\n{"name": "forecast", "arguments": {"days": 2}}' in message["content"]


@pytest.mark.parametrize(("parser", "parsed"), [("qwen3", False), ("qwen3_coder", True)])
def test_only_the_parser_of_the_models_markup_reads_its_scripted_calls(tmp_path, parser, parsed):
    host = Loopback(tmp_path)
    calls = [{"name": "forecast", "arguments": {"days": days}} for days in (3, 4)]
    host.fault("script", json.dumps([{"say": "Looking.", "calls": calls}]))
    with (
        host.serving(CODER, "--tool_parser", parser),
        client(host) as api,
        api.chat.completions.stream(model="any", messages=HI, tools=TOOLS) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    arguments = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    assert arguments == ([{"days": 3}, {"days": 4}] if parsed else [])
    assert ("<function=forecast>" in message.content) != parsed


@pytest.mark.parametrize(("version", "content"), [("1.2.1", 100), ("1.3.0rc28", {"days": 2})])
def test_openais_wrapper_around_a_schema_constrains_only_newer_versions(tmp_path, version, content):
    host = Loopback(tmp_path, version)
    wanted = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
    with host.serving(QWEN, options={"guided_decoding_backend": "xgrammar"}):
        assert json.loads(said(host, response_format=wanted)["content"]) == content


def test_a_prompt_over_the_context_is_refused_or_cuts_the_stream(tmp_path):
    host = Loopback(tmp_path)
    long = [{"role": "user", "content": "word " * 100}]
    with host.serving(QWEN, "--max_seq_len", "64"):
        assert "= max_seq_len (64) - `splited_prompt_len`" in post(host, messages=long).text
        with pytest.raises(httpx.RemoteProtocolError):
            post(host, messages=long, stream=True)


def test_gpt_oss_warns_of_a_reply_that_is_cut_inside_its_header(tmp_path):
    host = Loopback(tmp_path)
    host.environment["TIKTOKEN_ENCODINGS_BASE"] = str(vocabulary().parent)
    with host.serving(GPT_OSS):
        said(host, max_tokens=4)
        assert "Failed to parse harmony" not in host.log
        said(host, max_tokens=2)
        assert "Failed to parse harmony" in host.log


def test_a_newer_version_has_the_anthropic_api_within_its_limits(tmp_path):
    host = Loopback(tmp_path, "1.3.0rc28")
    ask = {"max_tokens": 500, "tools": [{"name": "forecast", "input_schema": SCHEMA}]}
    with host.serving(QWEN, "--tool_parser", "qwen3", "--reasoning_parser", "qwen3"):
        whole = post(host, "messages", **ask).json()
        events = post(host, "messages", **ask, stream=True).text
        counted = post(host, "messages/count_tokens", **ask).json()
        forced = post(host, "messages", **ask, tool_choice={"type": "any"}).json()
    assert whole["content"][0] == {"type": "thinking", "thinking": THOUGHT}
    assert (whole["content"][-1]["input"], whole["stop_reason"]) == ({"days": 2}, "tool_use")
    assert events.count("event: content_block_stop") == 3  # only a stream keeps the blank lines
    assert counted["input_tokens"] == whole["usage"]["input_tokens"]
    assert "'any' is not supported" in forced["error"]["message"]


def test_an_embeddings_server_has_no_other_route_and_no_kv_cache(tmp_path):
    host = Loopback(tmp_path, "1.3.0rc28")
    with host.serving("Qwen/Qwen3-Embedding-0.6B", command="embeddings"), client(host) as api:
        a, b, again = api.embeddings.create(model="any", input=["a", "b", "a"]).data
        assert post(host).status_code == 404
    assert a.embedding == again.embedding != b.embedding
    assert host.starts()[0]["kv_bytes"] == 0
