"""Copying weights between two hosts' real programs, with a script in place of ssh."""

import random
import shutil
import sys
from pathlib import Path

import pytest

from lab.hub import TAG, TAGGED, Trouble
from trtllm_deploy import node
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, copying, download, location, weights
from trtllm_deploy.node.artifacts.shipping import Shipment, Span
from trtllm_deploy.node.cluster import nearby, peers
from trtllm_deploy.node.host import system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
# `node`, with its files under another root.
PROGRAM = """#!{python} -IS
import os, pathlib, pwd, sys
sys.path.append({package!r})
from node import main
from node.host import ledger
from node.protocol import paths
for name, path in list(vars(paths).items()):
    if isinstance(path, pathlib.Path):
        setattr(paths, name, pathlib.Path({root!r}, path.relative_to("/")))
user = ("ada", "x", os.getuid(), os.getgid(), "", {root!r} + "/home", "/bin/sh")
ledger.account = lambda: pwd.struct_passwd(user)
sys.exit(main.main(sys.argv[1], sys.argv[2:]))
"""
# Its first argument is the cable. It keeps a copy of what is written to the host.
SSH = """#!/bin/sh
cable=$1; shift
[ -e {root}/dead-$cable ] && {{ echo Connection timed out >&2; exit 255; }}
[ "$1" = write-weights ] || exec {program} gate link "$*"
tee {root}/sent-$cable-$$ | {program} gate link "$*"
"""


def install(root):
    program, package = root / "usr/local/lib/trtllm-deploy/node", Path(node.__file__).parents[1]
    text = PROGRAM.format(python=sys.executable, package=str(package), root=str(root))
    system.write(program, text, 0o755)
    return program


class Peer:
    def __init__(self, root):
        self.root, self.hub = root, root / "home/.cache/huggingface/hub"
        (root / "home").mkdir(parents=True)
        system.save(root / "etc/trtllm-deploy/ledger.json", protocol.Ledger("trtllm/spark", "ada"))
        system.write(root / "ssh", SSH.format(root=root, program=install(root)), 0o755)
        self.remote = peers.Remote("spark-b", "b", [[str(root / "ssh"), each] for each in "12"])

    def sent(self, cable="*"):
        """The bytes of weights in each stream."""
        streams = sorted(self.root.glob(f"sent-{cable}-*"))
        return [len(each.read_bytes().partition(b"\n")[2]) for each in streams]

    def layout(self):
        return layout(self.hub)


def layout(hub):
    files = (each for each in hub.rglob("*") if not each.is_dir() and "trtllm" not in each.name)
    return {
        str(each.relative_to(hub)): each.readlink() if each.is_symlink() else each.read_bytes()
        for each in files
    }


@pytest.fixture
def peer(claimed_home, tmp_path_factory, monkeypatch):
    install(claimed_home.parent)
    made = Peer(tmp_path_factory.mktemp("peer"))
    monkeypatch.setattr(peers, "member", lambda _: made.remote)
    monkeypatch.setattr(nearby, "linked", lambda _: made.remote)
    monkeypatch.setattr(copying, "STREAM_BYTES", 1000)
    monkeypatch.setattr(copying, "STREAMS", 2)
    return made


def request(server, *addresses, revision="main", commit=""):
    source = protocol.Source(TAGGED, revision)
    return protocol.Fetch(source, "", server.access(), [*addresses], commit)


def size(server):
    return sum(file.size for file in server.hub.snapshot(TAGGED)[1].values())


def downloads(server):
    return [each for each in server.hub.requests if "/resolve/" in each.path]


def test_both_links_carry_half_and_the_peer_ends_with_the_same_cache(peer, model_hub):
    weights.fetch(request(model_hub))
    for _ in range(2):
        weights.fetch(request(model_hub, "b"))
    (first,), (second,) = peer.sent(1), peer.sent(2)
    assert (first + second, abs(first - second) < 2) == (size(model_hub), True)
    assert peer.layout() == layout(cache.hub())


def test_another_revision_brings_only_the_files_that_differ(peer, model_hub):
    weights.fetch(request(model_hub, "b"))
    weights.fetch(request(model_hub, "b", revision=TAG))
    blobs = (each for each in peer.hub.glob("*/blobs/*"))
    assert sum(peer.sent()) == sum(each.stat().st_size for each in blobs)
    assert peer.layout() == layout(cache.hub())


def test_a_dead_second_link_leaves_the_copy_to_the_first(peer, model_hub):
    (peer.root / "dead-2").touch()
    weights.fetch(request(model_hub, "b"))
    assert (peer.layout(), peer.sent(2)) == (layout(cache.hub()), [])


def test_a_broken_copy_resumes_where_it_was(peer, model_hub):
    weights.fetch(request(model_hub))
    manifest = cache.known(protocol.Source(TAGGED))
    peer.remote.ask("expect", copying.Stock(manifest, {}))
    order = protocol.encode(Shipment(TAGGED, manifest.commit, [Span(SHARDS[0], 100, 900)]))
    content = (cache.snapshot(TAGGED, manifest.commit) / SHARDS[0]).read_bytes()
    system.write(peer.root / "stream", f"{order}\n".encode() + content[100:600])
    cut = system.attempt(
        "sh", "-c", '"$0" 1 write-weights <"$1"', peer.root / "ssh", peer.root / "stream"
    )
    assert "closed early" in cut.stderr
    weights.fetch(request(model_hub, "b"))
    assert (sum(peer.sent()), peer.layout()) == (size(model_hub), layout(cache.hub()))


