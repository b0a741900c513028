"""The gateway's own answers. An error has the shape of the API that was called."""

import json
import shlex
import time
from collections.abc import Iterator, Sequence

from ....protocol.gateway_api import MAX_BODY_MIB, error_type

CHOOSE_SHAPE = (
    "acl anthropic path -m beg /v1/messages",
    "acl anthropic req.hdr(anthropic-version) -m found",
    "http-request set-var(txn.anthropic) bool(true) if anthropic",
    """http-request set-var-fmt(txn.envelope) '"type": "error", ' if anthropic""",
)


def literal(value: object) -> str:
    """As JSON, for a place where HAProxy expands `%[...]`."""
    return json.dumps(value).replace("%", "%%")


def answer(template: str, status: int = 200, *headers: str) -> str:
    reply = ["status", str(status), *headers, "content-type application/json lf-string"]
    return f"http-request return {' '.join(reply)} {shlex.quote(template)}"


def _error(status: int, code: str, message: str, *headers: str) -> str:
    """`code` and `message` are templates of JSON."""
    types = f"{error_type(status, anthropic=True)},{error_type(status, anthropic=False)}"
    kind = f'"%[var(txn.anthropic,0),bool,iif({types})]"'
    error = f'{{"message": {message}, "type": {kind}, "param": null, "code": {code}}}'
    return answer(f'{{%[var(txn.envelope)]"error": {error}}}', status, *headers)


def _refuse(status: int, code: str, message: str, *headers: str) -> str:
    return _error(status, literal(code), literal(message), *headers)


BAD_KEY = _refuse(
    401, "invalid_api_key", "Send a valid API key, as a bearer token or in x-api-key."
)
NO_MODEL = _refuse(400, "model_required", "Send a JSON object with a `model`, in UTF-8.")
NO_RESPONSE = _refuse(404, "response_not_found", "No response with this id is stored.")
TOO_LARGE = _refuse(
    413, "request_too_large", f"The request is over {MAX_BODY_MIB} MiB. Send a smaller one."
)
NO_BASE = _refuse(404, "unknown_url", "No such route. The base URL ends in /v1.")
BASE_TWICE = _refuse(
    404, "unknown_url", "The path has /v1 twice. Give this client the base URL without /v1."
)
ONLY_POST = _refuse(405, "method_not_allowed", "This route takes POST.", "hdr allow POST")
ONLY_GET = _refuse(405, "method_not_allowed", "This route takes GET.", "hdr allow GET")
WEBSOCKET = _refuse(  # Codex goes on over HTTP after this status
    426, "websocket_not_supported", "The gateway has no websockets. Use POST with `stream: true`."
)
COMPRESSED = _refuse(
    415,
    "unsupported_encoding",
    "The gateway reads no compressed body. Turn off the client's request compression.",
    "hdr accept-encoding identity",
)
NEEDS_AGENTS = _refuse(
    404,
    "agents_not_enabled",
    "This route is turned off. Set `agents: true` under `trtllm:gateway`, and run `pulumi up`.",
)
PAUSED = _refuse(
    503,
    "model_paused",
    "The model is paused. To resume it, remove its `running: false` and run `pulumi up`.",
    "hdr x-should-retry false",  # which OpenAI's and Anthropic's clients obey
)
ONLY_EMBEDS = _refuse(400, "wrong_task", "This model makes embeddings. Use /v1/embeddings.")
CANNOT_EMBED = _refuse(
    400, "wrong_task", "This model generates text. /v1/embeddings needs one with `task: embed`."
)


def unknown_route(served: Sequence[str]) -> str:
    return _refuse(404, "unknown_url", f"No such route. The routes are: {', '.join(served)}.")


def unknown_model(names: Sequence[str]) -> str:
    there_are = f"The models are: {', '.join(names)}." if names else "None is served yet."
    return _refuse(404, "model_not_found", f"No such model. {there_are}")


def forbidden_model(names: Sequence[str]) -> str:
    return _refuse(403, "model_not_allowed", f"This key may only use: {', '.join(names)}.")


def expired(at: int) -> str:
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(at))
    return _refuse(401, "expired_api_key", f"This API key expired at {when}. Ask for a new one.")


def over_limit(per_minute: int) -> str:
    message = f"This key is limited to {per_minute} requests a minute. Try again later."
    return _refuse(429, "rate_limit_exceeded", message, "hdr retry-after 60")


def not_loaded() -> Iterator[str]:
    """Passes on why the health unit will not load a model for this request."""
    code, message, retry = (f"var(txn.unit_{x})" for x in ("code", "message", "retry_after"))
    for header, given in ((f"retry-after %[{retry}]", retry), ("x-should-retry false", message)):
        refusal = _error(503, f"%[{code}]", f"%[{message}]", f"hdr {header}")
        yield f"{refusal} if {{ {given} -m found }}"


def _in_place_of_html(status: int, code: str, message: str) -> str:
    """For an error that HAProxy finds by itself, perhaps before it knows which API is called."""
    kind = error_type(status, anthropic=False)
    body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})
    retry = " hdr retry-after 5" if status == 503 else ""
    reply = f"status {status}{retry} content-type application/json"
    return f"http-error {reply} string {shlex.quote(body)}"


OF_HAPROXY = (
    _in_place_of_html(400, "bad_request", "The request is not valid HTTP."),
    _in_place_of_html(408, "request_timeout", "The request took too long to arrive."),
    _in_place_of_html(500, "gateway_error", "The gateway failed. Try again."),
    _in_place_of_html(502, "model_failed", "The model's server ended before it answered."),
    _in_place_of_html(
        503, "model_not_ready", "The model is loading, restarting or stopped. Try again later."
    ),
    _in_place_of_html(504, "model_timeout", "The model's server did not answer within an hour."),
)
NO_ADAPTER = _in_place_of_html(
    503, "gateway_error", "The adapter is not running. See `trtllm-deploy logs --gateway`."
)
