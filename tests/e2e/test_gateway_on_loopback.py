"""The gateway's configuration in the real HAProxy, with the official client. It needs no host."""

import dataclasses
import json
import socket
import ssl
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from lab.front_door import HI, KEYS, LONG
from lab.system import wait_until, write
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.node.protocol.gateway import Route, certificate_file
from trtllm_deploy.node.protocol.gateway_api import MAX_BODY
from trtllm_deploy.node.serving.gateway import haproxy, tls
from trtllm_deploy.settings import Gateway

pytestmark = pytest.mark.usefixtures("lab_builds")


def test_a_request_goes_to_the_model_that_it_names(team):
    team.apply()
    assert [each.id for each in team.api.models.list()] == ["chat", "org/small"]
    assert team.api.models.retrieve("org/small").id == "org/small"
    assert team.chat("org/small").model == "s"
    assert team.chat("default").model in "abc"
    assert team.api.completions.create(model="org/small", prompt="Hi").model == "s"
    assert not {"authorization", "x-gateway-model"} & {h.lower() for h in team.s.seen[0][0]}


def test_each_refusal_is_the_official_clients_own_exception(team):
    team.apply(ci={"models": ["org/small"], "requests_per_minute": 2})
    ci = team.client(KEYS["ci"])
    for messages in (HI, LONG):
        with pytest.raises(openai.AuthenticationError) as bad_key:
            team.chat(messages=messages, api=team.client("wrong"))
        with pytest.raises(openai.NotFoundError, match=r"The models are: chat, org/small\."):
            team.chat("gpt-4", messages)
        with pytest.raises(openai.PermissionDeniedError, match="may only use: org/small"):
            team.chat("default", messages, api=ci)
        assert team.chat("org/small", messages, api=ci).model == "s"
    assert (bad_key.value.code, bad_key.value.type) == ("invalid_api_key", "authentication_error")
    with pytest.raises(openai.RateLimitError) as limited:
        team.chat("org/small", api=ci)
    assert limited.value.response.headers["retry-after"] == "60"
    assert team.chat("org/small").model == "s"
    assert [each.id for each in ci.models.list()] == ["org/small"]
    with pytest.raises(openai.NotFoundError, match=r"The models are: org/small\."):
        team.chat("gpt-4", api=ci)

    with pytest.raises(openai.APIStatusError, match="over 16 MiB") as large:
        team.chat(messages=[{"role": "user", "content": "x" * MAX_BODY}])
    assert large.value.status_code == 413
    assert team.http.post("completions", content=iter([b" " * (1 << 20)] * 20)).status_code == 413
    for body in ("", "not JSON", "{}", '{"model": 7}', '{"a": {"model": "chat"}}'):
        assert (
            team.http.post("completions", content=body).json()["error"]["code"] == "model_required"
        )

    team.take_down(team.s)
    with pytest.raises(openai.InternalServerError, match="loading") as loading:
        team.chat("org/small")
    assert (loading.value.status_code, loading.value.response.headers["retry-after"]) == (503, "5")


def test_control_routes_are_closed(team):
    team.apply()
    below = ("/v1/responses/../../update_weights", "/v1/responses/%2e%2e")
    for path in ("/release_memory", "/metrics", *below):
        with socket.create_connection(("127.0.0.1", team.proxy.port)) as raw:
            key = f"Authorization: Bearer {KEYS['ci']}"
            raw.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\n{key}\r\n\r\n".encode())
            assert b"unknown_url" in raw.recv(1000)
    assert not team.s.seen


def test_a_client_cannot_speak_for_the_body_reader(team):
    team.apply(ci={"models": ["org/small"]})
    headers = {"Authorization": f"Bearer {KEYS['ci']}", "X-Gateway-Model": "org/small"}
    assert team.http.post("responses", json={}, headers=headers).status_code == 400
    assert team.http.post("responses", json={"model": "chat"}, headers=headers).status_code == 403


def test_with_no_keys_none_is_needed_and_a_lone_model_answers_to_any_name(team):
    team.routes = [dataclasses.replace(team.routes[1], any_name=True)]
    team.apply(keys={})
    assert team.chat("anything", LONG, api=team.client("none")).model == "s"


