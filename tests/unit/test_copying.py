"""How weights are dealt out to streams and links. Lab tests run the real rsync."""

from pathlib import Path

import pytest

from lab.hub import TAGGED, Trouble
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, copying, download, transfer, weights
from trtllm_deploy.node.cluster import peers
from trtllm_deploy.node.host import system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Absent, Failure

PEER, SECOND = "192.168.200.13", "192.168.201.13"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


class Peer:
    """Records each round of rsyncs as {address: names}, and has what they carried."""

    def __init__(self):
        self.rounds, self.dead, self.settled = [], set(), 0

    @property
    def files(self):
        return {name for each in self.rounds for names in each.values() for name in names}

    def ask(self, _address, question, request, _seconds=0):
        if PEER in self.dead:
            raise Absent("spark-b does not answer")
        self.settled += question == "settle"
        return sorted(set(request.files) - self.files) if question == "expect" else None

    def rsync(self, _what, pipelines, _total):
        streams = {}
        for (argv,) in pipelines:
            listing = next(each for each in argv if each.startswith("--files-from="))
            parts = Path(listing.partition("=")[2]).read_text().splitlines()
            address = argv[argv.index("--rsh") + 1].partition("-oHostName=")[2]
            streams.setdefault(address, []).extend(Path(p).name for p in parts if "snapshots" in p)
        if self.dead & streams.keys():
            raise Failure("Connection timed out")
        self.rounds.append(streams)


@pytest.fixture
def peer(claimed_home, monkeypatch):
    members = [
        protocol.Peer(name, "ada", 22, "", {"a": f"192.168.200.{n}/24", "b": f"192.168.201.{n}/24"})
        for name, n in (("spark-a", 12), ("spark-b", 13))
    ]
    system.save(paths.PEERS, members)
    peer = Peer()
    monkeypatch.setattr(peers, "ask", peer.ask)
    monkeypatch.setattr(transfer, "side_by_side", peer.rsync)
    monkeypatch.setattr(copying, "STREAM_BYTES", 1000)
    return peer


def fetch(server, *addresses):
    result = weights.fetch(
        protocol.Fetch(protocol.Source(TAGGED), "", server.access(), [*addresses])
    )
    return protocol.Send(protocol.Weights(TAGGED, result["commit"]), PEER)


def test_both_links_carry_a_part_and_no_file_goes_twice(peer, model_hub):
    weights.send_weights(fetch(model_hub))
    (streams,) = peer.rounds
    assert list(streams) == [PEER, SECOND]
    assert sorted(streams[PEER] + streams[SECOND]) == sorted(
        cache.known(protocol.Source(TAGGED)).files
    )


def test_a_dead_second_link_leaves_the_copy_to_the_first(peer, model_hub):
    peer.dead.add(SECOND)
    weights.send_weights(fetch(model_hub))
    assert ([list(each) for each in peer.rounds], peer.files >= set(SHARDS)) == ([[PEER]], True)


def test_streams_get_about_the_same_bytes():
    files = {f"shard-{number}": 5 * 10**9 for number in range(27)} | {"config.json": 900}
    shares = copying._deal(protocol.Manifest("org/model", "a", files))
    assert sorted(len(each) for each in shares) == [4, 4, 5, 5, 5, 5]


def test_a_shard_is_sent_while_the_next_still_downloads(peer, model_hub, monkeypatch):
    def second_waits_for_the_copy(self, name, real=download.Download._file):
        assert name != SHARDS[1] or system.wait(lambda: SHARDS[0] in peer.files, 20)
        real(self, name)

    monkeypatch.setattr(download.Download, "_file", second_waits_for_the_copy)
    send = fetch(model_hub, PEER)
    rounds = len(peer.rounds)
    weights.send_weights(send)
    assert (len(peer.rounds), peer.files >= set(SHARDS)) == (rounds, True)


def test_the_peer_is_told_when_the_download_fails(peer, model_hub):
    model_hub.hub.troubles.append(Trouble(f"HEAD .*{SHARDS[1]}", "400"))
    with pytest.raises(Failure, match="400"):
        fetch(model_hub, PEER)
    assert (peer.settled, SHARDS[1] in peer.files) == (1, False)


def test_a_folder_is_not_sent(peer):
    peer.dead.add(PEER)
    weights.send_weights(protocol.Send(protocol.Weights("/models/mine"), PEER))
    assert peer.rounds == []
