"""Reading an engine's load, with the stand-in engine on loopback and the real `ss`."""

import contextlib
import os
import threading
import time

import httpx
import pytest

from lab.engine.loopback import Loopback
from lab.observe import TINYLLAMA
from lab.prepare import obstacle
from lab.system import wait_until
from trtllm_deploy.node.monitoring.iterations import IDLE, Engine

pytestmark = pytest.mark.skipif(bool(obstacle()), reason="nsenter needs root on Linux")

OPTIONS = {"enable_iter_perf_stats": True, "return_perf_metrics": True}
ASK = {"model": "any", "prompt": "Hi", "ignore_eos": True}


@pytest.fixture
def server(tmp_path):
    """Version 1.3, which takes the step records itself whenever a request finishes."""
    server = Loopback(tmp_path)
    with server.serving(TINYLLAMA, "--max_batch_size", "1", options=OPTIONS):
        yield server


def reader(server):
    return Engine(server.port, os.getpid(), has_own_metrics=True)


@contextlib.contextmanager
def streaming(server):
    done = threading.Event()

    def stream():
        body = ASK | {"max_tokens": 2000, "stream": True}
        with httpx.stream("POST", f"{server.url}/completions", json=body) as reply:
            any(done.is_set() for _ in reply.iter_lines())

    (client := threading.Thread(target=stream)).start()
    try:
        yield
    finally:
        done.set()
        client.join()


def test_an_idle_engine_is_not_asked_for_records(server):
    engine = reader(server)
    with httpx.Client() as client:  # its connection stays open between requests
        for _ in range(3):
            engine.look()
            client.post(f"{server.url}/completions", json=ASK | {"max_tokens": 60})
            engine.look()
        time.sleep(0.3)
        gauges = engine.look()
    assert "GET /metrics" not in server.log
    assert gauges.pop("first_token_seconds") > 0
    assert gauges == IDLE


def test_a_busy_engine_is_read(server):
    engine = reader(server)
    server.fault("slow-stream", "0.02")
    with streaming(server):
        wait_until(lambda: engine.look().get("requests_running"), "a request")
        gauges = engine.look()
        body = ASK | {"max_tokens": 2, "stream": True}
        with httpx.stream("POST", f"{server.url}/completions", json=body):
            wait_until(lambda: engine.look()["requests_waiting"] == 1, "the second to wait", 30)
    assert (gauges["requests_running"], gauges["requests_waiting"]) == (1, 0)
    assert 0 < gauges["kv_cache_ratio"] < 1
    wait_until(lambda: engine.look()["requests_running"] == 0, "the engine to be idle")
