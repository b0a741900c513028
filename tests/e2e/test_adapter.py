"""The adapter behind the real HAProxy, in front of replicas whose answers are scripted."""

import json
import signal

import anthropic
import pytest

from lab.echo import HOLD, event
from lab.front_door import HI, KEYS, front_door
from lab.system import wait_until

pytestmark = pytest.mark.usefixtures("lab_builds")

MODEL = "org/small"
REQUESTS = {
    "chat/completions": {"model": MODEL, "messages": HI},
    "messages": {"model": MODEL, "messages": HI, "max_tokens": 9},
    "responses": {"model": MODEL, "input": "Hi"},
}
ENVELOPE = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
USAGE |= {"prompt_tokens_details": {"cached_tokens": 4}}
COUNT = {"type": "object", "properties": {"n": {"$ref": "#/$defs/N"}}, "required": ["n"]}
COUNT |= {"$defs": {"N": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}

each_api = pytest.mark.parametrize("path", REQUESTS)


@pytest.fixture(scope="module")
def door(tmp_path_factory):
    with front_door(tmp_path_factory) as door:
        door.apply(agents=True, ci={"models": [MODEL], "requests_per_minute": 1})
        yield door


@pytest.fixture
def team(door):
    door.s.script, door.s.seen, door.s.cancelled = [], [], 0
    door.s.release.clear()
    return door


def whole(**message):
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": "stop"}
    return 200, ENVELOPE | {"object": "chat.completion", "choices": [choice], "usage": USAGE}


def chunk(delta, **more):
    return event(ENVELOPE | {"choices": [{"index": 0, "delta": delta} | more]})


def streamed(*deltas, **ending):
    last = chunk({}, finish_reason="stop", **ending)
    usage = event(ENVELOPE | {"choices": [], "usage": USAGE})
    return [*map(chunk, ({"role": "assistant"}, *deltas)), last, usage, b"data: [DONE]\n\n"]


def call(name, arguments, index=0):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"index": index, "id": f"c{index}", "type": "function", "function": function}


