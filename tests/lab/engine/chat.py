"""POST /v1/chat/completions, through the chat template or through the harmony adapter."""

import asyncio
import importlib
import itertools
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from . import host, model, parsers, protocol
from .executor import Executor, Generation
from .host import Json
from .model import Token
from .parsers import HIDDEN, Piece
from .server import Invalid, Refusal

MEDIA = {"image_url": "image", "image_embeds": "image", "video_url": "video", "audio_url": "audio"}


async def complete(executor: Executor, body: object) -> Json | AsyncIterator[str]:
    request = protocol.validate(executor, "chat", body, "model", "messages")
    if request.get("tool_choice", "none") != "none" and request.get("tools") is None:
        raise Invalid("value_error", "When using `tool_choice`, `tools` must be set.")
    if request.get("top_logprobs") is not None and not request.get("logprobs"):
        raise Invalid("value_error", "logprobs must be true when using top_logprobs")
    if {"max_tokens", "max_completion_tokens"} <= request.keys():
        raise Invalid("extra_forbidden", "Extra inputs are not permitted", "max_completion_tokens")
    if not request["messages"]:
        raise Refusal("list index out of range")
    for number, message in enumerate(request["messages"]):
        if not protocol.is_message(message, executor.arguments):
            raise Invalid("value_error", "It fits no kind of message", "messages", str(number))
    reply = await prepare(executor, request, harmony=uses_harmony(executor))
    return reply.stream() if request.get("stream") else await reply.whole()


def uses_harmony(executor: Executor) -> bool:
    disabled = os.environ.get("DISABLE_HARMONY_ADAPTER") == "1"
    return executor.config["model_type"] == "gpt_oss" and not disabled


async def prepare(executor: Executor, request: Json, *, harmony: bool) -> "Reply":
    """Does all that can refuse a request before it is queued, and decides what will be said."""
    try:
        messages, prompt = render(executor, request, harmony=harmony)
        prompt_tokens = executor.tokenizer.count(prompt)
        admitted = executor.admit(prompt_tokens)
    except (Refusal, RuntimeError) as error:
        if not harmony:
            raise
        refusal = error if isinstance(error, Refusal) else Refusal(str(error))
        host.log(f"Error in harmony chat completion: %s {refusal.message}", "E")
        raise replace(refusal, kind="internal_error") from None
    turn = (request, messages, prompt)
    if host.read("backend"):
        text, calls = await asyncio.to_thread(model.turn, *turn, greedy=executor.greedy)
    else:
        text, calls = model.turn(*turn, greedy=executor.greedy)
    if (guided := _guided(executor, request)) is not None:
        text, calls = guided, []
    if harmony:
        pieces = _through_harmony(request, text, calls)
    else:
        pieces = _through_parsers(executor, request, prompt, text, calls, guided is not None)
    limit = min(model.limit(request), max(executor.context - prompt_tokens, 1))
    called = any(field == "tool_calls" and "id" in value for field, value in pieces)
    finish = "length" if len(pieces) >= limit else "tool_calls" if called else "stop"
    pieces = pieces[:limit] if admitted else []
    job = Generation(request, prompt_tokens, pieces, finish, measured=not harmony)
    return Reply(executor, job, harmony)


def render(executor: Executor, request: Json, *, harmony: bool) -> tuple[list[Json], str]:
    """The messages as the template sees them, and the prompt."""
    messages = [_flatten(each) for each in request["messages"]]
    if harmony:
        model.vocabulary()
        tools = json.dumps(request["tools"]) if request.get("tools") else ""
        return messages, " ".join([tools, *(f"{m['role']} {m['content']}" for m in messages)])
    unset = dict.fromkeys(("name", "description", "parameters"))
    tools = [
        {"type": "function", "function": unset | t["function"]} for t in request.get("tools") or ()
    ]
    variables = {"messages": messages, "tools": tools or None}
    variables |= {"add_generation_prompt": request.get("add_generation_prompt", True)}
    variables |= request.get("chat_template_kwargs") or {}
    return messages, executor.tokenizer.render(request.get("chat_template"), **variables)


def _flatten(message: Json) -> Json:
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for kind in {part.get("type") for part in parts} - {"text"}:
        unknown = f"Unknown modality: {MEDIA[kind]}" if kind in MEDIA else None
        raise Refusal(unknown or f"Unknown part type: {kind}")
    flat = {"role": message["role"], "content": "\n".join(part["text"] for part in parts)}
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        parsed = call | {"function": call["function"] | {"arguments": arguments}}
        flat.setdefault("tool_calls", []).append(parsed)
    return flat


def _guided(executor: Executor, request: Json) -> str | None:
    """What guided decoding forces. With no backend, `response_format` is ignored in silence."""
    wanted, arguments = request.get("response_format") or {"type": "text"}, executor.arguments
    guides = arguments.values.get("guided_decoding_backend") and host.fault("unguided") is None
    if not (guides and wanted["type"].startswith("json")):
        return None
    schema = wanted.get("schema") or wanted.get("json_schema") or {"required": ["answer"]}
    if "schema" in schema and not arguments.has("unwraps json_schema"):
        return "100"  # OpenAI's wrapper is taken for the schema, which any value fits
    return json.dumps(model.example(schema.get("schema", schema)))


