"""Copies weights between hosts, in several SSH streams and over every fabric link.

The sender says which files it has whole. The receiver puts in place those that have arrived, and
answers with the ranges that it still lacks. Hosts that share a folder therefore copy nothing.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import protocol
from ..cluster.peers import Remote
from ..host import system
from ..protocol import Manifest, paths
from ..protocol.errors import Failure
from . import cache, holds, location, progress, transfer
from .shipping import PIECE_BYTES, Shipment, Span

STREAMS = 8  # one CPU core limits the speed of one SSH stream, and sshd the number of logins
STREAM_BYTES = 60 * 10**6  # a login takes as long as sending about this much


@dataclass(frozen=True)
class Stock:
    manifest: Manifest
    blobs: dict[str, str]  # the files that the sender has whole, and the blob of each


def receive(stock: Stock) -> dict[str, list[Span]]:
    """Puts in place the offered files that are here, and returns the gaps of every missing one."""
    manifest = stock.manifest
    for name in stock.blobs.keys() & cache.missing(manifest):
        blob, part = cache.blob(manifest, name, stock.blobs[name]), cache.partial(manifest, name)
        if not cache.adopt(manifest, name, blob) and not part.gaps():
            part.finish(blob)
            cache.adopt(manifest, name, blob)
    return {
        name: [Span(name, *gap) for gap in cache.partial(manifest, name).gaps()]
        for name in cache.missing(manifest)
    }


def send(manifest: Manifest, to: Remote, downloaded: threading.Event | None = None) -> None:
    """Copies the files that a host lacks. Until `downloaded` is set, each goes as it arrives."""

    def lacks(blobs: dict[str, str]) -> dict[str, list[Span]]:
        answer = to.ask("expect", Stock(manifest, blobs), holds.GC_SECONDS)
        return protocol.decode(dict[str, list[Span]], answer)

    with holds.lock(manifest.model, to.name):
        try:
            shipped: set[str] = set()
            while True:
                is_last = not downloaded or downloaded.is_set()
                if not (gaps := lacks(blobs := cache.blobs(manifest))):
                    return
                if ready := (gaps.keys() & blobs.keys()) - shipped:
                    spans = [span for name in sorted(ready) for span in gaps[name]]
                    what = f"Copying {manifest.model} to {to.name}" if is_last else ""
                    _ship(what, manifest, spans, to, outward=True)
                    shipped |= ready
                elif is_last:
                    require_all(manifest, sorted(gaps), f" on {to.name}")
                if downloaded:
                    _await_more(manifest.only(gaps.keys() - shipped), downloaded)
        except Failure:
            to.answer("settle", manifest)
            raise


def _await_more(wanted: Manifest, downloaded: threading.Event) -> None:
    def landed() -> int:
        return wanted.size(wanted.files.keys() - cache.missing(wanted))

    while landed() < STREAM_BYTES and not downloaded.wait(0.2):
        pass


def require_all(manifest: Manifest, missing: list[str], where: str = "") -> None:
    if missing:
        raise Failure(
            f"{manifest.model} is incomplete{where}: {', '.join(missing[:3])} did not arrive "
            "whole. Run `pulumi up` again."
        )


@contextlib.contextmanager
def forwarding(manifest: Manifest, remotes: list[Remote]) -> Iterator[None]:
    """Copies to the hosts while the block downloads. A copy that fails is resumed after it."""
    downloaded, errors = threading.Event(), list[Exception]()

    def forward(to: Remote) -> None:
        try:
            send(manifest, to, downloaded)
        except Exception:
            try:
                downloaded.wait()
                if not cache.missing(manifest):
                    send(manifest, to)
            except Exception as error:
                errors.append(error)

    threads = [threading.Thread(target=forward, args=(each,), daemon=True) for each in remotes]
    for each in threads:
        each.start()
    try:
        yield
    finally:
        downloaded.set()
        system.wait(lambda: not any(each.is_alive() for each in threads), 10)
    for each in threads:
        each.join()
    if errors:
        raise errors[0]


def take(stock: Stock, source: Remote) -> None:
    """Gets those of the missing files that another host has offered."""
    manifest, gaps = stock.manifest, receive(stock)
    if spans := [span for name in sorted(gaps.keys() & stock.blobs) for span in gaps[name]]:
        what = f"Copying {manifest.model} from {source.name}"
        _ship(what, manifest, spans, source, outward=False)
        receive(stock)


def move_in(manifest: Manifest) -> None:
    """Gets those of the missing files that are in one of this host's earlier caches."""
    for root in location.former_hubs():
        stock = Stock(manifest, cache.blobs(manifest, root))
        folder = cache.snapshot(manifest.model, manifest.commit, root)
        gaps = {name: spans for name, spans in receive(stock).items() if name in stock.blobs}
        if not gaps:
            continue
        meter = progress.Meter(f"Copying {manifest.model} from {root}", manifest.size(gaps))
        done = 0
        for name, spans in gaps.items():
            blob = cache.blob(manifest, name, stock.blobs[name])
            blob.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link((folder / name).resolve(), blob)
            except OSError:  # it is on another disk
                for span in spans:
                    cache.partial(manifest, name).write(span.start, _read(folder / name, span))
            meter.show(done := done + manifest.files[name])
            receive(Stock(manifest, {name: stock.blobs[name]}))


def _read(path: Path, span: Span) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(span.start)
        while piece := file.read(min(PIECE_BYTES, span.stop - file.tell())):
            yield piece


def _ship(
    what: str, manifest: Manifest, spans: list[Span], other: Remote, *, outward: bool
) -> None:
    """If a stream fails, all try again in one login over the first link."""
    total, node = sum(each.stop - each.start for each in spans), str(paths.NODE.resolve())
    most = max(len(other.routes), min(STREAMS, os.cpu_count() or 1))
    shares = deal(spans, max(1, min(most, total // STREAM_BYTES)))

    def run(shares: list[list[Span]]) -> None:
        pipelines: list[list[system.Argv]] = []
        for ssh in itertools.islice(itertools.cycle(other.routes), len(shares)):
            reader, writer = ([node], ssh) if outward else (ssh, [node])
            pipelines.append([[*reader, "read-weights"], [*writer, "write-weights"]])
        model, commit = manifest.model, manifest.commit
        orders = [protocol.encode(Shipment(model, commit, each)) for each in shares]
        transfer.side_by_side(what, pipelines, total, orders)

    try:
        run(shares)
    except Failure as error:
        if len(shares) == 1 or isinstance(error, transfer.Stalled):
            raise
        run([spans])


def deal(spans: list[Span], count: int) -> list[list[Span]]:
    """Cuts the spans into one list for each stream, with the same number of bytes in each."""
    size = -(-sum(each.stop - each.start for each in spans) // count)
    shares: list[list[Span]] = []
    room = 0
    for span in spans:
        at = span.start
        while at < span.stop:
            if not room:
                shares.append([])
                room = size
            end = min(span.stop, at + room)
            shares[-1].append(Span(span.name, at, end))
            at, room = end, room - (end - at)
    return shares
