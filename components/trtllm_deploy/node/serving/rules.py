"""When the supervisor restarts the engine, and when it gives up. No I/O, and no real clock."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import protocol

STABLE_SECONDS = 300  # after serving for this long, earlier restarts no longer count
LONGEST_DELAY = 300
REFUSALS = 3  # of the first request, after which the start has failed
SHORTEST_STALL = 10  # leaves time to read the GPUs of every host
SLOWEST_PREFILL = 50  # tokens a second; an allowance, meant to be far below any real GPU
LAST_WORDS_SECONDS = 3  # for the traceback of a rank that has failed


@dataclass
class Rules:
    limits: protocol.Limits
    clock: Callable[[], float]
    starts: int = 0
    serving_since: float | None = None
    _listening: bool = False
    _refusals: int = 0
    _launched: float = 0
    _spoke: float = 0
    _stepped: float = 0  # when it last finished an iteration
    _progressed: float = 0  # or was seen to be within one
    _rank_failed_at: float | None = None

    @property
    def exhausted(self) -> bool:
        return self.starts > self.limits.max_restarts

    @property
    def delay(self) -> float:
        """Before the next start: none for the first restart, then doubling."""
        return 0 if self.starts < 2 else min(2.0 ** min(self.starts - 2, 16), LONGEST_DELAY)

    @property
    def probe_interval(self) -> float:
        if self.serving_since is None:
            return 1 if self._refusals else 0.05
        return min(10, self.limits.stall_seconds / 4)

    @property
    def load_seconds(self) -> float:
        return round(self.serving_since - self._launched, 1) if self.serving_since else 0

    @property
    def overdue(self) -> bool:
        """The engine has refused the probe or is late answering it. The gateway then avoids it."""
        late = self.clock() - self._progressed > self.probe_interval + SHORTEST_STALL
        return late or self._refusals > 0

    def limit(self, limits: protocol.Limits) -> None:
        """A shorter stall limit counts from now, since the last probe kept to the longer one."""
        if limits.stall_seconds < self.limits.stall_seconds:
            self._progressed = self.clock()
        self.limits = limits

    def launched(self) -> None:
        """Counts towards `maxRestarts`. Waiting for a peer or a port does not."""
        self.starts += 1
        self.serving_since, self._listening, self._refusals = None, False, 0
        self._rank_failed_at = None
        self._launched = self._spoke = self.clock()

    def spoke(self) -> None:
        """The engine has written to its log."""
        self._spoke = self.clock()

    def rank_failed(self) -> None:
        """Ends the run soon: the other ranks would wait for that one for ever."""
        if self._rank_failed_at is None:
            self._rank_failed_at = self.clock()

    def listening(self) -> None:
        if not self._listening:
            self._listening = True
            self.iterated()

    def refused(self) -> None:
        self._refusals += 1

    def iterated(self) -> None:
        """The engine is working on other requests while ours waits."""
        self._stepped = self._progressed = self.clock()

    def may_be_in_one_iteration(self, tokens: int) -> bool:
        """Whether a sign of life is due, and a batch of `tokens` could take this long."""
        now = self.clock()
        is_due = now - self._progressed > self.probe_interval + 1
        return is_due and now - self._stepped <= tokens / SLOWEST_PREFILL

    def computed(self) -> None:
        """Its GPUs are at work. A deadlock can look so too, so only iterations count for ever."""
        self._progressed = self.clock()

    def generated(self) -> None:
        self.listening()
        self._stepped = self._progressed = now = self.clock()
        self._refusals = 0
        if self.serving_since is None:
            self.serving_since = now
        elif now - self.serving_since >= STABLE_SECONDS:
            self.starts = 1

    def verdict(self) -> str | None:
        """Why this run has to end, if it does."""
        now, limits = self.clock(), self.limits
        if self._listening:
            if self.serving_since is None and self._refusals >= REFUSALS:
                return "The server started, but does not answer a chat request"
            if now - self._progressed > (stall := max(limits.stall_seconds, SHORTEST_STALL)):
                return f"The server generated nothing for {stall:g} s (stallSeconds)"
        elif self._rank_failed_at is not None and now - self._rank_failed_at > LAST_WORDS_SECONDS:
            return "A rank failed to start"
        elif now - self._spoke > limits.silence_seconds:
            return f"The server logged nothing for {limits.silence_seconds:g} s (silenceSeconds)"
        elif now - self._launched > limits.start_seconds:
            return f"The server was not ready within {limits.start_seconds:g} s (startSeconds)"
        return None