def test_the_replica_with_the_fewest_open_requests_is_chosen(team):
    team.apply()
    streams = [team.chat(messages=each, stream=True, user="hold") for each in (HI, LONG)]
    (idle,) = set("abc") - {next(stream).model for stream in streams}
    assert {team.chat().model for _ in range(6)} == {idle}


def test_a_replica_that_takes_no_requests_gets_none_and_keeps_no_idle_connection(team):
    team.apply()
    with ThreadPoolExecutor(30) as pool:
        assert {each.model for each in pool.map(lambda _: team.chat(), range(90))} == set("abc")
    team.take_down(team.a, team.b)
    assert [each.connections for each in team.replicas] == [0, 0, 0, 0]
    assert {team.chat().model for _ in range(6)} == {"c"}
    team.take_down(team.c)
    assert {team.chat().model for _ in range(6)} == {"a", "b"}


def test_a_request_is_tried_elsewhere_only_if_it_reached_no_engine(team):
    team.routes[0].upstreams.pop()
    team.apply()
    team.a.dies = team.b.dies = "before"
    for count, messages in enumerate((HI, LONG), 1):
        with pytest.raises(openai.InternalServerError, match="ended before it answered"):
            team.chat(messages=messages)
        assert len(team.a.seen + team.b.seen) == count

    team.a.dies = team.b.dies = "during"
    sent = len(team.a.seen + team.b.seen)
    with pytest.raises((httpx.RemoteProtocolError, openai.APIConnectionError)):
        list(team.chat(stream=True))
    assert len(team.a.seen + team.b.seen) == sent + 1

    team.b.dies = ""
    team.a.close()
    assert {team.chat(messages=each).model for each in (HI, LONG) * 2} == {"b"}


@pytest.mark.parametrize("messages", [HI, LONG], ids=["small", "large"])
def test_a_client_that_hangs_up_cancels_its_generation(team, messages):
    team.apply()
    with team.chat("org/small", messages, stream=True, user="hold") as stream:
        next(stream)
    wait_until(lambda: team.s.cancelled == 1, "the stream to be cancelled")
    wait_until(lambda: not team.s.held, "the stream to end")
    with team.sending("completions", {"model": "org/small", "messages": messages, "user": "hold"}):
        wait_until(lambda: team.s.held, "the request")
    wait_until(lambda: team.s.cancelled == 2, "the request to be cancelled")


def test_follow_ups_reach_the_replica_that_stored_the_response_even_after_a_reload(team):
    renamed = (dataclasses.replace(team.a.upstream, host=f"a{number}") for number in range(99))
    high = next(each for each in renamed if zlib.crc32(each.name.encode()) >= 2**31)
    team.routes[0].upstreams[0] = high  # HAProxy's tables mishandle so high a checksum
    team.apply()
    create = team.api.responses.create
    first = [create(model="chat", input="Hi") for _ in range(3)]
    first.append(next(create(model="chat", input="Hi", stream=True)).response)
    with ThreadPoolExecutor() as pool:  # this one is answered by a process that has been replaced
        late = pool.submit(create, model="chat", input="Hi", user="hold")
        wait_until(lambda: any(each.held for each in team.replicas), "the request")
        team.routes[0].upstreams.reverse()
        team.apply(ci={"models": ["org/small"]})
        team.release()
    for each in [*first, late.result()] * 2:
        assert team.api.responses.retrieve(each.id).model == each.model
        for text in ("More", LONG[0]["content"]):
            assert (
                create(model="chat", input=text, previous_response_id=each.id).model == each.model
            )
    team.api.responses.delete(first[0].id)
    with pytest.raises(openai.NotFoundError):
        team.api.responses.retrieve("resp_unknown")
    with pytest.raises(openai.PermissionDeniedError):
        team.client(KEYS["ci"]).responses.retrieve(first[1].id)


def test_a_change_of_keys_cuts_no_stream_fails_no_request_and_holds_at_once(team):
    team.apply()
    revoked = team.client(KEYS["ci"])
    streams = [team.chat(messages=m, api=revoked, stream=True, user="hold") for m in (HI, LONG)]
    done = threading.Event()

    def load(messages):
        count = 0
        while not done.is_set():
            count += bool(team.chat(messages=messages).model)
        return count

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, each) for each in (HI, HI, HI * 2000)]
        try:
            for turn in range(5):
                team.chat(api=revoked)  # leaves an open connection to the old process
                key = f"the-key-of-turn-number-{turn}"
                team.apply(keys=KEYS | {"ci": key})
                time.sleep(0.2)
                with pytest.raises(openai.AuthenticationError):
                    team.chat(api=revoked)
                revoked = revoked.with_options(api_key=key)
        finally:
            done.set()
    assert all(each.result() for each in loads)
    team.release()
    assert [len(list(stream)) for stream in streams] == [2, 2]


