"""HTTP/1.1 as uvicorn and FastAPI serve it: one event loop, 5 s of keep-alive, an access log."""

import asyncio
import contextlib
import json
import resource
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

from . import host
from .host import log, say

KEEP_ALIVE_SECONDS = 5
DISCONNECT_POLL_SECONDS = 1


@dataclass
class Refusal(Exception):
    """A route's error reply."""

    message: str
    status: int = 400
    kind: str = "BadRequestError"


class Invalid(Refusal):
    """A body that fails validation. 1.3 reports this in another shape than its other errors."""

    def __init__(self, kind: str, message: str, *field: str) -> None:
        super().__init__(str([{"type": kind, "loc": ("body", *field), "msg": message}]))


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


# Returns the status, and JSON, plain text or a stream of events.
Application = Callable[[Request], Awaitable[tuple[int, object]]]


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._client = writer.get_extra_info("peername") or ("", 0)
        self.answering: asyncio.Future[None] | None = None
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self._writer.close()

    async def serve(self, application: Application) -> None:
        patience = None
        while not self._writer.is_closing():
            head = await asyncio.wait_for(self._reader.readuntil(b"\r\n\r\n"), patience)
            line, *fields = head.decode("latin-1").strip().split("\r\n")
            method, target, version = line.split()
            pairs = (field.partition(":") for field in fields)
            headers = {name.lower(): value.strip() for name, _, value in pairs}
            request = Request(method, target.partition("?")[0], headers, await self._body(headers))
            self.answering = asyncio.ensure_future(self._answer(application, request, line))
            await self._cancel_if_client_leaves(self.answering)
            if headers.get("connection", "").lower() == "close" or version == "HTTP/1.0":
                return
            patience = KEEP_ALIVE_SECONDS

    async def _cancel_if_client_leaves(self, answering: "asyncio.Future[None]") -> None:
        while not answering.done():
            await asyncio.wait([answering], timeout=DISCONNECT_POLL_SECONDS)
            if not answering.done() and (self._reader.at_eof() or self._writer.is_closing()):
                answering.cancel()
                log("Address(host='{}', port={}) is disconnected, abort 1".format(*self._client))
                return self.close()
        return answering.result()

    async def _body(self, headers: dict[str, str]) -> bytes:
        if headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if headers.get("transfer-encoding") != "chunked":
            return await self._reader.readexactly(int(headers.get("content-length", 0)))
        chunks = []
        while size := int(await self._reader.readline(), 16):
            chunks.append((await self._reader.readexactly(size + 2))[:-2])
        await self._reader.readline()
        return b"".join(chunks)

    async def _answer(self, application: Application, request: Request, line: str) -> None:
        status, reply = await application(request)
        outcome = f"{status} {HTTPStatus(status).phrase}"
        say('INFO:     {}:{} - "{}" {}'.format(*self._client[:2], line, outcome))
        head = f"HTTP/1.1 {outcome}\r\nserver: uvicorn\r\ncontent-type: "
        if isinstance(reply, AsyncIterator):
            kind = "text/event-stream; charset=utf-8"
            self._write(f"{head}{kind}\r\ntransfer-encoding: chunked\r\n\r\n".encode())
            return await self._stream(reply)
        if isinstance(reply, str):
            kind, data = "text/plain; version=0.0.4; charset=utf-8", reply.encode()
        else:
            text = json.dumps(reply, separators=(",", ":"), ensure_ascii=False)
            kind, data = "application/json", text.encode()
        head += f"{kind}\r\ncontent-length: {len(data)}\r\n\r\n"
        return self._write(head.encode() + (b"" if request.method == "HEAD" else data))

    async def _stream(self, events: AsyncIterator[str]) -> None:
        cut = host.fault("cut-stream") is not None
        try:
            async for event in events:
                data = event.encode()
                self._write(b"%x\r\n%b\r\n" % (len(data), data))
                if cut and '"role"' not in event:
                    self.close()
        except Refusal as error:  # the status has gone out, so uvicorn can only hang up
            say(f"ERROR:    Exception in ASGI application\nRequestError: {error.message}")
            self.close()
        self._write(b"0\r\n\r\n")

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)


async def serve(listener: socket.socket, application: Application) -> None:
    """Serves until SIGTERM, and then until the open requests are answered."""
    connections: set[Connection] = set()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        endings = (OSError, EOFError, ValueError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.suppress(*endings), contextlib.closing(Connection(reader, writer)) as one:
            connections.add(one)
            try:
                await one.serve(application)
            finally:
                connections.discard(one)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10240)), hard))
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    say("INFO:     Waiting for application startup.")
    listening = await asyncio.start_server(accept, sock=listener, backlog=2048)
    say("INFO:     Application startup complete.")
    await stop.wait()
    say("INFO:     Shutting down")
    listening.close()
    while any(each.answering and not each.answering.done() for each in connections):
        await asyncio.sleep(0.1)
