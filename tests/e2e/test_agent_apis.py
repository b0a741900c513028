"""`gateway.agents` with the official clients, the real HAProxy and the stand-in engine."""

import asyncio
import contextlib
import json

import agents
import anthropic
import openai
import pydantic
import pytest

from lab.engine.loopback import Loopback
from lab.front_door import HI, KEYS, front_door
from lab.system import wait_until
from lab.vocabulary import vocabulary
from trtllm_deploy.node.protocol.gateway import Route, Upstream

pytestmark = pytest.mark.usefixtures("lab_builds")

CONTEXT = 2048
QWEN = ("nvidia/Qwen3-8B-FP8", "--tool_parser", "qwen3", "--reasoning_parser", "qwen3")
# The image's version, and the engine's arguments. `own` has a /v1/messages.
ENGINES = {
    "qwen": ("1.3.0rc12", QWEN),
    "own": ("1.3.0rc28", QWEN),
    "oss": ("1.2.1", ["openai/gpt-oss-20b"]),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city"}
OVERLONG = "word " * CONTEXT

each_engine = pytest.mark.parametrize("model", ENGINES)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    options = {"guided_decoding_backend": "xgrammar", "enable_chunked_prefill": True}
    with front_door(tmp_path_factory) as door, contextlib.ExitStack() as running:
        door.engines, door.routes = {}, []
        for name, (version, arguments) in ENGINES.items():
            door.engines[name] = engine = Loopback(tmp_path_factory.mktemp(name), version)
            engine.environment["TIKTOKEN_ENCODINGS_BASE"] = str(vocabulary().parent)
            engine.fault("record")
            limit = ("--max_seq_len", str(CONTEXT))
            running.enter_context(engine.serving(*arguments, *limit, options=options))
            upstreams = [Upstream(name, "", engine.port)]
            route = Route(name, upstreams, context_length=CONTEXT, messages_api=name == "own")
            door.routes.append(route)
        door.apply(agents=True)
        door.claude = anthropic.Anthropic(
            base_url=door.url.removesuffix("/v1"), api_key=KEYS["default"], max_retries=0
        )
        yield door


def create(team, stream, **request):
    if not stream:
        return team.claude.messages.create(max_tokens=500, **request)
    with team.claude.messages.stream(max_tokens=500, **request) as events:
        return events.get_final_message()


@each_engine
@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_client_thinks_calls_a_tool_and_gets_an_answer(team, model, stream):
    request = {
        "model": model,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}},
        ],
        "tools": [WEATHER | {"input_schema": CITY}],
        "thinking": {"type": "adaptive", "display": "summarized"},
        "metadata": {"user_id": "me"},
    }
    first = create(team, stream, messages=HI, **request)
    thought, call = first.content[0], first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
    assert (thought.thinking[:17], thought.signature) == ("The user has sent", "")
    counted = team.claude.messages.count_tokens(
        messages=HI, **{k: v for k, v in request.items() if k != "metadata"}
    )
    assert first.usage.input_tokens == counted.input_tokens > 0 < first.usage.output_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(team, stream, messages=[*HI, *turns], **request)
    assert (second.stop_reason, second.content[-1].text.strip()) == (
        "end_turn",
        "The tool said: Sunny",
    )
    sent = team.engines[model].bodies()[-1]
    assert sent["path"] == ("/v1/messages" if model == "own" else "/v1/chat/completions")
    assert "billing" not in json.dumps(sent)


@pytest.mark.parametrize("model", ["qwen", "oss"])
def test_anthropics_client_gets_no_thinking_unless_it_asks(team, model):
    for stream in (False, True):
        assert [x.type for x in create(team, stream, model=model, messages=HI).content] == ["text"]


class Answer(pydantic.BaseModel):
    city: str
    days: int


