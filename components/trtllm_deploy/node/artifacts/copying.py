"""Copies weights between hosts with rsync, in several streams and over every fabric link.

rsync checks each file while it moves, and gives it its name only when it is whole.
"""

import contextlib
import itertools
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from .. import protocol
from ..cluster import peers
from ..host import system
from ..protocol import paths
from ..protocol.errors import Failure
from . import cache, holds, transfer

STREAMS = 6  # one CPU core limits the speed of one SSH stream
STREAM_BYTES = 60 * 10**6  # a login takes as long as sending about this much


def send(manifest: protocol.Manifest, peer: str, downloaded: threading.Event | None = None) -> None:
    """Copies the files that the peer lacks. Until `downloaded` is set, each goes as it arrives."""
    with holds.lock(manifest.model, peer):
        if not (names := set(peers.ask(peer, "expect", manifest, holds.GC_SECONDS))):
            return
        try:
            while downloaded and not downloaded.wait(0.5):
                landed = names.difference(cache.missing(manifest))
                if manifest.size(landed) >= STREAM_BYTES:
                    _push("", manifest.only(landed), peer)  # the download shows the progress
                    names -= landed
            _push(f"Copying {manifest.model} to {peers.name(peer)}", manifest.only(names), peer)
        except Failure:
            peers.ask_all([peer], "settle", manifest)
            raise
        peers.ask(peer, "settle", manifest)


@contextlib.contextmanager
def forwarding(manifest: protocol.Manifest, addresses: list[str]) -> Iterator[None]:
    """Copies to the peers while the block downloads. If that fails, the send steps try again."""
    downloaded = threading.Event()

    def forward(peer: str) -> None:
        with contextlib.suppress(Failure):
            send(manifest, peer, downloaded)

    threads = [threading.Thread(target=forward, args=(each,), daemon=True) for each in addresses]
    for each in threads:
        each.start()
    try:
        yield
    finally:
        downloaded.set()
        system.wait(lambda: not any(each.is_alive() for each in threads), 10)
    for each in threads:
        each.join()


def take(wanted: protocol.Manifest, peer: str) -> None:
    """Gets those of the files that the peer has."""
    if not peers.ask(peer, "offer", wanted, holds.GC_SECONDS):
        return
    shares = [peers.ask(peer, "offer", wanted.only(each)) for each in _deal(wanted)]
    what = f"Copying {wanted.model} from {peers.name(peer)}"
    _rsync(what, shares, peer, [f"{peer}:./", f"{cache.hub()}/"], wanted.size(wanted.files))


def _push(what: str, files: protocol.Manifest, peer: str) -> None:
    shares = [cache.parts(files, each) for each in _deal(files)]
    _rsync(what, shares, peer, [f"{cache.hub()}/", f"{peer}:./"], files.size(files.files))


def _deal(manifest: protocol.Manifest) -> list[list[str]]:
    """Splits the files into one list for each stream, with about as many bytes in each."""
    large = sum(size >= STREAM_BYTES / 2 for size in manifest.files.values())
    count = max(1, min(STREAMS, large, manifest.size(manifest.files) // STREAM_BYTES))
    shares: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(manifest.files, key=manifest.files.__getitem__, reverse=True):
        min(shares, key=manifest.size).append(name)
    return shares


def _links(peer: str) -> list[str]:
    """The peer's address on each link that it shares with this host."""
    members = system.load(list[protocol.Peer], paths.PEERS) or []
    return [
        far.ip(port)
        for far in members
        if far.address == peer
        for _, port in protocol.linked_ports(members[0].addresses, far.addresses)
    ] or [peer]


def _rsync(what: str, shares: list[list[str]], peer: str, ends: list[str], total: int) -> None:
    """Runs one rsync for each list of paths. If one fails, all try again on the first link."""
    if not (shares := [each for each in shares if each]):
        return
    with tempfile.TemporaryDirectory(dir=paths.RUNTIME) as folder:
        for number, parts in enumerate(shares):
            system.write(Path(folder, str(number)), "\n".join(parts))

        def command(number: int, address: str) -> list[str]:
            ssh = " ".join([*peers.SSH, f"-oHostName={address}"])
            options = ("--links", "--times", "--perms", f"--partial-dir={cache.PARTIAL}")
            return ["rsync", *options, f"--files-from={folder}/{number}", "--rsh", ssh, *ends]

        def run(links: list[str]) -> None:
            streams = zip(range(len(shares)), itertools.cycle(links))
            transfer.side_by_side(what, [[command(*each)] for each in streams], total)

        try:
            run(_links(peer))
        except Failure as error:
            if len(shares) == 1 or isinstance(error, transfer.Stalled):
                raise
            run([peer])
