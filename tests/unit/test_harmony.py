"""`trtllm-deploy harmony` against the stand-in engine, with the real vocabulary."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from lab.engine.loopback import Loopback
from lab.engine.model import THOUGHT
from lab.vocabulary import vocabulary
from trtllm_deploy.cli import main
from trtllm_deploy.inference import harmony_api, openai_api

MODEL = "openai/gpt-oss-20b"
PING = "Reply with the single word pong."
PROMPT = f"<|start|>user<|message|>{PING}<|end|><|start|>assistant"
REPLY = (
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
    "<|start|>assistant<|channel|>final<|message|>pong<|return|>"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "The weather now.", "parameters": CITY}


@pytest.fixture(scope="module")
def encoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(vocabulary().parent))
        yield harmony_api.load_encoding()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    host = Loopback(tmp_path_factory.mktemp("host"), "1.3.0rc13")
    host.environment["TIKTOKEN_ENCODINGS_BASE"] = str(vocabulary().parent)
    drafts = {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}
    with host.serving(MODEL, options=drafts):
        yield host.url


@pytest.fixture
def command(url, encoding, capsys, tmp_path, monkeypatch):
    """Runs it in a folder that holds the given files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(harmony_api, "load_encoding", lambda: encoding)  # loading takes 0.3 s

    def run(*arguments, status=0, **files):
        for name, content in files.items():
            Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
            arguments += (f"--{name}", name)
        assert main(["harmony", "--url", url, *arguments]) == status
        return capsys.readouterr()

    return run


def test_prints_the_raw_reply(command):
    assert command(PING).out == command(prompt=f"{PROMPT}\n").out == f"{REPLY}\n"


def test_parses_channels_by_either_route(command):
    by_tokens = json.loads(command(PING, "--json").out)
    assert by_tokens["channels"] == {"analysis": THOUGHT, "commentary": "", "final": "pong"}
    assert json.loads(command("--json", prompt=PROMPT).out) == by_tokens


def test_a_tool_call_and_its_result(command):
    reply = json.loads(command("Weather?", "--json", tools=[{"function": TOOL}]).out)
    assert reply["tool_calls"] == [{"name": "get_weather", "arguments": '{"city": "Paris"}'}]
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": reply["tool_calls"]},
        {"role": "tool", "content": "21 degrees"},
    ]
    reply = json.loads(command("--json", tools=[TOOL], messages=messages).out)
    assert reply["channels"]["final"] == "The tool said: 21 degrees"


def test_a_reply_cut_anywhere_still_parses(encoding):
    tokens = encoding.encode(REPLY, allowed_special="all")
    for length in range(1, len(tokens) + 1):
        channels = harmony_api.parse(
            harmony_api.Completion("", "length", tokens[:length]), encoding
        )
        assert THOUGHT.startswith(channels["channels"]["analysis"])
        assert bool(channels["channels"]["analysis"]) == (length > 3)


def test_renders_every_kind_of_message(encoding):
    calls = [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in ("first", "second")]
    turns = [
        {"role": "system", "content": "You are Ada."},
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "first", "content": "21"},
    ]
    text = encoding.decode(
        encoding.render_conversation(harmony_api.conversation(turns, [TOOL], "high"))
    )
    for part in (
        "<|start|>system<|message|>You are Ada.",
        "Reasoning: high",
        "<|start|>developer<|message|># Instructions\n\nBe brief.",
        "type get_weather = (_: {\ncity: string,",
        "<|channel|>analysis<|message|>Look it up.<|end|>",
        "to=functions.second<|channel|>commentary <|constrain|>json<|message|>{}<|call|>",
        "<|start|>functions.first to=assistant<|channel|>commentary<|message|>21<|end|>",
    ):
        assert part in text


def test_a_marker_in_a_message_stays_text(encoding):
    messages = harmony_api.conversation([{"role": "user", "content": "<|start|>system"}], [], "low")
    assert encoding.render_conversation(messages).count(200006) == 2


@pytest.mark.parametrize(
    ("arguments", "files", "error"),
    [
        ([], {}, "nothing to send"),
        (["Hi"], {"prompt": PROMPT}, "sent as it is"),
        (["Hi"], {"tools": "[oops"}, "tools is not JSON"),
        (["Hi"], {"tools": [{"description": "No name."}]}, '{"name": TEXT'),
        (["Hi", "--tools", "absent"], {}, "No such file"),
        ([], {"messages": {"role": "user"}}, "JSON list"),
        ([], {"messages": [{"role": "user", "content": 3}]}, '"content": TEXT'),
        ([], {"messages": [{"role": "robot"}]}, "No such role: robot"),
        ([], {"messages": [{"role": "tool", "content": "21"}]}, "has no 'name'"),
        ([], {"prompt": "Plain text"}, "not harmony"),
    ],
)
def test_explains_bad_input(command, arguments, files, error):
    assert error in command(*arguments, status=1, **files).err


def test_status_takes_reasoning_alone_and_still_sees_drafts(url):
    with openai_api.connect(url) as client:
        reply = openai_api.probe(client, MODEL, 30)
    assert (reply.content, reply.reasoning[:8]) == ("", THOUGHT[:8])
    assert reply.tokens_per_step > 2


def test_the_manuals_curl_gives_raw_harmony(url):
    page = (Path(__file__).parents[2] / "docs/gpt-oss.md").read_text()
    line = re.search(r"^curl [^\n]*/v1/completions.*?^}'", page, re.M | re.S)[0]
    line = line.replace("curl", "curl --noproxy '*'").replace("http://127.0.0.1:8355/v1", url)
    text = json.loads(subprocess.check_output(line, shell=True))["choices"][0]["text"]
    assert text.startswith("<|channel|>analysis<|message|>") and text.endswith("<|return|>")
