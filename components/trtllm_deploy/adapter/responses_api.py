"""OpenAI's Responses API.

The engine's own route is not used. Up to 1.3.0rc13 at least, it gives every message the
assistant's role, streams no tool call and reports no usage.
"""

import collections
import contextlib
import itertools
import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterator

from llm_rosetta import ConversionPipeline

from . import dialect
from .api import Chat
from .api_errors import Json, Overlong, Refusal, only, unsupported
from .way_back import Upstream

_FIELDS = {
    "frequency_penalty",
    "input",
    "instructions",
    "max_output_tokens",
    "model",
    "parallel_tool_calls",
    "presence_penalty",
    "previous_response_id",
    "reasoning",
    "stream",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
}
_HINTS = dialect.HINTS | {"client_metadata", "include", "max_tool_calls", "stream_options"}
_CALLS = ("function_call", "custom_tool_call")
_ITEMS = {"message", "reasoning", *_CALLS, *(f"{each}_output" for each in _CALLS)}
_PARTS = {"input_text", "output_text", "input_image", "refusal"}
_STORED_BYTES = 64 << 20


class Store:
    """The newest responses, with what led to each. Only the key that made one can see it."""

    def __init__(self) -> None:
        self._kept: collections.OrderedDict[tuple[str, str], str] = collections.OrderedDict()
        self._bytes = 0

    def put(self, key: str, response: Json, items: list[Json]) -> None:
        self._kept[key, response["id"]] = text = json.dumps({"response": response, "items": items})
        self._bytes += len(text)
        while self._bytes > _STORED_BYTES:
            self._bytes -= len(self._kept.popitem(last=False)[1])

    def get(self, key: str, response_id: str) -> Json:
        if (key, response_id) not in self._kept:
            message = "No response with this id is stored."
            raise Refusal(message, status=404, code="response_not_found")
        stored: Json = json.loads(self._kept[key, response_id])
        return stored

    def delete(self, key: str, response_id: str) -> Json:
        self.get(key, response_id)
        self._bytes -= len(self._kept.pop((key, response_id)))
        return {"id": response_id, "object": "response", "deleted": True}


