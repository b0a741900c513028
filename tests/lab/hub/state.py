"""What the hub and its CDN share: the snapshots, the troubles to come, and the request log."""

import hashlib
import json
import re
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .models import SHARD_BYTES, TAG, TAGGED, File, files_of


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    status: int
    sent: int
    client: str
    authorized: bool


class Refusal(Exception):
    """Arguments: the HTTP status, the X-Error-Code (or nothing) and the message."""


@dataclass
class Trouble:
    """Spoils the next `times` requests in which `match` finds "METHOD PATH".

    `kind` is an HTTP status, or what happens to the body: "cut" (after `amount` bytes), "silent"
    (likewise, with the connection left open), "corrupt", "whole" (Range is ignored), or "slow"
    (`amount` bytes a second).
    After a 429 the hub refuses every request for `amount` seconds, as the real one does.
    """

    match: str
    kind: str
    amount: int = 0
    times: int = 1


@dataclass
class Hub:
    """The models, and a record of requests, which also goes to `log` as JSON lines."""

    shard_bytes: int = SHARD_BYTES
    log: Path | None = None
    requests: list[Request] = field(default_factory=list)
    troubles: list[Trouble] = field(default_factory=list)
    limited_until: float = 0
    signature: int = 0  # raising it expires the links to the CDN that were given out
    tokens: dict[str, str] = field(default_factory=dict)  # more tokens, and which each acts as
    by_xet_hash: dict[str, File] = field(default_factory=dict)
    _snapshots: dict[str, dict[str, File]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def snapshot(self, repo: str, revision: str = "main") -> tuple[str, dict[str, File]]:
        """The commit that a branch, tag or commit names, and its files."""
        for name in ("main", TAG) if repo == TAGGED else ("main",):
            commit = hashlib.sha1(f"{repo} {name} {self.shard_bytes}".encode()).hexdigest()
            if revision in (name, commit):
                files = self._snapshots.setdefault(commit, files_of(repo, name, self.shard_bytes))
                self.by_xet_hash |= {file.xet_hash: file for file in files.values()}
                return commit, files
        raise Refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")

    def trouble_for(self, request: str) -> Trouble:
        with self._lock:
            for each in self.troubles:
                if each.times and re.search(each.match, request):
                    each.times -= 1
                    return each
        return Trouble("", "")

    def record(self, request: Request) -> None:
        self.requests.append(request)
        if self.log:
            with self.log.open("a") as log:
                log.write(json.dumps(asdict(request)) + "\n")
