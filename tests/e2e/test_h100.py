"""The shipped h100 stack, and what settings alone can make of it."""

import dataclasses
import json
import shutil

from lab import guides, hub
from lab.internet import (
    PRIVATE_REGISTRY,
    REGISTRY_PASSWORD,
    REGISTRY_USER,
    REPOSITORY,
    UNVERSIONED_IMAGE,
)
from lab.observe import CACHE, TINYLLAMA, chat, inspect, models, recovers
from lab.system import CHECKOUT, wait_until

AWKWARD = "two words, \"double\" 'single' $HOME %n `id` \\ \nsecond line"
OTHER_MODEL = "nvidia/Qwen3-8B-FP8"
CUDA = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
IN_THE_IMAGE = 'docker run --rm --entrypoint python3 $1 "$(docker images -q)" -c "$2"'


def test_it_is_the_guides_deployment_but_for_the_listed_differences(h100):
    host = h100.head
    assert models(host, 8000) == [TINYLLAMA]
    assert chat(host, 8000)
    found = guides.container(host, "trtllm-openai") | guides.server(host.starts()[-1])
    assert guides.differences(guides.H100, found) == guides.listed("docs/h100.md")
    assert "docker" not in host.ssh("id -Gn Ubuntu").stdout.split()


def test_the_unit_behaves_as_in_the_guide(h100):
    host = h100.head
    assert host.ssh("systemctl is-active trtllm-openai").stdout == "active\n"
    assert "Application startup complete" in host.ssh("journalctl -u trtllm-openai").stdout
    recovers(host, lambda: host.ssh("systemctl restart trtllm-openai"), 8000)
    assert host.ssh("ls /var/cache/trtllm-deploy/*/autotuner-*").ok


def test_only_hosts_reach_the_internet_and_only_through_the_uplink(lab, h100):
    host, fetch = h100.head, "curl -sf https://nvcr.io/v2/"
    assert h100.first_up.copies_of_the_image(host) > 0.9
    assert "via" not in lab.run("ip", "route").stdout
    lab.internet.cut()
    assert not host.ssh(fetch, check=False).ok
    lab.internet.restore()
    wait_until(lambda: host.ssh(fetch, check=False).ok, "the uplink")


def test_the_image_has_hf_xet_and_gets_the_driver_only_when_it_asks_for_gpus(h100):
    host = h100.head
    assert host.ssh(IN_THE_IMAGE, "--gpus all", f"import hf_xet; {CUDA}").stdout == "0\n"
    assert "libcuda.so.1: cannot open" in host.ssh(IN_THE_IMAGE, "", CUDA, check=False).stderr


def test_a_new_version_of_node_and_a_recipe_for_the_same_model_change_nothing_else(h100, tmp_path):
    package = shutil.copytree(CHECKOUT / "components/trtllm_deploy", tmp_path / "trtllm_deploy")
    (package / "node/newer.py").write_text("")
    node = h100.head.path("/usr/local/lib/trtllm-deploy/node")
    installed, starts = node.readlink(), h100.head.starts()
    newer = dataclasses.replace(h100.stack, env={"PYTHONPATH": str(tmp_path)})
    with newer.trying(recipe="tinyllama-1.1b", image=None, model=None):  # it has a note
        assert newer.up().own_changes == {"h100-install": "update", "trtllm-notices": "create"}
    assert node.readlink() != installed
    assert h100.head.starts() == starts


def test_options_are_held_to_the_images_real_version_before_the_weights_come(lab, h100):
    lab.internet.restart_hub(shard_bytes=32 << 20)  # large enough for a later test to interrupt
    flags = {"kv_cache_dtype": "fp8"}
    with h100.stack.trying(image=UNVERSIONED_IMAGE, model=OTHER_MODEL, serve={"flags": flags}):
        assert "TensorRT-LLM 1.2.1 rejects kv_cache_dtype" in h100.stack.failed_up()
    assert not [r for r in lab.internet.hub_requests() if r["path"].endswith(".safetensors")]
    assert chat(h100.head, h100.port)


