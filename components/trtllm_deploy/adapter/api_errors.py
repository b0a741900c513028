"""Errors, in the shape and the words that each API's clients act on."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from ..node.protocol.gateway_api import error_type

Json = dict[str, Any]

# The engine's ways of saying that a prompt is too long.
_OVERLONG = (
    r"prompt length \((?P<prompt>\d+)[.0]*\).* should not exceed max_num_tokens \((?P<limit>\d+)",
    r"than 0.* max_seq_len \((?P<limit>\d+)\) - `splited_prompt_len` \((?P<prompt>\d+)",
)


class Refusal(Exception):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.param = message, status, code, param
        self.headers = dict(headers or {})

    def for_openai(self) -> Json:
        kind = error_type(self.status, anthropic=False)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> Json:
        kind = error_type(self.status, anthropic=True)
        error = {"type": kind, "message": self.message, "code": self.code}
        return {"type": "error", "error": error}


class Overlong(Refusal):
    """Clients compact their conversation when they see these words. A figure is 0 if unknown."""

    def __init__(self, prompt: int, limit: int) -> None:
        message = "Your input exceeds the context window of this model."
        if limit:
            message += f" This model's maximum context length is {limit} tokens."
        if prompt:
            message += f" However, your messages resulted in {prompt} tokens."
        super().__init__(message, code="context_length_exceeded", param="messages")
        self.prompt, self.limit = prompt, limit

    def for_anthropic(self) -> Json:
        figures = f": {self.prompt} tokens > {self.limit} maximum" if self.prompt else ""
        return Refusal(f"prompt is too long{figures}", code=self.code).for_anthropic()


def unsupported(name: str, remedy: str = "Leave it out.") -> Refusal:
    message = f"`{name}` is not supported by this server. {remedy}"
    return Refusal(message, code="unsupported_parameter", param=name)


def only(request: Json, known: Collection[str], prefix: str = "") -> None:
    """Refuses any other field, unless it asks for nothing."""
    for name, value in request.items():
        if name not in known and value:
            raise unsupported(f"{prefix}{name}")


def of_upstream(status: int, body: bytes, headers: Mapping[str, str]) -> Refusal:
    """From the gateway's shape, or from any of the engine's."""
    try:
        said = json.loads(body)
        error = said.get("error") or said
        error = {"message": error} if isinstance(error, str) else error
        message, code = str(error.get("message") or error.get("detail")), error.get("code")
    except (ValueError, AttributeError):
        message, code = f"The model's server answered with status {status}.", None
    for pattern in _OVERLONG:
        if found := re.search(pattern, message[:1000]):
            return Overlong(int(found["prompt"]), int(found["limit"]))
    kept = {name: headers[name] for name in ("retry-after", "x-should-retry") if name in headers}
    return Refusal(
        message, status=status, code=code if isinstance(code, str) else None, headers=kept
    )
