"""Schedules requests and paces their tokens as a GPU would, after an all-reduce on every rank."""

import asyncio
import collections
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from . import host
from .arguments import Arguments
from .channel import Channel
from .host import Json
from .metrics import Metrics
from .server import Refusal
from .tokenizer import Tokenizer

STEP_SECONDS = 0.005
ACCEPTANCE = 0.85  # the chance that a draft token is right, given that the one before was
BEST_DRAFT_LENGTH = 4  # longer drafts cost more to check than they gain
STATS_SECONDS = 2


@dataclass
class Generation:
    request: Json
    prompt_tokens: int
    tokens: list[Any]
    finish: str
    measured: bool = True  # upstream leaves harmony chat and /v1/responses out of its metrics


class Executor:
    def __init__(
        self, arguments: Arguments, config: Json, kv: Json, ranks: Channel, found: Tokenizer | None
    ) -> None:
        self.arguments, self.config, self._tokenizer = arguments, config, found
        self.metrics = Metrics(arguments)
        self._kv, self._ranks = kv, ranks
        self._block = arguments.block("kv_cache_config").get("tokens_per_block", 32)
        self._blocks = kv["kv_tokens"] // self._block
        self._active = self._scheduled = self._used_blocks = self._iteration = 0
        self._reduced = self._recorded = 0.0
        self._iterations: collections.deque[Json] = collections.deque(maxlen=1000)
        self._collected: collections.deque[Json] = collections.deque(maxlen=1000)
        self._prefilling = False
        self.context: int = arguments.values.get("max_seq_len") or config["max_position_embeddings"]
        if self.context > kv["kv_tokens"] > 0:
            self.context = kv["kv_tokens"]
            host.log(f"Adjusted max_seq_len to {self.context}", "W")

    async def start(self) -> None:
        self._link = await asyncio.open_unix_connection(sock=self._ranks.connection)
        self._turn, self._room = asyncio.Lock(), asyncio.Condition()
        self._batch = asyncio.Semaphore(self.arguments.values["max_batch_size"])
        self._other_users = asyncio.ensure_future(self._serve_other_users())

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Refusal("'NoneType' object has no attribute 'tokenizer'")
        return self._tokenizer

    @property
    def greedy(self) -> bool:
        """Whether temperature is ignored, as it is with Eagle3 unless sampling is allowed."""
        block = self.arguments.block("speculative_config")
        eagle = block.get("decoding_type", "").startswith("Eagle")
        return eagle and not block.get("allow_advanced_sampling")

    def admit(self, prompt_tokens: int) -> bool:
        """Queue a request. False means that it will get an empty reply."""
        values = self.arguments.values
        limit = values["max_num_tokens"]
        if prompt_tokens > limit and not values.get("enable_chunked_prefill"):
            raise Refusal(
                f"The sum of prompt length ({prompt_tokens}.0), query length (0) "
                f"should not exceed max_num_tokens ({limit})"
            )
        if (beams := int(values.get("max_beam_width", 1))) > 1:  # no test asks for beam search
            raise Refusal(
                f"Request beam width 1 is not equal to max_beam_width {beams}. "
                "This is not supported!"
            )
        if prompt_tokens > 500 and host.fault("prefill-oom") is not None:
            raise Refusal("CUDA out of memory. Tried to allocate 2.00 GiB.")
        zombie = host.fault("zombie")
        if zombie in ("400", "503"):
            raise Refusal("Executor has been shut down", int(zombie))
        return zombie != "empty"

    async def run(self, job: Generation) -> AsyncIterator[list[Any]]:
        """Yields the tokens of each decoding step, and notes the outcome in requests.jsonl.

        The worker refuses a prompt that is over the context, so a stream has begun by then.
        """
        if (left := self.context - job.prompt_tokens) <= 0:
            raise Refusal(
                f"`default_max_tokens` ({left}) must be greater than 0, `default_max_tokens` "
                f"({left}) = max_seq_len ({self.context}) - `splited_prompt_len` "
                f"({job.prompt_tokens}) - `query_token_len` (0)"
            )
        if not job.tokens:
            return
        times, done = [time.monotonic()], 0
        try:
            if host.fault("zombie") is not None:
                await asyncio.Event().wait()
            await _wait_out("busy")
            await _wait_out("long-prefill")
            async with self._place(job.prompt_tokens + len(job.tokens)):
                times.append(time.monotonic())
                await asyncio.shield(self._all_reduce())
                async for stop in self._steps(len(job.tokens)):
                    times[2:] = [*times[2:3], time.monotonic()]
                    step, done = job.tokens[done:stop], stop
                    yield step
            if job.measured:
                self._measure(job, times)
        finally:
            entry = {"port": host.port, "model": self.arguments.name, "tokens": done}
            outcome = "finished" if done == len(job.tokens) else "cancelled"
            host.record("requests.jsonl", entry | {"as": job.request["model"], "outcome": outcome})

    async def read_iterations(self) -> list[Json]:
        """Drains the records. Upstream's wait for the first one blocks its whole event loop."""
        if self.metrics.reads_iterations and self.arguments.has(
            "records only after a request ends"
        ):
            return _drain(self._collected)
        working = self._scheduled or host.fault("busy") is not None
        if not self._iterations and working and not self._prefilling:
            await asyncio.sleep(0.3)
        elif not self._iterations:
            time.sleep(STATS_SECONDS)
        drained = _drain(self._iterations)
        await asyncio.sleep(STATS_SECONDS)
        return drained

    def _measure(self, job: Generation, times: list[float]) -> None:
        self.metrics.finished(job.finish, job.prompt_tokens, len(job.tokens), times)
        if self.metrics.reads_iterations:
            self._collected += (records := _drain(self._iterations))
            self.metrics.iterated(records)

    @contextlib.asynccontextmanager
    async def _place(self, tokens: int) -> AsyncIterator[None]:
        """Waits for a place in the batch, and then for KV blocks for the whole sequence."""
        blocks, held = min(math.ceil(tokens / self._block), self._blocks), 0
        async with self._batch:
            self._active += 1
            try:
                async with self._room:
                    await self._room.wait_for(lambda: self._used_blocks + blocks <= self._blocks)
                    held = blocks
                    self._used_blocks += held
                    self._scheduled += 1
                yield
            finally:
                self._active -= 1
                self._used_blocks -= held
                self._scheduled -= bool(held)
                async with self._room:
                    self._room.notify_all()

    async def _steps(self, length: int) -> AsyncIterator[int]:
        """Yields how many tokens exist after each step. Reading the prompt gives the first."""
        drafts = self.arguments.draft_length
        chance = 0 if host.fault("bad-draft") is not None else ACCEPTANCE
        gain = sum(chance**n for n in range(drafts + 1))
        cost = STEP_SECONDS * (1 + 0.05 * drafts + 0.6 * max(drafts - BEST_DRAFT_LENGTH, 0))
        due, slow = time.monotonic() + cost, host.fault("slow-stream")
        for step in itertools.count():
            await asyncio.sleep(due - time.monotonic())
            if self._prefilling:
                await _wait_out("long-prefill")
                due = time.monotonic()
            self._record_iteration(gain, float(slow or 0))
            yield min(stop := 1 + int(step * gain), length)
            if stop >= length:
                return
            slow = slow and host.fault("slow-stream")
            due += float(slow or cost)

    async def _all_reduce(self) -> None:
        arrived = time.monotonic()
        async with self._turn:
            if self._reduced > arrived:  # the requests that waited together share one
                return
            started, (reader, writer) = time.monotonic(), self._link
            writer.write(b'{"do": "step"}\n')
            with contextlib.suppress(ConnectionError):
                if await reader.readline():
                    self._reduced = started
                    return
            await asyncio.Event().wait()  # the real front end does not notice a dead worker either

    def _record_iteration(self, gain: float, slow: float = 0) -> None:
        now = time.monotonic()
        # One step serves the whole batch.
        if now - self._recorded < (0.9 * slow or STEP_SECONDS / 2):
            return
        self._recorded, self._iteration = now, self._iteration + 1
        drafts, batch = self.arguments.draft_length, max(self._scheduled, 1)
        if self.arguments.values.get("print_iter_log"):
            self._log_iteration(batch, (slow or STEP_SECONDS) * 1000)
        if not self.arguments.values.get("enable_iter_perf_stats"):
            return
        speculation = {
            "numDraftTokens": drafts * batch,
            "numAcceptedTokens": round((gain - 1) * batch),
            "numRequestsWithDraftTokens": batch,
            "acceptanceLength": gain,
        }
        self._iterations.append(
            {
                "iter": self._iteration,
                "timestamp": time.strftime("%m-%d-%Y %H:%M:%S.000000"),
                "iterLatencyMS": (slow or STEP_SECONDS) * 1000,
                "gpuMemUsage": self._kv["gpu_bytes"],
                "maxNumActiveRequests": self.arguments.values["max_batch_size"],
                "numActiveRequests": max(self._active, 1),
                "numQueuedRequests": 0,  # upstream counts a queue that it empties at each step
                "inflightBatchingStats": {
                    "numScheduledRequests": batch,
                    "numGenRequests": batch,
                    "numContextRequests": 0,
                    "numCtxTokens": 0,
                    "numPausedRequests": 0,
                },
                "kvCacheStats": {
                    "maxNumBlocks": self._blocks,
                    "usedNumBlocks": self._used_blocks,
                    "freeNumBlocks": self._blocks - self._used_blocks,
                    "tokensPerBlock": self._block,
                    "cacheHitRate": 0.0,
                },
                "specDecodingStats": speculation if drafts else None,
            }
        )

    def _log_iteration(self, batch: int, milliseconds: float) -> None:
        times = f"host_step_time = {milliseconds}ms, prev_device_step_time = {milliseconds}ms"
        times += f", timestamp = {time.strftime('%Y-%m-%d %H:%M:%S')}"
        total = f"currank_total_requests = {self._active}/{self._active}"
        if self.arguments.has("short iteration log"):
            used = f"kv_cache_util = {self._used_blocks / self._blocks:.3f}"
            rest = f"num_scheduled_requests = {batch}, {used}, {total}, {times}"
        else:
            rest = f"{total}, {times}, num_scheduled_requests: {batch}"
        states = {"num_ctx_requests": 0, "num_ctx_tokens": 0, "num_generation_tokens": batch}
        host.log(f"iter = {self._iteration}, global_rank = 0, rank = 0, {rest}, states = {states}")

    async def _serve_other_users(self) -> None:
        """Their requests are long ones: the engine iterates, and none of them finishes."""
        while True:
            await asyncio.sleep(0.25)
            self._prefilling = host.fault("long-prefill") is not None
            stopped = self._prefilling or host.fault("zombie") is not None
            if host.fault("busy") is not None and not stopped:
                await self._all_reduce()
                self._record_iteration(1)


def _drain(records: collections.deque[Json]) -> list[Json]:
    return [records.popleft() for _ in range(len(records))]


async def _wait_out(fault: str) -> None:
    """Waits for as many seconds as the fault says, or until it is cleared."""
    started = time.monotonic()
    while (left := started + float(host.fault(fault) or 0) - time.monotonic()) > 0:
        await asyncio.sleep(min(left, 0.25))