def test_revision_mounts_flags_and_variables_arrive_as_typed(h100):
    stack, host = h100.stack, h100.head
    starts = len(host.starts())
    host.fit_gpus(2)
    host.ssh("mkdir '/srv/my $data 100%'")
    stack.configure(
        revision=hub.TAG,
        serve={"port": 8001, "pipelineParallel": 2, "flags": {"chat_template": AWKWARD}},
        options={"env_overrides": {"NOTE": AWKWARD}},
        env={"NOTE": AWKWARD},
        mounts=["/srv/my $data 100%:/data"],
    )
    stack.pulumi("config", "set", "--path", "serve.kvCacheFraction", "0.3")
    stack.up()
    (start,), container = host.starts()[starts:], inspect(host, "trtllm-openai")
    assert (start["ranks"], guides.server(start)["--chat_template"]) == (2, AWKWARD)
    assert guides.server(start)["--kv_cache_free_gpu_memory_fraction"] == "0.3"
    assert start["options"]["env_overrides"] == {"NOTE": AWKWARD}
    assert f"NOTE={AWKWARD}" in container["Config"]["Env"]
    assert "/srv/my $data 100%" in [each["Source"] for each in container["Mounts"]]
    pinned = host.ssh("docker exec trtllm-openai sh -c 'cat $HF_HUB_CACHE/*/refs/main'").stdout
    listed = host.ssh(f"curl -s https://huggingface.co/api/models/{TINYLLAMA}/revision/{hub.TAG}")
    assert pinned == json.loads(listed.stdout)["sha"]
    assert chat(host, 8001)
    assert not chat(host, 8000)


def test_the_gated_example_serves_with_a_token_that_its_container_never_sees(h100):
    stack, host = h100.stack, h100.head
    stack.imitate("llama-fp8")
    stack.secret("hfToken", f"{hub.TOKEN}\n")
    stack.up()
    assert models(host, 8000) == [hub.GATED]
    assert hub.TOKEN not in json.dumps(inspect(host, "trtllm-openai"))


def test_the_qwen_example_serves_after_an_interrupted_download(lab, h100):
    stack, host = h100.stack, h100.head
    stack.imitate("qwen-fp8")
    blobs = f"du -sbc {CACHE}/hub/*Qwen3-8B*/blobs | tail -1 | cut -f1"
    downloaded = lab.internet.uplink_bytes()
    lab.internet.throttle(100)
    with stack.start_up() as up:
        wait_until(lambda: int(host.ssh(blobs).stdout) > 40e6, "a part of the weights", 180)
        host.ssh("systemctl stop trtllm-deploy-fetch-model")
        assert "run `pulumi up --stack h100` again" in up.stdout.read()
    lab.internet.restore()
    stack.up()
    size = int(host.ssh(f"du -sbL {CACHE}/hub/*Qwen3-8B*/snapshots | cut -f1").stdout)
    assert lab.internet.uplink_bytes() - downloaded < size + 30e6
    assert models(host, 8000) == [stack.settings()["model"]]


def test_a_private_registrys_password_is_never_stored_on_the_host(h100):
    stack, host = h100.stack, h100.head
    shipped, image = stack.settings()["image"], f"{PRIVATE_REGISTRY}/{REPOSITORY}:1.3.0rc12"
    stack.secret("registryPassword", REGISTRY_PASSWORD)
    stack.configure(image=image, registryUsername=REGISTRY_USER)
    assert stack.preview(offline=True).changes["trtllm-image"] == "create"
    stack.up()
    assert host.ssh("docker ps --format '{{.Image}}'").stdout.split() == [image]
    assert not host.ssh("ls /root/.docker /home/*/.docker 2>&-", check=False).stdout
    assert REGISTRY_PASSWORD not in host.ssh("journalctl").stdout + json.dumps(stack.export())

    stack.destroy()
    kept = host.ssh("docker images --format '{{.Repository}}:{{.Tag}}'").stdout.split()
    assert sorted(kept) == [shipped, UNVERSIONED_IMAGE, image]
