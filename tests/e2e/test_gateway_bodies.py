"""What the real HAProxy reads in requests and in answers. It needs no host."""

import itertools
import json
import random
import time

import pytest

from lab.echo import HOLD, event
from lab.front_door import HI, LONG, front_door
from trtllm_deploy.node.protocol.gateway import Route
from trtllm_deploy.node.protocol.gateway_api import MAX_BODY

pytestmark = pytest.mark.usefixtures("lab_builds")

DONE = b"data: [DONE]\n\n"
ASKED = {"include_usage": True, "continuous_usage_stats": True}


@pytest.fixture(scope="module")
def door(tmp_path_factory):
    with front_door(tmp_path_factory) as door:
        door.routes.append(Route("é 😀", [door.s.upstream]))
        door.apply()
        yield door


@pytest.fixture
def team(door):
    door.s.pause, door.s.script = 0, []
    return door


@pytest.mark.parametrize("size", [0, 16_100, 17_000, 70_000, 5_000_000, MAX_BODY - 1000])
def test_the_model_is_found_anywhere_in_a_body_of_any_size(team, size):
    text = 'a "model": "chat", \\" } ] é\n'
    prompt = json.dumps(text * (size // len(json.dumps(text)[1:-1])))
    deep = '{"model":"chat","a":[' * 20 + "]}" * 20 if size != 16_100 else "0"
    members = [f'"prompt":{prompt}', f'"tools": {deep}', '"user":"model"']
    for place in (0, 2, 3):
        body = ",".join([*members[:place], '\n"model" :\t"org\\/small"', *members[place:]])
        body = f"{{{body}}}".encode()
        for content in (body, iter([body[:5], body[5:]])):  # with a length, and chunked
            assert team.http.post("completions", content=content).json()["model"] == "s"
            assert team.s.seen.pop()[1] == body


def test_the_model_is_the_one_that_a_json_parser_finds(team):
    dice = random.Random(1)

    def value(depth):
        text = "".join(dice.choices(['"', "\\", "{", "}", "[", "]", ":", ",", "model", "é"], k=6))
        kinds = [text, "model", "chat", 1.5, None]
        if depth:
            keys = dice.sample(["model", text, "a"], 2)
            kinds += [[value(depth - 1), value(depth - 1)], {k: value(depth - 1) for k in keys}] * 3
        return dice.choice(kinds)

    for _ in range(200):
        members = [("model", "org/small"), *((f"{n}model", value(3)) for n in range(3))]
        body = json.dumps(dict(dice.sample(members, 4)), indent=dice.choice([None, 1]))
        assert team.http.post("completions", content=body).json().get("model") == "s", body


@pytest.mark.parametrize(
    ("members", "outcome"),
    [
        (r'"model": "org/sm\u0061ll"', "s"),
        (r'"mod\u0065l": "org/small"', "s"),
        (r'"model": "\u00E9 \ud83d\ude00"', "s"),
        ('"model": "é 😀"', "s"),
        ('"model": "chat", "model": "org/small"', "s"),
        (r'"a": "\\", "b": NaN, "c": -1.5e+3, "model": "org/small"', "s"),
        ('"model": "org/small", "model": null', "model_required"),
        ('"Model": "org/small"', "model_required"),
        ('"model": ["org/small"]', "model_required"),
        ('"model": "org/small "', "model_not_found"),
        ('"model": " org/small"', "model_not_found"),
        ('"model": "org%2Fsmall"', "model_not_found"),
        (r'"model": "org/small\u0000"', "model_not_found"),
        (r'"model": "org/sm\\u0061ll"', "model_not_found"),
        (r'"model": "org/small\r\nx-gateway-holder: 1"', "model_not_found"),
        (f'"model": "{"é" * 9000}"', "model_not_found"),
    ],
    ids=lambda value: ascii(value[:50]),
)
def test_a_body_is_read_as_the_engine_reads_it_whatever_the_size(team, members, outcome):
    for size, cookie in ((0, 0), (16_000, 0), (16_000, 20_000), (0, 20_000), (50_000, 0)):
        for start in ("", "\ufeff \n"):
            body = f'{start}{{"prompt": "{"x" * size}", {members}}}\n'.encode()
            answer = team.http.post("completions", content=body, headers={"Cookie": "c" * cookie})
            said = answer.json()
            assert (said.get("model") or said["error"]["code"]) == outcome, (size, cookie, start)


def usage(prompt, completion):
    counts = {"prompt_tokens": prompt, "total_tokens": prompt + completion}
    details = {"prompt_tokens_details": {"cached_tokens": 3}}
    return {"usage": counts | {"completion_tokens": completion} | details}


def stream(*, running=True, last=True, words=3, text='a ,"usage":{"prompt_tokens":9} "choices":[]'):
    chunk = {"id": "c", "choices": [{"index": 0, "delta": {"content": text}}]}
    events = [event(chunk | (usage(7, n + 1) if running else {})) for n in range(words)]
    return [*events, *([event({"id": "c", "choices": []} | usage(7, words))] * last), DONE]


def counted(team, send):
    """What `send` returns, and the tokens that the log then has for it."""
    before = len(team.proxy.requests())
    answer = send()
    (line,) = team.logged(before + 1)[before:]
    assert (line["key"], line["model"]) == ("default", "org/small")
    return answer, tuple(line.get(f"{kind}_tokens") for kind in ("prompt", "completion", "cached"))


def post(team, path="chat/completions", **fields):
    return counted(team, lambda: team.http.post(path, json={"model": "org/small"} | fields).content)


@pytest.mark.parametrize("messages", [HI, LONG], ids=["small", "large"])
@pytest.mark.parametrize(
    ("options", "gets"),
    [
        (None, stream(running=False, last=False)),
        ({"include_usage": False}, stream(running=False, last=False)),
        ({"include_usage": True}, stream(running=False)),
        ({}, stream(running=False)),
        (ASKED, stream()),
    ],
)
def test_a_stream_is_counted_and_has_only_the_usage_that_was_asked_for(
    team, messages, options, gets
):
    team.s.script = [stream()]
    answer, tokens = post(team, messages=messages, stream=True, stream_options=options)
    assert (answer, tokens) == (b"".join(gets), (7, 3, 3))
    sent = {"model": "org/small", "messages": messages, "stream": True, "stream_options": ASKED}
    assert team.s.bodies()[-1] == sent


@pytest.mark.parametrize(("words", "length", "cuts"), [(3, 5, 60), (3000, 5, 9), (4, 70_000, 9)])
def test_it_does_not_matter_where_a_stream_is_cut_into_packets(team, words, length, cuts):
    dice, shape = random.Random(words), {"words": words, "text": "x" * length}
    whole, team.s.pause = b"".join(stream(**shape)), 0.002
    for options, last in ((None, False), ({}, True)):
        places = [0, *sorted(dice.sample(range(1, len(whole)), cuts)), len(whole)]
        team.s.script = [[whole[a:b] for a, b in itertools.pairwise(places)]]
        answer, tokens = post(team, stream=True, stream_options=options)
        assert answer == b"".join(stream(running=False, last=last, **shape))
        assert tokens == (7, words, 3)


def test_a_stream_that_the_client_leaves_is_counted_as_far_as_it_got(team):
    def leave():
        with team.chat("org/small", stream=True) as chunks:
            return next(chunks), next(chunks)

    team.s.script = [[*stream()[:2], HOLD]]
    assert counted(team, leave)[1] == (7, 2, 3)


def test_each_apis_usage_is_counted(team):
    long = {"choices": [{"text": "x" * 100_000}]}
    team.s.script = [(200, long | usage(5, 6))]
    assert post(team)[1] == (5, 6, 3)
    assert "stream_options" not in team.s.bodies()[-1]

    team.s.script = [[*stream()[:-1], *stream()]]  # two prompts
    assert post(team, "completions", stream=True)[1] == (14, 6, 6)

    figures = {"input_tokens": 8, "input_tokens_details": {"cached_tokens": 2}, "output_tokens": 9}
    team.s.script = [[event({"response": {"id": "resp_1", "usage": figures} | long})]]
    assert post(team, "responses", stream=True)[1] == (8, 9, 2)
    assert "stream_options" not in team.s.bodies()[-1]

    team.s.script = [(400, usage(5, 6)), (200, {"usage": None})]
    assert [post(team)[1], post(team)[1]] == [(None, None, None)] * 2


def test_a_body_may_come_late_to_a_gateway_that_has_just_started(team):
    """The wait for the first health checks must not end the wait for the body."""
    team.proxy.check_seconds = 0.1
    team.apply()
    team.proxy.check_seconds = 0
    body = json.dumps({"model": "chat", "messages": HI}).encode()

    def late():
        time.sleep(1)
        yield body

    headers = {"Content-Length": str(len(body)), "Content-Type": "application/json"}
    assert team.http.post("chat/completions", content=late(), headers=headers).status_code == 200
