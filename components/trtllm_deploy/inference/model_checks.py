"""The checks of `trtllm-deploy selftest` that send requests to one model."""

import json
import math
import operator
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import httpx

from ..node.protocol.errors import Failure
from . import openai_api
from .openai_api import Json

FIRST_SECONDS = 30  # for the first request, which asks for one token
WAKE_SECONDS = 1800  # in its place, if it has to load the model
SECONDS = 180  # for each later one
ANSWER_TOKENS = 1500  # leaves room for reasoning
LONG_PROMPT, SHORTEST_LIMIT = 16_000, 1000  # tokens
USEFUL_DRAFTS = 1.1  # tokens per step; even a draft of another model guesses a few right
READ_LOG = "Read the engine's error with `trtllm-deploy logs`."

_QUESTION = "What is the capital of France?"
_TO_CONTINUE = (
    "The capital of Italy is Rome. The capital of Spain is Madrid. The capital of France is"
)
# How the engine refuses a long prompt, and how a gateway with `agents` does.
_LIMIT = re.compile(r"(?:(?:max_num_tokens|max_seq_len) \(|maximum context length is )(\d+)")
_RAISE_LIMIT = "For longer prompts, set `contextLength`."
_REASONING_MARKS = re.compile(r"</?think>|<\|channel\|>")
_CALL_MARKS = re.compile(r"<\|?(\w+:)?tool_call|<function=|\[TOOL_CALLS\]")
_WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@dataclass(frozen=True)
class Outcome:
    result: Literal["pass", "fail", "skip"]  # skip: the feature is off, or does not apply
    detail: str  # what was seen; for a failure, its cause
    remedy: str = ""


@dataclass(frozen=True)
class Features:
    """What the engine was started with. A check is skipped if its feature is off and unmissed."""

    tool_parser: bool = False
    reasoning_parser: bool = False
    guided_decoding: bool = False
    speculation: bool = False
    prompt_length: int = 0  # in tokens, if it is known
    embeds: bool = False
    on_demand: bool = False


@dataclass
class _Model:
    client: httpx.Client
    name: str
    features: Features
    chats: bool = True

    def ask(self, text: str, **fields: object) -> Json:
        request = self.request(text) | fields
        return openai_api.generate(self.client, request, SECONDS)

    def request(self, text: str) -> Json:
        tokens = ANSWER_TOKENS if self.chats else 32  # a base model never ends its text
        request = {"model": self.name, "max_tokens": tokens, "temperature": 0}
        return request | openai_api.asking(text, as_chat=self.chats)


def run(client: httpx.Client, name: str, features: Features) -> Iterator[tuple[str, Outcome]]:
    """Yields each check's name and outcome. If the model does not answer, there is only one."""
    model = _Model(client, name, features)
    patience = WAKE_SECONDS if features.on_demand else FIRST_SECONDS
    if features.embeds:
        yield "embeddings", _embeddings(client, name, patience)
        return
    try:
        model.chats = openai_api.can_chat(client, name, patience)
    except Failure as error:
        yield "chat", failed(error, openai_api.ASK_STATUS)
        return
    for check, function in _CHECKS.items():
        if not model.chats and check in _NEED_CHAT:
            yield check, Outcome("skip", "A base model cannot chat.")
            continue
        try:
            yield check, function(model)
        except Failure as error:
            yield check, failed(error, _ON_ERROR.get(check, READ_LOG))


def failed(error: Failure, remedy: str) -> Outcome:
    """An error's own remedy, on its second line, is used in place of the given one."""
    cause, _, own = str(error).removesuffix(openai_api.ASK_STATUS).partition("\n")
    return Outcome("fail", cause.strip(), own or remedy)


def _chat(model: _Model) -> Outcome:
    reply = openai_api.parse(model.ask(_QUESTION if model.chats else _TO_CONTINUE))
    if "paris" in (reply.content + reply.reasoning).lower():
        base = "" if model.chats else " It is a base model, so /v1/completions was used."
        return Outcome("pass", f"It names the capital of France.{base}")
    return Outcome(
        "fail",
        f"Asked for the capital of France, it said {_quote(reply.content or reply.reasoning)}.",
        "Nonsense points to a checkpoint that the image runs wrongly on this GPU. Try without "
        "`speculative`, then a newer `image`, then a BF16 checkpoint.",
    )


def _streaming(model: _Model) -> Outcome:
    request = model.request("Count from 1 to 20: 1, 2,") | {"max_tokens": 64}
    pieces = [
        each for each in openai_api.stream(model.client, request) if each.content or each.reasoning
    ]
    if len(pieces) > 1:
        return Outcome("pass", f"The reply came in {len(pieces)} pieces.")
    remedy = "Remove `options.stream_interval`, or lower it."
    return Outcome("fail", "The reply did not come piece by piece.", remedy)


