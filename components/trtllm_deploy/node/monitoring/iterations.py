"""Reads an engine's load from its record of each decoding step, without delaying its users.

The engine's JSON /metrics gives each record to one reader. If no record is waiting, the read stops
the whole server for 2 s. So we read only while a client's request is in flight. That makes these
figures samples, which is why no tokens are counted here.
"""

import contextlib
import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..host import local_http, system
from ..protocol.errors import Failure
from ..serving import probe

WINDOW_MS = 200  # a connection that sent within this time is streaming
STALE_SECONDS = 30
IDLE = dict.fromkeys(("requests_running", "requests_waiting", "kv_cache_ratio"), 0.0)


def own_metrics(port: int) -> bytes:
    """The engine's Prometheus metrics. Reading them takes nothing away from another reader."""
    return local_http.get(port, f"/prometheus/metrics{probe.MARK}")


@dataclass
class Engine:
    """One run of an engine. `pid` is a process in its container."""

    port: int
    pid: int
    has_steps: bool = True
    has_own_metrics: bool = False
    _gauges: dict[str, tuple[float, float]] = field(default_factory=dict)  # value, and when
    _first_tokens: tuple[float, float] | None = None  # their sum of seconds, and their count

    def look(self) -> dict[str, float]:
        """The gauges, by name. It takes about 2 s if the engine is busy."""
        with contextlib.suppress(Failure):  # the engine is too busy to answer, or has just ended
            finished = self._count_finished()
            if self.has_steps:
                self._look_at_steps(finished)
        now = time.monotonic()
        return {name: v for name, (v, at) in self._gauges.items() if now - at < STALE_SECONDS}

    def _look_at_steps(self, finished: float) -> None:
        if not self._connections()["busy"]:
            self._set(IDLE)
            return
        # 1.3 takes the records itself when a request finishes, and that request's connection
        # still looks busy. So there must be more busy connections than requests that just finished.
        time.sleep(WINDOW_MS / 1000)
        connections = self._connections()
        if connections["busy"] <= self._count_finished() - finished:
            return
        if records := json.loads(local_http.get(self.port, f"/metrics{probe.MARK}", 15)):
            self._take(records, connections["busy"] + connections["silent"])

    def _connections(self) -> Counter[str]:
        inside = ["nsenter", "--target", str(self.pid), "--net"]
        connections = ["ss", "-HOtin", "state", "established", "sport", "=", f":{self.port}"]
        listing = system.run(*inside, *connections)
        return Counter(map(_state, listing.splitlines()))

    def _count_finished(self) -> float:
        """Also notes the first-token time of the requests that finished since the last call."""
        if not self.has_own_metrics:
            return 0
        text = own_metrics(self.port).decode()
        seconds, count = (
            sum(map(float, re.findall(rf"(?m)^trtllm_{name}{{.*}} (\S+)$", text)))
            for name in ("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count")
        )
        if (before := self._first_tokens) and count > before[1]:
            self._set({"first_token_seconds": (seconds - before[0]) / (count - before[1])})
        self._first_tokens = seconds, count
        return count

    def _take(self, records: list[Any], open_requests: int) -> None:
        last = records[-1]
        drafts = [each["specDecodingStats"] for each in records if each.get("specDecodingStats")]
        accepted = sum(each["numAcceptedTokens"] for each in drafts)
        running, cache = last["inflightBatchingStats"]["numScheduledRequests"], last["kvCacheStats"]
        held = last["numActiveRequests"] + last["numQueuedRequests"]
        if held >= last["maxNumActiveRequests"]:  # the records leave out those beyond the batch
            held = max(held, open_requests)
        gauges = {
            "requests_running": running,
            "requests_waiting": max(0, held - running),
            "kv_cache_ratio": cache["usedNumBlocks"] / max(1, cache["maxNumBlocks"]),
        }
        if drafted := sum(each["numDraftTokens"] for each in drafts):
            gauges["drafts_accepted_ratio"] = accepted / drafted
        self._set(gauges)

    def _set(self, gauges: dict[str, float]) -> None:
        self._gauges |= {name: (value, time.monotonic()) for name, value in gauges.items()}


def _state(connection: str) -> str:
    """What a line of `ss` says about a connection.

    busy: the engine is streaming on it, or has owed it an answer for a while.
    silent: the engine answered at once and has sent nothing since, as for a stream in its queue.
    idle: no request is in flight, or it is too new to tell.
    """
    # Milliseconds since the last byte each way. `ss` leaves out what is 0.
    facts = {name: int(value) for name, value in re.findall(r"\b(\w+):(\d+)\b", connection)}
    sent, received = facts.get("lastsnd", 0), facts.get("lastrcv", 0)
    if not facts.get("bytes_received") or received < WINDOW_MS:
        return "idle"
    if not facts.get("bytes_sent") or received < sent or sent < WINDOW_MS:
        return "busy"
    return "silent" if received - sent < WINDOW_MS else "idle"