@pytest.mark.parametrize("model", ["qwen", "oss"])
def test_the_agents_library_runs_a_tool_and_gets_typed_output(team, model):
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city"""
        asked.append(city)
        return "Sunny"

    async def run(kind):
        client = openai.AsyncOpenAI(base_url=team.url, api_key=KEYS["ci"], max_retries=0)
        config = agents.RunConfig(model=kind(model, client), tracing_disabled=True)
        agent = agents.Agent(name="a", instructions="Be brief", tools=[weather])
        whole = await agents.Runner.run(agent, "Hi", run_config=config)
        streamed = agents.Runner.run_streamed(agent, "Hi", run_config=config)
        async for _ in streamed.stream_events():
            pass
        typed = await agents.Runner.run(agent.clone(output_type=Answer), "Hi", run_config=config)
        return whole.final_output.strip(), streamed.final_output.strip(), typed.final_output

    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        said = "The tool said: Sunny"
        assert asyncio.run(run(kind)) == (said, said, Answer(city="Paris", days=2))
    assert asked == ["Paris"] * 6


@each_engine
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_required_is_made_in_every_api(team, model, stream):
    clock = {"name": "clock", "description": "The time"}
    tools = [each | {"input_schema": CITY} for each in (clock, WEATHER)]
    for choice, name in (
        ({"type": "any"}, "clock"),
        ({"type": "tool", "name": "weather"}, "weather"),
    ):
        message = create(team, stream, model=model, messages=HI, tools=tools, tool_choice=choice)
        assert [(each.name, each.input) for each in message.content] == [(name, {"city": "Paris"})]
        assert message.stop_reason == "tool_use"

    tools = [{"type": "function", "parameters": CITY} | each for each in (clock, WEATHER)]
    request = {"model": model, "input": "Hi", "tools": tools}
    request["tool_choice"] = {"type": "function", "name": "weather"}
    response = team.api.responses.create(**request, stream=stream)
    call = (list(response)[-1].response if stream else response).output[-1]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})


def test_chat_drops_hints_and_shows_no_tools_that_may_not_be_called(team):
    hints = {
        "prompt_cache_key": "k",
        "store": False,
        "metadata": {"a": "b"},
        "service_tier": "auto",
    }
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY, "strict": True}}]
    messages = [{"role": "developer", "content": "Be brief"}, *HI]
    answer = team.chat("qwen", messages, tools=tools, tool_choice="none", **hints).choices[0]
    assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
    assert team.engines["qwen"].bodies()[-1]["body"].keys() == {"model", "messages"}


def test_a_response_is_stored_for_its_key_alone(team):
    first = team.api.responses.create(model="qwen", input="One", instructions="Once")
    with team.api.responses.stream(
        model="qwen", input="Two", previous_response_id=first.id
    ) as live:
        second = live.get_final_response()
    sent = team.engines["qwen"].bodies()[-1]["body"]["messages"]
    assert [each["content"] for each in sent] == ["One", first.output_text, "Two"]
    assert team.api.responses.retrieve(second.id).output_text == second.output_text
    counted = team.api.responses.input_tokens.count(model="qwen", input="One", instructions="Once")
    assert counted.input_tokens == first.usage.input_tokens

    unstored = team.api.responses.create(model="qwen", input="One", store=False)
    team.api.responses.delete(first.id)
    for api, gone in ((team.api, first), (team.api, unstored), (team.client(KEYS["ci"]), second)):
        with pytest.raises(openai.NotFoundError):
            api.responses.retrieve(gone.id)


@each_engine
@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_gets_the_error_by_which_each_client_compacts(team, model, stream):
    messages = [{"role": "user", "content": OVERLONG}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(team, stream, model=model, messages=messages)
    with pytest.raises(openai.BadRequestError, match=f"context length is {CONTEXT} tokens") as chat:
        team.chat(model, messages, stream=stream)
    assert chat.value.code == "context_length_exceeded"
    if stream:
        *_, last = team.api.responses.create(model=model, input=OVERLONG, stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", chat.value.code)
    else:
        assert (
            team.claude.messages.count_tokens(model=model, messages=messages).input_tokens > CONTEXT
        )


def test_each_route_is_logged_once_with_its_tokens_and_no_text(team):
    before, secret = len(team.logged(0)), [{"role": "user", "content": "my secret"}]
    usages = [
        create(team, True, model="qwen", messages=secret).usage,
        create(team, True, model="own", messages=secret).usage,
        team.api.responses.create(model="qwen", input=secret).usage,
    ]
    wait_until(lambda: len(team.proxy.requests()) >= before + 3, "the log")
    lines = team.proxy.requests()[before:]
    assert [(x["route"], x["key"], x["prompt_tokens"], x["completion_tokens"]) for x in lines] == [
        (f"/v1/{route}", "default", each.input_tokens, each.output_tokens)
        for route, each in zip(("messages", "messages", "responses"), usages, strict=True)
    ]
    assert "secret" not in team.proxy.log
    assert {x.id: x.max_input_tokens for x in team.claude.models.list()}["qwen"] == CONTEXT
