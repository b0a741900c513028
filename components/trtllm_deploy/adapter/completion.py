"""One chat completion, with the rules about tool calls that the engine would refuse or ignore.

| The client asks for | How it is honoured |
|---|---|
| `tool_choice`: required, or one tool | Guided decoding writes the call as JSON |
| `tool_choice`: none | The model is shown no tools |
| `parallel_tool_calls`: false | Only the first call is passed on |
| `strict` | A call that may not fit its schema is written again, with guided decoding |
| Tools and a `response_format` | It rules out calls, so an answer is rewritten in it |
"""

import collections
import contextlib
import json
import uuid
from collections.abc import AsyncGenerator

from . import dialect, schemas
from .api_errors import Json, Overlong, Refusal, unsupported
from .way_back import Upstream

CHAT = "/v1/chat/completions"


class Completion:
    def __init__(self, upstream: Upstream, given: Json) -> None:
        self._upstream = upstream
        self._request = request = dialect.request(given)
        self._single = request.pop("parallel_tool_calls", True) is False
        functions, self._required = _offered(
            request.pop("tools", []), request.pop("tool_choice", "auto")
        )
        self._schemas = {x["name"]: x.get("parameters") or {"type": "object"} for x in functions}
        self._strict = {each["name"] for each in functions if each.get("strict")}
        self._format = request.pop("response_format", None) if functions else None
        self._holds_text = self._required or bool(self._format)
        if functions:
            request["tools"] = [_tool(each) for each in functions]
        if self._required:
            request["response_format"] = _as_a_call(self._schemas)

    async def prompt_tokens(self) -> int:
        """The engine has no route that only counts, so this generates one token."""
        try:
            answer = await self._upstream.whole(CHAT, self._unstreamed() | {"max_tokens": 1})
        except Overlong as refusal:
            return refusal.prompt
        return int(answer["usage"]["prompt_tokens"])

    async def whole(self) -> Json:
        answer = await self._upstream.whole(CHAT, self._request)
        for choice in answer["choices"]:
            said = dialect.delta(choice["message"])
            text, calls = await self._settle(
                said.get("content", ""), said.get("tool_calls", []), choice
            )
            choice["message"] = dialect.message(said | {"content": text, "tool_calls": calls})
        return answer

    async def chunks(self) -> AsyncGenerator[Json, None]:
        drafts: dict[int, _Draft] = collections.defaultdict(_Draft)
        identity: Json = {}
        ended = False
        async with contextlib.aclosing(self._upstream.events(CHAT, self._request)) as events:
            async for chunk in events:
                if ended:  # gpt-oss can end a stream twice
                    continue
                ended = not chunk["choices"]
                # The engine gives each chunk an id of its own.
                identity = identity or {name: chunk[name] for name in ("id", "created")}
                for choice in chunk["choices"]:
                    await self._revise(choice, drafts[choice["index"]])
                yield chunk | identity

    async def _revise(self, choice: Json, draft: "_Draft") -> None:
        """Holds back what has to be whole before it can be passed on, until the choice ends."""
        delta, holds_calls = dialect.delta(choice["delta"]), self._required or bool(self._strict)
        pieces = [draft.add(each) for each in delta.pop("tool_calls", [])]
        if not holds_calls:
            delta["tool_calls"] = [x for x in pieces if not (self._single and x["index"])]
        if self._holds_text:
            draft.text += delta.pop("content", "")
        if choice.setdefault("finish_reason", None):
            text, calls = await self._settle(draft.text, list(draft.calls.values()), choice)
            delta.setdefault("content", text)
            delta.setdefault("tool_calls", [x | {"index": n} for n, x in enumerate(calls)])
        choice["delta"] = dialect.delta(delta)

    async def _settle(self, text: str, calls: list[Json], choice: Json) -> tuple[str, list[Json]]:
        """What to pass on of an answer. It also corrects the reason why the `choice` finished."""
        calls = calls[:1] if self._single else calls
        if choice["finish_reason"] == "length":  # a call that was cut off fits no schema
            return "" if self._required else text, [] if self._required or self._strict else calls
        calls = [await self._strictly(each) for each in calls]
        if self._required and not calls:
            calls = [self._guided_call(text, "tool_choice")]
        if calls:
            choice["finish_reason"] = "tool_calls"
            return "" if self._holds_text else text, calls
        return await self._rewrite("answer", text, self._format) if self._format else text, []

    async def _strictly(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._strict or schemas.surely_fits(arguments, self._schemas[name]):
            return call
        attempt, wanted = json.dumps(call["function"]), _as_a_call({name: self._schemas[name]})
        return self._guided_call(await self._rewrite("tool call", attempt, wanted), "strict")

    async def _rewrite(self, what: str, attempt: str, wanted: Json) -> str:
        """Has the model say it again under guided decoding, with no tools to call instead."""
        prompt = f"Your {what} was: {attempt}\nWrite it again in this format: {json.dumps(wanted)}"
        request = {name: value for name, value in self._unstreamed().items() if name != "tools"}
        request["messages"] = [*request["messages"], {"role": "user", "content": prompt}]
        answer = await self._upstream.whole(CHAT, request | {"response_format": wanted, "n": 1})
        return answer["choices"][0]["message"]["content"] or ""

    def _guided_call(self, text: str, asked_by: str) -> Json:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            call = json.loads(text)
            if call["name"] in self._schemas:
                function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
                return {"id": _call_id(), "type": "function", "function": function}
        raise unsupported(
            asked_by, "It needs guided decoding: check the model's `guided_decoding_backend`."
        )

    def _unstreamed(self) -> Json:
        return {k: v for k, v in self._request.items() if k not in ("stream", "stream_options")}


class _Draft:
    """What one streamed choice has said so far."""

    def __init__(self) -> None:
        self.text = ""
        self.calls: dict[int, Json] = {}

    def add(self, piece: Json) -> Json:
        """Returns the piece as OpenAI would send it: only a call's first has its id and name."""
        function = piece.get("function") or {}
        arguments, is_new = function.get("arguments") or "", piece["index"] not in self.calls
        if is_new:
            named = {"name": function.get("name") or "", "arguments": ""}
            identity = {"id": piece.get("id") or _call_id(), "type": "function"}
            self.calls[piece["index"]] = identity | {"function": named}
        call, index = self.calls[piece["index"]], list(self.calls).index(piece["index"])
        call["function"]["arguments"] += arguments
        if is_new:
            return call | {"index": index, "function": dict(call["function"])}
        return {"index": index, "function": {"arguments": arguments}}


def _offered(tools: list[Json], choice: str | Json) -> tuple[list[Json], bool]:
    """The functions that the model may call, and whether it must call one."""
    for tool in tools:
        if tool.get("type", "function") != "function":
            raise unsupported(f"tools: {tool['type']}", "Use a tool of type `function`.")
    functions = [tool["function"] for tool in tools]
    if isinstance(choice, dict) and choice.get("type", "function") == "function":
        functions = [each for each in functions if each["name"] == choice["function"]["name"]]
    elif choice not in ("auto", "none", "required"):
        raise unsupported("tool_choice", "Use auto, none, required, or the name of one function.")
    if choice in ("auto", "none"):
        return functions if choice == "auto" else [], False
    if not functions:
        raise Refusal("`tool_choice` asks for a tool that is not in `tools`.", param="tool_choice")
    return functions, True


def _tool(function: Json) -> Json:
    kept = {
        name: function[name] for name in ("name", "description", "parameters") if function.get(name)
    }
    return {"type": "function", "function": kept}


def _as_a_call(tools: dict[str, Json]) -> Json:
    return {"type": "json", "schema": schemas.of_a_call(tools)}


def _call_id() -> str:
    return f"call_{uuid.uuid4().hex}"
