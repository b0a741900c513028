"""Sorts the model's tokens into the fields of a message. What no parser reads is `content`."""

from collections.abc import Iterator, Sequence
from typing import Any

from .host import Json
from .model import Token

Piece = tuple[
    str, Any
]  # a token's field, or "" if it is hidden, and its text or its part of a call
HIDDEN: Piece = ("", "")
# These parsers take the prompt to end in <think>. The second kind heed `enable_thinking`.
BEGIN_INSIDE = ("deepseek-r1", "qwen3_5", "minimax_m2")
MAY_BEGIN_INSIDE = ("nano-v3", "nemotron-v3")


def parse(
    tokens: Sequence[Token], request: Json, reasoning: str | None, *, reads_calls: bool
) -> Iterator[Piece]:
    thinks = (request.get("chat_template_kwargs") or {}).get("enable_thinking", True)
    inside = reasoning in BEGIN_INSIDE or (thinks and reasoning in MAY_BEGIN_INSIDE)
    named = isinstance(request.get("tool_choice"), dict)
    for token in tokens:
        if reasoning and token.text == ("</think>" if inside else "<think>"):
            inside = not inside
            yield HIDDEN
        elif inside:
            yield HIDDEN if named else ("reasoning_content", token.text)
        elif named:  # whatever the model wrote is passed off as the arguments
            function = {"name": request["tool_choice"]["function"]["name"], "arguments": token.text}
            yield "tool_calls", {"type": "function", "index": 0, "function": function}
        elif reads_calls and token.call is not None:
            yield ("tool_calls", token.call) if token.call else HIDDEN
        else:
            yield "content", token.text


def delta(pieces: Sequence[Piece]) -> Json:
    found: Json = {}
    for field, value in pieces:
        if field == "tool_calls":
            found.setdefault(field, []).append(value)
        elif field and value:
            found[field] = found.get(field, "") + value
    return found


def message(pieces: Sequence[Piece]) -> Json:
    found, calls = delta(pieces), {}
    for part in found.get("tool_calls", ()):
        function = part["function"] | {"arguments": ""}
        first = {"id": part.get("id", "chatcmpl-tool-0"), "type": "function", "function": function}
        whole = calls.setdefault(part["index"], first)
        whole["function"]["arguments"] += part["function"]["arguments"]
    empty = {"role": "assistant", "content": "", "reasoning_content": "", "reasoning": None}
    if calls and "content" in found:
        found["content"] = found["content"].strip()
    return empty | found | {"tool_calls": list(calls.values())}
