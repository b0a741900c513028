"""The HTTP routes, served as uvicorn does: kept alive for 5 s, with an access line for each."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from . import chat, completions
from .executor import Executor, Refusal
from .host import Json, log, say

Route = Callable[[Any], object]  # from the request's body to JSON, plain text or events


def routes(executor: Executor, version: str) -> dict[str, Route]:
    arguments = executor.arguments
    name = Path(arguments.model).name if Path(arguments.model).is_dir() else arguments.model
    name = arguments.values.get("served_model_name", name)
    card = {"id": name, "object": "model", "owned_by": "tensorrt_llm"}

    def health_generate(_: object) -> str:
        if not executor.admit(1):
            raise Refusal("Generation health check failed", 500)
        list(executor.run(["token"]))
        return "Generation health check OK"

    def responses(body: Json) -> Json:
        turns = body["input"]
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        reply: Any = chat.complete(executor, {"model": body["model"], "messages": turns})
        text = {"type": "output_text", "text": reply["choices"][0]["message"]["content"]}
        output = [{"type": "message", "role": "assistant", "content": [text]}]
        return {"id": reply["id"], "object": "response", "status": "completed", "output": output}

    def control(_: object) -> Json:
        log("A control route was called", "W")
        return {"status": "success"}

    table: dict[str, Route] = {
        "GET /v1/models": lambda _: {
            "object": "list",
            "data": [card | {"created": int(time.time())}],
        },
        "GET /health": lambda _: "",
        "GET /health_generate": health_generate,
        "GET /version": lambda _: {"version": version},
        "GET /metrics": lambda _: executor.drain_stats(),
        "GET /perf_metrics": lambda _: [],
        "POST /v1/chat/completions": lambda body: chat.complete(executor, body),
        "POST /v1/completions": lambda body: completions.complete(executor, body),
        "POST /v1/responses": responses,
        "POST /update_weights": control,
        "POST /release_memory": control,
        "POST /resume_memory": control,
    }
    if arguments.values.get("return_perf_metrics"):
        table["GET /prometheus/metrics"] = lambda _: "# TYPE trtllm_request_success_total counter\n"
    return table


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 5
    table: dict[str, Route]

    def do_GET(self) -> None:
        body = self._body()
        path = self.path.partition("?")[0]
        route = self.table.get(f"{self.command} {path}")
        if not route:
            status = 405 if any(key.split()[1] == path for key in self.table) else 404
            return self._send(status, {"detail": HTTPStatus(status).phrase})
        try:
            if body and "json" not in self.headers.get("Content-Type", "json"):
                raise Refusal("Input should be a valid dictionary or object to extract fields from")
            reply = route(json.loads(body) if body else None)
        except Exception as error:  # the real server also answers most of its own with 400
            refusal = error if isinstance(error, Refusal) else Refusal(repr(error))
            fields = {"object": "error", "message": refusal.message, "type": refusal.kind}
            return self._send(refusal.status, fields | {"param": None, "code": refusal.status})
        return self._stream(reply) if isinstance(reply, Iterator) else self._send(200, reply)

    do_POST = do_DELETE = do_PUT = do_GET

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _send(self, status: int, reply: object) -> None:
        data = (reply if isinstance(reply, str) else _compact(reply)).encode()
        self.send_response(status)
        self.send_header(
            "content-type", "text/plain" if isinstance(reply, str) else "application/json"
        )
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, events: Iterator[Json]) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in events:
            role_only = any("role" in choice.get("delta", ()) for choice in event["choices"])
            self._chunk(f"data: {_compact(event)}{' ' * role_only}\n\n".encode())
        self._chunk(b"data: [DONE]\n\n")
        self._chunk(b"")

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def handle(self) -> None:
        with self.connection, contextlib.suppress(OSError):
            super().handle()

    def version_string(self) -> str:
        return "uvicorn"

    def log_request(self, code: int | str = 0, size: int | str = 0) -> None:
        client = "{}:{}".format(*self.client_address)
        say(f'INFO:     {client} - "{self.requestline}" {code:d} {HTTPStatus(int(code)).phrase}')

    def log_message(self, format: str, *args: Any) -> None:
        """uvicorn says nothing of a connection that times out."""


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def serve(listener: socket.socket, executor: Executor, version: str) -> None:
    Handler.table = routes(executor, version)
    while True:
        threading.Thread(target=Handler, args=(*listener.accept(), None), daemon=True).start()