def test_a_shard_is_sent_while_the_next_still_downloads(peer, model_hub, monkeypatch):
    def second_waits_for_the_copy(self, wanted, real=download.Download._fetch):
        if wanted.file.name == SHARDS[1]:
            assert system.wait(lambda: sum(peer.sent()) >= 1024, 60)
        real(self, wanted)

    monkeypatch.setattr(download.Download, "_fetch", second_waits_for_the_copy)
    weights.fetch(request(model_hub, "b"))
    assert (sum(peer.sent()), peer.layout()) == (size(model_hub), layout(cache.hub()))


def test_a_new_head_takes_the_commit_and_the_files_of_its_peer(peer, model_hub):
    tagged = weights.fetch(request(model_hub, "b", commit=model_hub.hub.snapshot(TAGGED, TAG)[0]))
    shutil.rmtree(cache.hub())
    shutil.rmtree(paths.MANIFESTS)
    model_hub.hub.requests.clear()
    assert weights.fetch(request(model_hub, "b")) == tagged
    assert (layout(cache.hub()), model_hub.hub.requests) == (peer.layout(), [])


def test_the_peer_disowns_what_never_came_when_the_download_fails(peer, model_hub):
    model_hub.hub.troubles.append(Trouble("GET /xet-bridge", "400", times=99))
    with pytest.raises(Failure, match="400"):
        weights.fetch(request(model_hub, "b"))
    record = peer.root / "etc/trtllm-deploy/ledger.json"

    def noted():
        entries = system.load(protocol.Ledger, record).entries
        return [SHARDS[0] in each.detail for each in entries if each.kind == "weights"]

    assert system.wait(lambda: noted() == [False], 60)


def test_a_peer_that_does_not_answer_fails_the_step_after_the_download(peer, model_hub):
    (peer.root / "dead-1").touch()
    with pytest.raises(Failure, match="spark-b does not answer"):
        weights.fetch(request(model_hub, "b"))
    assert not cache.missing(cache.known(protocol.Source(TAGGED)))


def test_another_replicas_head_gets_the_commit_and_the_files(peer, model_hub):
    shared = weights.share_weights(protocol.Share(request(model_hub), "spark-b"))
    assert shared == {"commit": model_hub.hub.snapshot(TAGGED)[0], "warnings": []}
    assert peer.layout() == layout(cache.hub())


def test_a_distant_head_gets_the_commit_at_once(peer, model_hub, monkeypatch):
    monkeypatch.setattr(nearby, "linked", lambda _: None)
    shared = weights.share_weights(protocol.Share(request(model_hub), "spark-b"))
    assert (shared["commit"], downloads(model_hub)) == (model_hub.hub.snapshot(TAGGED)[0], [])


def test_a_head_that_refuses_the_copy_downloads_for_itself(peer, model_hub):
    (peer.root / "dead-1").touch()
    (warning,) = weights.share_weights(protocol.Share(request(model_hub), "spark-b"))["warnings"]
    assert f"spark-b downloads {TAGGED} itself" in warning


def test_a_given_commit_wins_over_the_one_that_this_host_had_pinned(peer, model_hub):
    weights.fetch(request(model_hub))
    commit = model_hub.hub.snapshot(TAGGED, TAG)[0]
    assert weights.fetch(request(model_hub, commit=commit))["commit"] == commit
    assert weights.fetch(request(model_hub))["commit"] == commit


def test_hosts_that_share_a_folder_copy_nothing_and_leave_each_others_files(peer, model_hub):
    location.home().mkdir(parents=True)
    (peer.root / "home/.cache").symlink_to(location.home().parent)
    folder = cache.snapshot(TAGGED, weights.fetch(request(model_hub, "b"))["commit"])
    assert peer.sent() == []
    before = layout(cache.hub())
    cache.purge(folder, [each.name for each in folder.iterdir()])
    assert layout(cache.hub()) == before


@pytest.mark.parametrize("name", ["../../../../outside", "/outside"])
def test_a_name_that_leads_out_of_the_cache_is_refused(peer, name):
    stock = copying.Stock(protocol.Manifest(TAGGED, "a" * 40, {name: 0}), {name: ""})
    with pytest.raises(Failure, match="not a usable path"):
        peer.remote.ask("expect", stock)


def test_another_host_cannot_replace_a_whole_file(peer, model_hub):
    weights.fetch(request(model_hub, "b"))
    manifest, before = cache.known(protocol.Source(TAGGED)), peer.layout()
    other = protocol.Manifest(TAGGED, manifest.commit, {"config.json": 0, "extra.py": 0})
    assert peer.remote.ask("expect", copying.Stock(other, dict.fromkeys(other.files, ""))) == {}
    assert peer.layout() == before


@pytest.mark.parametrize("seed", range(20))
def test_every_byte_is_dealt_once_in_equal_shares(seed):
    chance = random.Random(seed)
    starts = {str(number): chance.randrange(50) for number in range(chance.randint(1, 6))}
    spans = [Span(name, at, at + chance.randint(1, 99)) for name, at in starts.items()]
    count = chance.randint(1, 8)
    shares = copying.deal(spans, count)

    def each_byte(spans):
        return [(each.name, at) for each in spans for at in range(each.start, each.stop)]

    assert [byte for share in shares for byte in each_byte(share)] == each_byte(spans)
    assert len(shares) <= count
    assert max(map(len, map(each_byte, shares))) == -(-len(each_byte(spans)) // count)