def test_a_configuration_that_haproxy_refuses_leaves_the_old_one_serving(team):
    team.apply()
    write(team.proxy.folder / "haproxy.cfg", "nonsense\n")
    with pytest.raises(Failure, match="nonsense"):
        team.proxy.run(haproxy.MAIN)
    assert team.chat(messages=LONG).model
    team.apply()
    assert team.chat(messages=LONG).model


def test_only_listed_origins_are_allowed(team):
    team.apply(origins=Gateway(origins=["HTTPS://Chat.example.com:443/"]).origins)
    asks = {"Access-Control-Request-Headers": "authorization, x-stainless-os", "Authorization": ""}
    listed, other = {"Origin": "https://chat.example.com"}, {"Origin": "https://example.org"}
    preflight = team.http.options("chat/completions", headers=listed | asks)
    assert preflight.status_code == 204
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    for reply in (
        preflight,
        team.http.get("models", headers=listed | {"Authorization": "Bearer wrong"}),
        team.http.post("responses", json={"model": "chat"}, headers=listed),
    ):
        assert reply.headers.get_list("access-control-allow-origin") == [listed["Origin"]]
    assert "access-control-allow-origin" not in team.http.get("models", headers=other).headers


def test_any_name_stays_text(team):
    names = ["it's", 'a "b"', "$HOME ${X}", "100%s %[src]", "a #b", "} || {", "-i", "é\\n", "a,b)"]
    team.routes = [
        Route(name, [dataclasses.replace(team.s.upstream, host=f"h {number}")], [f"{name}!"])
        for number, name in enumerate(names)
    ]
    team.apply(ci={"models": names[1:]})
    assert [each.id for each in team.client(KEYS["ci"]).models.list()] == names[1:]
    for name in names:
        assert team.http.post("completions", content=json.dumps({"model": name})).is_success
        assert team.chat(f"{name}!", HI * 2000).model == "s"
    wait_until(lambda: len(team.proxy.requests()) == 1 + 2 * len(names), "the log")
    assert {each["model"] for each in team.proxy.requests()} == {"-", *names}


def test_the_log_and_the_metrics_count_requests_and_hold_no_secret(team):
    team.apply()
    team.chat("default", LONG, api=team.client(KEYS["ci"]))
    team.http.post("completions", json={"model": "my secret"})
    team.http.get("my-secret", headers={"Authorization": "Bearer my-secret"})
    wait_until(lambda: len(team.proxy.requests()) == 3, "the log")
    assert sorted(
        (each["status"], each["key"], each["model"]) for each in team.proxy.requests()
    ) == [
        (200, "ci", "chat"),
        (401, "-", "-"),
        (404, "default", "-"),
    ]
    local = httpx.HTTPTransport(uds=str(team.proxy.folder / "metrics.sock"))
    with httpx.Client(transport=local, trust_env=False) as exporter:
        metrics = exporter.get("http://gateway/metrics").text
    assert 'haproxy_backend_http_responses_total{proxy="model:chat",code="2xx"} 1' in metrics
    kept = team.proxy.log + metrics + (team.proxy.folder / "haproxy.cfg").read_text()
    assert not [word for word in ("secret", "say", *KEYS.values()) if word in kept]


def test_tls_uses_one_ca_for_any_names(team):
    team.apply(tls_names=["127.0.0.1"])
    first = (team.proxy.folder / certificate_file(["127.0.0.1"])).read_text()
    trusted = ssl.create_default_context(cadata=tls.authority(team.proxy.folder / "ca"))
    trusted.verify_flags |= ssl.VERIFY_X509_STRICT
    team.apply(tls_names=["localhost", "fd00::1", "127.0.0.1"])
    for host in ("127.0.0.1", "localhost"):
        with httpx.Client(verify=trusted, trust_env=False, headers=team.http.headers) as http:
            assert http.get(f"https://{host}:{team.proxy.port}/v1/models").is_success
    assert first == tls.issue(["127.0.0.1"], team.proxy.folder, team.proxy.folder / "ca")
