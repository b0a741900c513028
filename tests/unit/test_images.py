"""Pulling and copying images, on in-memory hosts."""

import os

import pytest

from lab.memory.requests import IMAGE
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import registry
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure


def pulls(host):
    return sum(step.startswith("run docker pull") for step in host.steps)


def pull(host, *peers, job="pull"):
    return host.start("pull", protocol.Pull(IMAGE, [each.address for each in peers]), job=job)


def send(head, peer):
    pull(head, peer).result()
    return head.verb("send-image", protocol.Pull(IMAGE, [peer.address]), job="send-image-0")


def test_an_image_is_pulled_once_and_copied(pair):
    head, peer = pair
    assert send(head, peer) == {"warnings": []}
    assert (pulls(head), pulls(peer), peer.docker.images) == (1, 0, {IMAGE})


def test_several_models_that_pull_one_image_pull_it_once(pair):
    head, _ = pair
    started = [pull(head, job=f"pull-{name}") for name in ("chat", "code", "small")]
    assert len({each.result()["fingerprint"] for each in started}) == pulls(head) == 1


def test_the_peer_pulls_for_itself_when_the_copy_lacks_layers(pair):
    head, peer = pair
    head.docker.saves_whole = False
    assert "pulled it from its registry instead" in send(head, peer)["warnings"][0]
    assert (pulls(peer), peer.docker.images, peer.docker.broken) == (1, {IMAGE}, set())


def test_what_a_failed_load_left_is_not_trusted_by_the_next_up(pair):
    head, peer = pair
    head.docker.saves_whole, peer.docker.registry_error = False, "unauthorized"
    with pytest.raises(Failure, match=r"(?s)left it incomplete.*could not pull it either"):
        send(head, peer)
    peer.docker.images, peer.docker.broken = {IMAGE}, {IMAGE}
    head.docker.saves_whole = True
    send(head, peer)
    assert peer.docker.broken == set()


@pytest.mark.parametrize("whole", [True, False])
def test_a_new_head_takes_the_image_from_a_peer_if_it_can(pair, whole):
    head, peer = pair
    peer.docker.images, peer.docker.saves_whole = {IMAGE}, whole
    pull(head, peer).result()
    assert (pulls(head), head.docker.images, head.docker.broken) == (not whole, {IMAGE}, set())


@pytest.mark.parametrize("begins", [0, 0.5], ids=["before the job", "during it"])
def test_a_pull_outlasts_systemd_executing_itself_anew(pair, begins):
    head, _ = pair
    clock, programs = head.world.scheduler, dict(head.programs)
    away_from = clock.now + begins

    def slow_docker(process):
        head.sleep(10 if process.argv[1] == "pull" else 0)
        return programs["docker"](process)

    def systemd(process):
        if 0 <= clock.now - away_from < 5:
            return process.fail("Failed to connect to system scope bus: Connection refused")
        return programs[process.argv[0]](process)

    head.programs |= {"docker": slow_docker, "systemctl": systemd, "systemd-run": systemd}
    assert pull(head).result()["fingerprint"]
    assert pulls(head) == 1


def test_docker_hub_is_asked_for_nothing_but_the_pull(pair):
    head, _ = pair
    for image in ("haproxy:3", "prom/prometheus:v3", "docker.io/library/haproxy:3", IMAGE):
        head.verb("pull", protocol.Pull(image))
    asked = [step.split()[-1] for step in head.steps if "docker manifest" in step]
    assert (asked, pulls(head)) == ([IMAGE], 4)


def test_an_index_that_docker_cannot_read_is_pulled_by_its_digest(pair):
    head, _ = pair
    docker, names = head.docker, []

    def docker_29_5(process):
        match process.argv[1:]:
            case ["pull", image] if "@" not in image:
                return process.fail(f"error from registry: {registry.BAD_INDEX}\n")
            case ["tag", _, name]:
                return docker.images.add(name)
            case ["rmi", name] if "@" in name:  # as the containerd store does
                return docker.images.clear()
            case ["pull", image]:
                names.append(image)
        return docker(process)

    head.programs["docker"] = docker_29_5
    assert pull(head).result()["fingerprint"]
    assert [each.partition("@")[:2] for each in names] == [(IMAGE.partition(":")[0], "@")]


