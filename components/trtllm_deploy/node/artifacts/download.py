"""Downloads a model's files from the hub into the standard cache layout.

This is plain HTTP and not `hf download`, which throws away an interrupted file and needs the image
first. The hub serves Xet-backed files over HTTP too. Its CDN refuses to send a very large file
in one reply, so large files are asked for in ranges.
"""

import contextlib
import hashlib
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from .. import protocol
from ..host import jobs, system
from ..hub import Client, web
from ..protocol.errors import Absent, Failure
from . import cache, progress, uplink

T = TypeVar("T")

FILES_AT_ONCE = 8
RANGE_BYTES = 256 << 20  # each range is one request against the hub's rate limit
PIECE_BYTES = 256 << 10
SILENCE_SECONDS = 60  # then the connection is made again


class Download:
    def __init__(
        self, client: Client, manifest: protocol.Manifest, names: list[str], image: str
    ) -> None:
        """Until this host has `image`, the download leaves it most of the uplink."""
        self._client, self._manifest, self._uplink = client, manifest, uplink.Uplink(image)
        self._done = {name: cache.begun(manifest, name) for name in names}
        self._last_data = time.monotonic()
        self._errors: list[Exception] = []
        self._stopped = False

    def run(self) -> None:
        waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
        for name in sorted(self._done, key=self._manifest.files.__getitem__, reverse=True):
            waiting.put(name)
        what, total = f"Downloading {self._manifest.model}", self._manifest.size(self._done)
        meter = progress.Meter(what, total, sum(self._done.values()))
        # Daemon threads, so that a stopped job need not wait for a silent connection.
        workers = [
            threading.Thread(target=self._work, args=(waiting,), daemon=True)
            for _ in range(FILES_AT_ONCE)
        ]
        try:
            for each in workers:
                each.start()
            while not system.wait(
                lambda: self._errors or not any(w.is_alive() for w in workers), 1
            ):
                meter.show(sum(self._done.values()))
        finally:
            self._stopped = True
            system.wait(lambda: not any(each.is_alive() for each in workers), 1)
        if self._errors and isinstance(error := self._errors[0], Absent):
            raise Absent(f"{what} failed: {error}\nWhat arrived is kept: `pulumi up` resumes it.")
        if self._errors:
            raise self._errors[0]

    def _work(self, waiting: "queue.SimpleQueue[str]") -> None:
        try:
            while not self._stopped:
                self._file(waiting.get_nowait())
        except queue.Empty:
            pass
        except Exception as error:
            self._errors.append(error)

    def _retry(self, action: Callable[[], T]) -> T:
        """Retries for as long as any file is getting data."""

        def unless_stopped() -> T:
            if self._stopped:
                raise InterruptedError
            return action()

        return web.retry(
            unless_stopped, web.PATIENCE, Absent, lambda: self._last_data, jobs.progress
        )

    def _file(self, name: str) -> None:
        manifest, size = self._manifest, self._manifest.files[name]
        ask = partial(self._client.open, manifest, name, method="HEAD", seconds=SILENCE_SECONDS)
        with contextlib.closing(self._retry(ask)) as reply:
            linked, plain = (_hash_in(reply.headers.get(key)) for key in ("X-Linked-ETag", "ETag"))
        unfinished = cache.unfinished(manifest.model, manifest.commit, name)
        # `hf` names a blob by this hash, so files that another revision has are not fetched again.
        blob = unfinished.with_name(linked or plain or protocol.digest(manifest.commit, name))
        if not blob.is_file() or blob.stat().st_size != size:
            # A plain ETag of 64 digits may be a Xet hash, and one of 40 is a small file's git id.
            self._verified(name, unfinished, linked if len(linked) == 64 else "")
            unfinished.replace(blob)
        unfinished.unlink(missing_ok=True)
        entry = cache.snapshot(manifest.model, manifest.commit) / name
        system.link(entry, os.path.relpath(blob, entry.parent))
        self._done[name] = size

    def _verified(self, name: str, path: Path, sha256: str) -> None:
        """Tries twice, because a power cut can damage the part that was kept."""
        for _ in range(2):
            if self._complete(name, path) == sha256 or not sha256:
                return
            path.unlink()
        raise Failure(
            f"{name} of {self._manifest.model} arrived twice with the wrong SHA-256. Check any "
            "proxy or mirror, and this host's disk."
        )

    def _complete(self, name: str, path: Path) -> str:
        """Appends what the file lacks, and returns the SHA-256 of all of it."""
        size, digest = self._manifest.files[name], hashlib.sha256()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.truncate(cache.begun(self._manifest, name))
            file.seek(0)
            while piece := file.read(PIECE_BYTES):
                digest.update(piece)
            while file.tell() < size:
                with self._uplink.turn(size):
                    self._retry(partial(self._append_range, name, file, digest.update))
            os.fsync(file.fileno())
        return digest.hexdigest()

    def _append_range(self, name: str, file: BinaryIO, seen: Callable[[bytes], None]) -> None:
        """Raises Absent only if nothing new arrived. Otherwise the next range starts at once."""
        size, start = self._manifest.files[name], file.tell()
        stop = min(start + RANGE_BYTES, size)
        wanted = f"bytes={start}-{stop - 1}" if stop - start < size else ""
        options = {"byte_range": wanted, "seconds": SILENCE_SECONDS}
        with self._client.open(self._manifest, name, **options) as reply:
            at = self._first_byte(reply, name, start)
            try:
                while at < size and not self._stopped:
                    with web.network_errors(reply.url):
                        piece = reply.read(min(PIECE_BYTES, size - at))
                    if not piece:
                        raise Absent(f"The connection for {name} closed early. Check the network.")
                    new, at = piece[max(0, start - at) :], at + len(piece)
                    file.write(new)
                    file.flush()
                    seen(new)
                    if new:
                        self._done[name], self._last_data = at, time.monotonic()
            except Absent:
                if at <= start:
                    raise

    def _first_byte(self, reply: web.Reply, name: str, wanted: int) -> int:
        """Where in the file the reply begins. A server that ignores Range begins at 0."""
        size = self._manifest.files[name]
        first, total = 0, int(reply.headers.get("Content-Length", size))
        if part := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", "")):
            first, total = int(part[1]), int(part[2])
        if first > wanted or total != size:
            raise Failure(
                f"The hub lists {name} of {self._manifest.model} with {size} bytes, and sends "
                f"a file of {total} from byte {first}. Check any proxy or mirror."
            )
        return first


def _hash_in(etag: str | None) -> str:
    found = re.fullmatch(r'(?:W/)?"?([0-9a-f]{40}|[0-9a-f]{64})"?', etag or "")
    return found[1] if found else ""
