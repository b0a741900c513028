"""`gc` on an in-memory host: what it shows, what it removes, and what it must leave."""

import dataclasses

import pytest

from lab.memory import requests
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

OLD, NEW = "org/image:1", "org/image:2"
HUB = "/home/ada/.cache/huggingface/hub"
FILES = {"config.json": 2, "model.safetensors": 200_000}


@pytest.fixture
def head(host):
    host.install()
    return host


def put(host, model, commit):
    """Lays a model out as a download does. Its revisions share the config."""
    repository = f"{HUB}/models--{model.replace('/', '--')}"
    for name, blob in (("config.json", "config"), ("model.safetensors", commit)):
        host.write(f"{repository}/blobs/{blob}", "{}".ljust(FILES[name]))
        entry = host.path(f"{repository}/snapshots/{commit}/{name}")
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.symlink_to(f"../../blobs/{blob}")
    return f"{repository}/snapshots/{commit}"


def fetch(host, image, model, commit="a"):
    host.verb("pull", protocol.Pull(image))
    manifest = host.module("protocol").Manifest(model, commit, FILES)
    if host.module("artifacts.weights").expect(
        host.module("artifacts.copying").Stock(manifest, {})
    ):
        put(host, model, commit)


def stage(host, image, model, commit="a", **fields):
    container, activate = requests.model(host, **fields)
    host.docker.images.discard(requests.IMAGE)
    fingerprint = host.module("host.docker").fingerprint(image)
    host.write(f"{paths.COMPILED}/{fingerprint}/kernel", "compiled")
    wanted = {"image": image, "fingerprint": fingerprint, "model": protocol.Weights(model, commit)}
    container = dataclasses.replace(container, id=protocol.digest(wanted), **wanted)
    host.verb("stage", container)
    return lambda: host.verb("activate", activate, job="activate", container=container.id)


def deploy(host, *what, **fields):
    fetch(host, *what)
    stage(host, *what, **fields)()


def states(host):
    return {each["name"]: each["state"] for each in host.verb("gc", protocol.Gc([]))["stored"]}


def everything(host):
    return protocol.Gc(
        [f"{e['kind']} {e['name']}" for e in host.verb("gc", protocol.Gc([]))["stored"]]
    )


def collect(host):
    """Asks for all that the host lists, and returns the names of what went but compile caches."""
    result = host.verb("gc", everything(host))
    assert result["problems"] == []
    return {each["name"] for each in result["removed"] if each["kind"] != "compiled"}


def test_what_an_earlier_release_used_goes_and_the_model_serves_on(head):
    deploy(head, OLD, "org/old")
    deploy(head, NEW, "org/new")
    before = head.snapshot()
    assert sorted(states(head).values()) == ["in use"] * 3 + ["unused"] * 3
    assert [each for each in head.snapshot() ^ before if "/trtllm-deploy.a." not in each] == []
    assert collect(head) == {OLD, "org/old@a"}
    assert list(states(head).values()) == ["in use"] * 3
    assert not head.path(f"{HUB}/models--org--old").exists()
    assert (head.serving().image, head.verb("inspect")["findings"]) == (NEW, [])


def test_only_what_the_user_agreed_to_goes(head):
    deploy(head, OLD, "org/old")
    deploy(head, NEW, "org/new")
    head.verb("gc", protocol.Gc([f"image {OLD}"]))
    assert (head.docker.images, states(head)["org/old@a"]) == ({NEW}, "unused")


def test_an_old_revision_goes_without_the_files_that_it_shares(head):
    deploy(head, OLD, "org/model", "a")
    deploy(head, OLD, "org/model", "b")
    (removed,) = head.verb("gc", everything(head))["removed"]
    assert (removed["name"], removed["size"]) == ("org/model@a", FILES["model.safetensors"])
    assert head.verb("inspect")["findings"] == []


def test_what_the_user_downloaded_stays_even_after_we_served_it(head):
    head.docker.images.add(OLD)
    put(head, "org/old", "a")
    deploy(head, OLD, "org/old")
    deploy(head, NEW, "org/new")
    assert collect(head) == set()
    assert (states(head)[OLD], states(head)["org/old@a"]) == ("yours", "yours")


