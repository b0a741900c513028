"""Pins a model to a commit, downloads it once, and copies it to the other hosts over the fabric."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

from .. import protocol
from ..cluster import peers
from ..host import ledger, system
from ..hub import Client, web
from ..protocol import paths
from ..protocol.errors import Failure
from . import cache, copying, download, holds, hub

VOCABULARY_URL = "https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken"
VOCABULARY_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"


def fetch(request: protocol.Fetch) -> dict[str, object]:
    """Returns the fields of `Weights`, and also "bytes", the size of what the engine reads."""
    source, commit, warnings = request.source, "", []
    folder = Path(source.model)
    if not source.is_folder:
        client = hub.client(request.hub, web.PATIENCE)
        with holds.lock(source.model):
            manifest = dataclasses.replace(_pin(request, client), revision=source.revision)
            _gather(request, manifest, client)
        warnings = client.warnings
        if not manifest.listed:
            warnings.append(
                f"The hub did not list {source.model}, so the cached copy was checked against its "
                "own index only."
            )
        commit, folder = manifest.commit, cache.snapshot(manifest.model, manifest.commit)
    harmony = json.loads(system.read(folder / "config.json") or "{}").get("model_type") == "gpt_oss"
    if harmony:
        _fetch_vocabulary(request.hub)
    names = hub.needed([each.name for each in folder.glob("*") if each.is_file()])
    size = sum((folder / name).stat().st_size for name in names)
    pinned = protocol.Weights(source.model, commit, harmony)
    return dataclasses.asdict(pinned) | {"bytes": size, "warnings": warnings}


def _pin(request: protocol.Fetch, client: Client) -> protocol.Manifest:
    """A commit that any host has wins over the hub's newest, which may be another 130 GB."""
    source = request.source
    found = [cache.known(source)]
    if not (found[0] and found[0].listed):
        answers = peers.ask_all(request.peers, "known", source)
        found += protocol.decode(list[protocol.Manifest], answers)
    best = max(filter(None, found), key=lambda each: each.listed, default=None)
    if best is None:
        return hub.wanted(client.files(source))
    if not best.listed:
        with contextlib.suppress(Failure):
            return hub.listing(protocol.Source(source.model, best.commit), request.hub)
    return best


def _gather(request: protocol.Fetch, manifest: protocol.Manifest, client: Client) -> None:
    """Takes the missing files from peers that have them, and the rest from the hub."""
    names = _expect(manifest)
    try:
        for peer in request.peers:
            if names:
                copying.take(manifest.only(names), peer)
                names = cache.missing(manifest)
        if names:
            with copying.forwarding(manifest, request.peers):
                download.Download(client, manifest, names, request.image).run()
    finally:
        names = cache.settle(manifest)
    _require_all(manifest, names)


def _require_all(manifest: protocol.Manifest, missing: list[str]) -> None:
    if missing:
        raise Failure(
            f"{manifest.model} is incomplete: {', '.join(missing[:3])} did not arrive whole. "
            "Run `pulumi up` again."
        )


def send_weights(request: protocol.Send) -> None:
    weights, peer = request.weights, request.peer
    if not weights.commit:  # a folder, which the user has put on every host
        return
    manifest = cache.known(protocol.Source(weights.model, weights.commit))
    if manifest is None:
        raise Failure(f"{weights.model} is gone from the head. Run `pulumi up --refresh`.")
    holds.hold(weights.model, weights.commit)
    copying.send(manifest, peer)


def known(request: protocol.Source) -> protocol.Manifest | None:
    return cache.known(request)


def offer(request: protocol.Manifest) -> list[str]:
    holds.hold(request.model, request.commit)
    return cache.parts(request, list(request.files))


def expect(request: protocol.Manifest) -> list[str]:
    if not (names := _expect(request)):
        settle(request)
    return names


def _expect(manifest: protocol.Manifest) -> list[str]:
    holds.hold(manifest.model, manifest.commit)
    return cache.expect(manifest)


def settle(request: protocol.Manifest) -> None:
    with contextlib.suppress(OSError):
        (cache.hub() / cache.PARTIAL).rmdir()  # rrsync makes it whether or not it is needed
    _require_all(request, cache.settle(request))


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
