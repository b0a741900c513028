"""Looks at a deployment from the hosts' side, as its users would."""

import contextlib
import http.client
import json
from collections.abc import Callable
from typing import Any

from .host import Host
from .system import wait_until

QWEN, DRAFT = "nvidia/Qwen3-235B-A22B-FP4", "nvidia/Qwen3-235B-A22B-Eagle3"
TINYLLAMA = "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
CACHE = "/home/$LOGIN/.cache/huggingface"
PARTS = ("content", "reasoning", "reasoning_content")  # a short answer may end while it reasons


def ask(
    host: Host, port: int, request: object, seconds: float = 5, *, hang_up: bool = False
) -> dict[str, Any] | None:
    """A chat completion from the host's loopback, if it gives one."""
    headers = {"Content-Type": "application/json"} | ({"Connection": "close"} if hang_up else {})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)
    try:
        with host.network(), contextlib.closing(connection):
            connection.request("POST", "/v1/chat/completions", json.dumps(request), headers)
            reply = connection.getresponse()
            body = reply.read()
    except (OSError, http.client.HTTPException):
        return None
    return dict(json.loads(body)) if reply.status == 200 else None


def chat(host: Host, port: int = 8355, seconds: float = 5) -> str:
    """The guides' request. The reply is empty if there is none."""
    messages = [{"role": "user", "content": "Paris is great because"}]
    reply = ask(host, port, {"model": "any", "messages": messages, "max_tokens": 16}, seconds)
    message = reply["choices"][0]["message"] if reply and reply["choices"] else {}
    return str(next(filter(None, map(message.get, PARTS)), ""))


def models(host: Host, port: int = 8355) -> list[str]:
    listing = host.ssh(f"curl -sf http://127.0.0.1:{port}/v1/models").stdout
    return [each["id"] for each in json.loads(listing)["data"]]


def supervisor(host: Host) -> dict[str, Any]:
    return dict(json.loads(host.path("/var/lib/trtllm-deploy/status.json").read_text()))


def containers(host: Host) -> list[str]:
    return sorted(host.ssh("docker ps --all --format '{{.Names}}'").stdout.split())


def inspect(host: Host, name: str) -> dict[str, Any]:
    return dict(json.loads(host.ssh('docker inspect "$1"', name).stdout)[0])


def ranks(host: Host) -> list[str]:
    return host.ssh("pgrep -f '^python3 -m engine[.]'", check=False).stdout.split()


def job(host: Host, name: str) -> str:
    """The id of the job's current run, or nothing."""
    return host.ssh(f"systemctl show -P InvocationID trtllm-deploy-{name}").stdout.strip()


def recovers(head: Host, fault: Callable[[], object], port: int = 8355, within: float = 60) -> None:
    """Breaks something, and waits for a new start of the engine to answer."""
    before = len(head.starts())
    fault()
    wait_until(lambda: len(head.starts()) > before and chat(head, port, 2), "an answer", within)
    wait_until(lambda: supervisor(head)["phase"] == "serving", "the supervisor to agree", 10)
