"""What the routes that generate share: accepted fields, usage and the reply's envelope."""

import json
import os
import time

from . import verdicts
from .arguments import Arguments
from .executor import Executor
from .host import Json
from .server import Invalid, Refusal

DONE = "data: [DONE]\n\n"
ASSISTANT_KEYS = {"role", "content", "name", "refusal", "audio", "tool_calls", "reasoning"}
NEEDS = {"json": "schema", "json_schema": "json_schema", "regex": "regex", "ebnf": "ebnf"}


def validate(executor: Executor, route: str, request: object, *required: str) -> Json:
    if not isinstance(request, dict):
        raise Invalid("model_attributes_type", "Input should be a valid dictionary")
    for name in required:
        if name not in request:
            raise Invalid("missing", "Field required", name)
    for refused in verdicts.refusals(executor.arguments.version, route, request):
        kind = "value_error" if refused.kinds else "extra_forbidden"
        raise Invalid(kind, refused.reason, *refused.path)
    if request.get("stream_options") is not None and not request.get("stream"):
        raise Invalid("value_error", "stream_options can only be set if stream is true")
    _check_format(request.get("response_format") or {"type": "text"})
    if (temperature := request.get("temperature")) and temperature < 0:
        raise Refusal(f"require temperature >= 0, got temperature={float(temperature)}")
    if not 0 <= (top_p := request.get("top_p") or 1) <= 1:
        raise Refusal(f"require 0 <= top_p <= 1, got top_p={float(top_p)}")
    if request.get("n", 1) > 1 and temperature == 0:
        raise Refusal("Greedy decoding in the LLM API does not allow multiple returns.")
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if request.get(name) is not None and int(request[name]) < 1:
            raise Refusal(f"`max_tokens` ({request[name]}) must be greater than 0")
    return request


def _check_format(wanted: Json) -> None:
    kind = wanted.get("type", "")
    if (needed := NEEDS.get(kind)) and wanted.get(needed) is None:
        raise Refusal(
            f"response_format.{needed} is required for response_format.type == {kind!r}, "
            "but got None."
        )


def is_message(message: object, arguments: Arguments) -> bool:
    """An assistant's message with only OpenAI's keys is held to OpenAI's types. Others are not."""
    if not isinstance(message, dict) or "role" not in message:
        return False
    calls = message.get("tool_calls", [])
    if message["role"] == "assistant" and message.keys() <= ASSISTANT_KEYS and calls is not None:
        return all(map(_is_call, calls))
    return message.get("content", "") is not None or arguments.has("takes null content")


def _is_call(call: object) -> bool:
    match call:
        case {"id": str(), "type": "function", "function": {"name": str(), "arguments": str()}}:
            return len(call) == 3 and len(call["function"]) == 2
    return False


def wants_usage(request: Json) -> bool:
    options = request.get("stream_options")
    return options is not None and options.get("include_usage", True)


def running_usage(request: Json, prompt_tokens: int, tokens: int) -> Json:
    """The usage that each chunk of a stream has, if that was asked for."""
    wanted = wants_usage(request) and request["stream_options"].get("continuous_usage_stats")
    return {"usage": usage(prompt_tokens, tokens)} if wanted else {}


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'), ensure_ascii=False)}\n\n"


def envelope(request: Json, prefix: str, kind: str) -> Json:
    """The model's name is echoed and never checked."""
    identity = f"{prefix}-{os.urandom(16).hex()}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": request["model"]}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
