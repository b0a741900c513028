"""The team example on two Sparks, and the traffic of its users."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx
import openai

from .host import Host
from .stack import Stack

KEY = "key-of-the-team-0123456789"
PORT = 8000
HELLO = [{"role": "user", "content": "Paris is great because"}]
GOOD_CHANGE = {"maxBatchSize": 1024}
BAD_CHANGE = {"flags": {"no_such_flag": 1}}  # a preview only warns of it, and the engine exits


def client(url: str, key: str = KEY) -> openai.OpenAI:
    """The official client, with its retries off so that every failure shows."""
    http = httpx.Client(trust_env=False, timeout=180)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http)


def ports(stack: Stack) -> dict[str, int]:
    """The port of each model's engines."""
    return {name: each["replicas"][0]["port"] for name, each in stack.outputs()["models"].items()}


def change_chat(stack: Stack, serve: dict[str, Any]) -> None:
    chat, *others = stack.settings()["models"]
    stack.configure(models=[chat | {"serve": serve}, *others])


def foretold(stack: Stack) -> list[str]:
    """The sentences in which a preview says what `up` will do to the models and the keys."""
    said = (event.get("diagnosticEvent", {}) for event in stack.preview().events)
    return [each["message"].strip() for each in said if each.get("severity") == "info"]


def open_stream(api: openai.OpenAI, model: str) -> openai.Stream[Any]:
    """A long answer that has begun. It lasts for as long as its engine has `slow-stream`."""
    stream = api.chat.completions.create(
        model=model, messages=HELLO, max_tokens=400, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def served(host: Host, name: str) -> int:
    """How many requests for this name the host's engines have finished."""
    return sum(r["as"] == name and r["outcome"] == "finished" for r in host.requests())


@dataclass
class Tally:
    answered: int = 0
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.answered} answered, and failed: {dict(collections.Counter(self.failures))}"


@contextlib.contextmanager
def steady_load(url: str, *models: str, key: str = KEY) -> Iterator[Tally]:
    """One user for each of `models` streams answer after answer, in the caller's network."""
    tally, done, lock = Tally(), threading.Event(), threading.Lock()

    def user(model: str) -> None:
        with client(url, key) as api:
            while not done.wait(0.15):
                try:
                    *_, last = api.chat.completions.create(
                        model=model, messages=HELLO, max_tokens=8, stream=True
                    )
                    if not last.choices[0].finish_reason:
                        raise ValueError("the stream ended early")
                    with lock:
                        tally.answered += 1
                except Exception as error:
                    tally.failures.append(f"{model}: {error!r}")

    users = [threading.Thread(target=user, args=[model]) for model in models]
    for each in users:
        each.start()
    try:
        yield tally
    finally:
        done.set()
        for each in users:
            each.join()
