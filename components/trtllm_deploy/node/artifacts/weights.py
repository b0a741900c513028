"""Pins a model to a commit, downloads it once, and copies it to the other hosts."""

import contextlib
import dataclasses
import hashlib
from functools import partial
from pathlib import Path

from .. import protocol
from ..cluster import nearby, peers
from ..host import ledger, system
from ..hub import Client, web
from ..protocol import Manifest, paths
from ..protocol.checkpoint import Checkpoint
from ..protocol.errors import Failure
from . import cache, copying, download, holds, hub, location, users
from .shipping import Span

VOCABULARY_URL = "https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken"
VOCABULARY_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"


def fetch(request: protocol.Fetch) -> dict[str, object]:
    """Puts the model on this host and its peers.

    Returns the fields of `Weights`, and also "bytes", the size of what the engine reads.
    """
    source, commit, warnings = request.source, "", []
    folder = Path(source.model)
    if not source.is_folder:
        client = hub.client(request.hub, web.PATIENCE)
        manifest = _pin(request, client)
        with copying.forwarding(manifest, [*map(peers.member, request.peers)]):
            _gather(request, manifest, client)
        warnings = client.warnings
        if not manifest.listed:
            warnings.append(
                f"The hub did not list {source.model}, so the cached copy was checked against its "
                "own index only."
            )
        commit, folder = manifest.commit, cache.snapshot(manifest.model, manifest.commit)
    model = Checkpoint.on_disk(source.model, folder)
    if harmony := model.model_type == "gpt_oss":
        _fetch_vocabulary(request.hub)
    size = sum(model.files[name] for name in hub.needed(list(model.files)))
    pinned = protocol.Weights(source.model, commit, harmony, model.context)
    return dataclasses.asdict(pinned) | {"bytes": size, "warnings": warnings}


def share_weights(request: protocol.Share) -> dict[str, object]:
    """Pins the model for a host outside the group and, if that host is near, copies it there.

    It runs beside this host's own `fetch`. Whichever comes first downloads.
    """
    client = hub.client(request.fetch.hub, web.PATIENCE)
    manifest, warnings = _pin(request.fetch, client), []
    if other := nearby.linked(request.host):
        downloaded = False
        try:
            with copying.forwarding(manifest, [other]):
                _gather(request.fetch, manifest, client)
                downloaded = True
        except Failure as error:
            if not downloaded:
                raise
            warnings.append(f"{error}\n{other.name} downloads {manifest.model} itself instead.")
    return {"commit": manifest.commit, "warnings": warnings}


def _pin(request: protocol.Fetch, client: Client) -> Manifest:
    """A commit that any host has wins over the hub's newest, which may be another 130 GB."""
    source = request.source
    location.choose(request.hub.cache)
    with holds.lock(source.model, "pin"):
        wanted = dataclasses.replace(source, revision=request.commit or source.revision)
        found = [cache.known(wanted)]
        if not (found[0] and found[0].listed):
            others = [*map(peers.member, request.peers), *nearby.everyone()]
            answers = peers.together(partial(each.answer, "known", wanted) for each in others)
            found += protocol.decode(list[Manifest], answers)
        best = max(filter(None, found), key=lambda each: each.listed, default=None)
        if best is None:
            best = hub.wanted(client.files(wanted))
        elif not best.listed:
            with contextlib.suppress(Failure):
                best = hub.listing(protocol.Source(source.model, best.commit), request.hub)
        manifest = dataclasses.replace(best.checked(), revision=source.revision)
        holds.hold(manifest.model, manifest.commit)
        cache.pin(manifest)
    return manifest


def _gather(request: protocol.Fetch, manifest: Manifest, client: Client) -> None:
    if cache.expect(manifest):
        with users.downloading(cache.snapshot(manifest.model, manifest.commit).parents[1]):
            try:
                cache.look_again(manifest)
                cache.expect(manifest)  # again, as the one that we waited for may have failed
                _take_what_is_near(manifest, request.peers)
                if names := cache.missing(manifest):
                    download.Download(client, manifest, names, request.image).run()
            except BaseException:
                cache.settle(manifest)
                raise
    copying.require_all(manifest, cache.settle(manifest))


def _take_what_is_near(manifest: Manifest, addresses: list[str]) -> None:
    copying.move_in(manifest)
    if not cache.missing(manifest):
        return
    group = [*map(peers.member, addresses)]
    others = group + nearby.everyone()
    offers = peers.together(partial(e.answer, "offer", manifest, holds.GC_SECONDS) for e in others)
    for other, blobs in zip(others, offers, strict=True):
        try:
            copying.take(copying.Stock(manifest, blobs or {}), other)
        except Failure:
            if other in group:  # a fault of the fabric is no reason to download 130 GB again
                raise


# The RPCs that another host calls.


def known(request: protocol.Source) -> Manifest | None:
    return cache.known(request)


def offer(request: Manifest) -> dict[str, str]:
    if blobs := cache.blobs(request.checked()):
        holds.hold(request.model, request.commit)
        if not cache.pinned(protocol.Source(request.model, request.commit)):
            cache.pin(dataclasses.replace(request, revision=request.commit))
    return blobs


def expect(request: copying.Stock) -> dict[str, list[Span]]:
    """What the hub once listed for a commit stands, so no other host can replace a whole file."""
    manifest = request.manifest.checked()
    if (own := cache.pinned(protocol.Source(manifest.model, manifest.commit))) and own.listed:
        manifest = dataclasses.replace(own, revision=manifest.revision)
    holds.hold(manifest.model, manifest.commit)
    cache.pin(manifest)
    cache.look_again(manifest)
    cache.expect(manifest)
    if not (gaps := copying.receive(copying.Stock(manifest, request.blobs))):
        cache.settle(manifest)
    return gaps


def settle(request: Manifest) -> None:
    cache.settle(request.checked())


def has_vocabulary() -> bool:
    file = cache.home() / paths.VOCABULARY
    return file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == VOCABULARY_SHA256


def _fetch_vocabulary(access: protocol.Hub) -> None:
    """Fetches it now. The engine would try at its first chat request, and answer 400 offline."""
    if has_vocabulary():
        return
    file, user = cache.home() / paths.VOCABULARY, ledger.account()
    try:
        reply = web.retry(lambda: web.request(VOCABULARY_URL, access.env, seconds=60), web.PATIENCE)
        if hashlib.sha256(content := web.body(reply)).hexdigest() != VOCABULARY_SHA256:
            raise Failure("Its SHA-256 is wrong.")
    except Failure as error:
        raise Failure(
            f"The harmony vocabulary could not be fetched. {error}\nYou may also copy "
            f"{VOCABULARY_URL} to {file}."
        ) from None
    ledger.make_folder(file.parent)
    ledger.note("host", "download", file)
    system.write(file, content, owner=(user.pw_uid, user.pw_gid))
