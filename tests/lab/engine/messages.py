"""POST /v1/messages and its token count. As upstream's, it is a converter in front of chat."""

import json
import os
import re
from collections.abc import AsyncIterator

from . import chat, parsers, protocol
from .executor import Executor
from .host import Json
from .server import Refusal

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
BILLING = re.compile(r"x-anthropic-billing-header:\s*([\w.-]+=[^;]*;\s*)+")


async def create(executor: Executor, body: object) -> Json | AsyncIterator[str]:
    request = protocol.validate(executor, "messages", body, "model", "messages", "max_tokens")
    reply = await chat.prepare(executor, _as_chat(request), harmony=chat.uses_harmony(executor))
    message = {"id": f"msg_{os.urandom(16).hex()}", "type": "message", "role": "assistant"}
    message |= {"model": request["model"]}
    if request.get("stream"):
        return _stream(reply, message)
    said = (await reply.whole())["choices"][0]["message"]
    content = []
    if thought := said["reasoning_content"] or said["reasoning"]:
        content.append({"type": "thinking", "thinking": thought})
    if said["content"] or not (content or said["tool_calls"]):
        content.append({"type": "text", "text": said["content"]})
    for call in said["tool_calls"]:
        content.append(_tool_use(call) | {"input": json.loads(call["function"]["arguments"])})
    ending = {"stop_reason": STOP_REASONS[reply.job.finish]}
    return message | {"content": content, "usage": _usage(reply, len(reply.job.tokens))} | ending


def count_tokens(executor: Executor, body: object) -> Json:
    request = protocol.validate(executor, "messages", body, "model", "messages")
    _, prompt = chat.render(executor, _as_chat(request), harmony=chat.uses_harmony(executor))
    return {"input_tokens": executor.tokenizer.count(prompt)}


def error(refusal: Refusal) -> Json:
    return {"type": "error", "error": {"type": "invalid_request_error", "message": refusal.message}}


def _as_chat(request: Json) -> Json:
    system = _blocks(request.get("system") or [])
    system = [each["text"] for each in system if not BILLING.fullmatch(each["text"])]
    turns = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    turns += [turn for message in request["messages"] for turn in _turns(message)]
    as_chat = {key: request.get(key) for key in ("model", "max_tokens", "temperature")}
    as_chat |= {"messages": turns, "tools": [*map(_tool, request.get("tools") or ())] or None}
    choice = request.get("tool_choice") or {"type": "auto"}
    if choice.get("disable_parallel_tool_use") and choice["type"] != "none":
        raise Refusal("tool_choice.disable_parallel_tool_use=true is not supported")
    if choice["type"] not in ("auto", "none"):
        raise Refusal(f"Anthropic tool_choice type {choice['type']!r} is not supported")
    if thinking := request.get("thinking"):
        if thinking["type"] != "enabled" and len(thinking) > 1:
            raise Refusal(f"thinking.{thinking['type']}: Extra inputs are not permitted")
        if thinking.get("budget_tokens", 0) >= request.get("max_tokens", 1 << 30):
            raise Refusal("thinking budget_tokens must be less than max_tokens")
        as_chat["chat_template_kwargs"] = {"enable_thinking": thinking["type"] != "disabled"}
    if wanted := (request.get("output_config") or {}).get("format"):
        as_chat["response_format"] = {"type": "json", "schema": wanted["schema"]}
    return as_chat | {"tool_choice": choice["type"]}


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _turns(message: Json) -> list[Json]:
    results, parts, calls = [], [], []
    for block in _blocks(message["content"]):
        if block["type"] == "text":
            parts.append(block)
        elif block["type"] == "image":
            parts.append({"type": "image_url"})
        elif block["type"] == "tool_use":
            calls.append({"function": {"name": block["name"], "arguments": block["input"]}})
        elif block["type"] == "tool_result":
            inside = _blocks(block.get("content") or [])
            for kind in {each["type"] for each in inside} - {"text"}:
                raise Refusal(f"Content block type {kind!r} inside tool_result is not supported")
            results.append({"role": "tool", "content": inside})
        elif block["type"] != "thinking":
            kind = block["type"]
            raise Refusal(f"Anthropic content block type {kind!r} is not supported by this server")
    own = {"role": message["role"], "content": parts, "tool_calls": calls}
    return [*results, own] if parts or calls else results


def _tool(tool: Json) -> Json:
    if tool.get("input_schema") is None:
        raise Refusal(f"Anthropic server tool {tool['name']!r} is not supported by this server")
    function = {"name": tool["name"], "description": tool.get("description")}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _tool_use(call: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}


def _usage(reply: chat.Reply, tokens: int) -> Json:
    return {"input_tokens": reply.job.prompt_tokens, "output_tokens": tokens}


async def _stream(reply: chat.Reply, message: Json) -> AsyncIterator[str]:
    def event(kind: str, **data: object) -> str:
        return f"event: {kind}\n{protocol.event({'type': kind} | data)}"

    index, current = -1, None
    yield event("message_start", message=message | {"content": [], "usage": _usage(reply, 0)})
    try:
        async for step in reply.executor.run(reply.job):
            for piece in filter(lambda each: each[1], step):
                kind, delta = _delta(piece)
                if kind != current:
                    if current is not None:
                        yield event("content_block_stop", index=index)
                    index, current = index + 1, kind
                    block = {"type": kind, kind: ""} if isinstance(kind, str) else None
                    block = block or _tool_use(piece[1])
                    yield event("content_block_start", index=index, content_block=block)
                yield event("content_block_delta", index=index, delta=delta)
    except Refusal as refusal:
        yield event("error", error={"type": "api_error", "message": refusal.message})
        return
    if current is not None:
        yield event("content_block_stop", index=index)
    ending = {"stop_reason": STOP_REASONS[reply.job.finish]}
    yield event("message_delta", delta=ending, usage=_usage(reply, len(reply.job.tokens)))
    yield event("message_stop")


def _delta(piece: parsers.Piece) -> tuple[str | int, Json]:
    """The kind of block that a token belongs to, or the number of its call, and its delta."""
    field, value = piece
    if field == "tool_calls":
        arguments = value["function"]["arguments"]
        return value["index"], {"type": "input_json_delta", "partial_json": arguments}
    kind = "text" if field == "content" else "thinking"
    return kind, {"type": f"{kind}_delta", kind: value}
