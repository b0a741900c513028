"""Preflight on a made-up host: programs give their real formats, and the hub is on loopback."""

import errno
import json
import os
import platform
import pwd
import re
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from lab import hub as lab_hub
from trtllm_deploy.node import checks, protocol
from trtllm_deploy.node.artifacts import location
from trtllm_deploy.node.checks import measure
from trtllm_deploy.node.host import ledger, machine, system
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

GB = 10**9
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
}
IMAGE = "registry.example/tensorrt-llm/release:1.2.1"
MODEL = protocol.Source("nvidia/Qwen3-8B-FP8")
NEEDS = protocol.Needs("h100", "H100", image=IMAGE, models=[MODEL], ports=[8000])
H100 = "NVIDIA H100 80GB HBM3, 81559, 0, GPU-0, 9.0\n"
GB10 = "NVIDIA GB10, [N/A], [N/A], GPU-0, 12.1\n"
GPUS, APPS, CUDA = "nvidia-smi --query-gpu", "nvidia-smi --query-compute", f"{sys.executable} -I"
PS, OURS, MANIFEST = "docker ps --all --no-trunc", "docker ps --all --filter", "docker manifest"
SSHD = 'LISTEN 0 4096 [::]:22 [::]:* users:(("sshd",pid=1,fd=4))\n'
DNS = 'LISTEN 0 4096 127.0.0.53%lo:53 0.0.0.0:* users:(("systemd-resolve",pid=7,fd=14))\n'


def manifests(*architectures, size=16 * GB):
    entries = [
        {
            "Descriptor": {"digest": "sha256:1", "platform": {"architecture": each, "os": "linux"}},
            "OCIManifest" if each == "unknown" else "SchemaV2Manifest": {
                "layers": [{"digest": "sha256:2", "size": size}]
            },
        }
        for each in architectures
    ]
    return json.dumps(entries if len(entries) > 1 else entries[0])


class Host:
    """Answers by the start of a command: with its output, or a status and an error."""

    def __init__(self, root, hub):
        self.root, self.hub, self.free, self.ran = root, hub, 1000 * GB, []
        self.load = "0, 36, 4.12, 208\n"
        self.answers = {
            GPUS: H100,
            APPS: "",
            CUDA: "1\n",
            PS: "",
            OURS: "",
            MANIFEST: manifests("amd64", "arm64", "unknown"),
            "docker info": json.dumps({"DockerRootDir": f"{root}/docker", "DriverStatus": None}),
            "docker image inspect": (1, f"Error: No such image: {IMAGE}"),
            "ss -Hltnp": SSHD + DNS,
            "systemctl is-active": "inactive\n",
        }
        self.write("cdi/nvidia.yaml")
        self.write("infiniband/uverbs0")
        self.meminfo(available=120)

    def attempt(self, *argv, **_):
        command = " ".join(map(str, argv))
        self.ran.append(command)
        if "clocks.sm" in command:
            return subprocess.CompletedProcess(argv, 0, self.load, "")
        [answer] = [value for key, value in self.answers.items() if command.startswith(key)]
        answer = answer() if callable(answer) else answer
        if isinstance(answer, str):
            return subprocess.CompletedProcess(argv, 0, answer, "")
        return subprocess.CompletedProcess(argv, answer[0], "", answer[1])

    def write(self, name, text=""):
        system.write(self.root / name, text)

    def meminfo(self, available, cma_free=0):
        sizes = {"MemTotal": 128, "MemAvailable": available, "CmaTotal": 0, "CmaFree": cma_free}
        lines = (f"{name}:    {size * GB // 1024} kB\n" for name, size in sizes.items())
        self.write("proc/meminfo", "".join(lines))

    def container(self, name, *, ours, ports="", state="running"):
        self.answers[PS] += f"{'c' * 64}|{name}|{state}|{ports}\n"
        self.answers[OURS] += f"{name} {state}\n" if ours else ""
        self.write("proc/500/cgroup", f"0::/system.slice/docker-{'c' * 64}.scope\n")

    def listen(self, name, pid):
        line = f'LISTEN 0 2048 0.0.0.0:8000 0.0.0.0:* users:(("{name}",pid={pid},fd=3))\n'
        self.answers["ss -Hltnp"] += line

    def weights(self, gigabytes, folder="model"):
        self.write(f"{folder}/config.json", json.dumps(LLAMA))
        self.write(f"{folder}/tokenizer.json", "{}")
        with (self.root / folder / "model.safetensors").open("wb") as sparse:
            sparse.truncate(gigabytes * GB)
        return [protocol.Source(str(self.root / folder))]

    def warnings(self, token="", **changes):
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}"}
        request = protocol.Preflight(replace(NEEDS, **changes), protocol.Hub(token, endpoint))
        return checks.preflight(request)["warnings"]

    def refusal(self, **changes):
        with pytest.raises(Failure) as caught:
            self.warnings(**changes)
        return str(caught.value)


