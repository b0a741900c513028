"""What a container sees of the cache."""

import os
import subprocess

import pytest

from lab.hub import GATED, TAG, TAGGED, TOKEN
from trtllm_deploy.node import protocol
from trtllm_deploy.node.artifacts import cache, weights
from trtllm_deploy.node.artifacts import container_view as view
from trtllm_deploy.node.host import system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Absent
from trtllm_deploy.node.protocol.paths import Inside

pytestmark = pytest.mark.usefixtures("claimed_home")
SHARD = "model-00001-of-00002.safetensors"


def fetch(server, model=TAGGED, revision="main"):
    request = protocol.Fetch(protocol.Source(model, revision), "", server.access(TOKEN), [])
    return protocol.decode(protocol.Weights, weights.fetch(request))


def container_of(model, draft=None):
    container = protocol.Container("id", "name", "image", "fingerprint", [], model, draft)
    view.write(container)
    return container


class Root:
    """A container's file system, made of copies of its volumes."""

    def __init__(self, folder, volumes):
        self.folder = folder
        for source, target, mode in (each.split(":") for each in volumes):
            assert mode == "ro"
            (folder / target[1:]).parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["cp", "-RH", source, folder / target[1:]], check=True)
        for link in [each for each in folder.rglob("*") if each.is_symlink()]:
            if link.readlink().is_absolute():
                system.link(link, f"{folder}{link.readlink()}")

    def __truediv__(self, path):
        return self.folder / path[1:]

    def contents(self):
        return {each.read_bytes() for each in self.folder.rglob("*") if each.is_file()}


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_a_container_sees_its_models_and_neither_the_token_nor_another(model_hub, tmp_path):
    model, draft = fetch(model_hub, revision=TAG), fetch(model_hub, "nvidia/Qwen3-8B-FP8")
    other = fetch(model_hub, GATED)
    for secret in ("token", "stored_tokens", "hub/datasets--mine/blobs/1"):
        system.write(cache.home() / secret, TOKEN)
    root = Root(tmp_path / "root", view.volumes(container_of(model, draft)))

    by_id = root / f"{Inside.HUB}/{cache.folder_name(TAGGED)}"
    assert (by_id / "refs/main").read_text() == model.commit
    for seen in (by_id / "snapshots" / model.commit, root / f"{Inside.MODELS}/model"):
        assert files_in(seen) == files_in(cache.folder_of(model))
    assert files_in(root / Inside.DRAFT) == files_in(cache.folder_of(draft))
    assert not root.contents() & {TOKEN.encode(), (cache.folder_of(other) / SHARD).read_bytes()}


@pytest.mark.parametrize("relative", [True, False])
def test_a_blob_outside_the_repository_comes_without_its_neighbours(model_hub, tmp_path, relative):
    model = fetch(model_hub)
    blob, store = (cache.folder_of(model) / SHARD).resolve(), cache.hub() / "blobs/ab"
    system.write(store / "another", "another model")
    blob.rename(store / "abcd")
    blob.symlink_to(os.path.relpath(store / "abcd", blob.parent) if relative else store / "abcd")
    root = Root(tmp_path / "root", view.volumes(container_of(model)))
    assert files_in(root / f"{Inside.MODELS}/model") == files_in(cache.folder_of(model))
    assert b"another model" not in root.contents()


def test_a_snapshot_given_as_a_folder_brings_its_blobs(model_hub, tmp_path):
    folder = cache.folder_of(fetch(model_hub))
    volumes = view.volumes(container_of(protocol.Weights(str(folder))))
    root = Root(tmp_path / "root", [f"{folder}:{folder}:ro", *volumes])
    assert files_in(root / f"{Inside.MODELS}/model") == files_in(folder)


def test_only_a_model_that_speaks_harmony_gets_its_vocabulary(model_hub):
    model = fetch(model_hub)
    system.write(cache.home() / paths.VOCABULARY, "words")
    volume = f"{cache.home()}/harmony:{Inside.CACHE}/harmony:ro"
    assert volume not in view.volumes(container_of(model))
    assert volume in view.volumes(container_of(protocol.Weights(TAGGED, model.commit, True)))


def test_docker_is_never_left_to_make_a_missing_folder():
    with pytest.raises(Absent, match="Mount its disk"):
        view.volumes(container_of(protocol.Weights(TAGGED, "0" * 40)))
