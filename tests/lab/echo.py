"""A small server to put behind the gateway. It shows what reached it, and can be held up."""

import contextlib
import functools
import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from trtllm_deploy.node.protocol.gateway import Upstream

HOLD = b"hold"


def event(data: object) -> bytes:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class Echo(ThreadingHTTPServer):
    """A replica that answers with its own name, takes a prompt of any size, and can be held up."""

    daemon_threads = True
    request_queue_size = 2048

    def __init__(self, name: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = name
        self.upstream = Upstream(name, "", self.server_address[1])
        self.seen: list[tuple[dict[str, str], bytes]] = []  # each request's headers and body
        self.stored: set[str] = set()
        self.connections = self.held = self.cancelled = 0
        self.release = threading.Event()  # lets the requests whose `user` is "hold" go on
        self.dies = ""  # "before" or "during" its answer
        # For the next requests: a status and a JSON body, or the pieces of a stream. None in place
        # of a piece cuts the stream, and HOLD waits as a held request does.
        self.script: list[tuple[int, object] | list[bytes | None]] = []
        self.pause = 0.0  # after each piece, so that it arrives by itself
        self.lock = threading.Lock()
        threading.Thread(target=functools.partial(self.serve_forever, 0.02), daemon=True).start()

    @contextlib.contextmanager
    def counting(self, what: str) -> Iterator[None]:
        with self.lock:
            vars(self)[what] += 1
        try:
            yield
        finally:
            with self.lock:
                vars(self)[what] -= 1

    def bodies(self) -> list[Any]:
        return [json.loads(body) for _, body in self.seen]

    def close(self) -> None:
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Echo

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with self.server.counting("connections"), contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        wanted = self.path.rpartition("/")[2]
        found = wanted in self.server.stored or wanted == "models"
        self._whole(200 if found else 404, {"id": wanted, "model": self.server.name, "data": []})

    do_DELETE = do_GET

    def do_POST(self) -> None:
        body = self._body()
        self.server.seen.append((dict(self.headers), body))
        request, name = json.loads(body), self.server.name
        if self.server.dies == "before":
            raise ConnectionError
        if self.server.script:
            step = self.server.script.pop(0)
            return self._whole(*step) if isinstance(step, tuple) else self._play(step)
        if request.get("previous_response_id") not in {None, *self.server.stored}:
            return self._whole(404, {"message": "no such response"})
        reply: dict[str, Any] = {"id": f"resp_{uuid.uuid4().hex}", "model": name, "pad": "." * 300}
        if self.path == "/v1/responses":
            self.server.stored.add(reply["id"])
        if not request.get("stream"):
            self._hold(request)
            return self._whole(200, reply)
        first, last = (
            event({"type": f"response.{each}", "response": reply, "model": name})
            for each in ("created", "completed")
        )
        held = [HOLD] if request.get("user") == "hold" else []
        return self._play([first, *held, None if self.server.dies == "during" else last])

    def _play(self, pieces: list[bytes | None]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            if piece is None:
                time.sleep(0.2)  # HAProxy drops the headers if the connection ends with them
                raise ConnectionError
            if piece is HOLD:
                self._hold({"user": "hold"})
            else:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                time.sleep(self.server.pause)
        self.wfile.write(b"0\r\n\r\n")

    def _body(self) -> bytes:
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _hold(self, request: dict[str, Any]) -> None:
        with self.server.counting("held"):
            while request.get("user") == "hold" and not self.server.release.wait(0.05):
                if self._client_left():
                    self.server.cancelled += 1
                    raise ConnectionError

    def _client_left(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _whole(self, status: int, data: object) -> None:
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