@pytest.fixture(scope="module")
def hub():
    with lab_hub.serve("127.0.0.1", 0) as server:
        yield server
        server.shutdown()


@pytest.fixture
def host(tmp_path, monkeypatch, hub):
    host = Host(tmp_path, hub)
    hub.hub.requests.clear()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(system, "attempt", host.attempt)
    monkeypatch.setattr(system, "free_space", lambda path: host.free)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(location, "home", lambda: tmp_path / "cache")
    monkeypatch.setattr(ledger, "account", lambda: pwd.getpwuid(os.getuid()))
    monkeypatch.setattr("trtllm_deploy.node.checks.RECHECK_SECONDS", 0)
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(measure, "CDI", [tmp_path / "cdi"])
    monkeypatch.setattr(measure, "INFINIBAND", tmp_path / "infiniband")
    for name in ("LEDGER", "UNITS", "MANIFESTS", "CONFIG"):
        monkeypatch.setattr(paths, name, tmp_path / name.lower())
    return host


def test_a_healthy_host_passes_and_downloads_only_the_config(host):
    assert host.warnings() == []
    files = [each.path for each in host.hub.hub.requests if not each.path.startswith("/api/")]
    assert {path.rpartition("/")[2] for path in files} == {"config.json", "tokenizer_config.json"}


@pytest.mark.parametrize(
    ("answers", "needs", "check", "says"),
    [
        ({GPUS: (127, "")}, {}, "gpu", "Install the NVIDIA driver"),
        ({GPUS: (18, "Driver/library version mismatch"), CUDA: (1, "803")}, {}, "gpu", "Reboot"),
        ({GPUS: "NVIDIA H100 PCIe, [GPU requires reset], 0\n"}, {}, "gpu", "requires reset"),
        ({GPUS: "NVIDIA L40S, 46068, 0, GPU-0, 8.9\n"}, {}, "gpu", "is NVIDIA L40S, not h100"),
        ({}, {"gpus": 2}, "gpu", "1 of the 2 GPUs"),
        ({CUDA: (1, "CUDA error 802: system not yet initialized")}, {}, "cuda", "fabricmanager"),
        ({GPUS: H100 * 2}, {"gpus": 2}, "cuda", "CUDA sees 1 of 2"),
        ({MANIFEST: (1, f"no such manifest: {IMAGE}")}, {}, "image", "no such image"),
        ({MANIFEST: (1, "errors:\ndenied: requested access")}, {}, "image", "registryPassword"),
        ({MANIFEST: manifests("arm64")}, {}, "image", "for arm64, and this host is amd64"),
        ({"docker image inspect": "arm64\n"}, {}, "image", "built for arm64"),
        ({MANIFEST: manifests("amd64", size=600 * GB)}, {}, "disk", "1200.0 GB in"),
        ({}, {"models": [protocol.Source("a/b")]}, "model", "no model a/b"),
        ({}, {"models": [MODEL, protocol.Source(lab_hub.GATED)]}, "model", "hfToken"),
        ({}, {"models": [replace(MODEL, revision="v7")]}, "model", "no revision"),
        ({}, {"models": [protocol.Source("/no/model")], "head": False}, "model", "does not exist"),
    ],
)
def test_a_fault_is_one_finding_that_can_be_skipped(host, answers, needs, check, says):
    host.answers.update(answers)
    text = host.refusal(**needs)
    assert says in text
    assert text.count("\n- ") == 1
    assert f"(skipChecks: {check})" in text
    assert host.warnings(**needs, skip=[check, "cuda"]) == []


