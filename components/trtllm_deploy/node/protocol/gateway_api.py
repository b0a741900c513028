"""What HAProxy's configuration and the adapter have to agree on."""

from dataclasses import dataclass, field

MAX_BODY_MIB = 16
MAX_BODY = MAX_BODY_MIB << 20

# In the gateway's folder.
READER_SOCKET, ADAPTER_SOCKET = "reader.sock", "adapter.sock"
ADAPTER_PID = "adapter.pid"  # of the process that last took the socket

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large"}


@dataclass(frozen=True)
class Adapter:
    owner: str
    version: str
    archive: str = field(repr=False)  # a zip file, in base64


def error_type(status: int, *, anthropic: bool) -> str:
    """The `type` that OpenAI's API, or Anthropic's, gives an error with this status."""
    if status >= 500:
        return "api_error" if anthropic else "server_error"
    types = _ERROR_TYPES | _ANTHROPIC_TYPES if anthropic else _ERROR_TYPES
    return types.get(status, "invalid_request_error")
