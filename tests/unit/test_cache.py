"""Fetching into the user's Hugging Face cache, and purging only what was ours."""

import os
import types
from pathlib import Path

import pytest

from lab.hub import TAG, TAGGED, Trouble
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, download, weights
from trtllm_deploy.node.host import ledger, system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

SHARD = "model-00001-of-00002.safetensors"


class Host:
    """Runs `fetch` against the stand-in hub. `store` lays files out as the user's `hf` would."""

    def __init__(self, server):
        self.server, self.downloaded = server, []

    def store(self, revision, names=None):
        commit, files = self.server.hub.snapshot(TAGGED, revision)
        folder = cache.snapshot(TAGGED, commit)
        for name in files if names is None else names:
            blob = folder.parent.parent / "blobs" / files[name].etag
            if not blob.exists():
                system.write(blob, b"".join(files[name].read(0, files[name].size)))
            system.link(folder / name, os.path.relpath(blob, folder))
        return folder

    def user_downloads(self, revision="main", names=None):
        folder = self.store(revision, names)
        system.write(folder.parent.parent / "refs" / revision, folder.name)
        return folder

    def fetch(self, revision="main"):
        self.downloaded = []
        request = protocol.Fetch(protocol.Source(TAGGED, revision), "", self.server.access(), [])
        self.result = weights.fetch(request)
        return cache.snapshot(TAGGED, self.result["commit"])

    def go_offline(self):
        self.server.shutdown()
        self.server.server_close()

    def purge(self):
        for entry in ledger.read().entries:
            if entry.kind == "tree":
                system.remove(Path(entry.name))
        for entry in ledger.read().entries:
            if entry.kind == "weights":
                cache.purge(cache.hub() / entry.name, entry.detail)


@pytest.fixture
def host(claimed_home, model_hub, monkeypatch):
    host = Host(model_hub)

    def download_and_record(client, manifest, names, image, real=download.Download):
        host.downloaded += names
        return real(client, manifest, names, image)

    monkeypatch.setattr(download, "Download", download_and_record)
    return host


def contents():
    files = (each for each in cache.hub().rglob("*") if not each.is_dir())
    return {each: each.read_bytes() for each in files}


def test_a_second_fetch_needs_no_hub_and_downloads_nothing(host):
    folder = host.fetch()
    assert SHARD in host.downloaded
    host.go_offline()
    assert (host.fetch(), host.downloaded, host.result["warnings"]) == (folder, [], [])


def test_weights_that_destroy_kept_can_be_deployed_again_offline(host):
    folder = host.fetch()
    system.remove(paths.STATE)
    host.go_offline()
    assert (host.fetch(), host.downloaded) == (folder, [])


def test_the_users_commit_wins_over_the_hubs_newest(host):
    folder = host.store(TAG)
    system.write(folder.parent.parent / "refs/main", folder.name)
    assert (host.fetch(), host.downloaded) == (folder, [])


def test_the_users_copy_is_used_offline_with_a_warning(host):
    folder = host.user_downloads()
    host.go_offline()
    assert host.fetch() == folder
    assert "own index" in host.result["warnings"][0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda link: link.unlink(),
        lambda link: link.resolve().unlink(),
        lambda link: link.write_bytes(b"cut short"),
    ],
    ids=["link removed", "blob removed", "blob truncated"],
)
def test_a_damaged_shard_is_noticed_and_it_alone_is_fetched_again(host, damage):
    folder = host.fetch()
    pinned, whole = protocol.Weights(TAGGED, folder.name), contents()
    damage(folder / SHARD)
    assert cache.gaps(pinned) == [SHARD]
    host.fetch()
    assert (host.downloaded, cache.gaps(pinned), contents()) == ([SHARD], [], whole)


def test_completeness_goes_by_the_hubs_listing_and_not_by_the_folder(host):
    (host.user_downloads() / "tokenizer.json").unlink()
    host.fetch()
    assert host.downloaded == ["tokenizer.json"]


def test_a_download_that_claims_success_is_still_verified(host, monkeypatch):
    monkeypatch.setattr(download, "Download", lambda *_: types.SimpleNamespace(run=lambda: None))
    with pytest.raises(Failure, match="is incomplete"):
        host.fetch()


def test_a_full_disk_is_refused_before_the_download(host, monkeypatch):
    monkeypatch.setattr(system, "free_space", lambda _: 100)
    with pytest.raises(Failure, match=f"too full for {TAGGED}.*Free some space"):
        host.fetch()
    assert host.downloaded == []


def test_a_peer_is_offered_each_whole_file_with_its_blob(host):
    folder = host.fetch()
    (folder / SHARD).write_bytes(b"cut short")
    offered = cache.blobs(cache.known(protocol.Source(TAGGED)).only(["config.json", SHARD]))
    assert offered == {"config.json": (folder / "config.json").resolve().name}


def test_a_folder_is_held_to_its_own_index(host):
    folder = host.store("main")
    assert cache.gaps(protocol.Weights(str(folder))) == []
    (folder / SHARD).unlink()
    assert cache.gaps(protocol.Weights(str(folder))) == [SHARD]
    assert cache.gaps(protocol.Weights(str(folder / "typo"))) == [
        "config.json",
        "model.safetensors",
    ]


def test_purge_removes_all_of_a_repository_that_was_ours(host):
    host.fetch()
    host.fetch(TAG)
    host.purge()
    assert list(cache.hub().rglob("*")) == []


@pytest.mark.parametrize(
    ("revision", "names"),
    [("main", None), ("main", ["config.json", SHARD]), (TAG, None)],
    ids=["the same snapshot", "a part of it", "another that shares blobs"],
)
def test_purge_leaves_exactly_what_the_user_had(host, revision, names):
    host.user_downloads(revision, names)
    before = contents()
    host.fetch()
    host.purge()
    assert contents() == before


def test_purge_keeps_what_the_user_added_to_our_repository(host):
    ours = host.fetch()
    theirs = host.user_downloads(TAG)
    before = {each: each.read_bytes() for each in theirs.iterdir()}
    host.purge()
    assert not ours.exists()
    assert {each: each.read_bytes() for each in theirs.iterdir()} == before


def test_purge_keeps_what_the_user_downloaded_after_our_download_failed(host):
    host.server.hub.troubles.append(Trouble(f"HEAD .*{SHARD}", "400"))
    with pytest.raises(Failure, match="400"):
        host.fetch()
    folder = host.user_downloads()
    host.purge()
    assert (folder / SHARD).is_file()


def test_fetch_reports_the_size_of_a_model_and_of_a_folder(host):
    folder = host.fetch()
    size = sum(file.size for file in host.server.hub.snapshot(TAGGED)[1].values())
    request = protocol.Fetch(protocol.Source(str(folder)), "", host.server.access(), [])
    assert host.result["bytes"] == weights.fetch(request)["bytes"] == size


def test_a_link_out_of_the_cache_never_costs_the_user_the_file(host, claimed_home):
    outside = claimed_home / "my.safetensors"
    outside.write_text("mine")
    system.link(host.user_downloads() / SHARD, outside)
    host.fetch()
    host.purge()
    assert outside.read_text() == "mine"