@pytest.mark.parametrize(
    "adopt",
    [
        lambda host: host.docker.other_tags.update({OLD: ["mine:1"]}),
        lambda host: host.run("docker", "run", "--name", "mine", OLD, "true"),
        lambda host: host.module("host.ledger").note("host", "image", OLD, "another fingerprint"),
    ],
    ids=["tagged", "has a container", "replaced"],
)
def test_an_image_that_the_user_has_taken_over_stays(head, adopt):
    deploy(head, OLD, "org/model")
    deploy(head, NEW, "org/model")
    adopt(head)
    assert collect(head) == set()


def test_weights_that_are_served_as_a_folder_stay(head):
    deploy(head, OLD, "org/model")
    stage(head, OLD, f"{HUB}/models--org--model/snapshots/a", "")()
    assert collect(head) == set()


def test_the_release_to_roll_back_to_stays_at_every_moment_of_an_up(head):
    deploy(head, OLD, "org/old")
    fetch(head, NEW, "org/new")
    assert (collect(head), states(head)["org/new@a"], states(head)[NEW]) == (set(), "held", "held")
    activate = stage(head, NEW, "org/new", env={"ENGINE": "crashes"})
    assert collect(head) == set()
    with pytest.raises(Failure, match="previous release was restored"):
        activate()
    assert (collect(head), head.serving().image) == (set(), OLD)


@pytest.mark.parametrize("is_head", [True, False])
def test_nothing_goes_while_the_serving_containers_description_is_damaged(head, is_head):
    deploy(head, OLD, "org/model")
    agreed = everything(head)
    if not is_head:
        head.module("host.ledger").forget("unit", protocol.SINGLE)
    (file,) = head.path(paths.CONTAINERS).glob("*/container.json")
    file.write_text("{")
    with pytest.raises(Failure, match="pulumi up --refresh"):
        head.verb("gc", agreed)
    assert head.path(f"{HUB}/models--org--model/snapshots/a/model.safetensors").exists()


def test_a_purge_leaves_an_image_that_the_user_has_replaced(head):
    deploy(head, OLD, "org/model")
    deploy(head, NEW, "org/model")
    head.module("host.ledger").note("host", "image", OLD, "another fingerprint")
    head.verb("cleanup", protocol.Cleanup("trtllm/test", "host", head.name, purge=True))
    assert head.docker.images == {OLD}


def test_what_an_up_takes_after_the_user_was_asked_stays(head):
    deploy(head, OLD, "org/old")
    deploy(head, NEW, "org/new")
    agreed = everything(head)
    fetch(head, OLD, "org/old")
    assert {each["kind"] for each in head.verb("gc", agreed)["removed"]} == {"compiled"}


def test_a_pull_that_starts_during_gc_ends_with_its_image(head):
    deploy(head, OLD, "org/model")
    deploy(head, NEW, "org/model")
    docker, request = head.docker, everything(head)

    def slow_to_remove(process):
        head.sleep(30 if process.argv[1] == "rmi" else 0)
        return docker(process)

    head.programs["docker"] = slow_to_remove
    collecting = head.start("gc", request)
    head.sleep(5)
    head.verb("pull", protocol.Pull(OLD))
    assert OLD in [each["name"] for each in collecting.result()["removed"]]
    assert OLD in docker.images


def test_a_download_that_was_given_up_goes_and_a_refresh_hears_of_it(head):
    deploy(head, OLD, "org/old")
    fetch(head, OLD, "org/huge")
    head.module("artifacts.holds").keep_only({(OLD, "")})  # as the next preflight does
    assert collect(head) == {"org/huge@a"}
    assert "org/huge" in head.verb("inspect")["findings"][0]
    fetch(head, OLD, "org/huge")
    assert head.verb("inspect")["findings"] == []


def test_removing_what_has_served_is_no_drift(head):
    deploy(head, OLD, "org/model")
    head.verb("pull", protocol.Pull(OLD))  # a step may run again after `stage`
    head.module("artifacts.images").fetch(protocol.Pull("proxy:1"))
    head.module("artifacts.holds").keep_only({(NEW, "")})
    deploy(head, NEW, "org/model")
    assert (collect(head), head.verb("inspect")["findings"]) == ({OLD, "proxy:1"}, [])


