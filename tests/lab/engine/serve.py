"""trtllm-serve: check the arguments, bind the port, load on every rank, and only then listen."""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict

from . import api, channel, host, server, tokenizer
from .arguments import Arguments, UsageError, parse
from .executor import Executor
from .host import Fatal, Json, log, say


def serve(argv: list[str]) -> None:
    host.gpus()
    version = importlib.import_module("tensorrt_llm").__version__
    say(f"[TensorRT-LLM] TensorRT LLM version: {version}")
    arguments = parse(argv, version)
    host.port = arguments.values["port"]
    for name in ("zombie", f"zombie@{host.port}"):
        (host.LAB / "faults" / name).unlink(missing_ok=True)
    start = {"time": time.time(), "argv": argv, "options": arguments.options, "version": version}
    start |= {"ranks": arguments.ranks, "model": arguments.name, "port": host.port}
    start["gpus"] = [gpu["index"] for gpu in host.gpus()]
    offset = host.record("starts.jsonl", start, room=100)
    named = tokenizer.named(arguments)
    with _bind(arguments) as listener, _ranks(arguments.ranks) as ranks:
        loaded = _load(ranks, arguments)
        found = named or tokenizer.of_model(arguments)
        with (host.LAB / "starts.jsonl").open("r+b") as starts:  # fills the record's padding
            os.pwrite(starts.fileno(), json.dumps(start | loaded["kv"]).encode(), offset)
        executor = Executor(arguments, loaded["config"], loaded["kv"], ranks, found)
        asyncio.run(_listen(listener, executor))


async def _listen(listener: socket.socket, executor: Executor) -> None:
    await executor.start()
    await server.serve(listener, api.routes(executor))


def _bind(arguments: Arguments) -> socket.socket:
    """Without SO_REUSEADDR, so connections that the last server closed keep the port for 60 s."""
    address, port = arguments.values["host"], arguments.values["port"]
    listener = socket.socket()
    try:
        listener.bind((address, port))
    except OSError as error:
        raise Fatal(f"RuntimeError: Failed to bind socket to {address}:{port}: {error}") from None
    return listener


@contextlib.contextmanager
def _ranks(count: int) -> Iterator[channel.Channel]:
    log(f"start MpiSession with {count} workers")
    if channel.ADDRESS in os.environ:
        yield channel.to_parent()
        return
    if count > (gpus := len(host.gpus())):
        raise Fatal(f"RuntimeError: Only {gpus} GPUs are available, but {count} are required.")
    command = [sys.executable, "-m", f"{__package__}.worker"]
    if count > 1:
        local = ["--allow-run-as-root", "--host", f"localhost:{count}", "--bind-to", "none"]
        command = ["mpirun", *local, "--oversubscribe", "-np", str(count), *command]
    child, ranks = channel.to_child(command, os.environ)
    try:
        if not ranks:
            raise Fatal("RuntimeError: Executor worker died during initialization")
        yield ranks
    finally:
        child.terminate()


def _load(ranks: channel.Channel, arguments: Arguments) -> Json:
    def order(verb: str, given: Json) -> Json:
        try:
            ranks.send({"do": verb, "arguments": asdict(arguments)} | given)
            reply: Json = ranks.receive()
        except ConnectionError:
            raise Fatal("RuntimeError: Executor worker died during initialization") from None
        if verb == "load":
            log("get signal from executor worker")
        if "error" in reply:
            raise Fatal(f"{reply['error']}\nRuntimeError: Executor worker returned error")
        return reply

    found = order("resolve", {})
    if found["ranks"] != arguments.ranks:
        raise Fatal(
            f"AssertionError: the MPI world size ({found['ranks']}) must equal "
            f"tp_size * pp_size ({arguments.ranks})"
        )
    return order("load", found)


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        serve(sys.argv[1:])
        return 128 + signal.SIGTERM  # uvicorn raises the signal again once it has shut down
    except UsageError as error:
        say(f"Usage: trtllm-serve serve [OPTIONS] MODEL\n\n{error}")
        return 2
    except Fatal as error:
        say(f"Traceback (most recent call last):\n{error}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
