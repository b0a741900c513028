"""The shipped h100 stack, and what settings alone can make of it. The tests run in order."""

import dataclasses
import json
import shutil

import pytest

from lab import guides, hub, spec
from lab.observe import CACHE, TINYLLAMA, chat, inspect, models, recovers
from lab.snapshot import snapshot
from lab.system import CHECKOUT, wait_until

AWKWARD = "two words, \"double\" 'single' $HOME %n `id` \\ \nsecond line"


@pytest.fixture(scope="module")
def host(lab):
    return lab.boot(spec.h100(gpus=2))[0]


@pytest.fixture(scope="module")
def before(host):
    return snapshot(host, caches=True)


@pytest.fixture(scope="module")
def stack(lab, before):
    return lab.stack("h100")


def test_preview_needs_no_network(stack):
    assert set(stack.preview(offline=True).changes.values()) == {"create"}


def test_up_is_the_guides_deployment_but_for_the_listed_differences(stack, host):
    stack.up()
    assert models(host, 8000) == [TINYLLAMA]
    assert chat(host, 8000)
    found = guides.container(host, "trtllm-openai") | guides.server(host.starts()[0])
    assert guides.differences(guides.H100, found) == guides.listed("docs/h100.md")
    assert "docker" not in host.ssh("id -Gn Ubuntu").stdout.split()


def test_the_unit_behaves_as_in_the_guide(host):
    assert host.ssh("systemctl is-active trtllm-openai").stdout == "active\n"
    assert "Application startup complete" in host.ssh("journalctl -u trtllm-openai").stdout
    recovers(host, lambda: host.ssh("systemctl restart trtllm-openai"), 8000)
    assert host.ssh("ls /var/cache/trtllm-deploy/*/autotuner-*").ok


def test_a_second_up_changes_nothing(stack):
    assert stack.up().changes == {}


def test_a_new_version_of_node_restarts_nothing(stack, host, tmp_path):
    package = shutil.copytree(CHECKOUT / "components/trtllm_deploy", tmp_path / "trtllm_deploy")
    (package / "node/newer.py").write_text("")
    starts, node = len(host.starts()), host.path("/usr/local/lib/trtllm-deploy/node")
    installed = node.readlink()
    newer = dataclasses.replace(stack, env={"PYTHONPATH": str(tmp_path)})
    assert newer.up().changes == {"h100-install": "update"}
    assert node.readlink() != installed
    assert len(host.starts()) == starts


def test_a_changed_option_restarts_once_and_downloads_nothing(lab, stack, host):
    starts, downloaded = len(host.starts()), lab.internet.uplink_bytes()
    stack.pulumi("config", "set", "--path", "serve.kvCacheFraction", "0.3")
    stack.up()
    (start,) = host.starts()[starts:]
    assert guides.server(start)["--kv_cache_free_gpu_memory_fraction"] == "0.3"
    assert lab.internet.uplink_bytes() - downloaded < 10_000


def test_revision_mounts_flags_and_variables_arrive_as_typed(stack, host):
    host.ssh("mkdir '/srv/my $data 100%'")
    stack.configure(
        revision=hub.TAG,
        serve={"port": 8001, "pipelineParallel": 2, "flags": {"chat_template": AWKWARD}},
        options={"env_overrides": {"NOTE": AWKWARD}},
        env={"NOTE": AWKWARD},
        mounts=["/srv/my $data 100%:/data"],
    )
    stack.up()
    start, container = host.starts()[-1], inspect(host, "trtllm-openai")
    assert (start["ranks"], guides.server(start)["--chat_template"]) == (2, AWKWARD)
    assert start["options"]["env_overrides"] == {"NOTE": AWKWARD}
    assert f"NOTE={AWKWARD}" in container["Config"]["Env"]
    assert "/srv/my $data 100%" in [each["Source"] for each in container["Mounts"]]
    pinned = host.ssh("docker exec trtllm-openai sh -c 'cat $HF_HUB_CACHE/*/refs/main'").stdout
    listed = host.ssh(f"curl -s https://huggingface.co/api/models/{TINYLLAMA}/revision/{hub.TAG}")
    assert pinned == json.loads(listed.stdout)["sha"]
    assert chat(host, 8001)
    assert not chat(host, 8000)


def test_a_gated_model_needs_the_token_and_says_so(stack, host):
    stack.imitate("llama-fp8")
    assert "hfToken" in stack.up(check=False).errors[0]
    assert chat(host, 8001)
    stack.secret("hfToken", f"{hub.TOKEN}\n")
    stack.up()
    assert models(host, 8000) == [hub.GATED]
    assert hub.TOKEN not in json.dumps(inspect(host, "trtllm-openai"))


def test_an_interrupted_download_resumes(lab, stack, host):
    lab.internet.restart_hub(shard_bytes=32 << 20)
    stack.imitate("qwen-fp8")
    blobs = f"du -sbc {CACHE}/hub/*Qwen3-8B*/blobs | tail -1 | cut -f1"
    downloaded = lab.internet.uplink_bytes()
    lab.internet.throttle(100)
    with stack.start_up() as up:
        wait_until(lambda: int(host.ssh(blobs).stdout) > 40e6, "a part of the weights")
        host.ssh("systemctl stop trtllm-deploy-fetch-model")
        assert "Run `pulumi up` again" in up.stdout.read()
    lab.internet.restore()
    stack.up()
    size = int(host.ssh(f"du -sbL {CACHE}/hub/*Qwen3-8B*/snapshots | cut -f1").stdout)
    assert lab.internet.uplink_bytes() - downloaded < size + 30e6


@pytest.mark.parametrize(("example", "ranks"), [("qwen-fp8", 1), ("h100-tp2", 2)])
def test_the_examples_serve(stack, host, example, ranks):
    stack.imitate(example)
    stack.up()
    assert models(host, 8000) == [stack.settings()["model"]]
    assert host.starts()[-1]["ranks"] == ranks


def test_a_model_may_be_a_folder(stack, host):
    host.ssh(f"cp -rL {CACHE}/hub/models--nvidia--Qwen3-8B-FP8/snapshots/* /srv/my-model")
    stack.configure(model="/srv/my-model")
    stack.up()
    assert models(host, 8000) == [stack.outputs()["model"]] == ["my-model"]


def test_a_purge_leaves_the_host_as_it_was(stack, host, before):
    starts = len(host.starts())
    stack.configure(purgeOnDestroy=True)
    stack.up()
    assert len(host.starts()) == starts
    stack.destroy()
    host.ssh("rm -r /srv/*")
    assert snapshot(host, caches=True) == before