def post(team, path, headers=None, **fields):
    return team.http.post(path, json=REQUESTS[path] | fields, headers=headers)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("messages", {"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search"),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "document",
        ),
        ("messages", {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "assistant"),
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"messages": [{"content": "Hi"}]}, "role"),
        ("messages", {"messages": 5}, "shape"),
        ("responses", {"background": True}, "background"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("responses", {"tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"tools": [{"type": "custom", "custom": {}}]}, "custom"),
        ("chat/completions", {"model": None}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(team, path, fields, named):
    before = len(team.proxy.requests())
    answer = post(team, path, **fields)
    error = answer.json()["error"]
    assert (answer.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]
    assert [each["status"] for each in team.logged(before + 1)[before:]] == [400]
    assert not team.s.seen


def test_keys_and_limits_hold_and_their_errors_are_anthropics_own(team):
    def create(key, model=MODEL):
        origin = team.url.removesuffix("/v1")
        client = anthropic.Anthropic(base_url=origin, api_key=key, max_retries=0)
        return client.messages.create(**REQUESTS["messages"] | {"model": model})

    team.s.script = [whole(content="Hello")]
    usage = create(KEYS["ci"]).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (5, 4)
    for key, model, kind in (
        ("wrong", MODEL, "authentication_error"),
        (KEYS["ci"], "chat", "permission_error"),
        (KEYS["default"], "claude-opus", "not_found_error"),
        (KEYS["ci"], MODEL, "rate_limit_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            create(key, model)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)
    assert refusal.value.response.headers["retry-after"] == "60"
    for path in REQUESTS:
        assert post(team, path, {"Authorization": f"Bearer {KEYS['ci']}"}).status_code == 429
    assert team.http.post("messages", content=iter([b" " * (1 << 20)] * 17)).status_code == 413


@each_api
def test_a_client_that_hangs_up_cancels_its_generation(team, path):
    team.s.script = [[chunk({"content": "A"}), HOLD], [HOLD]]
    with team.http.stream("POST", path, json=REQUESTS[path] | {"stream": True}) as answer:
        next(answer.iter_lines())
    wait_until(lambda: team.s.cancelled == 1, "the stream to be cancelled")
    wait_until(lambda: not team.s.held, "the stream to end")
    with team.sending(path, REQUESTS[path]):
        wait_until(lambda: team.s.held, "the request")
    wait_until(lambda: team.s.cancelled == 2, "the request to be cancelled")


@each_api
def test_a_stream_that_the_engine_cuts_ends_with_an_error_and_is_not_replayed(team, path):
    team.s.script = [[chunk({"content": "A"}), None]]
    last = post(team, path, stream=True).text.strip().splitlines()[-1]
    assert "ended before it finished" in last
    assert len(team.s.seen) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_one_call_is_passed_on_and_a_strict_one_is_written_again_if_it_does_not_fit(team, stream):
    def calls_of(*calls, then=(), strict):
        said = {"tool_calls": list(calls)}
        team.s.script = [streamed(said) if stream else whole(**said), *then]
        tool = {"type": "function", "name": "count", "parameters": COUNT, "strict": strict}
        request = REQUESTS["responses"] | {"tools": [tool], "parallel_tool_calls": False}
        response = team.api.responses.create(**request, stream=stream)
        output = (list(response)[-1].response if stream else response).output
        assert not team.s.script
        return [json.loads(each.arguments) for each in output if each.type == "function_call"]

    good, bad = call("count", {"n": None}), call("count", {"n": "2"})
    assert calls_of(bad, call("count", {}, 1), strict=False) == [{"n": "2"}]
    assert team.s.bodies()[-1]["tools"][0]["function"]["parameters"] == COUNT
    assert calls_of(good, call("count", {}, 1), strict=True) == [{"n": None}]
    again = whole(content=json.dumps({"name": "count", "arguments": {"n": 2}}))
    assert calls_of(bad, then=[again], strict=True) == [{"n": 2}]
    schema = team.s.bodies()[-1]["response_format"]["schema"]
    assert schema["anyOf"][0]["properties"]["arguments"]["properties"]["n"] == {
        "$ref": "#/$defs/tool0/$defs/N"
    }
    assert schema["$defs"]["tool0"]["$defs"] == COUNT["$defs"]


def test_a_required_call_that_is_not_made_is_an_error(team):
    team.s.script = [whole(content="I would rather not.")]
    tools = [{"type": "function", "function": {"name": "count"}}]
    answer = post(team, "chat/completions", tools=tools, tool_choice="required")
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "tool_choice")


def test_codexs_tools_and_history_reach_the_engine_in_a_form_that_templates_take(team):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "G"}}
    count = {"type": "function", "name": "count", "parameters": COUNT}
    history = [
        {"role": "developer", "content": "Rules"},
        *HI,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {
            "type": "function_call",
            "call_id": "a",
            "name": "count",
            "namespace": "db",
            "arguments": "{}",
        },
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        {"role": "developer", "content": "More rules"},
    ]
    calls = [call("db__count", {"n": 1}), call("patch", {"input": "+y"}, 1)]
    team.s.script = [streamed({"reasoning": "So"}, {"tool_calls": calls})]
    tools = [patch, {"type": "namespace", "name": "db", "description": "", "tools": [count]}]
    events = list(
        team.api.responses.create(
            model=MODEL, instructions="Be brief", input=history, tools=tools, stream=True
        )
    )
    _, counted, patched = (x.item for x in events if x.type == "response.output_item.done")
    assert (counted.namespace, counted.name) == ("db", "count")
    assert (patched.type, patched.input) == ("custom_tool_call", "+y")
    assert [each.sequence_number for each in events] == list(range(len(events)))

    (sent,) = team.s.bodies()
    assert [(each["role"], each["content"]) for each in sent["messages"]] == [
        ("system", "Be brief\n\nRules"),
        ("user", "Hi"),
        ("assistant", ""),
        ("tool", "1"),
        ("tool", "Done"),
        ("user", "More rules"),
    ]
    assert sent["messages"][2]["reasoning_content"] == "Hm"
    assert [each["function"] for each in sent["messages"][2]["tool_calls"]] == [
        {"name": "db__count", "arguments": "{}"},
        {"name": "patch", "arguments": '{"input": "+x"}'},
    ]


def test_anthropics_sampling_and_stop_sequences_are_kept(team):
    team.s.script = [streamed({"content": "A"}, stop_reason="END")]
    answer = post(team, "messages", stream=True, top_k=5, temperature=0, stop_sequences=["END"])
    assert '"stop_reason":"stop_sequence","stop_sequence":"END"' in answer.text
    (sent,) = team.s.bodies()
    assert (sent["top_k"], sent["temperature"], sent["max_tokens"]) == (5, 0, 9)


def test_claude_codes_turns_stay_on_one_replica(team):
    def turn(task, number):
        for each in team.replicas:
            each.script, each.seen = [whole(content="Yes")], []
        marked = [{"type": "text", "text": task, "cache_control": {"type": "ephemeral"}}]
        later = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
        messages = [{"role": "user", "content": task if number else marked}, *later * number]
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}]
        assert post(team, "messages", model="chat", system=system, messages=messages).is_success
        return next(each.name for each in team.replicas if each.seen)

    assert [len({turn(task, number) for number in range(3)}) for task in "AB"] == [1, 1]


def test_a_new_adapter_takes_over_while_the_old_one_finishes_its_stream(team):
    first, *rest = streamed({"content": "A"})
    team.s.script = [[first, HOLD, *rest], whole(content="B")]
    old, stream = team.proxy.processes["adapter"], team.chat(MODEL, stream=True)
    team.proxy.start_adapter("new")
    old.send_signal(signal.SIGTERM)
    assert team.chat(MODEL).choices[0].message.content == "B"
    team.release()
    assert [each.choices[0].delta.content for each in stream] == [None, "A", None]
    assert old.wait(30) == 0