class Responses(Chat):
    def __init__(self, upstream: Upstream, given: Json, store: Store, key: str) -> None:
        only(given, _FIELDS | _HINTS)
        request = {name: value for name, value in given.items() if value is not None}
        if request.get("truncation", "disabled") != "disabled":
            raise unsupported("truncation")
        self._request, self._store, self._key = request, store, key
        self._items = _items(request["input"])
        if previous := request.get("previous_response_id"):
            earlier = store.get(key, previous)
            self._items = [*earlier["items"], *earlier["response"]["output"], *self._items]
        self._tools = dict(_tools(request.get("tools", [])))
        self._id, self._sequence = f"resp_{uuid.uuid4().hex}", 0
        self._pipeline = ConversionPipeline(
            "openai_responses", "openai_chat", supports_custom_tools=False
        )
        super().__init__(upstream, self._as_chat())
        self._stream = self._pipeline.create_stream_processor()

    def _as_chat(self) -> Json:
        request = self._request
        items = _words_before_calls(self._items)
        items = [each | {"name": _flat_name(each)} if "name" in each else each for each in items]
        tools: list[Json] = [tool | {"name": name} for name, tool in self._tools.items()]
        chat = self._pipeline.convert_request(request | {"input": items, "tools": tools})
        # The converter rewrites schemas for other servers, and drops the rest of these.
        chat["tools"] = list(map(_as_given, chat.get("tools", []), tools))
        if wanted := request.get("text", {}).get("format"):
            schema = {"json_schema": wanted} if wanted["type"] == "json_schema" else {}
            chat["response_format"] = {"type": wanted["type"]} | schema
        choice = request.get("tool_choice", "auto")
        if isinstance(choice, dict) and "name" in choice:
            choice = {"type": "function", "function": {"name": _flat_name(choice)}}
        options = {"include_usage": True} if request.get("stream") else None
        return chat | {"tool_choice": choice, "stream_options": options}

    async def whole(self) -> Json:
        completion = await super().whole() | {"id": self._id.removeprefix("resp_")}
        response = self._corrected(self._pipeline.convert_response(completion))
        return self._keep(response | {"output": _words_before_calls(response["output"])})

    async def events(self) -> AsyncGenerator[Json, None]:
        """Codex compacts only if it hears of an overlong prompt inside the stream."""
        try:
            async with contextlib.aclosing(super().events()) as events:
                async for event in events:
                    yield event
        except Overlong as refusal:
            yield self._numbered({"type": "response.created", "response": self._outline()})
            yield self.failure(refusal)

    def _events_of(self, chunk: Json) -> Iterator[Json]:
        for event in self._stream.process_chunk(chunk | {"id": self._id.removeprefix("resp_")}):
            event["type"] = event["type"].replace("summary.part", "summary_part")
            if "item" in event:
                self._restore_name(event["item"])
            if "response" in event:
                self._corrected(event["response"])
            if event["type"] in ("response.completed", "response.incomplete"):
                self._keep(event["response"])
            yield self._numbered(event)

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        response = self._outline() | {"status": "failed", "error": error}
        return self._numbered({"type": "response.failed", "response": response})

    def _outline(self) -> Json:
        identity = {"id": self._id, "object": "response", "model": self._request["model"]}
        return identity | {"created_at": int(time.time()), "status": "in_progress", "output": []}

    def _numbered(self, event: Json) -> Json:
        self._sequence += 1
        return event | {"sequence_number": self._sequence - 1}

    def _corrected(self, response: Json) -> Json:
        for item in response["output"]:
            self._restore_name(item)
        response["store"] = self._request.get("store", True)
        response["previous_response_id"] = self._request.get("previous_response_id")
        return response

    def _restore_name(self, item: Json) -> None:
        if (tool := self._tools.get(item.get("name", ""), {})).get("namespace"):
            item |= {"name": tool["name"], "namespace": tool["namespace"]}

    def _keep(self, response: Json) -> Json:
        if response["store"]:
            self._store.put(self._key, response, self._items)
        return response


def _items(given: str | list[Json]) -> list[Json]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in items:
        if (kind := item.get("type", "message")) not in _ITEMS:
            raise unsupported(f"input: {kind}", "Send the conversation's own items.")
        parts = item.get("content") if kind == "message" else item.get("output")
        for part in parts if isinstance(parts, list) else ():
            if part["type"] not in _PARTS:
                raise unsupported(f"content: {part['type']}", "Send it as text.")
    return items


def _words_before_calls(items: list[Json]) -> list[Json]:
    """Words after a call would be converted to a turn of their own, after the call's result."""
    runs = itertools.groupby(
        items, lambda x: x.get("type") in _CALLS or x.get("role") == "assistant"
    )
    return [each for _, run in runs for each in sorted(run, key=lambda x: x.get("type") in _CALLS)]


def _tools(given: list[Json], namespace: str = "") -> Iterator[tuple[str, Json]]:
    """Each tool, by the name under which the model sees it."""
    for tool in given:
        if tool["type"] == "namespace":
            yield from _tools(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            placed = tool | {"namespace": namespace} if namespace else tool
            yield _flat_name(placed), placed
        else:
            remedy = 'Only tools that the client runs are. In Codex, set web_search = "disabled".'
            raise unsupported(f"tools: {tool['type']}", remedy)


def _as_given(converted: Json, given: Json) -> Json:
    """A copy: the converter gives the same object to every request that has this tool."""
    function = converted["function"] | {x: given[x] for x in ("parameters", "strict") if x in given}
    if grammar := given.get("format", {}).get("definition"):
        function["description"] += f"\n{grammar}"
    return {"function": function}


def _flat_name(named: Json) -> str:
    return "__".join(filter(None, (named.get("namespace"), named["name"])))
