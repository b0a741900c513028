"""HTTP as both of the hub's servers speak it: errors, ranges, and the troubles that tests add."""

import contextlib
import json
import math
import re
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any

from .models import File
from .state import Hub, Refusal, Request

LARGEST_REPLY = 50 * 10**9  # the real CDN serves a larger file only in ranges


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hub: Hub
    scheme: str

    def route(self) -> None:
        raise NotImplementedError

    def origin(self, port: int) -> str:
        host = self.headers["Host"].partition(":")[0]
        return f"{self.scheme}://{host}" + ("" if port == 443 else f":{port}")

    def do_GET(self) -> None:
        self.status = self.sent = 0
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.trouble = self.hub.trouble_for(f"{self.command} {self.path}")
        try:
            if self.trouble.kind == "429":
                self.hub.limited_until = time.monotonic() + self.trouble.amount
                raise Refusal(429, "", "Too Many Requests")
            if self.trouble.kind.isdigit():
                raise Refusal(int(self.trouble.kind), "", "We're working hard to fix this.")
            self.route()
        except Refusal as refusal:
            self._refuse(*refusal.args)
        finally:
            peer, authorized = self.client_address[0], bool(self.token)
            self.hub.record(
                Request(self.command, self.path, self.status, self.sent, peer, authorized)
            )

    def do_HEAD(self) -> None:
        self.do_GET()

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # tests interrupt downloads
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Requests go to the hub's record instead."""

    def _refuse(self, status: int, code: str, message: str) -> None:
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        # The real hub sends RateLimit with every answer. Only r=0 asks for a wait.
        headers["RateLimit"] = '"resolvers";r=2999;t=280'
        if status == 429:
            wait = max(0, math.ceil(self.hub.limited_until - time.monotonic()))
            headers["RateLimit"] = f'"resolvers";r=0;t={wait}'
        elif status == 503 and self.trouble.amount:
            headers["Retry-After"] = str(self.trouble.amount)
        self.send_json({"error": message}, status, headers)

    def wanted_range(self, size: int) -> tuple[int, int] | None:
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or self.trouble.kind == "whole":
            return None
        start, stop = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        if start >= stop:
            raise Refusal(416, "", "Range not satisfiable")
        return start, stop

    def send_file(self, file: File, headers: Mapping[str, str]) -> None:
        headers, wanted = {**headers, "Accept-Ranges": "bytes"}, self.wanted_range(file.size)
        start, stop = wanted or (0, file.size)
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        if stop - start > LARGEST_REPLY and self.command == "GET":
            raise Refusal(400, "", "Bad Request")
        body: Iterable[bytes] = file.read(start, stop)
        if self.trouble.kind == "corrupt":
            body = (piece[::-1] for piece in body)
        elif self.trouble.kind in ("cut", "silent"):
            body = [b"".join(file.read(start, min(start + self.trouble.amount, stop)))]
            self.close_connection = self.trouble.kind == "cut"
        self.send(206 if wanted else 200, headers, stop - start, body)

    def send_json(
        self, body: object, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        data = json.dumps(body).encode()
        self.send(
            status, {"Content-Type": "application/json", **(headers or {})}, len(data), [data]
        )

    def send(
        self, status: int, headers: Mapping[str, str], size: int = 0, body: Iterable[bytes] = ()
    ) -> None:
        self.status = status
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(size)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.trouble.kind == "slow":
            body = _paced(body, self.trouble.amount)
        for piece in body if self.command != "HEAD" else ():
            self.wfile.write(piece)
            self.sent += len(piece)


def _paced(body: Iterable[bytes], rate: int) -> Iterator[bytes]:
    """No more than `rate` bytes a second. Time that the reader loses is not made up."""
    step = max(1, rate // 20)
    for piece in body:
        for at in range(0, len(piece), step):
            due = time.monotonic() + len(part := piece[at : at + step]) / rate
            yield part
            time.sleep(max(0, due - time.monotonic()))
