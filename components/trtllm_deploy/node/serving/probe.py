"""Checks that the engine generates, since /health and /v1/models answer during a deadlock.

One thread asks for a few tokens every few seconds. That request waits its turn behind those of
clients, and meanwhile two other signs tell a busy engine from a stuck one:

- The engine logs a line for each iteration. Its /metrics would not do: newer versions refill that
  only when a request finishes, and any other reader empties it.
- One iteration can take minutes, if it prefills a long prompt. Then the GPUs are at work.
"""

import contextlib
import http.client
import json
import re
import socket
import struct
import threading
import time
from typing import Any

from .. import protocol
from ..cluster import peers
from ..host import machine
from ..protocol.replies import NO_CHAT_TEMPLATE
from . import rules

MARK = "?supervisor"  # lets the supervisor drop the access log lines of these requests
TOKENS = 4  # gpt-oss logs a warning for an answer that ends within its first header
WORKING_PERCENT = 30  # a Spark's desktop takes a little of its GPU
_ITERATION = re.compile(r"\biter = \d+, global_rank = .*?num_scheduled_requests(?::| =) (\d+)")
_EMBEDDED = '"POST /v1/embeddings HTTP/1.1" 200'  # that server logs no iterations
_FAULTS = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError)


class Probe:
    """Polls one run of the engine from two threads, and reports its progress to the rules."""

    def __init__(
        self, server: protocol.Server, judge: rules.Rules, container: protocol.Container
    ) -> None:
        self.last_answer = ""
        self.tokens_per_step = 0.0  # measured once if there is speculation; above 1 if it works
        self._server, self._rules, self._container = server, judge, container
        self._ended = threading.Event()
        self._asked: float | None = None
        self._chats = True
        self._open: set[socket.socket] = set()
        for target in (self._keep_generating, self._keep_watching_gpus):
            threading.Thread(target=target, daemon=True).start()

    def consumes(self, line: str) -> bool:
        """Reads a line of the engine's log, and says whether it is there only for the probe."""
        iteration = _ITERATION.search(line)
        serves_others = int(iteration[1]) if iteration else _EMBEDDED in line
        if serves_others and self._is_waiting():
            self._rules.iterated()
        return bool(iteration) or MARK in line

    def close(self) -> None:
        """Closes our end first. If the engine closed first, TIME_WAIT would hold its port."""
        self._ended.set()
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _request(
        self, path: str, body: object = None, seconds: float | None = None
    ) -> tuple[int, bytes]:
        with socket.create_connection(("127.0.0.1", self._server.port), seconds) as sock:
            # Close with a reset, which leaves no socket in TIME_WAIT.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection = http.client.HTTPConnection("127.0.0.1", self._server.port)
            connection.sock = sock
            self._open.add(sock)
            try:
                method, content = ("POST", json.dumps(body).encode()) if body else ("GET", None)
                connection.request(
                    method, path + MARK, content, {"Content-Type": "application/json"}
                )
                reply = connection.getresponse()
                return reply.status, reply.read()
            finally:
                self._open.discard(sock)

    def _keep_generating(self) -> None:
        while self._pause():
            with contextlib.suppress(*_FAULTS):
                self._generate()
            self._asked = None

    def _pause(self) -> bool:
        """Waits for the next turn, in steps, since `up` may shorten the interval meanwhile."""
        began = time.monotonic()
        while (left := began + self._rules.probe_interval - time.monotonic()) > 0:
            if self._ended.wait(min(left, 2)):
                return False
        return not self._ended.is_set()

    def _generate(self) -> None:
        if self._rules.serving_since is None:
            self._request("/v1/models", seconds=10)
            self._rules.listening()
        self._asked = self._rules.clock()
        code, body = self._ask()
        while code == http.HTTPStatus.TOO_MANY_REQUESTS and not self._ended.wait(0.5):
            code, body = self._ask()  # a full queue is no fault: we go on waiting for our turn
        if self._chats and NO_CHAT_TEMPLATE.search(body.decode(errors="replace")):
            self._chats = False
            code, body = self._ask()
        works = code == 200 and _has_result(body)
        if works and self._rules.serving_since is None:
            self._measure_speculation()
        if self._ended.is_set():
            return
        if works:
            self._rules.generated()
        else:
            self.last_answer = f"HTTP {code} {body.decode(errors='replace')[:400]}"
            self._rules.refused()

    def _ask(self) -> tuple[int, bytes]:
        """Sends one request, with no timeout: a retry would only go to the back of the queue."""
        model = self._server.model
        if self._server.capabilities.task == "embed":
            return self._request("/v1/embeddings", {"model": model, "input": "Hi"})
        request = {"model": model, "max_tokens": TOKENS}
        if not self._chats:  # without ignore_eos, a base model may produce no token
            return self._request("/v1/completions", request | {"prompt": "Hi", "ignore_eos": True})
        messages = [{"role": "user", "content": "Hi"}]
        return self._request("/v1/chat/completions", request | {"messages": messages})

    def _measure_speculation(self) -> None:
        """By a completion, since the chat route of gpt-oss leaves the figure out."""
        if not re.search(r"(?m)^speculative_config:", self._server.options):
            return
        request = {"model": self._server.model, "max_tokens": 24, "temperature": 0}
        with contextlib.suppress(*_FAULTS):
            _, body = self._request("/v1/completions", request | {"prompt": "1, 2, 3, 4, 5, 6,"})
            (choice,) = json.loads(body)["choices"]
            self.tokens_per_step = float(choice["avg_decoded_tokens_per_iter"])

    def _is_waiting(self) -> bool:
        """Whether our request waits behind others. Its own few iterations prove nothing."""
        asked = self._asked
        return asked is not None and self._rules.clock() - asked >= 1

    def _keep_watching_gpus(self) -> None:
        while not self._ended.wait(min(2, self._rules.limits.stall_seconds / 20)):
            tokens = self._server.step_tokens
            may_be_prefill = self._is_waiting() and self._rules.may_be_in_one_iteration(tokens)
            if may_be_prefill and self._gpus_work() and not self._ended.is_set():
                self._rules.computed()

    def _gpus_work(self) -> bool:
        """A rank that waits for a dead one keeps its GPU at 100% too, so every host is asked."""
        hosts = [machine.gpu_percent()]
        for answer in peers.ask_all(self._container.peers, "vitals", time.time(), 5):
            if answer is None:
                return False
            hosts.append(protocol.decode(protocol.Vitals, answer).gpu_percent)
        own = self._container.gpus if self._container.slot else []  # the unnamed slot is alone
        loads = [load for host in hosts for n, load in enumerate(host) if n in own or not own]
        return sum(load >= WORKING_PERCENT for load in loads) >= self._server.working_gpus


def _has_result(body: bytes) -> bool:
    with contextlib.suppress(*_FAULTS):
        reply: Any = json.loads(body)
        if "data" in reply:
            return bool(reply["data"][0]["embedding"])
        return bool(reply["choices"] and reply["usage"]["completion_tokens"])
    return False
