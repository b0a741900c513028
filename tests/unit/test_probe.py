"""The supervisor's probe, against small servers on loopback. The rules' clock is the test's."""

import contextlib
import json
import socket
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lab.engine.loopback import Loopback
from lab.observe import TINYLLAMA
from trtllm_deploy.node import protocol
from trtllm_deploy.node.host import system
from trtllm_deploy.node.protocol.capabilities import Capabilities
from trtllm_deploy.node.serving import probe, rules

TOKENS = {"choices": [{"message": {"content": None}}], "usage": {"completion_tokens": 2}}
STALL = 0.2
CONTAINER = protocol.Container("", "", "", "", [], protocol.Weights("org/model"))
OLDER = (
    "[1,0]<stdout>:[TRT-LLM] [RANK 0] [I] iter = 7, global_rank = 0, rank = 0, "
    "currank_total_requests = 0/3, host_step_time = 21.4ms, prev_device_step_time = N/A, "
    "timestamp = 2026-02-03 10:00:00, num_scheduled_requests: {}, states = {{}}"
)
NEWER = "[I] [_torch] iter = 7, global_rank = 0, rank = 0, num_scheduled_requests = {}, kv_cache"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.paths.append(self.path)
        self.reply(200, {"data": [{"id": "org/model"}]})

    def do_POST(self):
        self.server.chats.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.paths.append(self.path)
        if self.server.chat:
            self.reply(*self.server.chat)
        else:
            self.server.ended.wait()
            self.close_connection = True

    def reply(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Engine(ThreadingHTTPServer):
    """Bound but not listening until `listen`, as the real one is while it loads."""

    allow_reuse_address = False
    daemon_threads = False  # so that closing it waits until it has hung up on everyone

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)
        self.port = self.socket.getsockname()[1]
        self.chat, self.chats, self.paths = (200, TOKENS), [], []
        self.described = protocol.Server("org/model", "", self.port, [], "", {})
        self.ended, self.now, self.running = threading.Event(), 0, contextlib.ExitStack()
        self.running.callback(self.server_close)
        self.running.callback(self.ended.set)
        self.rules = rules.Rules(protocol.Limits(STALL, 1e6, 1e6, 1), lambda: self.now)
        self.rules.launched()

    def listen(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        self.running.callback(self.shutdown)

    def watch(self):
        self.probe = probe.Probe(self.described, self.rules, CONTAINER)

    def stop(self):
        self.probe.close()
        self.running.close()

    def serve(self):
        self.listen()
        self.watch()
        assert system.wait(lambda: self.rules.serving_since is not None, 10)

    def hang(self):
        self.chat, asked = None, len(self.chats)
        assert system.wait(lambda: len(self.chats) > asked, 10)

    def wait_for(self, route, times):
        before = len(self.paths)
        assert system.wait(lambda: sum(route in p for p in self.paths[before:]) >= times, 10)

    def handle_error(self, *_):
        """The probe resets its connections on purpose."""


@pytest.fixture
def engine():
    engine = Engine()
    yield engine
    engine.stop()


def test_it_waits_out_the_load_and_then_asks_for_a_short_generation(engine):
    engine.watch()
    engine.now = 1000
    assert not system.wait(engine.rules.verdict, 0.15)
    assert engine.rules.serving_since is None
    engine.listen()
    assert system.wait(lambda: engine.rules.serving_since == 1000, 10)
    assert engine.chats[0]["model"] == "org/model"
    assert engine.chats[0]["max_tokens"] == 4  # the first header of gpt-oss, and no more
    assert all(path.endswith(probe.MARK) for path in engine.paths)


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"choices": [], "usage": {"completion_tokens": 0}}),
        (200, TOKENS | {"usage": {"completion_tokens": 0}}),
        (200, TOKENS | {"usage": None}),
        (200, b""),
        (400, {"object": "error", "message": "executor is gone"}),
        (503, b"shutting down \xff"),
    ],
)
def test_a_front_end_without_workers_stalls_whatever_it_answers(engine, answer):
    engine.serve()
    engine.chat = answer
    engine.wait_for("chat", 1)
    engine.now += rules.SHORTEST_STALL + 1
    engine.wait_for("chat", 2)
    assert "stallSeconds" in engine.rules.verdict()
    assert engine.probe.last_answer.startswith(f"HTTP {answer[0]}")