def test_all_findings_come_at_once(host):
    (host.root / "cdi/nvidia.yaml").unlink()
    host.listen("python3", 77)
    text = host.refusal(models=[protocol.Source(lab_hub.TOO_LARGE), protocol.Source("a/b")])
    assert all(f": {name})" in text for name in ("toolkit", "port", "fit", "disk", "model"))


def test_the_hook_is_enough_without_the_nvidia_runtime_that_sparks_lack(host):
    (host.root / "cdi/nvidia.yaml").unlink()
    system.write(host.root / "bin/nvidia-container-runtime-hook", "", 0o755)
    assert host.warnings() == []


@pytest.mark.parametrize(
    ("answers", "needs", "says"),
    [
        ({MANIFEST: (1, "dial tcp: lookup registry.example")}, {}, "could not be asked"),
        ({MANIFEST: (1, "no such manifest")}, {"image": "box:5000/a:1"}, "could not be asked"),
        ({MANIFEST: "<html>"}, {}, "image check could not be made"),
        ({CUDA: (124, "")}, {}, "CUDA did not start within"),
        ({"ss -Hltnp": (127, "ss is not installed.")}, {}, "ss is not installed"),
        (
            {APPS: "77, /opt/a, b/python, 2000, GPU-0\n"},
            {},
            "/opt/a, b/python (`sudo kill 77`) with 2.1",
        ),
    ],
)
def test_what_is_not_certain_only_warns(host, answers, needs, says):
    host.answers.update(answers)
    [warning] = host.warnings(**needs)
    assert says in warning


def test_an_unreachable_hub_only_warns(host, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(host.hub, "server_port", closed.getsockname()[1])
        [warning] = host.warnings()
    assert "cannot be reached" in warning


def test_probes_run_in_parallel_with_a_deadline(host, monkeypatch):
    monkeypatch.setattr(measure, "SECONDS", 1)
    both, never = threading.Barrier(2, timeout=5), threading.Event()
    host.answers[CUDA] = lambda: (both.wait(), "1")[1]
    host.answers[MANIFEST] = lambda: (both.wait(), never.wait(), "")[2]
    [warning] = host.warnings()
    never.set()
    assert "image check could not be made (no answer" in warning


def test_a_cached_private_or_skipped_download_needs_no_network(host):
    host.weights(1, "cache/hub/models--nvidia--Qwen3-8B-FP8/snapshots/abc")
    host.write("cache/hub/models--nvidia--Qwen3-8B-FP8/refs/main", "abc")
    assert host.warnings(private_image=True) == []
    assert host.warnings(models=[protocol.Source("a/b")], skip=["model", "image"]) == []
    host.answers["docker image inspect"], host.free = "amd64\n", 0
    assert host.warnings() == []
    assert host.hub.hub.requests == []
    assert not any(command.startswith(MANIFEST) for command in host.ran)


def test_a_token_opens_a_gated_model(host):
    assert host.warnings(lab_hub.TOKEN, models=[protocol.Source(lab_hub.GATED)]) == []


def test_a_peer_checks_only_its_own_memory_and_disk(host):
    host.answers[MANIFEST] = (1, "no such manifest")
    host.listen("python3", 77)
    assert host.warnings(head=False, models=[protocol.Source("a/b")]) == []
    text = host.refusal(head=False, models=[protocol.Source(lab_hub.TOO_LARGE)])
    assert "skipChecks: fit" in text
    assert "skipChecks: disk" in text


def test_image_and_weights_add_up_on_one_disk(host):
    host.free = 32 * GB + 1000
    assert host.warnings(models=[]) == host.warnings(image="") == []
    both = rf"32.0 GB in {host.root}/docker and \S+ MB in {host.root}/cache/hub"
    assert re.search(both, host.refusal())


def test_the_containerd_store_is_judged_on_its_own_file_system(host, monkeypatch):
    store = host.root / "containerd"
    store.mkdir()
    monkeypatch.setattr(system, "free_space", lambda path: GB if path == store else 1000 * GB)
    assert host.warnings() == []
    status = [["driver-type", "io.containerd.snapshotter.v1"]]
    host.answers["docker info"] = json.dumps({"DockerRootDir": "/", "DriverStatus": status})
    host.answers["containerd config dump"] = f'version = 2\nroot = "{store}"\n'
    assert f"32.0 GB in {store}" in host.refusal(models=[])


def test_an_unusable_cache_is_named(host, monkeypatch):
    (host.root / "cache").symlink_to(host.root / "unmounted")
    assert "a link to no folder" in host.refusal()
    (host.root / "unmounted").mkdir()
    assert host.warnings() == []

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "fchown", read_only)
    assert "read-only" in host.refusal()