def test_a_hold_lapses_after_a_week(head):
    fetch(head, OLD, "org/old")
    head.sleep(6 * 24 * 3600)
    assert collect(head) == set()
    head.sleep(24 * 3600)
    assert collect(head) == {OLD, "org/old@a"}


def test_a_full_disk_error_says_what_gc_would_free_and_gc_works_on_that_disk(head):
    deploy(head, OLD, "org/old")
    deploy(head, NEW, "org/new")
    head.disk_full = True
    said = r"On h100, `trtllm-deploy gc` would free 30.0 GB in \S*docker and 0.2 MB in \S*hub"
    with pytest.raises(Failure, match=said):
        head.verb("pull", protocol.Pull("org/image:3"))
    assert collect(head) == {OLD, "org/old@a"}


def begin(host, model, count):
    manifest = host.module("protocol").Manifest(model, "a", {"model.safetensors": 10**9})
    host.module("artifacts.cache").expect(manifest)
    host.module("artifacts.cache").partial(manifest, "model.safetensors").write(
        10**8, [b"x" * count]
    )


@pytest.mark.parametrize("kind", ["weights", "partial"], ids=["ours", "left by a destroy"])
def test_a_partial_copy_counts_with_what_it_takes_of_the_disk(head, kind):
    begin(head, "org/big", 3 << 20)
    if kind == "partial":
        head.verb("cleanup", protocol.Cleanup("trtllm/test", "host", head.name))
        head.install()
    (removed,) = head.verb("gc", everything(head))["removed"]
    assert (removed["kind"], removed["name"], removed["size"] >> 20) == (kind, "org/big@a", 3)
    assert not list(head.path(HUB).rglob("*.incomplete"))


def used_elsewhere(host, model, fetched=()):
    """Leaves the mark of another host that shares the cache, and returns it."""
    mark = f"{HUB}/models--{model.replace('/', '--')}/trtllm-deploy.a.other.json"
    host.write(mark, protocol.encode({"stack": "b", "host": "b", "fetched": fetched}))
    return host.path(mark)


def test_what_another_host_uses_stays_until_it_lets_go(head):
    deploy(head, OLD, "org/old")
    deploy(head, OLD, "org/new")
    mark = used_elsewhere(head, "org/old")
    assert (collect(head), states(head)["org/old@a"]) == (set(), "shared")
    mark.unlink()
    assert collect(head) == {"org/old@a"}


@pytest.mark.parametrize("is_last", [True, False])
def test_the_last_host_purges_what_another_one_fetched(head, is_last):
    folder = put(head, "org/model", "a")
    mark = used_elsewhere(head, "org/model", list(FILES))
    deploy(head, OLD, "org/model")
    if is_last:
        mark.unlink()
    head.verb("cleanup", protocol.Cleanup("trtllm/test", "host", head.name, purge=True))
    assert head.path(f"{folder}/model.safetensors").exists() != is_last
    assert list(head.path(HUB).glob("*/trtllm-deploy.*")) == ([] if is_last else [mark])


def test_the_old_copy_goes_once_the_model_has_moved_and_restarted(head):
    def docker(process):
        if process.argv[1:4] != ["ps", "--quiet", "--filter"]:
            return head.docker(process)
        source = process.argv[4].removeprefix("volume=")
        return process.say("\n".join(v for v in head.serving().options["--volume"] if source in v))

    head.programs["docker"], old = docker, f"org/model@a in {head.path(HUB)}"
    deploy(head, OLD, "org/model")
    head.path("/data/hf").mkdir(parents=True)
    head.module("artifacts.location").choose("/data/hf")
    assert states(head)[old] == "in use"
    head.verb(
        "fetch",
        protocol.Fetch(protocol.Source("org/model"), "", protocol.Hub(cache="/data/hf"), []),
    )
    assert states(head)[old] == "in use"
    head.docker.kill(head.serving().name)
    head.sleep(30)
    assert (collect(head), states(head)["org/model@a"]) == ({old}, "in use")
    assert (head.verb("inspect")["findings"], head.path(f"{HUB}/models--org--model").exists()) == (
        [],
        False,
    )
