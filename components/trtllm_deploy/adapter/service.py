"""Answers one client's request."""

import contextlib
import json
from collections.abc import Iterator
from urllib.parse import urlsplit

import h11
from llm_rosetta import ConversionError

from ..node.protocol.gateway_api import MAX_BODY, MAX_BODY_MIB
from . import messages_api
from .api import Api, Chat
from .api_errors import Json, Refusal
from .completion import CHAT
from .messages_api import MESSAGES
from .responses_api import Responses, Store
from .way_back import Upstream
from .wire import Wire, as_headers, headers_of

_RESPONSES = "/v1/responses"


@contextlib.contextmanager
def _as_given_by_the_client() -> Iterator[None]:
    """What cannot be converted is the client's mistake, such as a number in place of a list."""
    try:
        yield
    except KeyError as error:
        raise Refusal(
            f"The request lacks a field `{error.args[0]}`.", code="missing_field"
        ) from None
    except (TypeError, ValueError, AttributeError, RecursionError, ConversionError) as error:
        raise Refusal(f"The request does not have this API's shape: {error}") from None


class Exchange:
    def __init__(self, client: Wire, head: h11.Request, store: Store) -> None:
        self._client, self._store, self._headers = client, store, headers_of(head)
        self._method, self._path = head.method.decode(), urlsplit(head.target.decode()).path
        self._key = self._headers.get("x-gateway-key", "")
        self._upstream = Upstream(self._path, self._headers)

    async def run(self) -> None:
        try:
            body = await self._body()
            with self._client.cancelling_on_hang_up():
                await self._answer(body)
        except Refusal as refusal:
            anthropic = self._path.startswith(MESSAGES)
            error = refusal.for_anthropic() if anthropic else refusal.for_openai()
            await self._send(error, refusal.status, refusal.headers)

    async def _body(self) -> bytearray:
        body = bytearray()
        async for chunk in self._client.body():  # to its end, or the connection would be stuck
            body += chunk if len(body) <= MAX_BODY else b""
        if len(body) > MAX_BODY:
            message = f"The request is over {MAX_BODY_MIB} MiB. Send a smaller one."
            raise Refusal(message, status=413, code="request_too_large")
        return body

    async def _answer(self, body: bytearray) -> None:
        if self._path.startswith(f"{_RESPONSES}/resp_"):
            return await self._send(self._stored(self._path.rpartition("/")[2]))
        with _as_given_by_the_client():
            request = _parse(body)
            api = self._api(request)
        if self._path.endswith("/count_tokens"):
            await self._send({"input_tokens": await api.prompt_tokens()})
        elif self._path.endswith("/input_tokens"):
            count = await api.prompt_tokens()
            await self._send({"object": "response.input_tokens", "input_tokens": count})
        elif request.get("stream"):
            await self._stream(api)
        else:
            await self._send(await api.whole())
        return None

    def _stored(self, response_id: str) -> Json:
        if self._method == "DELETE":
            return self._store.delete(self._key, response_id)
        response: Json = self._store.get(self._key, response_id)["response"]
        return response

    def _api(self, request: Json) -> Api:
        if self._path == CHAT:
            return Chat(self._upstream, request)
        if self._path.startswith(_RESPONSES):
            return Responses(self._upstream, request, self._store, self._key)
        has_own = request["model"] in json.loads(self._headers["x-gateway-own-messages"])
        return messages_api.api(
            self._upstream, request, counts=self._path != MESSAGES, engine_has_it=has_own
        )

    async def _stream(self, api: Api) -> None:
        """Waits for the first event, so that a refusal still gets its status."""
        async with contextlib.aclosing(api.events()) as events:
            first = await anext(events)
            headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
            await self._client.send(self._head(200, headers), h11.Data(_frame(first)))
            try:
                async for event in events:
                    await self._client.send(h11.Data(_frame(event)))
                ending = api.end_of_stream
            except Refusal as refusal:
                ending = _frame(api.failure(refusal))
            await self._client.send(h11.Data(ending), h11.EndOfMessage())

    async def _send(
        self, body: Json, status: int = 200, more: dict[str, str] | None = None
    ) -> None:
        data = json.dumps(body).encode()
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        head = self._head(status, headers | (more or {}))
        await self._client.send(head, h11.Data(data), h11.EndOfMessage())

    def _head(self, status: int, headers: dict[str, str]) -> h11.Response:
        unrouted = {} if self._upstream.called else {"x-gateway-unrouted": "1"}
        return h11.Response(status_code=status, headers=as_headers(headers | unrouted))


def _frame(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def _parse(body: bytearray) -> Json:
    with contextlib.suppress(ValueError):
        request = json.loads(body)
        if isinstance(request, dict) and isinstance(request.get("model"), str):
            return request
    raise Refusal("Send a JSON object with a `model`.", code="model_required", param="model")
