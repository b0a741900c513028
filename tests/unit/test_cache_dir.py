"""`cacheDir`: a disk that may be missing or unfit, and a move that downloads nothing."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab.hub import TAGGED
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, location, users, weights
from trtllm_deploy.node.host import system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure


@pytest.fixture
def mounts(claimed_home, monkeypatch):
    """The mount points. All else is on the root disk."""
    mounted = {"/"}
    monkeypatch.setattr(os.path, "ismount", lambda path: str(path) in mounted)
    return mounted


@pytest.fixture
def nas(mounts, tmp_path):
    (path := tmp_path.resolve() / "nas").mkdir()
    mounts.add(str(path))
    return path


def fetch(server, folder=""):
    access = protocol.Hub("", server.access().env, str(folder))
    result = weights.fetch(protocol.Fetch(protocol.Source(TAGGED), "", access, []))
    return protocol.decode(protocol.Weights, result)


def contents(model):
    return {each.name: each.read_bytes() for each in cache.folder_of(model).iterdir()}


def test_the_weights_go_there_and_nothing_into_the_home(model_hub, nas, claimed_home):
    assert cache.folder_of(fetch(model_hub, nas / "hf")).is_relative_to(nas / "hf/hub")
    assert list(claimed_home.iterdir()) == []


@pytest.mark.parametrize("same_disk", [True, False])
@pytest.mark.parametrize("pinned", [True, False], ids=["ours", "the user's"])
def test_a_change_of_place_downloads_nothing(model_hub, nas, monkeypatch, same_disk, pinned):
    def cross_device(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    before = contents(model := fetch(model_hub))
    if not pinned:
        system.remove(paths.MANIFESTS)
    if not same_disk:
        monkeypatch.setattr(os, "link", cross_device)
    model_hub.hub.requests.clear()
    for place in (nas / "one", nas / "two"):
        location.choose(str(place))
        assert (cache.gaps(model), contents(model)) == ([], before)  # a restart meanwhile works
        assert fetch(model_hub, place) == model
        assert (cache.folder_of(model).is_relative_to(place), contents(model)) == (True, before)
    system.remove(location.home())
    assert (fetch(model_hub), contents(model)) == (model, before)
    assert [each for each in model_hub.hub.requests if "/resolve" in each.path] == []


def test_naming_the_hub_folder_itself_downloads_nothing_again(model_hub, nas):
    model = fetch(model_hub, nas)
    system.remove(paths.CONFIG / "cache.json")
    model_hub.hub.requests.clear()
    assert (fetch(model_hub, nas / "hub"), model_hub.hub.requests) == (model, [])


@pytest.mark.parametrize("known_by", ["nothing", "fstab", "an earlier up", "its place"])
def test_a_disk_that_is_not_mounted_is_named(model_hub, mounts, nas, monkeypatch, known_by):
    folder, read = nas / "hf", system.read
    if known_by == "an earlier up":
        location.choose(str(folder))
    elif known_by == "fstab":
        fstab = f"# a comment\n\nnas:/models {nas} nfs nofail 0 0\n"
        monkeypatch.setattr(system, "read", lambda p: fstab if p == Path("/etc/fstab") else read(p))
    elif known_by == "its place":
        monkeypatch.setattr(location, "_MOUNT_POINTS", [str(nas)])
    if known_by != "nothing":
        folder.mkdir()
    mounts.remove(str(nas))
    with pytest.raises(Failure, match=rf"`cacheDir` is {folder}, and .* mounted.*Mount it"):
        fetch(model_hub, folder)
    assert (model_hub.hub.requests, list(nas.glob("*/*"))) == ([], [])


def test_a_peer_whose_disk_has_gone_takes_nothing(mounts, nas):
    location.choose(str(nas))
    mounts.remove(str(nas))
    with pytest.raises(Failure, match="is not mounted"):
        cache.expect(protocol.Manifest(TAGGED, "a", {"config.json": 2}))
    assert list(nas.iterdir()) == []


def test_a_folder_that_was_made_on_the_root_disk_is_used(model_hub, mounts, tmp_path):
    (folder := tmp_path.resolve() / "weights").mkdir()
    assert cache.folder_of(fetch(model_hub, folder)).is_relative_to(folder)


@pytest.mark.parametrize(
    ("call", "code", "said"),
    [
        ("mkdir", errno.EROFS, "is read-only"),
        ("mkdir", errno.EACCES, "no_root_squash"),
        ("fchown", errno.EPERM, "no_root_squash"),
        ("symlink", errno.EOPNOTSUPP, "cannot hold files, links and locks"),
    ],
)
def test_a_mount_that_cannot_take_weights_is_named(nas, monkeypatch, call, code, said):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    location.choose(str(nas))
    assert (location.unwritable(), list(nas.iterdir())) == ("", [])
    monkeypatch.setattr(*((Path, "symlink_to") if call == "symlink" else (os, call)), refuse)
    assert said in location.unwritable()


def test_one_process_at_a_time_downloads_into_a_repository(tmp_path):
    probe = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with users.downloading(tmp_path):
        (lock,) = tmp_path.iterdir()
        other = subprocess.run([sys.executable, "-ISc", probe, lock], capture_output=True)
    assert (b"BlockingIOError" in other.stderr, list(tmp_path.iterdir())) == (True, [])


def test_a_model_waits_for_a_disk_that_is_mounted_late(host):
    host.install()
    host.deploy()
    disk, away = host.path("/models"), host.path("/unmounted")
    disk.rename(away)
    host.reboot()
    host.sleep(90)
    assert (host.serving(), disk.exists()) == (None, False)
    away.rename(disk)
    host.sleep(30)
    assert host.serving()
