"""/v1/responses. Only this process knows its responses, and only the 16 that were used last."""

import collections
import itertools
import os
import time
from collections.abc import AsyncIterator

from . import chat, parsers, protocol
from .arguments import Arguments
from .executor import Executor
from .host import Json
from .server import Refusal

CAPACITY = 16


class Responses:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._stored: collections.OrderedDict[str, tuple[Json, list[Json]]]
        self._stored = collections.OrderedDict()
        workers = int(executor.arguments.values.get("num_postprocess_workers", 0))
        self._enabled = not os.environ.get("TRTLLM_RESPONSES_API_DISABLE_STORE") and not workers

    async def create(self, body: object) -> Json | AsyncIterator[str]:
        request = protocol.validate(self._executor, "responses", body, "model", "input")
        previous, turns = request.get("previous_response_id"), request["input"]
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        turns = [_turn(item, self._executor.arguments) for item in turns]
        if previous is not None and self._enabled:
            turns = self._load(previous)[1] + turns
        if request.get("instructions"):
            turns.insert(0, {"role": "system", "content": request["instructions"]})
        offered = request.get("tools", ())
        tools = [{"function": tool} for tool in offered if tool.get("type") == "function"]
        as_chat = {"model": request["model"], "messages": turns, "tools": tools}
        as_chat |= {"max_tokens": request.get("max_output_tokens")}
        as_chat |= {"temperature": request.get("temperature")}
        if wanted := (request.get("text") or {}).get("format"):
            as_chat["response_format"] = {"type": wanted["type"], "schema": wanted.get("schema")}
        harmony = chat.uses_harmony(self._executor)
        reply = await chat.prepare(self._executor, as_chat, harmony=harmony)
        reply.job.measured = False
        response = {
            "id": request.get("request_id") or f"resp_{os.urandom(16).hex()}",
            "created_at": int(time.time()),
            "model": self._executor.arguments.name,  # unlike chat, which echoes the request's
            "object": "response",
            "output": [],
            "parallel_tool_calls": False,
            "tool_choice": request.get("tool_choice", "auto"),
            "tools": request.get("tools", []),
            "previous_response_id": previous,
            "status": "in_progress",
            "usage": None,
        }
        if request.get("stream"):
            return self._stream(request, reply, response)
        await reply.whole()
        return self._finish(request, reply, response)

    def get(self, identity: str) -> Json:
        return self._load(identity)[0]

    def delete(self, identity: str) -> Json:
        self._load(identity)
        del self._stored[identity]
        return {"id": identity, "object": "response", "deleted": True}

    def _load(self, identity: str) -> tuple[Json, list[Json]]:
        kind = "InvalidRequestError"
        if not self._enabled:
            raise Refusal("Response storage is disabled", kind=kind)
        if not identity.startswith("resp_"):
            expected = "Expected an ID that begins with 'resp'."
            raise Refusal(f"Invalid 'response_id': '{identity}'. {expected}", kind=kind)
        if identity not in self._stored:
            raise Refusal(f"Response with id '{identity}' not found.", 404, kind)
        self._stored.move_to_end(identity)
        return self._stored[identity]

    def _finish(self, request: Json, reply: chat.Reply, response: Json) -> Json:
        said = parsers.message(reply.job.tokens)
        status = "incomplete" if reply.job.finish == "length" else "completed"
        response = response | {"output": _output(said), "status": status}
        if self._enabled and request.get("store", True):
            answer = {"role": "assistant", "content": said.get("content", "")}
            self._stored[response["id"]] = response, [*reply.job.request["messages"], answer]
            if len(self._stored) > CAPACITY:
                self._stored.popitem(last=False)
        return response

    async def _stream(self, request: Json, reply: chat.Reply, response: Json) -> AsyncIterator[str]:
        """Named events, and no [DONE]. As upstream's, only the last of them has the tool calls."""
        numbers = itertools.count()

        def event(kind: str, **data: object) -> str:
            data |= {"sequence_number": next(numbers), "type": f"response.{kind}"}
            return f"event: response.{kind}\n{protocol.event(data)}"

        yield event("created", response=response)
        yield event("in_progress", response=response)
        item = _message("") | {"id": ""}
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield event("output_item.added", item=item | {"content": []}, output_index=0)
        yield event("content_part.added", part=item["content"][0], **place)
        async for step in self._executor.run(reply.job):
            if text := parsers.delta(step).get("content"):
                yield event("output_text.delta", delta=text, logprobs=[], **place)
        yield event("completed", response=self._finish(request, reply, response))


def _turn(item: Json, arguments: Arguments) -> Json:
    """Older versions take every item of type `message` for one of the model's own."""
    match item.get("type"):
        case None:
            return item
        case "message":
            role = item["role"] if arguments.has("responses keep roles") else "assistant"
            content = item["content"]
            if isinstance(content, str) and not arguments.has("responses keep roles"):
                raise Refusal("string indices must be integers, not 'str'")
            text = content if isinstance(content, str) else content[0]["text"]
            return {"role": role, "content": text}
        case "reasoning":
            return {"role": "assistant"}
        case "function_call":
            return {"role": "function", "content": item["arguments"]}
        case "function_call_output":
            return {"role": "tool", "content": item["output"]}
    raise Refusal(f"Unsupported input item type: {item['type']}, item: {item}")


def _message(text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"id": f"msg_{os.urandom(16).hex()}", "type": "message", "role": "assistant"}
    return item | {"status": "completed", "content": [part]}


def _output(said: Json) -> list[Json]:
    output = []
    if thought := said.get("reasoning") or said.get("reasoning_content"):
        item = {"id": f"rs_{os.urandom(16).hex()}", "type": "reasoning", "summary": []}
        output.append(item | {"content": [{"type": "reasoning_text", "text": thought}]})
    if said["content"].strip():
        output.append(_message(said["content"].strip()))
    calls = said.get("tool_calls", ())
    return output + [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in calls]