def _long_prompt(model: _Model) -> Outcome:
    """Sends a prompt close to the model's limit. If that is not known, a refusal gives it."""
    most = model.features.prompt_length
    while True:
        if 0 < most < SHORTEST_LIMIT:
            return Outcome("fail", f"It refuses any prompt over {most} tokens.", _RAISE_LIMIT)
        words = min(most * 3 // 4 or LONG_PROMPT, LONG_PROMPT)
        # The random start keeps the prompt out of the prefix cache. Each word is one token.
        text = f"{secrets.token_hex(4)}{' one two three four' * (words // 4)}"
        try:
            read = model.ask(text, max_tokens=8).get("usage", {}).get("prompt_tokens", words)
        except Failure as error:
            found = None if model.features.prompt_length else _LIMIT.search(str(error))
            if not found or not 0 < (most := int(found[1])) * 3 // 4 < words:
                raise
        else:
            limit = f" Its limit is {most}." if most else ""
            remedy = _RAISE_LIMIT if words < LONG_PROMPT else ""
            return Outcome("pass", f"It read {read} tokens.{limit}", remedy)


def _tool_calls(model: _Model) -> Outcome:
    tools = [{"type": "function", "function": _WEATHER}]
    body = model.ask("What is the weather in Paris now? Use the tool.", tools=tools)
    match body["choices"]:
        case [{"message": {"tool_calls": [{"function": {"name": "get_weather"} as call}, *_]}}]:
            if "city" in (_json_object(call.get("arguments")) or {}):
                return Outcome("pass", f"It called get_weather with {_quote(call['arguments'])}.")
    content = openai_api.parse(body).content
    if not (model.features.tool_parser or _CALL_MARKS.search(content)):
        remedy = "For tool calls, set `serve.toolParser`, such as qwen3."
        return Outcome("skip", "No tool parser is set.", remedy)
    return Outcome(
        "fail",
        f"It made no valid call, and said {_quote(content)}.",
        "Set the `serve.toolParser` of this model's family. gpt-oss needs none, but can lose its "
        "calls with `speculative`.",
    )


def _json_output(model: _Model) -> Outcome:
    """The prompt does not mention JSON, so only `response_format` can bring it about."""
    question = "Give the name and the population of a large city."
    content = openai_api.parse(model.ask(question, response_format={"type": "json_object"})).content
    if _json_object(content) is not None:
        return Outcome("pass", "`response_format` gave a JSON object.")
    remedy = (
        "Guided decoding is off. If you set `options.guided_decoding_backend`, remove it. "
        "Otherwise this image cannot guide this model: try a newer `image`."
    )
    if model.features.guided_decoding:
        remedy = (
            "Check that `serve.reasoningParser` fits the model. Then try without `speculative`, "
            "or with the other `options.guided_decoding_backend`: xgrammar or llguidance."
        )
    return Outcome("fail", f"Despite `response_format`, it said {_quote(content)}.", remedy)


def _reasoning(model: _Model) -> Outcome:
    body = model.ask("Which is larger, 17 or 71?")
    reply, parsed = openai_api.parse(body), model.features.reasoning_parser
    remedy = "Set the `serve.reasoningParser` of this model's family, such as qwen3."
    if marker := _REASONING_MARKS.search(reply.content):
        found = f"The answer holds the model's reasoning, marked with {marker[0]}."
        return Outcome("fail", found, remedy)
    if reply.reasoning and (reply.content or body["choices"][0].get("finish_reason") == "length"):
        return Outcome("pass", "The reasoning came apart from the answer.")
    if not (parsed or reply.reasoning):
        return Outcome("skip", "The model shows no reasoning.")
    found = "took the whole answer for reasoning" if reply.reasoning else "found no reasoning"
    return Outcome("fail", f"The parser {found}.", f"{remedy} Remove it if it does not reason.")


def _drafts(model: _Model) -> Outcome:
    """Uses /v1/completions, the only route on which gpt-oss reports tokens per step."""
    prompt = "The quick brown fox jumps over the lazy dog. " * 8 + "The"
    request = {"model": model.name, "prompt": prompt, "max_tokens": 64, "temperature": 0}
    steps = openai_api.parse(openai_api.generate(model.client, request, SECONDS)).tokens_per_step
    if steps and steps >= USEFUL_DRAFTS:
        return Outcome("pass", f"{steps:.2f} tokens per step on easy text.")
    if not model.features.speculation:
        return Outcome("skip", "Speculative decoding is off.")
    return Outcome(
        "fail",
        f"Hardly any draft is accepted: {steps or 1:.2f} tokens per step on easy text.",
        "Set `speculative.model` to a draft that was trained for this very model, or remove "
        "`speculative`, which now only costs time.",
    )


def _embeddings(client: httpx.Client, name: str, seconds: float) -> Outcome:
    texts = ["The cat sat on the mat.", "A cat sat on a mat.", "Interest rates rose in March."]
    try:
        first, alike, unlike = openai_api.embed(client, name, texts, seconds)
    except Failure as error:
        return failed(error, openai_api.ASK_STATUS)
    if _similarity(first, alike) > _similarity(first, unlike):
        return Outcome("pass", f"Like texts are closer than unlike, in {len(first)} dimensions.")
    remedy = "Check that `model` is an embedding model. Then try a newer `image`."
    return Outcome("fail", "Like texts are no closer than unlike ones.", remedy)


def _similarity(one: list[float], other: list[float]) -> float:
    """The cosine of their angle."""
    lengths = math.hypot(*one) * math.hypot(*other)
    return sum(map(operator.mul, one, other)) / lengths if lengths else 0


def _json_object(text: object) -> Json | None:
    try:
        value = json.loads(str(text))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _quote(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= 80 else f"{text[:77]}...") if text else "nothing"


_CHECKS: dict[str, Callable[[_Model], Outcome]] = {
    "chat": _chat,
    "streaming": _streaming,
    "long-prompt": _long_prompt,
    "tool-calls": _tool_calls,
    "json-output": _json_output,
    "reasoning": _reasoning,
    "drafts": _drafts,
}
_NEED_CHAT = ("tool-calls", "json-output", "reasoning")
_ON_ERROR = {
    "long-prompt": "If memory ran out, lower `serve.kvCacheFraction` or `serve.maxNumTokens`. "
    + READ_LOG,
    "streaming": f"{READ_LOG} If it has none, look at any proxy between you and the endpoint.",
}
