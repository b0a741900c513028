"""Paces a reply as a GPU would, once every rank has taken part in an all-reduce."""

import collections
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from . import host
from .arguments import Arguments
from .channel import Channel
from .host import Json

T = TypeVar("T")
STEP_SECONDS = 0.005
ACCEPTANCE = 0.85  # the chance that a draft token is right, given that the one before was
BEST_DRAFT_LENGTH = 4  # longer drafts cost more to check than they gain


@dataclass
class Refusal(Exception):
    message: str
    status: int = 400
    kind: str = "BadRequestError"


class Executor:
    def __init__(self, arguments: Arguments, config: Json, ranks: Channel) -> None:
        self.arguments, self.config = arguments, config
        self._ranks, self._turn = ranks, threading.Lock()
        self._batch = threading.Semaphore(arguments.values["max_batch_size"])
        self._iterations = itertools.count(1)
        self._stats: collections.deque[Json] = collections.deque(maxlen=1000)
        drafts = arguments.draft_length
        self._gain = sum(ACCEPTANCE**n for n in range(drafts + 1))
        cost = 1 + 0.05 * drafts + 0.6 * max(drafts - BEST_DRAFT_LENGTH, 0)
        self._step_seconds = STEP_SECONDS * cost
        threading.Thread(target=self._serve_other_users, daemon=True).start()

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
        context = values.get("max_seq_len") or self.config["max_position_embeddings"]
        if prompt_tokens >= context:
            raise Refusal(f"Prompt length ({prompt_tokens}) exceeds max_seq_len ({context})")
        zombie = host.fault("zombie")
        if zombie in ("400", "503"):
            raise Refusal("Executor has been shut down", int(zombie))
        return zombie != "empty"

    def run(self, tokens: Sequence[T]) -> Iterator[Sequence[T]]:
        """The tokens that each decoding step gives."""
        if not tokens:
            return
        if host.fault("zombie") is not None:
            threading.Event().wait()
        time.sleep(float(host.fault("busy") or 0))
        with self._batch:
            self._all_reduce()
            started, done = time.monotonic(), 0
            for step in itertools.count():
                time.sleep(max(started + (step + 1) * self._step_seconds - time.monotonic(), 0))
                self._record_iteration()
                stop = 1 + int(step * self._gain)  # reading the prompt gives one token
                yield tokens[done:stop]
                if (done := stop) >= len(tokens):
                    return

    def drain_stats(self) -> list[Json]:
        time.sleep(2)
        with_stats = [self._stats.popleft() for _ in range(len(self._stats))]
        return with_stats if host.fault("zombie") is None else []

    def _all_reduce(self) -> None:
        with self._turn:
            try:
                self._ranks.send({"do": "step"})
                self._ranks.receive()
            except ConnectionError:  # the real front end does not notice a dead worker either
                threading.Event().wait()

    def _record_iteration(self) -> None:
        if not self.arguments.values.get("enable_iter_perf_stats"):
            return
        drafts = self.arguments.draft_length
        speculation = {
            "numDraftTokens": drafts,
            "numAcceptedTokens": round(self._gain - 1),
            "acceptanceLength": self._gain,
        }
        self._stats.append(
            {
                "iter": next(self._iterations),
                "gpuMemUsage": 73 << 30,
                "numActiveRequests": 1,
                "kvCacheStats": {"maxNumBlocks": 4096, "usedNumBlocks": 1},
                "specDecodingStats": speculation if drafts else None,
            }
        )

    def _serve_other_users(self) -> None:
        while True:
            time.sleep(0.25)
            if host.fault("busy") is not None and host.fault("zombie") is None:
                self._all_reduce()
                self._record_iteration()
