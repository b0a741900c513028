"""The way to the engines: back through the gateway, with the client's key."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

import h11

from ..node.protocol.gateway_api import READER_SOCKET
from . import api_errors
from .api_errors import Json, Overlong, Refusal
from .wire import Wire, as_headers, headers_of

_AT_ONCE_SECONDS = 5


def _cut_short() -> Refusal:
    message = "The model's server ended before it finished its answer."
    return Refusal(message, status=502, code="model_failed")


class Upstream:
    """For one client's request. Closing a call hangs up, which cancels its generation."""

    def __init__(self, route: str, headers: Mapping[str, str]) -> None:
        self._headers = {x: headers[x] for x in ("authorization", "x-api-key") if x in headers}
        self._headers |= {"host": "gateway", "x-gateway-route": route}
        self.called = False

    async def whole(self, path: str, request: Json) -> Json:
        try:
            async with self._post(path, json.dumps(request).encode()) as (wire, _):
                answer: Json = json.loads(b"".join([each async for each in wire.body()]))
        except OSError:
            raise _cut_short() from None
        return answer

    async def events(self, path: str, request: Json) -> AsyncGenerator[Json, None]:
        body, began, context, count = json.dumps(request).encode(), 0.0, 0, 0
        try:
            async with self._post(path, body) as (wire, headers):
                began, context = time.monotonic(), int(headers.get("x-gateway-context", 0))
                async for data in _data_of(wire):
                    event, count = json.loads(data), count + 1
                    if event.get("error") or event.get("object") == "error":
                        raise api_errors.of_upstream(502, data, {})
                    yield event
        except OSError:
            # Older engines refuse an overlong stream by closing it at once, with no reason. To ask
            # again would spread a crash, so this goes by the size: a token is over a byte long.
            if not count and time.monotonic() < began + _AT_ONCE_SECONDS and len(body) > context:
                raise Overlong(0, context) from None
            raise _cut_short() from None

    @contextlib.asynccontextmanager
    async def _post(self, path: str, body: bytes) -> AsyncIterator[tuple[Wire, dict[str, str]]]:
        streams = await asyncio.open_unix_connection(READER_SOCKET)
        with contextlib.closing(Wire(h11.Connection(h11.CLIENT), *streams)) as wire:
            self.called = True
            sent = {"content-type": "application/json", "content-length": str(len(body))}
            head = h11.Request(method="POST", target=path, headers=as_headers(self._headers | sent))
            await wire.send(head, h11.Data(body), h11.EndOfMessage())
            response = await wire.receive()
            assert isinstance(response, h11.Response)
            if response.status_code != 200:
                said = b"".join([each async for each in wire.body()])
                raise api_errors.of_upstream(response.status_code, said, headers_of(response))
            yield wire, headers_of(response)


async def _data_of(wire: Wire) -> AsyncIterator[bytes]:
    """The data of each server-sent event, which the engine always writes on one line."""
    rest = b""
    async for chunk in wire.body():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield line.removeprefix(b"data: ")
