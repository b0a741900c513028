"""Downloading weights from the stand-in hub on loopback, while things go wrong."""

import contextlib
import random
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.hub import GATED, TAG, TAGGED, TOKEN, Trouble
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, download, hub, uplink, weights
from trtllm_deploy.node.artifacts.partials import Partial
from trtllm_deploy.node.host import docker, system
from trtllm_deploy.node.hub import web
from trtllm_deploy.node.protocol.errors import Absent, Failure

pytestmark = pytest.mark.usefixtures("claimed_home")
SHARD = "model-00001-of-00002.safetensors"
CDN = "GET /xet-bridge"


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between retries, which take no real time."""
    taken = []
    clock = types.SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(web, "time", clock)
    monkeypatch.setattr(download, "time", clock)
    monkeypatch.setattr(download, "CONNECTIONS", 1)
    return taken


def fetch(server, model=TAGGED, revision="main", token="", mirror=""):
    """Returns the snapshot, once it has checked every byte of it."""
    access = protocol.Hub(token, {"HF_ENDPOINT": server.access().env["HF_ENDPOINT"] + mirror})
    result = weights.fetch(protocol.Fetch(protocol.Source(model, revision), "", access, []))
    folder = cache.snapshot(model, result["commit"])
    for name, file in server.hub.snapshot(model, revision)[1].items():
        assert (folder / name).read_bytes() == b"".join(file.read(0, file.size))
        assert (folder / name).resolve() == folder.parents[
            1
        ] / "blobs" / file.etag  # as `hf` has it
    assert not list(folder.parents[1].glob("blobs/trtllm-*"))
    return folder


def on_cdn(server):
    time.sleep(0.05)  # a request is recorded after its reply
    return [each for each in server.hub.requests if "xet-bridge" in each.path]


def shard_bytes(server):
    return sum(file.size for file in server.hub.snapshot(TAGGED)[1].values() if file.noise)


@pytest.mark.parametrize("mirror", ["", "/mirror"])
def test_empty_identical_and_oddly_named_files_arrive(model_hub, mirror):
    assert (fetch(model_hub, "lab/Odd-Names", mirror=mirror) / "__init__.py").is_file()


def test_the_token_is_not_sent_to_the_cdn(model_hub):
    fetch(model_hub, GATED, token=TOKEN)
    assert [each.authorized for each in on_cdn(model_hub)] == [False, False]


def test_files_that_another_revision_has_are_not_downloaded_again(model_hub):
    fetch(model_hub)
    fetch(model_hub, revision=TAG)
    asked = [each.path for each in model_hub.hub.requests if each.method == "GET"]
    assert sum("resolve-cache" in path and "tokenizer.json" in path for path in asked) == 1


def test_two_slots_that_fetch_one_model_download_it_once(model_hub):
    with ThreadPoolExecutor() as pool:
        list(pool.map(fetch, [model_hub] * 3))
    assert len(on_cdn(model_hub)) == 2


@pytest.mark.parametrize("kind", ["cut", "silent"])
def test_a_connection_that_keeps_breaking_gets_there(model_hub, pauses, monkeypatch, kind):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(download, "PIECE_BYTES", 100)
    model_hub.hub.troubles.append(Trouble(CDN, kind, amount=300, times=2))
    fetch(model_hub)
    assert sum(each.sent for each in on_cdn(model_hub)) == shard_bytes(model_hub)


def test_a_moving_download_outlasts_the_patience(model_hub, pauses):
    for _ in range(4):  # 3.5 minutes of errors before each 200 bytes
        model_hub.hub.troubles += [Trouble(CDN, "502", times=11), Trouble(CDN, "cut", amount=200)]
    fetch(model_hub)
    assert sum(pauses) > web.PATIENCE


def test_a_failed_download_keeps_its_bytes_and_the_next_resumes(model_hub, pauses):
    model_hub.hub.troubles += [Trouble(CDN, "cut", amount=700), Trouble(CDN, "500", times=999)]
    with pytest.raises(Absent, match=r"(?s)answered 500.*`pulumi up` resumes"):
        fetch(model_hub)
    assert pauses[:7] == [1, 2, 4, 8, 16, 30, 30]
    manifest = cache.known(protocol.Source(TAGGED))
    assert cache.lacking(manifest) == shard_bytes(model_hub) - 700
    model_hub.hub.troubles.clear()
    fetch(model_hub)
    assert sum(r.sent for r in on_cdn(model_hub) if r.status < 300) == shard_bytes(model_hub)


def test_what_hf_left_unfinished_is_not_counted_used_or_removed(model_hub):
    manifest = hub.listing(protocol.Source(TAGGED), model_hub.access())
    etag = model_hub.hub.snapshot(TAGGED)[1][SHARD].etag
    theirs = cache.hub() / cache.folder_name(TAGGED) / "blobs" / f"{etag}.incomplete"
    system.write(theirs, bytes(900))
    assert cache.lacking(manifest) == manifest.size(manifest.files)
    fetch(model_hub)
    assert theirs.read_bytes() == bytes(900)


@pytest.mark.parametrize("kept", [500, 5000], ids=["damaged", "too long"])
def test_a_kept_part_that_is_wrong_is_downloaded_again(model_hub, kept):
    manifest = hub.listing(protocol.Source(TAGGED), model_hub.access())
    cache.partial(manifest, SHARD).write(0, [bytes(kept)])
    assert (fetch(model_hub) / SHARD).is_file()


def test_wrong_bytes_never_reach_the_snapshot(model_hub):
    model_hub.hub.troubles.append(Trouble(CDN, "corrupt", times=99))
    with pytest.raises(Failure, match="wrong SHA-256"):
        fetch(model_hub)
    assert SHARD in cache.missing(cache.known(protocol.Source(TAGGED)))


def test_a_server_that_ignores_range_does_not_spoil_a_resumed_file(model_hub, pauses):
    shard = f"GET /mirror/.*{SHARD}"
    model_hub.hub.troubles += [Trouble(shard, "cut", amount=700), Trouble(shard, "whole")]
    fetch(model_hub, mirror="/mirror")
    assert [each.times for each in model_hub.hub.troubles] == [0, 0]


def test_the_wait_that_a_429_asks_for_is_kept(model_hub):
    model_hub.hub.troubles.append(Trouble("revision", "429", amount=1))
    fetch(model_hub)
    assert [each.status for each in model_hub.hub.requests].count(429) == 1


@pytest.mark.parametrize("where", ["revision", "HEAD", "GET .*/resolve/", CDN])
def test_server_errors_are_retried_at_each_stage(model_hub, pauses, where):
    model_hub.hub.troubles += [Trouble(where, "500"), Trouble(where, "503", amount=45)]
    fetch(model_hub)
    assert pauses == [1, 46]


def after_a_range(monkeypatch, action):
    """Does it once, when the first of many ranges of a shard has been asked for."""
    monkeypatch.setattr(download, "RANGE_BYTES", 300)
    pending, real = [action], web.request

    def request(url, env, **options):
        reply = real(url, env, **options)
        if "xet-bridge" in reply.url and pending:
            pending.pop()()
        return reply

    monkeypatch.setattr(web, "request", request)


def resolved(server):
    return sum(each.method == "GET" and each.status == 302 for each in server.hub.requests)


def test_a_signed_link_serves_each_range_until_it_expires(model_hub, pauses, monkeypatch):
    after_a_range(monkeypatch, lambda: setattr(model_hub.hub, "signature", 1))
    fetch(model_hub)
    refused = [each.status for each in on_cdn(model_hub) if each.status > 299]
    assert (refused, resolved(model_hub), pauses) == ([403], 2 + 1, [])
    assert sum(r.sent for r in on_cdn(model_hub) if r.status < 300) == shard_bytes(model_hub)


@pytest.mark.parametrize("status", ["401", "403", "410"])
@pytest.mark.parametrize(("served", "refused"), [(0, 3), (1, 12)])
def test_a_download_outlasts_the_cdns_refusals(model_hub, pauses, status, served, refused):
    model_hub.hub.troubles += [Trouble(CDN, "", times=served), Trouble(CDN, status, times=refused)]
    fetch(model_hub, GATED, token=TOKEN)
    assert model_hub.hub.troubles[1].times == 0


def test_a_cdn_that_is_blocked_is_named_in_seconds(model_hub, pauses):
    model_hub.hub.troubles.append(Trouble(CDN, "403", times=999))
    with pytest.raises(Failure, match=r"answered 403.*Check any proxy or firewall"):
        fetch(model_hub)
    assert sum(pauses) < 10


@pytest.mark.parametrize("renewed_after", [0, 5], ids=["at once", "after a while"])
def test_a_login_that_is_renewed_meanwhile_is_used(model_hub, pauses, monkeypatch, renewed_after):
    def expire():
        model_hub.hub.tokens = {"hf_oauth_2": TOKEN}
        model_hub.hub.signature += 1
        sleep(0)

    def sleep(seconds):
        pauses.extend(filter(None, [seconds]))
        if len(pauses) == renewed_after:
            system.write(cache.home() / "token", "hf_oauth_2")

    model_hub.hub.tokens = {"hf_oauth_1": TOKEN}
    system.write(cache.home() / "token", "hf_oauth_1")
    monkeypatch.setattr(web.time, "sleep", sleep)
    after_a_range(monkeypatch, expire)
    fetch(model_hub, GATED)
    assert len(pauses) == renewed_after


def test_a_public_model_goes_on_without_a_token_that_has_expired(model_hub, pauses, monkeypatch):
    model_hub.hub.tokens = {"hf_oauth_1": TOKEN}
    after_a_range(monkeypatch, model_hub.hub.tokens.clear)
    fetch(model_hub, token="hf_oauth_1")
    assert (model_hub.hub.tokens, pauses) == ({}, [])


def test_a_file_over_50_gb_is_asked_for_in_ranges(model_hub, pauses, monkeypatch):
    monkeypatch.setattr(system, "free_space", lambda _: 10**12)
    monkeypatch.setattr(download, "RANGE_BYTES", 1000)
    model_hub.hub.troubles += [Trouble(CDN, "", times=3), Trouble(CDN, "404", times=9)]
    with pytest.raises(Failure, match="answered 404"):
        fetch(model_hub, "lab/One-Huge-File")
    manifest = cache.known(protocol.Source("lab/One-Huge-File"))
    assert cache.partial(manifest, "model.safetensors").gaps()[0][0] == 3000


def test_one_file_comes_over_every_connection(model_hub, monkeypatch):
    monkeypatch.setattr(download, "LAST_RANGE_BYTES", 50)
    together, real = threading.Barrier(download.CONNECTIONS), download.Download._fetch

    def waits_for_the_others(self, wanted):
        if wanted.file.name == SHARD and not together.broken:
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait(30)
                met.append(wanted.start)
                together.abort()
        real(self, wanted)

    met = []
    monkeypatch.setattr(download.Download, "_fetch", waits_for_the_others)
    fetch(model_hub)
    assert met
    assert sum(each.sent for each in on_cdn(model_hub)) == shard_bytes(model_hub)


def test_a_server_that_never_takes_ranges_sends_each_file_whole(model_hub, monkeypatch):
    monkeypatch.setattr(download, "LAST_RANGE_BYTES", 50)
    model_hub.hub.troubles.append(Trouble(CDN, "whole", times=999))
    fetch(model_hub)
    assert len(on_cdn(model_hub)) <= download.CONNECTIONS + 2


@pytest.mark.parametrize("seed", range(10))
def test_ranges_that_arrive_in_any_order_make_the_file(tmp_path, seed):
    chance = random.Random(seed)
    content = chance.randbytes(chance.randint(1, 300)) + b"[0 999]"
    part, lacking = Partial(tmp_path / "part", len(content)), set(range(len(content)))
    while lacking:
        start = chance.randrange(len(content))
        part.write(start, [piece := content[start : start + chance.randrange(80)]])
        lacking -= set(range(start, start + len(piece)))
        assert {at for gap in part.gaps() for at in range(*gap)} == lacking
    part.finish(tmp_path / "whole")
    assert (tmp_path / "whole").read_bytes() == content


def test_memory_does_not_grow_with_the_file(model_hub, monkeypatch):
    model_hub.hub.shard_bytes = 24 << 20
    monkeypatch.setattr(download, "RANGE_BYTES", 20 << 20)
    request = protocol.Fetch(protocol.Source(TAGGED), "", model_hub.access(), [])
    hub.listing(request.source, request.hub)  # the stand-in makes its noise now
    tracemalloc.start()
    try:
        assert weights.fetch(request)["bytes"] > 48 << 20
        assert tracemalloc.get_traced_memory()[1] < 16 << 20  # with the stand-in's own buffers
    finally:
        tracemalloc.stop()


def test_weights_take_one_connection_until_the_image_is_here(monkeypatch):
    images, turns = {}, []
    monkeypatch.setattr(docker, "fingerprint", images.get)
    monkeypatch.setattr(uplink, "LOOK_SECONDS", 0)

    def second_download():
        with uplink.Uplink("org/image:1").turn(10**9):
            turns.append(dict(images))

    with ThreadPoolExecutor() as pool, uplink.Uplink("org/image:1").turn(10**9):
        waiting = pool.submit(second_download)
        with uplink.Uplink("org/image:1").turn(1000):
            time.sleep(0.3)
        images["org/image:1"] = "here"
        waiting.result(10)
    assert turns == [images]