def _through_parsers(
    executor: Executor, request: Json, prompt: str, text: str, calls: list[Json], guided: bool
) -> list[Piece]:
    values, template = executor.arguments.values, executor.tokenizer.template or ""
    reasoning, dialect = values.get("reasoning_parser"), model.dialect(template)
    tokens: list[Token] = []
    if host.read("backend") is None and (reasoning or not guided):
        tokens += model.thinking(template, prompt, forced=guided)
    tokens += model.words(text)
    for index, call in enumerate(calls):
        tokens += model.calling(index, call, dialect)
    reads_calls = dialect is not None and values.get("tool_parser") == dialect
    return list(parsers.parse(tokens, request, reasoning, reads_calls=reads_calls))


def _through_harmony(request: Json, text: str, calls: list[Json]) -> list[Piece]:
    """The client never sees the three tokens of a channel's header, nor those between messages."""
    thought = [("reasoning", each) for each in model.split(model.THOUGHT)]
    tokens = model.words(text)
    for call in calls[:1] if request.get("tool_choice") != "none" else ():
        tokens = model.calling(0, call, "harmony")
    return [
        *[HIDDEN] * 3,
        *thought,
        *[HIDDEN] * 6,
        *parsers.parse(tokens, {}, None, reads_calls=True),
    ]


@dataclass(frozen=True)
class Reply:
    executor: Executor
    job: Generation
    harmony: bool

    async def whole(self) -> Json:
        try:
            steps = len([step async for step in self.executor.run(self.job)])
        except Refusal as error:
            raise replace(error, kind="internal_error") if self.harmony else error from None
        if self.harmony and self.job.finish == "length":
            self._parse_what_there_is()
        message = parsers.message(self.job.tokens)
        if self.harmony or isinstance(self.job.request.get("tool_choice"), dict):
            message["reasoning_content"] = None
        choice = {"index": 0, "message": message, "finish_reason": self.job.finish}
        unset = ("logprobs", "stop_reason", "mm_embedding_handle", "disaggregated_params")
        choice |= dict.fromkeys(unset) | self._speed(len(self.job.tokens), steps)
        envelope = protocol.envelope(self.job.request, "chatcmpl", "chat.completion")
        return envelope | {"choices": [choice], "usage": self.usage, "prompt_token_ids": None}

    async def stream(self) -> AsyncIterator[str]:
        request, done, counter = self.job.request, 0, itertools.count(1)
        envelope = protocol.envelope(request, "chatcmpl", "chat.completion.chunk")
        blank = {} if self.harmony else {"content": "", "reasoning_content": ""}

        def chunk(choice: Json) -> str:
            usage = protocol.running_usage(request, self.job.prompt_tokens, done)
            return protocol.event(
                envelope | {"choices": [choice]} | ({} if self.harmony else usage)
            )

        async for step in self.executor.run(self.job):
            if not done:  # upstream's first line ends in a space
                yield chunk({"index": 0, "delta": {"role": "assistant"}}).replace("\n\n", " \n\n")
            done += len(step)
            choice = {"index": 0} | ({} if self.harmony else self._speed(done, next(counter)))
            delta, ending = parsers.delta(step), {"finish_reason": self.job.finish}
            if done == len(self.job.tokens) and self.job.finish == "length":
                yield chunk(choice | {"delta": blank | delta} | ending)
                continue
            if delta:
                yield chunk(choice | {"delta": blank | delta})
            if done == len(self.job.tokens):  # the token that ends the text has none of its own
                yield chunk(choice | {"delta": blank} | ending)
        if self.harmony or protocol.wants_usage(request):
            yield protocol.event(envelope | {"choices": [], "usage": self.usage})
        yield protocol.DONE

    @property
    def usage(self) -> Json:
        return protocol.usage(self.job.prompt_tokens, len(self.job.tokens))

    def _speed(self, tokens: int, steps: int) -> Json:
        known = steps and not self.harmony
        return {"avg_decoded_tokens_per_iter": tokens / steps if known else None}

    def _parse_what_there_is(self) -> None:
        """The adapter logs a warning whenever the library cannot parse a reply that was cut."""
        harmony, encoding = importlib.import_module("openai_harmony"), model.vocabulary()
        ids = encoding.encode(
            f"<|channel|>analysis<|message|>{model.THOUGHT}", allowed_special="all"
        )
        try:
            encoding.parse_messages_from_completion_tokens(
                ids[: len(self.job.tokens)], role=harmony.Role.ASSISTANT
            )
        except harmony.HarmonyError as error:
            host.log(f"Failed to parse harmony messages from tokens: {error}", "W")