def test_a_folder_has_to_hold_every_shard(host):
    models = host.weights(1)
    host.write("model/model.safetensors.index.json", '{"weight_map": {"a": "two.safetensors"}}')
    assert "lacks two.safetensors" in host.refusal(models=models)


@pytest.mark.parametrize(
    ("card", "gigabytes", "gpus", "nodes", "fits"),
    [
        (H100, 65, 1, 1, True),
        (H100, 80, 1, 1, False),
        (H100 * 2, 134, 1, 1, False),
        (H100 * 2, 134, 2, 1, True),
        (GB10, 134, 1, 1, False),
        (GB10, 134, 1, 2, True),
    ],
)
def test_weights_have_to_fit(host, card, gigabytes, gpus, nodes, fits):
    host.answers |= {GPUS: card, CUDA: "2"}
    needs = {"gpu_pattern": "", "models": host.weights(gigabytes), "gpus": gpus, "nodes": nodes}
    assert host.warnings(**needs) == [] if fits else "skipChecks: fit" in host.refusal(**needs)


def test_memory_that_others_hold_is_refused_with_their_names(host):
    host.answers |= {GPUS: GB10, APPS: "90, /usr/local/bin/ollama, 70000, GPU-0\n"}
    host.write("proc/90/cgroup", "0::/system.slice/ollama.service\n")
    needs = {"gpu_pattern": "GB10", "models": host.weights(67)}
    assert "`sudo systemctl stop ollama`) with 73.4 GB" in host.refusal(**needs)
    host.answers[APPS] = ""
    host.meminfo(available=30)
    assert "30.0 GB is free" in host.refusal(**needs)


@pytest.mark.parametrize("card", [GB10, "NVIDIA H100 PCIe, 81559, 75000, GPU-0, 9.0\n"])
@pytest.mark.parametrize(
    ("published", "listener"),
    [("127.0.0.1:8000->8000/tcp", ("docker-proxy", 77)), ("", ("trtllm-serve", 500))],
)
def test_our_own_model_is_no_finding(host, card, published, listener):
    host.container(protocol.SINGLE, ours=True, ports=published)
    host.listen(*listener)
    host.answers |= {GPUS: card, APPS: "500, /usr/bin/python3, 75000, GPU-0\n"}
    host.meminfo(available=5)
    host.write(f"units/{protocol.SINGLE}.service")
    entry = protocol.Entry("model", "unit", protocol.SINGLE)
    system.save(paths.LEDGER, protocol.Ledger("stack", "user", entries=[entry]))
    assert host.warnings(gpu_pattern="", models=host.weights(60)) == []


@pytest.mark.parametrize(
    ("published", "pid", "command"),
    [
        ("", 77, "sudo kill 77"),
        ("", 500, "sudo docker stop vllm"),
        ("0.0.0.0:7990-8010->7990-8010/tcp", 77, "sudo docker stop vllm"),
        ("0.0.0.0:18000->8000/tcp", 77, "sudo kill 77"),
    ],
)
def test_a_port_in_use_comes_with_the_command_that_frees_it(host, published, pid, command):
    host.container("vllm", ours=False, ports=published)
    host.listen("python3", pid)
    assert f"`{command}`" in host.refusal()


def test_a_port_that_our_stopping_container_frees_is_no_finding(host):
    proxy = 'LISTEN 0 4096 127.0.0.1:8000 0.0.0.0:* users:(("docker-proxy",pid=77,fd=4))\n'
    host.answers["ss -Hltnp"] = iter([proxy, SSHD]).__next__
    assert host.warnings() == []


def test_a_hand_made_unit_or_container_with_our_name_is_refused_whatever_is_skipped(host):
    host.container(protocol.MULTI, ours=False, state="exited")
    host.write(f"units/{protocol.SINGLE}.service")
    text = host.refusal(**vars(protocol.Needs(skip=list(protocol.CHECKS))))
    assert "`sudo docker rm -f trtllm-multinode`" in text
    assert "`sudo systemctl disable --now trtllm-openai && sudo rm /" in text
    assert "skipChecks" not in text


