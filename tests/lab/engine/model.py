"""What the model writes, markup and all: fixed words, a test's script, or the demo's small model.

Its habits come from its chat template, as a real model's come from being trained on it.

The fault `script` holds a JSON list with one step for each turn of a task: {"say": TEXT, "calls":
[{"name": ..., "arguments": {...}}]}. The step is chosen by the number of tool results in the
conversation, and is passed over if the request does not offer the tools that it calls.
"""

import functools
import http.client
import importlib
import itertools
import json
import os
import random
import re
import socket
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from . import host
from .host import Json
from .server import Refusal

THOUGHT = (
    "The user has sent a short message. I should read it, think about what it asks, "
    "check that the plan makes sense, and then give a short and clear answer."
)
ANSWER = (
    "This reply comes from a stand-in for TensorRT-LLM. No model wrote it, but every rank "
    "had its weights and took part in making it."
)
KNOWN = {"single word pong": "pong", "capital of France": "The capital of France is Paris."}
BACKEND_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {"string": "Paris", "integer": 2, "number": 2.5, "boolean": True, "null": None}


@dataclass(frozen=True)
class Token:
    """`call` is set within a tool call. It is what the right parser streams for this token."""

    text: str
    call: Json | None = None


def split(text: str) -> list[str]:
    """A token is a special marker, or a word with the space before it."""
    return re.findall(r"<\|\w+\|>|\s*(?:(?!<\|\w+\|>)\S)+|\s+", text)


def words(text: str) -> list[Token]:
    return [Token(each) for each in split(text)]


def answer(request: Json, prompt: str, tool_result: str | None, *, greedy: bool) -> list[str]:
    text = next((said for asked, said in KNOWN.items() if asked in prompt), ANSWER)
    if host.fault("garbage") is not None:
        text = "! " * 30
    if tool_result is not None:
        text = f"The tool said: {tool_result}"
    elif text == ANSWER and not greedy and request.get("temperature") != 0:
        text += f" Sample {random.Random(request.get('seed')).randrange(10**9)}."
    length = limit(request) if request.get("ignore_eos") else request.get("min_tokens") or 0
    filler = itertools.cycle(split(f" {ANSWER}"))
    tokens = split(text)
    return tokens + list(itertools.islice(filler, max(length - len(tokens), 0)))


def turn(
    request: Json, messages: list[Json], prompt: str, *, greedy: bool
) -> tuple[str, list[Json]]:
    """The assistant's words and calls. Unscripted, it calls the first tool that it is offered."""
    tools = {each["function"]["name"]: each["function"] for each in request.get("tools") or ()}
    results = [each["content"] for each in messages if each["role"] == "tool"]
    for step in json.loads(host.fault("script") or "[]")[len(results) :][:1]:
        if all(call["name"] in tools for call in step.get("calls", ())):
            return step.get("say", ""), step.get("calls", [])
    if backend := host.read("backend"):
        return ask_backend(backend, request), []
    result = results[-1] if messages and messages[-1]["role"] == "tool" else None
    if tools and result is None:
        name, tool = next(iter(tools.items()))
        return "", [{"name": name, "arguments": example(tool.get("parameters") or {})}]
    return "".join(answer(request, prompt, result, greedy=greedy)), []


def example(schema: Json, root: Json | None = None) -> Any:
    """A value that fits a JSON schema, which may be a part of `root`."""
    root = root or schema
    if "$ref" in schema:
        return example(functools.reduce(dict.get, schema["$ref"].split("/")[1:], root), root)
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return example(options[0], root)
    kind = schema.get("type", "object")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        known = schema.get("properties", {})
        names = schema.get("required") or known
        return {name: example(known.get(name) or {"type": "string"}, root) for name in names}
    return [example(schema.get("items", {}), root)] if kind == "array" else EXAMPLES[kind]


def dialect(template: str) -> str | None:
    """The tool parser that reads this model's calls."""
    if "<function=" in template:
        return "qwen3_coder"
    return "qwen3" if "<tool_call>" in template else None


def thinking(template: str, prompt: str, *, forced: bool) -> list[Token]:
    """A grammar can force the markers on a model, and a template can open or close them for it."""
    thought = [*words(THOUGHT), Token("</think>")]
    opening = prompt.rstrip()[-8:]
    if forced:
        return [Token("<think>"), *thought]
    if opening.endswith("<think>"):
        return [*thought, Token("\n\n")]
    if "<think>" in template and opening != "</think>":
        return [Token("<think>"), *thought, Token("\n\n")]
    return []


def calling(index: int, call: Json, markup: str | None) -> list[Token]:
    name, arguments = call["name"], call["arguments"]
    pieces = split(json.dumps(arguments))
    opening, texts, closing = f'{{"name": "{name}", "arguments": ', pieces, "}"
    if markup == "harmony":
        opening = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        closing = ""
    elif markup == "qwen3":
        opening, closing = f"<tool_call>\n{opening}", "}\n</tool_call>"
    elif markup == "qwen3_coder":
        inside = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        opening, closing = f"<tool_call>\n<function={name}>\n", f"{inside}</function>\n</tool_call>"
        texts = [""] * len(pieces)
    first = {"id": f"chatcmpl-tool-{os.urandom(16).hex()}"}
    first |= {"function": {"name": name, "arguments": ""}}
    deltas = [first, *({"function": {"arguments": piece}} for piece in pieces)]
    common = {"type": "function", "index": index}
    pairs = zip([opening, *texts], deltas, strict=True)
    return [*(Token(text, delta | common) for text, delta in pairs), Token(closing, {})]


def limit(request: Json) -> int:
    return int(request.get("max_completion_tokens") or request.get("max_tokens") or 2048)


def ask_backend(backend: str, request: Json) -> str:
    """`backend` is a URL or the path of a socket, and then perhaps the name of its model."""
    address, _, name = backend.partition(" ")
    url = urlsplit(address)
    connection = http.client.HTTPConnection(url.netloc or "localhost", timeout=120)
    body = {"messages": request["messages"], "max_tokens": min(limit(request), 256)}
    try:
        if not url.netloc:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(url.path)
        data = json.dumps(body | {"model": name or BACKEND_MODEL, "stream": False})
        connection.request(
            "POST", "/v1/chat/completions", data, {"Content-Type": "application/json"}
        )
        return str(json.load(connection.getresponse())["choices"][0]["message"]["content"])
    except (OSError, ValueError, KeyError) as error:
        raise Refusal(f"The model behind the stand-in did not answer: {error!r}") from None
    finally:
        connection.close()


@functools.cache
def vocabulary() -> Any:
    """The real harmony encoding. Like a server with no internet, this never downloads it."""
    cache = os.environ.get("TIKTOKEN_RS_CACHE_DIR")
    cached = cache and os.access(f"{cache}/fb374d419588a4632f3f557e76b4b70aebbca790", os.R_OK)
    if not cached and "TIKTOKEN_ENCODINGS_BASE" not in os.environ:
        raise RuntimeError("error downloading or loading vocab file: failed to download")
    return importlib.import_module("openai_harmony").load_harmony_encoding("HarmonyGptOss")
