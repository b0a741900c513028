"""Calls to an OpenAI-compatible endpoint, as TensorRT-LLM serves it."""

import contextlib
import json
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import httpx

from ..node.protocol.errors import Failure
from ..node.protocol.replies import NO_CHAT_TEMPLATE

Json = dict[str, Any]

PROMPT = "Paris is great because"
PROBE_TOKENS = 32  # enough decoding steps to tell whether drafts are accepted
ASK_STATUS = "Try `trtllm-deploy status`."
_REMEDIES = {
    401: "Set TRTLLM_API_KEY to one of the stack's keys: `trtllm-deploy keys`",
    403: "Set TRTLLM_API_KEY to a key that may use this model.",
    404: "Check the URL, which ends in /v1.",
    429: "Wait a minute, or set TRTLLM_API_KEY to a key with a higher limit.",
}


@dataclass(frozen=True)
class Reply:
    """A whole answer, or one piece of a stream."""

    content: str = ""
    reasoning: str = ""
    tokens_per_step: float | None = None  # above 1 when drafts are accepted
    tokens: int | None = None  # in a stream, only the last piece has it


def connect(url: str, api_key: str | None = None, certificate: str | None = None) -> httpx.Client:
    """A client that goes straight to the server, whatever the proxy variables say.

    It uses keep-alive and closes its connections itself. If the engine closed them, they would
    stay in TIME_WAIT on its host, and a restarted engine could not bind its port for a minute.
    """
    trusted = ssl.create_default_context(cadata=certificate) if url.startswith("https") else False
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        verify=trusted,
        timeout=httpx.Timeout(900, connect=10),  # longer than the gateway waits for a load
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
    )


def cards(client: httpx.Client, seconds: float = 10) -> dict[str, Json]:
    """What /v1/models says of each model, by name."""
    with _call(client, "models", None, seconds) as response:
        return {model["id"]: model for model in json.loads(response.read())["data"]}


def models(client: httpx.Client, seconds: float = 10) -> list[str]:
    return list(cards(client, seconds))


def embed(client: httpx.Client, model: str, texts: list[str], seconds: float) -> list[list[float]]:
    with _call(client, "embeddings", {"model": model, "input": texts}, seconds) as response:
        return [list(map(float, each["embedding"])) for each in json.loads(response.read())["data"]]


def generate(client: httpx.Client, request: Json, seconds: float | None = None) -> Json:
    """The whole response to a request that has either `messages` or a `prompt`."""
    with _call(client, _route(request), request, seconds) as response:
        body = dict(json.loads(response.read()))
        parse(body)  # raises if it is not a reply
        return body


def chat(client: httpx.Client, request: Json, seconds: float | None = None) -> Reply:
    return parse(generate(client, request, seconds))


def stream(client: httpx.Client, request: Json) -> Iterator[Reply]:
    """The pieces of the reply to a request that has either `messages` or a `prompt`."""
    request = request | {"stream": True, "stream_options": {"include_usage": True}}
    with _call(client, _route(request), request) as response:
        finished = False
        for line in response.iter_lines():  # reads past [DONE], so the connection can be reused
            data = line.removeprefix("data:").strip()
            if data == "[DONE]":
                finished = True
            elif line.startswith("data:"):
                yield parse(json.loads(data))
    if not finished:
        raise Failure("The server ended the reply early.\n`trtllm-deploy logs` may say why.")


def complete(client: httpx.Client, request: Json, seconds: float | None = None) -> Json:
    """The first choice from /v1/completions, which applies no chat template."""
    with _call(client, "completions", request, seconds) as response:
        return dict(json.loads(response.read())["choices"][0])


def can_chat(client: httpx.Client, model: str, seconds: float | None = None) -> bool:
    """False for a base model, which has no chat template."""
    try:
        chat(client, {"model": model, "max_tokens": 1} | asking("Hi"), seconds)
    except NoChatTemplate:
        return False
    return True


def asking(text: str, *, as_chat: bool = True) -> Json:
    """The fields of a request that hold the text, for chat or else for /v1/completions."""
    return {"messages": [{"role": "user", "content": text}]} if as_chat else {"prompt": text}


def probe(client: httpx.Client, model: str, seconds: float) -> Reply:
    """Prove that the model generates. A reply that is all reasoning counts."""
    request = {"model": model, "max_tokens": PROBE_TOKENS, "temperature": 0}
    try:
        reply = chat(client, request | asking(PROMPT), seconds)
    except NoChatTemplate:
        reply = None
    if reply is None or reply.tokens_per_step is None:  # gpt-oss reports it only for completions
        choice = complete(client, request | {"prompt": PROMPT}, seconds)
        reply = reply or Reply(choice["text"])
        reply = replace(reply, tokens_per_step=choice.get("avg_decoded_tokens_per_iter"))
    if not (reply.content or reply.reasoning):
        raise Failure(f"{model} answered with no text. `trtllm-deploy logs` may say why.")
    return reply


class NoChatTemplate(Failure):
    """The model is a base model, which continues text but cannot chat."""


def _route(request: Json) -> str:
    return "completions" if "prompt" in request else "chat/completions"


@contextlib.contextmanager
def _call(
    client: httpx.Client, route: str, body: Json | None, seconds: float | None = None
) -> Iterator[httpx.Response]:
    """Yields a successful response. Any error, even while the body is read, becomes a Failure."""
    url = f"{str(client.base_url).rstrip('/').removesuffix('/v1')}/v1/{route}"
    method, timeout = "GET" if body is None else "POST", seconds or client.timeout
    try:
        with client.stream(method, url, json=body, timeout=timeout) as response:
            if not response.is_success:
                raise _refusal(response)
            yield response
    except httpx.HTTPError as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise Failure(f"No answer from {url}: {reason}. {ASK_STATUS}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Failure(f"{url} did not answer as an OpenAI-compatible server does.") from None


def _refusal(response: httpx.Response) -> Failure:
    detail = response.read().decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        body = json.loads(detail)
        error = body.get("error", body)  # OpenAI nests an object here, 1.3 sometimes a string
        detail = error if isinstance(error, str) else str(error["message"])
    if NO_CHAT_TEMPLATE.search(detail):
        return NoChatTemplate(
            "The model has no chat template, as is usual for a base model, so it cannot chat.\n"
            "Send it a `prompt` at /v1/completions, set `model` to its instruct version, or mount "
            "a template and name it in `serve.flags.chat_template`."
        )
    status = response.status_code
    message = f"{response.url} answered {status}: {detail.strip()[:500] or response.reason_phrase}"
    return Failure(f"{message}\n{_REMEDIES.get(status, '')}".rstrip())


def parse(body: Json) -> Reply:
    """Reads a whole response or one event of a stream, from either route."""
    if "choices" not in body:
        raise Failure(f"The server reported an error: {body.get('error') or body}")
    choice = body["choices"][0] if body["choices"] else {}
    message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
    return Reply(
        content=message.get("content") or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
        tokens_per_step=choice.get("avg_decoded_tokens_per_iter"),
        tokens=(body.get("usage") or {}).get("completion_tokens"),
    )
