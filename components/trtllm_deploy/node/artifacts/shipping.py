"""The two ends of a copy of weights: `node read-weights | ssh HOST write-weights`, or the reverse.

The reader gets a Shipment on stdin. It passes that on as one line, and then the ranges' bytes.
SSH checks them on the way. The writer only fills in files that its host expects and lacks.
"""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from .. import protocol
from ..protocol import Manifest
from ..protocol.errors import Failure
from . import cache

PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Span:
    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class Shipment:
    model: str
    commit: str
    spans: list[Span]

    def manifest(self) -> Manifest:
        """This host's own description of the model, which every span has to lie within."""
        found = cache.known(protocol.Source(self.model, self.commit))
        sizes = found.files if found else {}
        if not found or not all(0 <= s.start < s.stop <= sizes.get(s.name, 0) for s in self.spans):
            raise Failure(f"{self.model} has other files on this host. Run `pulumi up --refresh`.")
        return found


def read_weights() -> None:
    shipment, out = _shipment(), sys.stdout.fileno()
    manifest = shipment.manifest()
    folder = cache.snapshot(manifest.model, manifest.commit)
    print(protocol.encode(shipment), flush=True)
    _widen(out)
    for span in shipment.spans:
        with (folder / span.name).open("rb") as file:
            at = span.start
            while at < span.stop:
                if not (sent := os.sendfile(out, file.fileno(), at, span.stop - at)):
                    raise Failure(f"{span.name} is cut short. Run `pulumi up --refresh`.")
                at += sent


def write_weights() -> None:
    shipment = _shipment()
    manifest = shipment.manifest()
    _widen(sys.stdin.fileno())
    for span in shipment.spans:
        pieces = _pieces(sys.stdin.buffer, span.stop - span.start)
        cache.partial(manifest, span.name).write(span.start, pieces)


def _shipment() -> Shipment:
    if not (line := sys.stdin.buffer.readline()):
        raise Failure("The other end sent nothing.")
    return protocol.decode(Shipment, json.loads(line))


def _pieces(stream: BinaryIO, count: int) -> Iterator[bytes]:
    while count:
        if not (piece := stream.read(min(count, PIECE_BYTES))):
            raise Failure("The connection closed early.")
        count -= len(piece)
        yield piece


def _widen(pipe: int) -> None:
    """With a pipe's usual 64 KiB, much of the time goes on switching between its two ends."""
    with contextlib.suppress(OSError):  # it may be a socket
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
