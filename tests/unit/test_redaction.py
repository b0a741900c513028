"""What `trtllm-deploy report` removes from text and JSON, and what it leaves."""

import base64
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtllm_deploy.cli import report
from trtllm_deploy.cli.report.redaction import REMOVED, Redactor
from trtllm_deploy.node.diagnosis import engine_log


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=20))
def test_a_known_secret_goes_however_it_is_written(noise):
    secret, redactor = f"CAN{noise}ARY", Redactor()
    redactor.add(secret)
    forms = [secret, json.dumps(secret), repr(secret), quote(secret, safe=""), quote_plus(secret)]
    encoded = base64.b64encode(secret.encode()).decode()
    cleaned = redactor.clean(" ".join([*forms, encoded, "kept."]))
    assert "CAN" not in cleaned and "ARY" not in cleaned and encoded not in cleaned
    assert cleaned.endswith("kept.")


@pytest.mark.parametrize(
    "line",
    [
        "HTTP Proxy: http://ada:canary@proxy:3128",
        "pulling https://canary@example.com/repo and p@ss",
        "Authorization: Bearer canary-0123456789",
        "{'Authorization': 'Basic canary0123456789=='}",
        "401 for hf_canarycanarycanarycanary",
        "login with nvapi-canary-canary-canary-canary",
        "GET /v1/models?api_key=canary&x=1 HTTP/1.1",
        "docker run --env=AWS_SECRET_ACCESS_KEY=canary image",
        "env_overrides={'WANDB_API_KEY': 'can ary canary'}",
        "-----BEGIN OPENSSH PRIVATE KEY-----\ncanary\n-----END OPENSSH PRIVATE KEY-----",
        "[TRT-LLM] [E] messages_dict: [{'role': 'user', 'content': 'my canary diary'}]",
        "[TRT-LLM] [E] [serve] request: messages=[{'content': 'my canary diary'}]",
    ],
)
def test_what_looks_like_a_secret_goes_without_being_known(line):
    cleaned = Redactor().clean(f"before\n{line}\nafter")
    assert "canary" not in cleaned and REMOVED in cleaned
    assert cleaned.startswith("before\n") and cleaned.endswith("\nafter")


def test_variables_are_learned_from_settings_and_from_a_containers_arguments():
    redactor = Redactor()
    env = {"MY_LICENCE": "canary-one", "DB_PASS": "abc", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
    env |= {"HTTPS_PROXY": "http://ada:canary-two@proxy", "PIN_SECRET": 73737373}
    document = {"models": [{"env": env}], "arguments": ["--env=OLD_ONE=canary-three"]}
    redactor.learn(document)
    assert redactor.clean("canary-one canary-two canary-three 73737373").split() == [REMOVED] * 4
    assert redactor.clean(document)["models"][0]["env"] == dict.fromkeys(env, REMOVED) | {
        "NCCL_DEBUG_SUBSYS": "INIT,NET",
        "HTTPS_PROXY": f"http://{REMOVED}@proxy",
    }


@pytest.mark.parametrize("name", ["DB_PASS", "hfToken", "PIN_SECRET"])
@pytest.mark.parametrize("value", ["q", "q7z", 73, "q7z9x"])
def test_a_short_secret_goes_wherever_it_stands(name, value):
    redactor = Redactor()
    redactor.learn({"env": {name: value}})
    lines = ["--env={n}={v}", "{n}: {v}", "login failed with {v}.", "a%3D{v}", "first\\n{v}"]
    for line in lines:
        assert str(value) not in redactor.clean(line.format(n=name, v=value))


@pytest.mark.parametrize("value", ["q", "q7z", "q7z9x"])
def test_a_short_value_of_an_unknown_variable_goes_from_beside_its_name(value):
    redactor, document = Redactor(), {"env": {"LICENCE": value}, "run": [f"--env=OLD={value}"]}
    redactor.learn(document)
    logs = [f"LICENCE={value}", f"{{'LICENCE': '{value}'}}", f"  OLD: {value}"]
    assert value not in json.dumps(redactor.clean([document, *logs]))


def test_every_value_of_a_secret_block_goes():
    redactor = Redactor()
    block = {"secret": True, "value": "", "objectValue": {"a": "q7z", "b": [7373]}}
    assert report._settings({"trtllm:env": block}, redactor) == {"trtllm:env": REMOVED}
    assert redactor.clean("q7z 7373") == f"{REMOVED} {REMOVED}"


def test_a_webhooks_path_and_each_line_of_a_key_go_by_themselves():
    redactor = Redactor()
    redactor.add("https://hooks.example.com/services/T0/canary\n")
    redactor.add("first-canary-line\nsecond-canary-line\n")
    assert "canary" not in redactor.clean("POST /services/T0/canary; second-canary-line")


@pytest.mark.parametrize("before", range(100, 170, 3))
def test_a_secret_that_a_diagnosis_has_cut_leaves_at_most_five_characters(before):
    secret, redactor = "0123456789ABCDEFGHIJKLMNO", Redactor()
    redactor.add(secret)
    for line in (f"{'x' * before}{secret}{'x' * 99}", f"{'x' * 200}{secret}{'x' * (before - 100)}"):
        cleaned = redactor.clean(engine_log.explain("It failed", line))
        assert secret[:6] not in cleaned and secret[-6:] not in cleaned


def test_what_a_reader_needs_stays():
    redactor = Redactor()
    redactor.add("ada")
    useful = {
        "options": {"max_num_tokens": 1048576, "tokenizer": "org/tokenizer"},
        "env": {"TIKTOKEN_ENCODINGS_BASE": "/root/.cache", "USE_TOKEN_CACHE": "1", "X": "1"},
        "log": "1 adapter: max_tokens=128, Invalid user token: see https://example.com/a@b",
    }
    redactor.learn(useful)
    cleaned = redactor.clean(useful)
    assert cleaned == useful | {"env": useful["env"] | {"USE_TOKEN_CACHE": REMOVED, "X": REMOVED}}
    assert redactor.clean("sudo: ada.") == f"sudo: {REMOVED}."
