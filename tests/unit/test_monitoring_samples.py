"""What the exporter makes of an engine's records, the supervisor's status and the journal."""

import json
from collections import Counter

import pytest

from lab.system import wait_until
from trtllm_deploy.node import protocol
from trtllm_deploy.node.diagnosis import engine_log
from trtllm_deploy.node.monitoring import exporter, iterations, replicas, requests, sampler
from trtllm_deploy.node.protocol.errors import Failure
from trtllm_deploy.node.serving import releases


def step(number, batch=2, waiting=0, accepted=None):
    drafts = {"numDraftTokens": 3 * batch, "numAcceptedTokens": accepted}
    return {
        "iter": number,
        "iterLatencyMS": 20,
        "numActiveRequests": batch + waiting,
        "numQueuedRequests": 0,
        "maxNumActiveRequests": 8,
        "inflightBatchingStats": {"numScheduledRequests": batch, "numGenRequests": batch},
        "kvCacheStats": {"usedNumBlocks": 30, "maxNumBlocks": 120},
        "specDecodingStats": None if accepted is None else drafts,
    }


@pytest.fixture
def read(monkeypatch):
    """Looks at a busy engine that has these records, three seconds after the last look."""
    clock = [0.0]
    monkeypatch.setattr(iterations.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(iterations.time, "sleep", lambda _: None)
    monkeypatch.setattr(iterations.Engine, "_connections", lambda _: Counter(busy=2, silent=9))

    def look(records):
        clock[0] += 3
        monkeypatch.setattr(iterations.local_http, "get", lambda *_: json.dumps(records))
        return look.engine.look()

    look.engine = iterations.Engine(8000, 1)
    return look


def test_the_load_is_that_of_the_last_step(read):
    read([step(100)])
    gauges = read([step(n, waiting=5, accepted=3) for n in range(241, 251)])
    assert gauges == {
        "requests_running": 2,
        "requests_waiting": 5,
        "kv_cache_ratio": 0.25,
        "drafts_accepted_ratio": 0.5,
    }


def test_requests_beyond_a_full_batch_are_counted_from_the_connections(read):
    assert read([step(1, batch=8)])["requests_waiting"] == 3


def test_figures_expire_when_no_record_comes(read):
    read([step(1)])
    assert [bool(read([])) for _ in range(10)] == [True] * 9 + [False]


@pytest.mark.parametrize(
    ("facts", "state"),
    [
        ("bytes_sent:900 bytes_received:90 lastsnd:12 lastrcv:4000", "busy"),  # streaming
        ("bytes_sent:900 bytes_received:90 lastrcv:4000", "busy"),
        ("bytes_received:90 lastsnd:900 lastrcv:900", "busy"),  # waits for a whole answer
        ("bytes_sent:900 bytes_received:180 lastsnd:3000 lastrcv:900", "busy"),
        ("bytes_sent:900 bytes_received:90 lastsnd:2000 lastrcv:4000", "idle"),  # kept alive
        ("bytes_sent:900 bytes_received:90 lastsnd:5 lastrcv:6", "idle"),  # a quick GET
        ("bytes_received:90 lastsnd:3 lastrcv:3", "idle"),
        ("lastsnd:900 lastrcv:900", "idle"),  # has asked nothing
        ("bytes_sent:90 bytes_received:90 lastsnd:3990 lastrcv:4000", "silent"),
    ],
)
def test_which_connections_have_a_request_in_flight(facts, state):
    assert iterations._state(f"0 0 172.17.0.2:8000 172.17.0.1:41000 cubic {facts}") == state


def test_a_diagnosis_has_the_cause_and_none_of_the_log():
    log = engine_log.Log()
    log.feed("ValueError: bad request: my secret prompt")
    log.feed("torch.OutOfMemoryError: CUDA out of memory, after my secret prompt")
    failure = log.report("The server exited with status 1", {})
    assert "secret" in failure
    text = replicas.diagnosis(releases.Status(phase="gave-up", detail="after 9", failure=failure))
    assert text.startswith("Phase gave-up: after 9\nLast failure: The server exited with status 1")
    assert "Cause: " in text and "Remedy: " in text and "secret" not in text


def logged(**fields):
    line = {"key": "ci", "model": "chat", "route": "/v1/completions", "status": 200, "ended": "--"}
    line["ms"] = 500
    return requests.parse(requests.GATEWAY, json.dumps(line | fields), {})


def test_outcomes_at_the_gateway():
    assert logged()[:4] == (None, "ci", "chat", "ok")
    assert logged(key="-", model="-", status=401, ended="LR")[:4] == (None, "", "", "refused")
    assert logged(status=503, ended="SC").outcome == "failed"
    assert logged(ended="SD").outcome == "failed"  # a stream that the engine broke off
    assert logged(status=-1, ended="CH").outcome == "cancelled"
    assert logged(route="/v1/models") is None
    for other in ("[NOTICE] (1) : Loading success.", "5", "{}"):
        assert requests.parse(requests.GATEWAY, other, {}) is None


def test_tokens_are_those_of_the_answers_usage():
    counted = requests._amounts(logged(prompt_tokens=7, completion_tokens=9))
    assert counted == {"ok": 1, "prompt_tokens": 7, "completion_tokens": 9, "uncounted": False}
    assert requests._amounts(logged(prompt_tokens=None))["uncounted"]
    assert not requests._amounts(logged(status=429, prompt_tokens=None))["uncounted"]


@pytest.mark.parametrize("seconds", [0.05, 0.7, 1.04, 3, 9, 25, 90])
def test_the_rate_of_a_steady_load_is_right_whatever_the_length_of_an_answer(seconds):
    """Eight clients ask again as soon as they are answered, and each gets 200 tokens a second."""
    answers = [
        requests.Request(
            None, "", "chat", "ok", 5, 200 * seconds, seconds, client / 50 + n * seconds
        )
        for client in range(8)
        for n in range(1, int(300 / seconds))
    ]
    for now in (100.013, 137.313, 200.717):
        assert requests.rate(answers, now) == pytest.approx(1600, rel=0.02)
    assert requests.rate(answers, 400) == 0


@pytest.mark.parametrize(("tag", "slot"), [("trtllm-multinode", ""), ("trtllm-model@c.2", "c.2")])
def test_an_engines_access_log(tag, slot):
    line = '[1,0]<stdout>:INFO:     127.0.0.1:5 - "POST /v1/chat/completions HTTP/1.1" 400 Bad'
    assert requests.parse(tag, line, {slot: "chat"})[:4] == (slot, "", "chat", "refused")
    assert requests.parse(tag, line.replace("POST", "GET"), {slot: "chat"}) is None


def test_a_label_stays_text():
    sample = protocol.Sample("replica_diagnosis", True, {"diagnosis": 'a "b"} 2\n\\'})
    line = exporter.exposition([sample]).decode().splitlines()[-1]
    assert line == r'trtllm_deploy_replica_diagnosis{diagnosis="a \"b\"} 2\n\\"} 1.0'


def test_a_source_that_fails_takes_no_other_with_it(monkeypatch):
    def broken():
        raise Failure("nvidia-smi fails")

    monkeypatch.setattr(sampler.devices, "gpus", broken)
    monkeypatch.setattr(sampler.devices, "memory", lambda: [protocol.Sample("memory_bytes", 7)])
    monkeypatch.setattr(sampler.requests, "Counts", lambda _: list)
    reading = sampler.Sampler(protocol.Measure({}), host_seconds=1e6)
    wait_until(lambda: len(reading.samples()) == 4, "all sources")
    assert {(s.name, s.labels.get("source"), s.value) for s in reading.samples()} == {
        ("source_up", "gpus", False),
        ("source_up", "memory", True),
        ("source_up", "requests", True),
        ("memory_bytes", None, 7),
    }


def test_engine_metrics_cost_one_restart_and_their_removal_none(host):
    def options():
        (file,) = host.path("/etc/trtllm-deploy/releases").glob("*/options.yaml")
        return file.read_text()

    host.install()
    plain = host.deploy()
    measured = host.deploy(engine_metrics=True)
    assert measured["launched"] != plain["launched"] and protocol.ENGINE_METRICS in options()
    assert host.deploy() == measured
    host.deploy(env={"ANY": "change"})
    assert protocol.ENGINE_METRICS not in options()


def test_the_users_own_option_wins(host):
    host.install()
    command = ["trtllm-serve", "tiny", "--port", "8000"]
    server = protocol.Server("tiny", "image", 8000, command, "return_perf_metrics: false\n", {})
    assert host.deploy(server=server) == host.deploy(server=server, engine_metrics=True)