def test_docker_has_to_answer_whatever_is_skipped(host):
    down = (1, "Cannot connect to the Docker daemon at unix:///var/run/docker.sock.")
    host.answers = {key: down if "docker" in key else each for key, each in host.answers.items()}
    assert host.refusal().count("\n- ") == 1
    assert "sudo systemctl start docker" in host.refusal(skip=list(protocol.CHECKS))


def test_a_group_is_warned_of_rdma_and_of_heads_that_do_not_divide(host):
    (host.root / "infiniband/uverbs0").unlink()
    host.meminfo(available=120, cma_free=9)
    assert host.warnings() == []
    sockets, kernel, heads = host.warnings(nodes=3, models=host.weights(1))
    assert "no RDMA device" in sockets
    assert "kho=off" in kernel
    assert "32 attention heads" in heads


@pytest.mark.parametrize(
    ("model", "says"),
    [
        ("odd/GGUF-Only", "only as GGUF"),
        ("odd/AWQ", "quantised as awq"),
        ("odd/TensorRT-Checkpoint", "checkpoint for the TensorRT backend"),
        ("odd/New-Architecture", "NovelForCausalLM"),
        ("odd/Plain-Name", "NVFP4 weights"),
    ],
)
@pytest.mark.parametrize("in_a_folder", [False, True])
def test_a_model_that_the_image_cannot_serve_is_named(host, model, says, in_a_folder):
    if in_a_folder:
        for name, file in host.hub.hub.snapshot(model)[1].items():
            host.write(f"odd/{name}", file.head)
    models = [protocol.Source(str(host.root / "odd") if in_a_folder else model)]
    text = host.refusal(models=models)
    assert says in text
    assert text.count("\n- ") == text.count("(skipChecks: support)") == 1
    assert sum(each.sent for each in host.hub.hub.requests) < 20_000
    assert host.warnings(models=models, skip=["support", "model"]) == []


def test_a_share_is_turned_into_tokens_of_kv_cache(host):
    [source] = host.weights(16)
    request = protocol.CacheSize(protocol.Weights(source.model), None, 40 << 30)
    room, per_token = (37 << 30) - 17_600_000_000, 2 * 32 * 8 * 128 * 2
    assert checks.size_cache(request) == {"tokens": room // per_token}
    assert checks.size_cache(replace(request, kv_dtype="fp8")) == {"tokens": room * 2 // per_token}
    halved = room + 8_800_000_000
    for layout, tokens in [
        ({"tensor_parallel": 2}, halved * 2 // per_token),
        ({"pipeline_parallel": 2}, halved * 2 // per_token),
        ({"tensor_parallel": 2, "attention_dp": True}, halved // per_token),
        ({"draft": request.model}, (room - 17_600_000_000) // (2 * per_token)),
    ]:
        assert checks.size_cache(replace(request, **layout)) == {"tokens": tokens}
    with pytest.raises(Failure, match=r"needs 20\.8 GB .* its share is 20\.0 GB"):
        checks.size_cache(replace(request, memory_share=20 * GB))
    host.write("model/config.json", json.dumps(LLAMA | {"hybrid_override_pattern": "M*"}))
    assert checks.size_cache(replace(request, cache_tokens=4096)) == {"tokens": 4096}


@pytest.mark.parametrize(
    ("gpu", "load", "warned"),
    [
        (GB10, "96, 45, 14.0, 700", True),
        (GB10, "96, 60, 45.0, 2405", False),
        (GB10, "0, 36, 4.1, 208", False),
        (GB10, "96, 95, 40.0, 700", False),  # throttled by heat, which unplugging does not cure
        (GB10, "96, 45, [N/A], [N/A]", False),
        (H100, "96, 45, 300.0, 700", False),
    ],
)
def test_a_spark_that_is_stuck_at_a_low_clock_is_named(host, gpu, load, warned):
    host.answers[GPUS], host.load = gpu, f"{load}\n"
    warnings = host.warnings(gpu="", gpu_pattern="")
    assert ["700 MHz" in each and "unplug" in each for each in warnings] == [True] * warned
