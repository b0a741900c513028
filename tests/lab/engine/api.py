"""The table of routes, and the shapes of their errors."""

import inspect
import json
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from . import chat, completions, embeddings, host, messages
from .executor import Executor
from .host import Json, log
from .responses import Responses
from .server import Application, Invalid, Refusal, Request

Route = Callable[[Any], object]  # takes the JSON body, or the id in the path
CONTROL = ("update_weights", "release_memory", "resume_memory", "steady_clock_offset")


def _table(executor: Executor) -> dict[str, Route]:
    arguments, responses = executor.arguments, Responses(executor)
    card = {"id": arguments.name, "object": "model", "owned_by": "tensorrt_llm"}

    async def health_generate(_: object) -> str:
        request = {"model": arguments.name, "messages": [{"role": "user", "content": "hi"}]}
        try:
            reply = await chat.prepare(executor, request | {"max_tokens": 1}, harmony=False)
        except Refusal:
            raise Refusal("Generation health check failed", 500) from None
        await reply.whole()
        return "Generation health check OK"

    def control(_: object) -> Json:
        log("A control route was called", "W")
        return {"status": "success"}

    table: dict[str, Route] = {
        "GET /health": lambda _: "",
        "GET /version": lambda _: {"version": arguments.version},
        "GET /v1/models": lambda _: {
            "object": "list",
            "data": [card | {"created": int(time.time())}],
        },
    }
    if arguments.command == "embeddings":
        return table | {"POST /v1/embeddings": lambda body: embeddings.create(executor, body)}
    table |= {
        "GET /health_generate": health_generate,
        "GET /metrics": lambda _: executor.read_iterations(),
        "GET /perf_metrics": lambda _: [],
        "GET /server_info": lambda _: {"disaggregated_params": {}},
        "GET /steady_clock_offset": lambda _: {"receive_ts": time.monotonic()},
        "GET /openapi.json": lambda _: {"openapi": "3.1.0", "info": {"title": "FastAPI"}},
        "GET /docs": lambda _: "FastAPI - Swagger UI",
        "GET /redoc": lambda _: "FastAPI - ReDoc",
        "POST /kv_cache_events": lambda _: [],
        "POST /v1/chat/completions": lambda body: chat.complete(executor, body),
        "POST /v1/completions": lambda body: completions.complete(executor, body),
        "POST /v1/responses": responses.create,
        "GET /v1/responses/{id}": responses.get,
        "DELETE /v1/responses/{id}": responses.delete,
        **{f"POST /{name}": control for name in CONTROL},
    }
    if arguments.has("messages"):
        table["POST /v1/messages"] = lambda body: messages.create(executor, body)
        table["POST /v1/messages/count_tokens"] = lambda body: messages.count_tokens(executor, body)
    if arguments.values.get("return_perf_metrics"):
        table["GET /prometheus/metrics"] = lambda _: executor.metrics.text()
    return table


def routes(executor: Executor) -> Application:
    table = _table(executor)

    async def application(request: Request) -> tuple[int, object]:
        stored = re.fullmatch("/v1/responses/([^/]+)", request.path)
        path = "/v1/responses/{id}" if stored else request.path
        route = table.get(f"{request.method} {path}")
        if not route:
            status = 405 if any(key.split()[1] == path for key in table) else 404
            return status, {"detail": HTTPStatus(status).phrase}
        try:
            body = _parse(request)
            if host.fault("record") is not None and body:
                host.record("bodies.jsonl", {"port": host.port, "path": path, "body": body})
            reply = route(stored[1] if stored else body)
            return 200, await reply if inspect.isawaitable(reply) else reply
        except Exception as error:  # the real server also answers most of its own with 400
            refusal = error if isinstance(error, Refusal) else Refusal(repr(error))
        if path.startswith("/v1/messages"):
            return refusal.status, messages.error(refusal)
        if isinstance(refusal, Invalid) and executor.arguments.has("short validation errors"):
            return 400, {"error": refusal.message}
        fields = {"object": "error", "message": refusal.message, "type": refusal.kind}
        return refusal.status, fields | {"param": None, "code": refusal.status}

    return application


def _parse(request: Request) -> object:
    if not request.body or "json" not in request.headers.get("content-type", "json"):
        return None
    try:
        return json.loads(request.body)
    except ValueError:
        raise Invalid("json_invalid", "JSON decode error") from None
