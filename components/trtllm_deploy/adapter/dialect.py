"""Chat completions as OpenAI specifies them, to and from what every supported engine speaks."""

import json

from .api_errors import Json

# These may change an answer's price, speed or style at OpenAI, and never its meaning.
HINTS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def request(given: Json) -> Json:
    """A field that is unknown here goes to the engine, which takes it or refuses it by name."""
    chat = {name: value for name, value in given.items() if value is not None and name not in HINTS}
    chat["messages"] = _messages(given["messages"])
    if "max_completion_tokens" in chat:
        chat["max_tokens"] = chat.pop("max_completion_tokens")
    if chat.get("modalities") == ["text"]:
        del chat["modalities"]
    if not chat.get("top_logprobs"):
        chat.pop("top_logprobs", None)
    if options := chat.pop("stream_options", None):
        chat["stream_options"] = {"include_usage": bool(options.get("include_usage"))}
    if (wanted := chat.get("response_format", {})).get("type") == "text":
        del chat["response_format"]
    elif wanted.get("type") == "json_schema":
        # Older engines take OpenAI's wrapper for the schema, which then allows anything.
        chat["response_format"] = {"type": "json", "schema": wanted["json_schema"]["schema"]}
    nested_effort = chat.pop("reasoning", {}).get("effort")
    if effort := chat.get("reasoning_effort", nested_effort):
        chat["reasoning_effort"] = _EFFORTS.get(effort, effort)
    if effort == "none":
        set_thinking(chat, on=False)
    return chat


def set_thinking(chat: Json, *, on: bool) -> None:
    chat["chat_template_kwargs"] = {"enable_thinking": on} | chat.get("chat_template_kwargs", {})


def _messages(given: list[Json]) -> list[Json]:
    """Chat templates want one system message, at the start, and one message for each turn."""
    messages: list[Json] = []
    for message in map(_message, given):
        last = messages[-1] if messages else {}
        if message["role"] == "system" and last.get("role", "system") != "system":
            message["role"] = "user"  # moving it to the front would spoil the cached prefix
        if message["role"] == last.get("role") and message["role"] in ("system", "assistant"):
            _merge(last, message)
        else:
            messages.append(message)
    return messages


def _message(given: Json) -> Json:
    role = "system" if given["role"] == "developer" else given["role"]
    message = {"role": role, "content": _content(given.get("content") or given.get("refusal"))}
    message |= {name: given[name] for name in ("name", "tool_call_id") if given.get(name)}
    if thought := _thought(given):  # harmony reads the one, and chat templates the other
        message |= {"reasoning": thought, "reasoning_content": thought}
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(each) for each in calls]
    return message


def _content(given: str | list[Json] | None) -> str | list[Json]:
    if not isinstance(given, list):
        return given or ""
    if all(part["type"] == "text" for part in given):
        return "\n".join(part["text"] for part in given)
    return [{k: v for k, v in part.items() if k != "cache_control"} for part in given]


def _call(given: Json) -> Json:
    if custom := given.get("custom"):  # offered to the model as a function with one string
        function = {"name": custom["name"], "arguments": json.dumps({"input": custom["input"]})}
    else:
        function = {name: given["function"][name] for name in ("name", "arguments")}
    return {"id": given["id"], "type": "function", "function": function}


def _merge(first: Json, second: Json) -> None:
    for name in ("content", "reasoning", "reasoning_content"):
        if texts := [each[name] for each in (first, second) if each.get(name)]:
            first[name] = "\n\n".join(texts)
    if "tool_calls" in second:
        first["tool_calls"] = first.get("tool_calls", []) + second["tool_calls"]


def _thought(message: Json) -> str:
    return message.get("reasoning_content") or message.get("reasoning") or ""


def message(given: Json) -> Json:
    """The engine's answer, with the fields that OpenAI's always has and none that is empty."""
    tidy: Json = {"role": "assistant", "content": None, "refusal": None, "annotations": []}
    tidy |= delta(given)
    if tidy["content"] is None and "tool_calls" not in tidy:
        tidy["content"] = ""
    return tidy


def delta(given: Json) -> Json:
    fields = {name: given.get(name) for name in ("role", "content", "tool_calls")}
    return {k: v for k, v in (fields | {"reasoning_content": _thought(given)}).items() if v}
