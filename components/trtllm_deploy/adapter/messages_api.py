"""Anthropic's Messages API."""

import contextlib
from collections.abc import AsyncGenerator, Iterator

from llm_rosetta import ConversionPipeline

from . import dialect
from .api import Api, Chat
from .api_errors import Json, Refusal, only, unsupported
from .way_back import Upstream

MESSAGES = "/v1/messages"
_FIELDS = {
    "max_tokens",
    "messages",
    "model",
    "output_config",
    "output_format",
    "stop_sequences",
    "stream",
    "system",
    "temperature",
    "thinking",
    "tool_choice",
    "tools",
    "top_k",
    "top_p",
}
_HINTS = {
    "cache_control",
    "context_management",
    "inference_geo",
    "metadata",
    "service_tier",
    "speed",
}
_BLOCKS = {"text", "image", "thinking", "tool_use", "tool_result"}
# Claude Code starts its system prompt with this line, whose value changes with each request.
_TELEMETRY = "x-anthropic-billing-header:"
_ALWAYS: dict[str, Json] = {
    "message": dict.fromkeys(("container", "stop_details", "stop_reason", "stop_sequence")),
    "text": {"citations": None},
    "thinking": {"signature": ""},
    "tool_use": {"caller": {"type": "direct"}},
}
_USAGE = dict.fromkeys(
    [
        "cache_creation",
        "cache_creation_input_tokens",
        "cache_read_input_tokens",
        "inference_geo",
        "output_tokens_details",
        "server_tool_use",
        "service_tier",
    ]
)


def api(upstream: Upstream, given: Json, *, counts: bool, engine_has_it: bool) -> Api:
    """`counts` says that only the prompt's length is wanted."""
    request = _checked(given)
    if not counts and "max_tokens" not in request:
        raise Refusal("`max_tokens` is required.", code="missing_field")
    if not counts and [each["role"] for each in request["messages"][-1:]] == ["assistant"]:
        raise unsupported("a last message from the assistant", "The model cannot go on with it.")
    own = engine_has_it and not _has_rules_for_calls(request)
    return _EnginesOwn(upstream, request) if own else _Converted(upstream, request)


def _checked(given: Json) -> Json:
    """The request without its hints, and in one form, so that each turn starts like the last."""
    only(given, _FIELDS | _HINTS)
    request = {name: given[name] for name in _FIELDS if given.get(name) is not None}
    only(request.get("output_config", {}), ("effort", "format"), "output_config.")
    for tool in request.get("tools", []):
        if (kind := tool.get("type") or "custom") != "custom":
            raise unsupported(f"tools: {kind}", "Only tools that the client runs are.")
    if system := _blocks(request.pop("system", [])):
        request["system"] = [each for each in system if not each["text"].startswith(_TELEMETRY)]
    request["messages"] = [
        {"role": each["role"], "content": _blocks(each["content"])} for each in given["messages"]
    ]
    if thinking := request.get("thinking"):
        request["thinking"] = {k: v for k, v in thinking.items() if k in ("type", "budget_tokens")}
    return request


def _blocks(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    blocks = [{k: v for k, v in each.items() if k != "cache_control"} for each in content]
    blocks = [each for each in blocks if each["type"] != "redacted_thinking"]  # another model's
    for block in blocks:
        if block["type"] not in _BLOCKS:
            raise unsupported(f"content: {block['type']}", "Send it as text.")
        if block["type"] == "tool_result":
            block["content"] = _blocks(block.get("content") or "")
    return blocks


def _has_rules_for_calls(request: Json) -> bool:
    """The engine's own route refuses these."""
    choice = request.get("tool_choice", {})
    forced = choice.get("type") in ("any", "tool") or choice.get("disable_parallel_tool_use")
    return bool(forced) or any(tool.get("strict") for tool in request.get("tools", []))


class _EnginesOwn:
    end_of_stream = b""

    def __init__(self, upstream: Upstream, request: Json) -> None:
        self._upstream, self._request = upstream, request

    async def whole(self) -> Json:
        return _filled(await self._upstream.whole(MESSAGES, self._request))

    async def prompt_tokens(self) -> int:
        answer = await self._upstream.whole(f"{MESSAGES}/count_tokens", self._request)
        return int(answer["input_tokens"])

    async def events(self) -> AsyncGenerator[Json, None]:
        """The engine starts its message before it knows whether the prompt fits."""
        async with contextlib.aclosing(self._upstream.events(MESSAGES, self._request)) as events:
            for event in [await anext(events), await anext(events)]:
                yield _filled(event)
            async for event in events:
                yield _filled(event)

    def failure(self, refusal: Refusal) -> Json:
        return refusal.for_anthropic()


class _Converted(Chat):
    end_of_stream = b""

    def __init__(self, upstream: Upstream, request: Json) -> None:
        self._thinks = request.get("thinking", {}).get("type", "disabled") != "disabled"
        self._stopped_at: object = None
        self._pipeline = ConversionPipeline("anthropic", "openai_chat")
        chat = self._pipeline.convert_request(_with_errors_in_words(request))
        self._stream = self._pipeline.create_stream_processor()
        # The converter rewrites schemas for other servers, and drops the rest of these.
        tools = request.get("tools", [])
        chat["tools"] = [
            {"function": each | {"parameters": each["input_schema"]}} for each in tools
        ]
        if wanted := request.get("output_config", {}).get("format", request.get("output_format")):
            chat["response_format"] = {"type": "json_schema", "json_schema": wanted}
        chat["top_k"] = request.get("top_k")
        chat["stream_options"] = {"include_usage": True} if request.get("stream") else None
        dialect.set_thinking(chat, on=self._thinks)
        super().__init__(upstream, chat)

    async def whole(self) -> Json:
        completion = await super().whole()
        self._note(completion["choices"][0], "message")
        message = self._pipeline.convert_response(completion)
        self._correct(message, message["usage"])
        return _filled(message)

    def _events_of(self, chunk: Json) -> Iterator[Json]:
        for choice in chunk["choices"]:
            self._note(choice, "delta")
        for event in self._stream.process_chunk(chunk):
            if event["type"] == "message_delta":
                self._correct(event["delta"], event["usage"])
            yield _filled(event)

    def _note(self, choice: Json, part: str) -> None:
        self._stopped_at = choice.get("stop_reason") or self._stopped_at
        if not self._thinks:  # some models always think, and the client expects no such block
            choice[part].pop("reasoning_content", None)

    def _correct(self, ending: Json, usage: Json) -> None:
        """Anthropic counts cached tokens apart from the others, and names the stop sequence."""
        usage["input_tokens"] -= usage.get("cache_read_input_tokens") or 0
        if isinstance(self._stopped_at, str) and ending["stop_reason"] == "end_turn":
            ending |= {"stop_reason": "stop_sequence", "stop_sequence": self._stopped_at}

    def failure(self, refusal: Refusal) -> Json:
        return refusal.for_anthropic()


def _with_errors_in_words(request: Json) -> Json:
    """A chat's tool result has no `is_error`."""
    for message in request["messages"]:
        for block in message["content"]:
            if block.pop("is_error", False):
                block["content"].insert(0, {"type": "text", "text": "The tool failed."})
    return request


def _filled(part: Json) -> Json:
    """A message, a block or an event, with the fields that Anthropic's always has."""
    for name in ("message", "content_block"):
        if name in part:
            part[name] = _filled(part[name])
    if part["type"] == "message":
        part["content"] = [_filled(each) for each in part["content"]]
        part["usage"] = _USAGE | part["usage"]
    return part | {k: v for k, v in _ALWAYS.get(part["type"], {}).items() if k not in part}
