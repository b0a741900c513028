"""Downloads a model's files from the hub into the standard cache layout.

This is plain HTTP and not `hf download`, which throws away an interrupted file and needs the image
first. The hub serves Xet-backed files over HTTP too. All connections work on ranges of one file
after another, so one large file is as fast as many, and each can be copied on as it completes.
"""

import contextlib
import hashlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..host import jobs, system
from ..hub import Client, web
from ..protocol import Manifest
from ..protocol.errors import Absent, Failure
from . import cache, progress, uplink

T = TypeVar("T")

CONNECTIONS = 8
RANGE_BYTES = 256 << 20
LAST_RANGE_BYTES = 1 << 20  # ranges shrink to this, so that all connections end together
PIECE_BYTES = 256 << 10
SILENCE_SECONDS = 60  # then the connection is made again


class _File:
    """A file on its way. Its hash follows the part that has no gap, while the rest arrives."""

    def __init__(self, manifest: Manifest, name: str, blob: Path, sha256: str) -> None:
        self.name, self.blob, self.partial = name, blob, cache.partial(manifest, name)
        self.changed = True
        self._sha256, self._digest, self._hashed = sha256, hashlib.sha256(), 0

    def is_complete(self) -> bool:
        self.changed, gaps = False, self.partial.gaps()
        if self._sha256 and (end := gaps[0][0] if gaps else self.partial.size) > self._hashed:
            with self.partial.path.open("rb") as file:
                file.seek(self._hashed)
                while piece := file.read(min(PIECE_BYTES, end - file.tell())):
                    self._digest.update(piece)
            self._hashed = end
        return not gaps

    def is_sound(self) -> bool:
        return self._sha256 in ("", self._digest.hexdigest())


@dataclass
class _Range:
    file: _File
    start: int  # moves on as bytes arrive
    stop: int
    is_split: bool = False


