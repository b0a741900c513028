"""The real HAProxy's routes, affinity and waiting, and what a reload keeps. It needs no host."""

import collections
import dataclasses
import gzip
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from lab.front_door import HI, KEYS, LONG
from lab.system import wait_until
from trtllm_deploy.node.protocol.gateway import Route

pytestmark = pytest.mark.usefixtures("lab_builds")


def test_what_is_not_served_is_told_the_true_reason(team):
    team.routes += [
        Route("embed", [team.s.upstream], task="embed"),
        Route("resting", [team.s.upstream], paused=True),
    ]
    team.apply()
    small, origin = {"json": {"model": "org/small"}}, team.url.removesuffix("/v1")
    zipped = {"content": gzip.compress(b"{}"), "headers": {"Content-Encoding": "gzip"}}
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    websocket = {"headers": upgrade | {"Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg=="}}
    for method, path, sent, status, words in (
        ("POST", "/v1/messages?beta=true", small, 404, "Set `agents: true`"),
        ("POST", "/v1/messages/count_tokens", small, 404, "Set `agents: true`"),
        ("POST", "/v1/v1/messages", small, 404, "/v1 twice"),
        ("POST", "/chat/completions", small, 404, "ends in /v1"),
        ("POST", "/v1/responses/compact", small, 404, "The routes are: /v1/chat/completions,"),
        ("POST", "/v1/responses/resp_1/cancel", small, 404, "The routes are"),
        ("GET", "/v1/chat/completions", {}, 405, "takes POST"),
        ("POST", "/v1/models", small, 405, "takes GET"),
        ("GET", "/v1/responses", websocket, 426, "no websockets"),
        ("POST", "/v1/responses", zipped, 415, "request compression"),
        ("POST", "/v1/embeddings", small, 400, "`task: embed`"),
        ("POST", "/v1/completions", {"json": {"model": "embed"}}, 400, "Use /v1/embeddings"),
        ("POST", "/v1/completions", {"json": {"model": "resting"}}, 503, "is paused"),
    ):
        answer = team.http.request(method, f"{origin}{path}", **sent)
        assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True)
        assert answer.json().get("type") == ("error" if path.startswith("/v1/messages") else None)
    assert not team.s.seen
    assert len(team.logged(13)) == 13

    h2c = {"Connection": "Upgrade", "Upgrade": "h2c", "Content-Encoding": "identity"}
    assert team.http.post("chat/completions/?a=b", **small, headers=h2c).json()["model"] == "s"
    assert team.http.post("embeddings", json={"model": "embed"}).json()["model"] == "s"
    assert httpx.get(f"{origin}/health", trust_env=False).json() == {"status": "ok"}


def test_the_list_of_models_has_each_ones_context_and_status(team):
    team.routes = [
        Route("chat", [team.a.upstream], context_length=4096),
        Route("down", [team.b.upstream]),
        Route("lazy", [team.c.upstream], on_demand=True),
        Route("resting", [], paused=True),
    ]
    team.proxy.down = {team.b.upstream.id, team.c.upstream.id}
    team.apply()
    cards = team.http.get("models/").json()["data"]
    assert [each["status"] for each in cards] == ["serving", "unavailable", "asleep", "paused"]
    assert [each.get("max_model_len") for each in cards] == [4096, None, None, None]
    assert team.http.get("models/chat").json() == cards[0]


def test_a_key_may_come_in_either_header_and_expires_with_no_reload(team):
    expires = int(time.time()) + 3600
    team.apply(ci={"expires": expires})
    both = {"Authorization": "Bearer another", "X-Api-Key": KEYS["ci"]}
    assert team.http.post("completions", json={"model": "org/small"}, headers=both).is_success
    assert not {"authorization", "x-api-key"} & {name.lower() for name in team.s.seen[0][0]}

    team.apply(ci={"expires": int(time.time()) + 2})
    wait_until(lambda: team.http.get("models", headers=both).status_code == 401, "expiry", 30)
    assert team.http.get("models", headers=both).json()["error"]["code"] == "expired_api_key"
    assert team.chat().model

    team.apply(keys={}, needs_key=True)
    wait_until(lambda: team.http.get("models").status_code == 401, "no key to work", 30)


def test_a_reload_and_a_new_image_keep_the_rates(team):
    limited = {"requests_per_minute": 3}
    team.apply(ci=limited)
    for turn in range(3):
        team.chat(api=team.client(KEYS["ci"]))
        team.apply(ci=limited, origins=[f"https://{turn}.example.com"])
    old = team.proxy.processes["former"] = team.proxy.processes.pop("haproxy")
    (team.proxy.folder / "haproxy.master").unlink()
    team.apply(ci=limited)
    old.send_signal(signal.SIGUSR1)
    wait_until(lambda: team.proxy.log.count(": Proxy rates stopped") == 4, "the old one to stop")
    time.sleep(1)
    with pytest.raises(openai.RateLimitError):
        team.chat(api=team.client(KEYS["ci"]))


