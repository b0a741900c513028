"""Requests to a server on this host, or at the end of a link."""

import contextlib
import http.client
import socket
import struct
from pathlib import Path

from ..protocol.errors import Failure


def get(server: int | Path, path: str, seconds: float = 4) -> bytes:
    """`server` is a port on loopback, or a Unix socket."""
    return _request(server, path, None, seconds)


def post(server: int | Path, path: str, json_text: str) -> bytes:
    return _request(server, path, json_text, 4)


def _request(server: int | Path, path: str, json_text: str | None, seconds: float) -> bytes:
    is_port = isinstance(server, int)
    try:
        with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as sock:
            sock.settimeout(seconds)
            # Close with a reset. A socket in TIME_WAIT would keep an engine from restarting.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.connect(("127.0.0.1", server) if is_port else str(server))
            connection = http.client.HTTPConnection("127.0.0.1")
            connection.sock = sock
            if json_text is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json_text, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            body = reply.read()
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"No answer from {server}: {error}") from None
    if reply.status != 200:
        raise Failure(f"{path} gave HTTP {reply.status}: {body[:500].decode(errors='replace')}")
    return body


def answers(server: int | Path, path: str) -> bool:
    with contextlib.suppress(Failure):
        get(server, path)
        return True
    return False
