"""What is measured on the team example: its gateway, beside direct calls to its engines."""

import asyncio
import contextlib
import functools
import http.client
import json
import resource
import statistics
import time
from collections.abc import Callable, Iterator

from trtllm_deploy.node.protocol import Slot

from .. import team
from ..core import Lab
from ..host import Host
from ..system import LabError, say, write
from . import measure
from .measure import Reading

CHAT = "/v1/chat/completions"
STREAMS = 1000
REQUESTS = 200  # in each run, for each median
HEADERS = {"Authorization": f"Bearer {team.KEY}", "Content-Type": "application/json"}
RESIDENT = """
units=$(systemctl show --value --property MainPID 'trtllm-gateway-*' trtllm-link | grep '^[1-9]')
ps -o rss= -C haproxy --pid "$(echo $units)" --ppid "$(echo $units)"
"""


class Team:
    def __init__(self, lab: Lab, runs: int) -> None:
        say("deploying the team example")
        self.lab, self.runs, self.stack = lab, runs, lab.up("team")
        self.head, self.other = lab["spark-a"], lab["spark-b"]
        self.stack.secret("apiKey", team.KEY)
        self.stack.secret("apiKey-ci", "a-key-to-be-replaced")
        measure.up(self.stack)
        self.ports = team.ports(self.stack)

    def latency(self) -> Reading:
        """The worse of a replica on the gateway's host and one that it reaches by its tunnel."""
        added = functools.partial(self._added, REQUESTS * self.runs)
        with self.chat_on_the_head_only():
            (local, direct), (remote, _) = added(self.head, "chat"), added(self.other, "small")
        raw = {"same_host_ms": local, "other_host_ms": remote, "direct_ms": direct}
        return Reading(max(local, remote), raw)

    @contextlib.contextmanager
    def chat_on_the_head_only(self) -> Iterator[None]:
        draining = self.other.path(str(Slot("chat").draining))
        write(draining, str(time.time() + 3600))  # when the mark expires
        try:
            time.sleep(2)
            yield
        finally:
            draining.unlink()
            time.sleep(2)

    def _added(self, count: int, host: Host, model: str) -> tuple[float, float]:
        """What the gateway adds to the median first token, and the median of direct calls."""
        with (
            contextlib.closing(measure.connect(self.head, team.PORT)) as gateway,
            contextlib.closing(measure.connect(host, self.ports[model])) as engine,
        ):
            pairs = [
                [first_token(each, CHAT, _body(model, 1)) for each in (gateway, engine)]
                for _ in range(count)
            ]
        through, direct = map(statistics.median, zip(*pairs, strict=True))
        return through - direct, direct

    def streams(self) -> Reading:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4 * STREAMS, 4 * STREAMS))
        idle = self.resident()
        lost, busy = self.open_streams(team.PORT, _body("small", 60))  # all through one tunnel
        direct_lost, _ = self.open_streams(self.ports["chat"], _body("chat", 60))
        return Reading(busy, {"lost": lost, "direct_lost": direct_lost, "idle_mb": idle}, not lost)

    def open_streams(
        self, port: int, body: str, path: str = CHAT, count: int = STREAMS
    ) -> tuple[int, float]:
        """How many were lost, and the gateway's memory while all were open."""

        def while_open() -> float:
            megabytes = self.resident()
            for host in self.lab.hosts:
                host.clear()
            return megabytes

        for host in self.lab.hosts:
            host.fault("slow-stream", 2)
        with self.head.network():
            return asyncio.run(_streams_at_once(port, path, body, count, while_open))

    def resident(self) -> float:
        """The MB of the HAProxies, their units and the link. Shared pages count once for each."""
        return sum(map(int, self.head.ssh(RESIDENT).stdout.split())) * 1024 / 1e6

    def rolling_errors(self) -> Reading:
        url, engine = (f"http://127.0.0.1:{port}/v1" for port in (team.PORT, self.ports["chat"]))
        with (
            self.head.network(),
            team.steady_load(url, "chat", "chat", "chat", "small") as tally,
            team.steady_load(engine, "chat") as direct,
        ):
            team.change_chat(self.stack, team.GOOD_CHANGE)
            self.stack.up()
            team.change_chat(self.stack, team.BAD_CHANGE)
            if "previous release was restored" not in self.stack.failed_up():
                raise LabError("The bad change was not rolled back")
            team.change_chat(self.stack, team.GOOD_CHANGE)
            self.stack.secret("apiKey-ci", "the-key-that-replaces-it")
            self.stack.up()
        say(str(tally))
        raw = {"answered": tally.answered, "direct_failed": len(direct.failures)}
        return Reading(len(tally.failures), raw)


def _body(model: str, tokens: int) -> str:
    limits = {"max_tokens": tokens, "ignore_eos": True}
    return json.dumps({"model": model, "messages": team.HELLO, "stream": True} | limits)


def first_token(connection: http.client.HTTPConnection, path: str, body: str) -> float:
    """In milliseconds. The engine sends its first event along with its first token."""
    data, started = body.encode(), time.perf_counter()
    connection.request("POST", path, data, HEADERS)
    reply = connection.getresponse()
    first, seconds = reply.readline(), time.perf_counter() - started
    if not first.startswith((b"data:", b"event:")) or _ending(path) not in reply.read():
        raise LabError(f"Expected a stream, and got {reply.status}: {first!r}")
    return 1000 * seconds


def _ending(path: str) -> bytes:
    return b"message_stop" if path == "/v1/messages" else b"data: [DONE]"


async def _streams_at_once(
    port: int, path: str, body: str, count: int, while_open: Callable[[], float]
) -> tuple[int, float]:
    """Calls `while_open` once every stream has a token. One that has ended by then is lost."""
    fields = HEADERS | {"Host": "gateway", "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())

    async def begin() -> tuple["asyncio.Task[bytes]", asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n{body}".encode())
        await reader.readuntil(b"data:")
        return asyncio.create_task(reader.readuntil(_ending(path))), writer

    attempts = (asyncio.wait_for(begin(), 60) for _ in range(count))
    begun = await asyncio.gather(*attempts, return_exceptions=True)
    opened = [each for each in begun if isinstance(each, tuple) and not each[0].done()]
    figure = await asyncio.to_thread(while_open)
    endings = (asyncio.wait_for(rest, 120) for rest, _ in opened)
    ended = await asyncio.gather(*endings, return_exceptions=True)
    for _, writer in opened:
        writer.close()
    return count - sum(isinstance(each, bytes) for each in ended), figure