@pytest.mark.parametrize("line", [OLDER, NEWER])
@pytest.mark.parametrize("scheduled", [0, 3])
def test_iterations_that_serve_others_keep_a_queued_probe_alive(engine, line, scheduled):
    engine.serve()
    engine.hang()
    asked = len(engine.chats)
    engine.now += rules.SHORTEST_STALL + 1
    assert engine.probe.consumes(line.format(scheduled))
    assert (engine.rules.verdict() is None) == bool(scheduled)
    assert len(engine.chats) == asked


def test_only_the_probes_own_lines_are_kept_out_of_the_journal(engine):
    engine.serve()
    assert engine.probe.consumes(f'"POST /v1/chat/completions{probe.MARK} HTTP/1.1" 200 OK')
    assert not engine.probe.consumes('"POST /v1/chat/completions HTTP/1.1" 200 OK')
    assert not engine.probe.consumes("RuntimeError: failed at iter = 7")


@pytest.mark.parametrize(("status", "alive"), [(200, True), (429, False)])
def test_a_full_queue_is_no_fault_while_others_get_their_vectors(engine, status, alive):
    engine.serve()
    engine.chat = (429, {"message": "The queue is full"})
    engine.wait_for("chat", 2)
    assert not engine.rules.overdue
    engine.now += rules.SHORTEST_STALL + 1
    assert not engine.probe.consumes(f'INFO: 127.0.0.1:1 - "POST /v1/embeddings HTTP/1.1" {status}')
    assert (engine.rules.verdict() is None) == alive


def test_an_embedding_model_is_asked_for_a_vector(engine):
    engine.described = replace(engine.described, capabilities=Capabilities("embed"))
    engine.chat = (200, {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1}})
    engine.serve()
    assert engine.chats[0] == {"model": "org/model", "input": "Hi"}
    engine.chat = (200, {"data": []})
    assert system.wait(lambda: engine.rules.overdue, 10)


def test_speculation_is_measured_before_the_model_counts_as_serving(engine):
    engine.described = replace(engine.described, options="speculative_config:\n  a: 1\n")
    engine.chat = (200, TOKENS | {"choices": [{"avg_decoded_tokens_per_iter": 2.5}]})
    engine.serve()
    assert engine.probe.tokens_per_step == 2.5
    engine.wait_for("chat", 2)
    assert sum("/v1/completions" in path for path in engine.paths) == 1


def test_a_base_model_is_probed_with_completions(tmp_path):
    host, judge = Loopback(tmp_path), rules.Rules(protocol.Limits(STALL, 60, 60, 1), time.monotonic)
    (host.cache(TINYLLAMA) / "tokenizer_config.json").write_text("{}")
    with host.serving(TINYLLAMA):
        judge.launched()
        server = protocol.Server(TINYLLAMA, "", host.port, [], "", {})
        with contextlib.closing(probe.Probe(server, judge, CONTAINER)):
            assert system.wait(lambda: len(host.requests()) > rules.REFUSALS, 30)
    assert judge.serving_since and judge.verdict() is None
    assert host.log.count("POST /v1/chat/completions") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")
@pytest.mark.parametrize("in_flight", [False, True])
def test_probes_never_keep_the_engine_from_binding_its_port_again(engine, in_flight):
    engine.serve()
    engine.wait_for("chat", 3)
    if in_flight:
        engine.hang()
    engine.stop()
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert "06" not in [row[3] for row in rows if row[1].endswith(f":{engine.port:04X}")]
    with socket.socket() as again:
        again.bind(("127.0.0.1", engine.port))