def test_progress_is_read_from_what_docker_draws():
    a, b, c = (letter * 12 for letter in "abc")
    screen = registry.Screen({f"sha256:{a}1": 4000, f"sha256:{b}1": 9000, f"sha256:{c}1": 500})
    screen.feed(f"1.0: Pulling from x\r\n{c}: Already exists \r\x1b[1A\x1b[2K{a}: Downloa")
    screen.feed(f"d complete \r\x1b[1B{b}: Downloading [==>    ]  1.5kB/9kB\r")
    assert (screen.done, screen.total, screen.messages) == (5500, 13000, ["1.0: Pulling from x"])


@pytest.fixture
def linked(pair, monkeypatch):
    head, other = pair
    remote = head.module("cluster.peers").member(other.address)
    monkeypatch.setattr(head.module("cluster.nearby"), "linked", lambda _: remote)
    return pair


def share(head):
    return head.verb("share-image", protocol.ShareImage(protocol.Pull(IMAGE), "b"), job="share")


def test_a_head_outside_the_group_gets_the_image_without_pulling(linked):
    head, other = linked
    assert share(head) == {}
    assert pull(other).result() == pull(head).result()
    assert (pulls(head), pulls(other)) == (1, 0)


@pytest.mark.parametrize("why", ["another architecture", "unreachable", "a bad copy"])
def test_it_pulls_for_itself_if_the_copy_will_not_do(linked, monkeypatch, why):
    head, other = linked
    if why == "another architecture":
        monkeypatch.setattr(head.module("host.docker"), "architecture", lambda: "riscv64")
    other.reachable, head.docker.saves_whole = why != "unreachable", why != "a bad copy"
    assert bool(share(head)) == (why != "another architecture")
    pull(other).result()
    assert (pulls(other), other.docker.images, other.docker.broken) == (1, {IMAGE}, set())


def test_an_image_is_awaited_only_until_it_is_here(pair):
    head, _ = pair
    is_awaited = head.module("artifacts.images").is_awaited
    assert not is_awaited()
    head.module("artifacts.holds").keep_only({(IMAGE, "")})
    assert is_awaited()
    pull(head).result()
    assert not is_awaited()


@pytest.mark.parametrize("ends", ["the run", "the pull"])
def test_an_early_pull_lasts_no_longer_than_it_is_of_use(pair, ends):
    head, _ = pair

    def slow_docker(process):
        head.sleep(60 if process.argv[1] == "pull" else 0)
        return head.docker(process)

    head.programs["docker"] = slow_docker
    program = head.verb("begin-pull", protocol.Pull(IMAGE))["tether"]
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w") as controller:
        early = head.spawn([paths.NODE, *program])
        early.stdin = stdin
        head.sleep(5)
        assert (pulls(head), early.returncode) == (1, None)
        if ends == "the run":
            controller.close()
        assert head.wait(lambda: early.returncode == 0, 60 if ends == "the pull" else 1)
    head.sleep(60)
    noted = bool(head.module("host.ledger").read().find("image", IMAGE))
    assert (IMAGE in head.docker.images, noted) == (ends != "the run",) * 2
    assert (head.verb("begin-pull", protocol.Pull(IMAGE)) == {}) == (ends != "the run")


def test_nothing_is_pulled_early_that_a_peer_has(pair):
    head, peer = pair
    assert peer.verb("find-image", protocol.Pull(IMAGE)) == {"lacking": True}
    peer.docker.images.add(IMAGE)
    assert peer.verb("find-image", protocol.Pull(IMAGE)) == {"lacking": False}
    assert head.verb("begin-pull", protocol.Pull(IMAGE, [peer.name])) == {}