def test_a_new_process_sends_nothing_to_a_replica_before_it_has_checked_it(team):
    team.proxy.down = {team.a.upstream.id, team.b.upstream.id}
    team.proxy.check_seconds = 0.3
    team.apply()
    assert {team.chat().model for _ in range(6)} == {"c"}


def turn(team, conversation, number, **more):
    opening = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Context"}]
    later = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "x" * 9000}]
    task = {"role": "user", "content": f"Task {conversation}"}
    return team.chat(messages=[*opening, task, *later * number], **more)


def test_a_conversation_stays_on_its_replica_unless_that_is_down_or_much_busier(team):
    team.routes[0].upstreams.pop()
    team.apply()
    homes = [turn(team, each, 0).model for each in range(20)]
    assert collections.Counter(homes) == {"a": 10, "b": 10}
    team.routes[0].upstreams.reverse()
    team.apply()
    for number in (1, 3):  # the last is too large for the main process
        for each in random.Random(number).sample(range(20), 20):
            assert turn(team, each, number).model == homes[each]

    on_a = homes.index("a")
    held = [turn(team, on_a, 1, stream=True, user="hold") for _ in range(4)]
    assert [next(each).model for each in held] == ["a"] * 4
    held += [turn(team, on_a, 1, stream=True, user="hold") for _ in range(2)]
    assert [next(each).model for each in held[4:]] == ["a", "b"]
    team.release()
    team.take_down(team.b)
    assert turn(team, on_a, 2).model == "a"


def test_it_listens_on_loopback_and_on_the_given_addresses_only(team):
    team.apply(addresses=["127.0.0.2", "192.0.2.1"])  # this machine does not have the second
    for address in ("127.0.0.1", "127.0.0.2"):
        socket.create_connection((address, team.proxy.port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.3", team.proxy.port))


@pytest.fixture
def asked(team):
    """The questions that the health unit gets while org/small sleeps."""
    questions = []
    team.routes[1] = dataclasses.replace(team.routes[1], on_demand=True)
    team.proxy.down = {team.s.upstream.id}
    team.proxy.on_request = lambda question: questions.append(question) or {"wait": True}
    return questions


def test_requests_wait_for_a_sleeping_model_even_across_a_reload(team, asked):
    limited = {"requests_per_minute": 2}
    team.apply(ci=limited)
    ci = team.client(KEYS["ci"])
    with ThreadPoolExecutor() as pool:
        waiting = [
            pool.submit(team.chat, "org/small", each, ci, stream=True) for each in (HI, LONG)
        ]
        wait_until(lambda: len({each["request"] for each in asked}) == 2, "both requests")
        team.apply(ci=limited, origins=["*"])
        count = len(asked)
        wait_until(lambda: len(asked) > count + 6, "more questions")
        team.proxy.down = set()
        assert [next(each.result()).model for each in waiting] == ["s", "s"]
    assert len({each["request"] for each in asked}) == 2
    assert {each["model"] for each in asked} == {"org/small"}
    assert asked[-1]["waited"] > 0.5
    assert all(each["stream_options"] for each in team.s.bodies())
    assert [each["status"] for each in team.logged(2)] == [200, 200]


def test_a_response_that_woke_its_model_is_found_again(team, asked):
    team.apply()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(team.api.responses.create, model="org/small", input="Hi")
        wait_until(lambda: asked, "the request")
        team.proxy.down = set()
    found = team.http.get(f"responses/{waiting.result().id}")
    assert found.json()["model"] == "s"
    assert not [name for name in found.headers if name.startswith("x-gateway")]


def test_only_a_request_that_may_be_served_wakes_a_model_and_only_while_it_waits(team, asked):
    team.apply(ci={"models": ["chat"]})
    for key in ("wrong", KEYS["ci"]):
        with pytest.raises(openai.APIStatusError):
            team.chat("org/small", api=team.client(key))
    assert team.api.models.retrieve("org/small").status == "asleep"
    assert not asked

    def no_more_questions():
        count = len(asked)
        time.sleep(1)
        return len(asked) == count

    for messages in (HI, HI * 1000, LONG):
        asked.clear()
        with team.sending("chat/completions", {"model": "org/small", "messages": messages}):
            wait_until(lambda: len(asked) > 2, "the request to wait")
        wait_until(no_more_questions, "the request to be given up")


@pytest.mark.parametrize("retry", [30, None])
def test_the_reason_why_a_model_is_not_loaded_reaches_the_client(team, asked, retry):
    team.apply()
    reason = 'It ran out of "memory":\n100% é'
    team.proxy.on_request = lambda _: {"code": "no_room", "message": reason, "retry_after": retry}
    answer = team.http.post("completions", json={"model": "org/small"})
    error = answer.json()["error"]
    assert (answer.status_code, error["code"], error["message"]) == (503, "no_room", reason)
    assert answer.headers.get("retry-after") == (retry and "30")