class Download:
    def __init__(self, client: Client, manifest: Manifest, names: list[str], image: str) -> None:
        """Until this host has `image`, the download leaves it most of the uplink."""
        self._client, self._manifest, self._uplink = (
            client,
            manifest.only(names),
            uplink.Uplink(image),
        )
        self._what, total = f"Downloading {manifest.model}", manifest.size(names)
        self._done = total - cache.lacking(self._manifest)
        self._meter = progress.Meter(self._what, total, self._done)
        self._files: list[_File] = []
        self._last_data, self._stopped = time.monotonic(), False
        self._splits = True  # until a server ignores Range

    def run(self) -> None:
        """Tries twice, because a disk or a proxy may damage a file once."""
        try:
            for _ in range(2):
                self._work(partial(self._add, name) for name in cache.missing(self._manifest))
                while self._files:
                    self._work(self._ranges())
                if not (damaged := cache.missing(self._manifest)):
                    return
        except Absent as error:
            raise Absent(
                f"{self._what} failed: {error}\nWhat arrived is kept: `pulumi up` resumes it."
            ) from None
        raise Failure(
            f"{damaged[0]} of {self._manifest.model} arrived twice with the wrong SHA-256. Check "
            "any proxy or mirror, and this host's disk."
        )

    def _work(self, tasks: Iterator[Callable[[], None]]) -> None:
        """Runs the tasks on all connections. This thread checks what arrives, and shows it."""
        lock, errors = threading.Lock(), list[Exception]()

        def take() -> Callable[[], None] | None:
            with lock:
                return None if errors or self._stopped else next(tasks, None)

        def work() -> None:
            try:
                while task := take():
                    task()
            except Exception as error:
                errors.append(error)

        def ended() -> bool:
            alive = any(each.is_alive() for each in workers)
            self._collect()
            return bool(errors) or not alive

        # Daemon threads, so that a stopped job need not wait for a silent connection.
        workers = [threading.Thread(target=work, daemon=True) for _ in range(CONNECTIONS)]
        try:
            for each in workers:
                each.start()
            while not system.wait(ended, 1):
                self._meter.show(self._done)
            if errors:
                raise errors[0]
        except BaseException:
            self._stopped = True
            system.wait(lambda: not any(each.is_alive() for each in workers), 1)
            raise

    def _collect(self) -> None:
        for file in [each for each in self._files if each.changed and each.is_complete()]:
            self._files.remove(file)
            if file.is_sound():
                file.partial.finish(file.blob)
                cache.adopt(self._manifest, file.name, file.blob)
            else:
                file.partial.path.unlink()

    def _retry(self, action: Callable[[], T]) -> T:
        """Retries for as long as any connection is getting data."""

        def unless_stopped() -> T:
            if self._stopped:
                raise InterruptedError
            return action()

        def last_data() -> float:
            return self._last_data

        return web.retry(unless_stopped, web.PATIENCE, Absent, last_data, jobs.progress)

    def _add(self, name: str) -> None:
        """Asks for the file's hash. If another revision has that blob, it is not fetched again."""
        manifest = self._manifest
        ask = partial(self._client.open, manifest, name, method="HEAD", seconds=SILENCE_SECONDS)
        with contextlib.closing(self._retry(ask)) as reply:
            linked, plain = (_hash_in(reply.headers.get(key)) for key in ("X-Linked-ETag", "ETag"))
        blob = cache.blob(manifest, name, linked or plain)
        if cache.adopt(manifest, name, blob):
            self._done += manifest.files[name]
        else:  # a plain ETag may be a Xet hash, and one of 40 digits is a small file's git id
            self._files.append(_File(manifest, name, blob, linked if len(linked) == 64 else ""))

    def _ranges(self) -> Iterator[Callable[[], None]]:
        files = sorted(self._files, key=lambda each: (each.partial.size, each.name))
        gaps = [(file, *gap) for file in files for gap in file.partial.gaps()]
        if not self._splits:
            for file, start in {file: start for file, start, _ in reversed(gaps)}.items():
                yield partial(self._fetch, _Range(file, start, file.partial.size))
            return
        left = sum(stop - start for _, start, stop in gaps)
        for file, start, stop in gaps:
            while start < stop and self._splits:
                step = min(RANGE_BYTES, max(LAST_RANGE_BYTES, left // (2 * CONNECTIONS)))
                end = min(start + step, stop)
                yield partial(self._fetch, _Range(file, start, end, is_split=True))
                start, left = end, left - (end - start)

    def _fetch(self, wanted: _Range) -> None:
        with self._uplink.turn(wanted.file.partial.size):
            while wanted.start < wanted.stop:
                self._retry(partial(self._receive, wanted))

    def _receive(self, wanted: _Range) -> None:
        """Makes one request. Raises Absent only if nothing new came, or the next starts at once."""
        file, start = wanted.file, wanted.start
        is_all = wanted.stop - start == file.partial.size
        header = "" if is_all else f"bytes={start}-{wanted.stop - 1}"
        options = {"byte_range": header, "seconds": SILENCE_SECONDS}
        with self._client.open(self._manifest, file.name, **options) as reply:
            if header and reply.status != 206 and wanted.is_split:
                self._splits, wanted.stop = False, start  # the next pass takes each file whole
                return
            try:
                file.partial.write(start, self._pieces(reply, wanted))
            except Absent:
                if wanted.start == start:
                    raise
            finally:
                file.changed = True

    def _pieces(self, reply: web.Reply, wanted: _Range) -> Iterator[bytes]:
        at, name = self._first_byte(reply, wanted), wanted.file.name
        while at < wanted.stop and not self._stopped:
            with web.network_errors(reply.url):
                piece = reply.read(min(PIECE_BYTES, wanted.stop - at))
            if not piece:
                raise Absent(f"The connection for {name} closed early. Check the network.")
            new, at = piece[max(0, wanted.start - at) :], at + len(piece)
            if new:
                yield new
                wanted.start, self._last_data = at, time.monotonic()
                self._done += len(new)

    def _first_byte(self, reply: web.Reply, wanted: _Range) -> int:
        """Where in the file the reply begins. A server that ignores Range begins at 0."""
        size = wanted.file.partial.size
        first, total = 0, int(reply.headers.get("Content-Length", size))
        if part := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", "")):
            first, total = int(part[1]), int(part[2])
        if first > wanted.start or total != size:
            raise Failure(
                f"The hub lists {wanted.file.name} of {self._manifest.model} with {size} bytes, "
                f"and sends a file of {total} from byte {first}. Check any proxy or mirror."
            )
        return first


def _hash_in(etag: str | None) -> str:
    found = re.fullmatch(r'(?:W/)?"?([0-9a-f]{40}|[0-9a-f]{64})"?', etag or "")
    return found[1] if found else ""
