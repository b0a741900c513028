"""Failures that owners of this hardware have reported, and what becomes of each here."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from trtllm_deploy import settings
from trtllm_deploy.node import protocol
from trtllm_deploy.node.checks import hardware, storage
from trtllm_deploy.node.checks.measurements import Folder, Host, Model, Process
from trtllm_deploy.node.cluster import network
from trtllm_deploy.node.diagnosis import engine_log, signatures
from trtllm_deploy.node.host import docker, machine, system
from trtllm_deploy.node.protocol.checkpoint import Checkpoint
from trtllm_deploy.node.serving import ranks, rules
from trtllm_deploy.plan import addressing as wiring
from trtllm_deploy.plan import containers

GB = 10**9
RELEASE = "nvcr.io/nvidia/tensorrt-llm/release:"
PORTS = ("enp1s0f1np1", "enP2p1s0f1np1")
LIMITS = protocol.Limits(stall_seconds=120, silence_seconds=600, start_seconds=3600, max_restarts=2)
MEMINFO = {"MemTotal": 128 * GB, "MemAvailable": 100 * GB, "CmaTotal": 0, "CmaFree": 9 * GB}
SPARK = Host(gpus=[machine.Gpu("NVIDIA GB10", None, None)], meminfo=MEMINFO)
WELL = protocol.Vitals(20 * GB, 128 * GB)
PAGE = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()


def report(*lines, peer=WELL):
    log = engine_log.Log()
    for line in lines:
        log.feed(f"[1,1]<stdout>:{line}\n")
    return log.report("The start failed", {"spark-a": WELL, "spark-b": peer})


def remedy(*lines, peer=WELL):
    return report(*lines, peer=peer).partition("\nRemedy: ")[2]


def preview(**changes):
    """What the settings say: the refusal, or else the warnings."""
    given = {"hosts": ["a", "b"], "gpu": "gb10", "image": RELEASE + "1.3.0rc12", "model": "a/b"}
    config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in (given | changes).items()}
    try:
        return "warned: " + " ".join(settings.load(config, []).warnings)
    except settings.SettingsError as error:
        return f"refused: {error}"


def wired():
    survey = protocol.Survey("user", 22, [protocol.Port(name, True, True, []) for name in PORTS])
    return wiring.wire({"a": survey, "b": survey}, {}).used


def worker(*, harmony=False):
    members = [protocol.Peer(name, "user", 22, "", ports) for name, ports in wired().items()]
    model = protocol.Weights("a/b", "abc", harmony)
    wanted = containers.Wanted("image:1", "", {}, [], model, None, 8000, 2, False)
    return containers.containers(wanted, members)[1]


def arguments(**options):
    return " ".join(worker(**options).arguments)


def preflight(gigabytes=1, nodes=1, **measured):
    source = protocol.Source("a/b")
    model = Model(Checkpoint("a/b", {"model.safetensors": gigabytes * GB}, {}, {}), gigabytes * GB)
    needs = protocol.Needs(models=[source], nodes=nodes, custom_loader=True)
    request = protocol.Preflight(needs, protocol.Hub())
    host = replace(SPARK, models={source: model}, **measured)
    return str([*hardware.judge(request, host), *storage.judge(request, host)])


def verdict(seconds, *, serving=False):
    now = [0.0]
    judge = rules.Rules(LIMITS, lambda: now[0])
    judge.launched()
    if serving:
        judge.generated()
    now[0] = seconds
    return judge.verdict()


def page_cache_is_dropped(monkeypatch):
    written = {}
    monkeypatch.setattr(docker, "remove", lambda *_: None)
    monkeypatch.setattr(system, "attempt", lambda *_, **__: None)
    monkeypatch.setattr(Path, "write_text", lambda path, text: written.update({str(path): text}))
    monkeypatch.setattr(ranks.sharing, "occupy", lambda _: None)
    ranks.make_room(replace(worker(), unified_memory=True))
    return written


def netplan_is_left_alone(monkeypatch):
    addresses, ran = wired()["a"], []
    live = {port: network.Interface(True, 1500, [each]) for port, each in addresses.items()}
    monkeypatch.setattr(network, "given", lambda: list(addresses.items()))
    monkeypatch.setattr(network, "interfaces", lambda: live)
    monkeypatch.setattr(network, "ledger", None)
    monkeypatch.setattr(system, "read", lambda _: network.netplan(addresses))
    monkeypatch.setattr(system, "run", lambda *argv, **_: ran.append(argv))
    network.configure(addresses)
    return f"ran {ran}"


PROFILED = "[I] Memory used after loading model weights (outside torch) in profiling: 70.00 GiB"
NO_MEMORY = replace(WELL, kernel=["NVRM: Check failed: [NV_ERR_NO_MEMORY] (0x00000051)"])
GDAKI = '  File "gin_host_gdaki.cc", line 9, in ncclGinGdakiQueryLastError(void*, bool*)'
DRAFT = {"model": "nvidia/gpt-oss-120b-Eagle3-long-context"}
OLLAMA = [("", 70 * GB, Process("ollama", 90, ""))]
SHARED = [
    {"name": name, "fabric": {port: f"10.0.0.{first + n}/24" for n, port in enumerate(PORTS)}}
    for name, first in (("a", 1), ("b", 11))
]

# Each case gives what to look at, and what has to be in it.
PREVENTED = {
    "page-cache-oom-after-copy": (page_cache_is_dropped, "/proc/sys/vm/drop_caches"),
    "twins-on-one-subnet": (lambda _: wired()["a"][PORTS[1]], "192.168.201."),
    "fabric-drifts-after-reboot": (lambda _: network.netplan(wired()["a"]), "192.168.200.12/24"),
    "netplan-apply-drops-management": (netplan_is_left_alone, "ran []"),
    "mpi-picks-docker0": (lambda _: arguments(), f"oob_tcp_if_include={','.join(PORTS)}"),
    "pair-serves-very-slowly": (lambda _: arguments(), "--ulimit memlock=-1"),
    "mpirun-before-sshd": (lambda _: arguments(), "plm_rsh_agent=/etc/trtllm-deploy/"),
    "triton-ptxas-sm121a": (lambda _: arguments(), "TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas"),
    "harmony-vocab-missing": (lambda _: arguments(harmony=True), "TIKTOKEN_ENCODINGS_BASE=/"),
}
CAUGHT = {
    "pair-hang-after-weights": (lambda _: verdict(601), "silenceSeconds"),
    "pair-nccl-symmetric-regression": (lambda _: preview(image=RELEASE + "1.3.0rc10"), "refused"),
    "spark-lockup-during-load": (lambda _: preflight(95), "100.0 GB is free"),
    "co-tenants-share-the-pool": (lambda _: preflight(67, gpu_processes=OLLAMA), "Stop ollama"),
    "twins-on-one-subnet": (lambda _: preview(hosts=SHARED), "share a subnet"),
    "kernel-7-kho-breaks-rdma": (lambda _: preflight(nodes=2), "kho=off"),
    "gpt-oss-dev-image-on-sm12x": (lambda _: preview(image=RELEASE + "gpt-oss-dev"), "1.3.0rc13"),
    "disk-full-is-only-a-warning": (lambda _: preflight(cache=Folder(Path(), 1, 0)), "too full"),
    "option-key-rejected": (lambda _: preview(options={"use_cuda_graph": True}), "graph_config"),
    "prompt-longer-than-max-num-tokens": (
        lambda _: preview(serve={"maxNumTokens": 1024}),
        "warned: serve.maxNumTokens",
    ),
    "zombie-server-returns-200": (lambda _: verdict(121, serving=True), "generated nothing"),
    "eagle3-drops-function-calls": (
        lambda _: preview(model="openai/gpt-oss-120b", speculative=DRAFT),
        "tool calls",
    ),
}
# A line of the log, and what its remedy has to say.
EXPLAINED = {
    "pair-nccl-symmetric-regression": (GDAKI, "allreduce_strategy"),
    "fabric-drifts-after-reboot": ("NET/IB: status=IBV_WC_RETRY_EXC_ERR(12)", "MTU"),
    "mpi-picks-docker0": ("UCX  ERROR connect(dest_addr=172.17.0.1:4000) failed", "UCX_NET"),
    "mpirun-before-sshd": ("ssh: connect to host 10.0.0.2 port 22: Connection refused", "sshd"),
    "kernel-7-kho-breaks-rdma": ("ibv_reg_mr failed with error Cannot allocate memory", "kho=off"),
    "image-needs-newer-driver": ("580.1 detected and compatibility mode is UNAVAILABLE.", "driver"),
    "gpu-lost-on-daemon-reload": ("Failed to initialize NVML: Unknown Error", "dev-char-symlinks"),
    "no-nvidia-runtime-on-spark": ("unknown or invalid runtime name: nvidia", "nvidia-ctk"),
    "gpt-oss-dev-image-on-sm12x": ("The attention sinks is only supported on SM90", "1.3.0rc13"),
    "triton-ptxas-sm121a": ("ptxas fatal   : Value 'sm_121a' is not defined", "TRITON_PTXAS_PATH"),
    "disk-full-is-only-a-warning": ("UserWarning: Not enough free disk space to", "Free some"),
    "option-key-rejected": ("_TrtLLM got invalid argument: enable_autotuner", "`options`"),
    "prompt-longer-than-max-num-tokens": ("should not exceed max_num_tokens (8)", "contextLength"),
    "harmony-vocab-missing": ("%s error downloading or loading vocab file", "TIKTOKEN"),
}


@pytest.mark.parametrize(
    ("look", "expected"),
    [
        pytest.param(*case, id=f"{name} is {how}")
        for how, cases in (("prevented", PREVENTED), ("caught", CAUGHT))
        for name, case in cases.items()
    ],
)
def test_before_it_harms(look, expected, monkeypatch):
    assert expected in look(monkeypatch)


@pytest.mark.parametrize(("line", "expected"), EXPLAINED.values(), ids=list(EXPLAINED))
def test_explained_from_the_log(line, expected):
    assert expected in remedy(line)


def test_pair_hang_after_weights_gets_the_facts_and_no_cause():
    text = report(PROFILED)
    assert "Phase reached: profiling memory" in text
    assert "spark-b has 20.0 GB of 128.0 GB" in text
    assert "Cause" not in text


def test_spark_lockup_during_load_is_put_down_to_memory():
    assert "LOAD_WEIGHTS_IN_PARALLEL" in remedy("Loading weights concurrently", peer=None)


def test_nvrm_no_memory_host_wedge_is_read_from_the_kernel():
    assert "serve.kvCacheFraction" in remedy(PROFILED, peer=NO_MEMORY)


def test_nccl_falls_back_to_sockets_with_a_warning():
    assert "Warning: NCCL has fallen back" in report("NCCL INFO Using network Socket")
    assert "NCCL_DEBUG=INFO" in arguments()


def test_cx7_capped_at_13_gbps_is_left_to_the_fabric_command():
    assert signatures.match("mlx5_core: Detected insufficient power on the slot (27W)") is None
    assert "`trtllm-deploy fabric`" in PAGE
