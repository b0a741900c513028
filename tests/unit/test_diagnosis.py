"""What a failure's output is turned into, and the page that lists the known lines."""

import re
import tracemalloc
from pathlib import Path

import pytest

from trtllm_deploy.node import protocol
from trtllm_deploy.node.diagnosis import engine_log, signatures
from trtllm_deploy.settings import SECRETS, loading

PAGE = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
BY_ID = {each.id: each for each in signatures.TABLE}
WELL = protocol.Vitals(40 * 10**9, 128 * 10**9)
PAIR = {"spark-a": WELL, "spark-b": WELL}
READY = "INFO:     Application startup complete."
REPLY = 'INFO:     127.0.0.1:4242 - "POST /v1/chat/completions HTTP/1.1" 200 OK'
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.50 GiB."
LONG = "ValueError: The sum of prompt length (2000.0) should not exceed max_num_tokens (1024)"

LINES = {
    "gpu-memory": [
        OOM,
        "RuntimeError: Executor creation failed due to insufficient GPU memory.",
        "[ERROR] CUDA runtime error in ::cudaMalloc(ptr, n): out of memory (tllmBuffers.h:93)",
    ],
    "host-memory": ["Out of memory: Killed process 4121 (python3) total-vm:9000kB"],
    "option-rejected": [
        "[E] Failed to parse the arguments: _TrtLLM got invalid argument: enable_autotuner",
        "Error: No such option: --served_model_name",
        "ValueError: Invalid decoding type: Eagle4",
        "Input tag 'DraftTarget' found using 'decoding_type' "
        "does not match any of the expected tags: 'Eagle'",
    ],
    "port-in-use": [
        "RuntimeError: Failed to bind socket to 0.0.0.0:8355: [Errno 98] Address already in use",
        "Error starting userland proxy: listen tcp4 127.0.0.1:8000: bind: address already in use.",
        "Bind for 127.0.0.1:8000 failed: port is already allocated.",
    ],
    "vocabulary": ["invalid tiktoken vocab file: No such file or directory (os error 2)"],
    "hub-refuses": ["401 Client Error: Unauthorized for url: https://hub.example/a/b"],
    "weights-damaged": ["safetensors_rust.SafetensorError: Error while deserializing header"],
    "model-too-new": [
        "NotImplementedError: The given huggingface model architecture Gemma3nForCausalLM "
        "is not supported in TRT-LLM yet"
    ],
    "draft-config": ["AttributeError: 'LlamaConfig' object has no attribute 'draft_vocab_size'"],
    "fp8-block-scales": [
        "RuntimeError: DeepGEMM only supports Hopper (SM90) architectures, but current device is",
        "[E] Failed to initialize executor on rank 0: fp8 blockscale gemm only support Hopper.",
    ],
    "too-few-gpus": ["RuntimeError: Only 1 GPUs are available, but 2 are required."],
    "no-gpu": [
        "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory",
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
    ],
    "no-toolkit": ['docker: could not select device driver "" with capabilities: [[gpu]].'],
    "driver-old": ["nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.1"],
    "nccl-error": [
        "Failed, NCCL error opUtils.cpp:76 'unhandled cuda error (run with NCCL_DEBUG=INFO)'",
        "RuntimeError: Executor creation failed with NCCL error",
        "NCCL WARN socketStartConnect: Socket operation on non-socket",
    ],
    "rdma-timeout": ["NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4> with status=12 len=0"],
    "wrong-interface": ["Open MPI failed to connect to 172.17.0.1 on port 1024"],
    "rank-killed": ["mpirun noticed that process rank 1 on node b exited on signal 9 (Killed)."],
    "shm-full": [
        "b:71:71 [0] include/shm.h:48 NCCL WARN Call to posix_fallocate failed : "
        "No space left on device",
        "b:71:90 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a1B2c3 "
        "to 9637892 bytes, error: No space left on device (28)",
        "OSError: [Errno 28] No space left on device: '/dev/shm/psm_1a2b'",
    ],
    "no-tokenizer": [
        "[W] Failed to load hf tokenizer from a/b, encounter error: Cannot reach "
        "https://hub.example/api/models/a/b: offline mode is enabled."
    ],
    "guided-decoding": [
        "AttributeError: 'Phi4MMForCausalLM' object has no attribute 'vocab_size_padded'"
    ],
    "disk-full": [
        "failed to register layer: write /usr/lib/libnccl.so: no space left on device",
        'rsync: [receiver] write failed on "/x/blobs/a1": No space left on device (28)',
    ],
    "registry-refuses": [
        "Error response from daemon: pull access denied for a/b, repository does not exist",
        'Error response from daemon: Head "https://r.example/v2/a/manifests/1": unauthorized',
        "denied: requested access to the resource is denied",
    ],
    "image-unknown": [
        "Error response from daemon: manifest for r.example/a:9 not found: manifest unknown",
        'failed to resolve reference "r.example/a:9": r.example/a:9: not found',
    ],
    "image-architecture": ["exec /opt/nvidia/nvidia_entrypoint.sh: exec format error"],
    "no-ssh-client": ["/etc/mpi/rsh: 2: exec: ssh: not found", "bash: ssh: command not found"],
    "docker-down": ["failed to connect to the docker API at unix:///var/run/docker.sock"],
    "no-internet": ['Get "https://r.example/v2/": dial tcp: lookup r.example: no such host'],
    "netplan-invalid": ["/etc/netplan/40-cx7.yaml:5:7: Error in network definition: unknown key"],
}
HARMLESS = [
    "[W] Missing 'draft_vocab_size' in pretrained config; defaulting to 'vocab_size'.",
    "[1.2] [a:7:0] ucp_context.c:1 UCX  WARN  network device 'enp1s0f0np0' is not available",
    "NOTE: CUDA Forward Compatibility mode ENABLED.",
    "mlx5_core 0000:01:00.0: Detected insufficient power on the PCIe slot (27W).",
    "[TRT-LLM] [I] get signal from executor worker",
    "a:1:1 [0] NCCL INFO NET/IB : Using [0]rocep1s0f1:1/RoCE [RO]; OOB enp1s0f1np1",
    "a:1:1 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so.",
    "a:1:1 [0] NCCL INFO Using network IB",
    "[TRT-LLM] [W] max_batch_size is larger than max_num_tokens (1024)",
    'INFO:     172.17.0.1:51234 - "GET /ncclGinGdaki HTTP/1.1" 404 Not Found',
    "ConnectionRefusedError: [Errno 111] Connection refused",
    "PermissionError: [Errno 13] Permission denied: '/x'",
]


def fed(*lines):
    log = engine_log.Log()
    for line in lines:
        log.feed(line + "\n")
    return log


def on(rank, *lines):
    return [f"[1,{rank}]<stderr>:{line}" for line in lines]


def report(*lines, vitals=PAIR):
    return fed(*lines).report("The server exited", vitals)


def blamed(text):
    return next((each.id for each in signatures.TABLE if f"Cause: {each.cause}" in text), None)


@pytest.mark.parametrize(("kind", "line"), [(k, x) for k, xs in LINES.items() for x in xs])
def test_a_line_is_known_by_its_kind(kind, line):
    assert blamed(engine_log.explain("It failed", line)) == kind
    assert blamed(report(line)) == kind
    assert blamed(report(*on(1, f"\x1b[31m{line}\x1b[0m\r"))) == kind


@pytest.mark.parametrize("line", HARMLESS)
def test_a_harmless_line_gives_nothing(line):
    assert "Cause" not in report(line)
    assert fed(line).warnings == []


def test_an_unknown_failure_gets_its_log_and_no_guess():
    text = report(*on(1, "KeyError: 'rope'"), *on(0, "Executor worker returned error"))
    assert "rank 1: KeyError: 'rope'" in text
    assert "Cause" not in text
    assert "journalctl" in text.splitlines()[-1]


def test_the_root_cause_is_found_behind_its_echoes_and_fits_one_screen():
    frames = ['  File "/usr/lib/worker.py", line 7, in main', "    start()", "    ^^^^^^^"] * 100
    bars = "".join(f"\rLoading weights: {n}%|##  | {n}/99 [00:01, 3.1it/s]" for n in range(99))
    noisy = protocol.Vitals(10**9, 10**11, [f"NVRM: Xid (PCI:0000:01:00): {n}" for n in range(9)])
    text = report(
        *on(0, bars, "NCCL INFO Using network Socket", "RuntimeError: NCCL error in all_reduce"),
        *on(1, bars, "Traceback (most recent call last):", *frames, OOM + " advice" * 99),
        *on(1, *(f"[E] cleaning up {n}" for n in range(30))),
        *on(0, *(f"[I] waiting {n}" for n in range(30)), "Executor worker returned error"),
        "-" * 74,
        "mpirun noticed that process rank 1 on node b exited on signal 9 (Killed).",
        vitals={"spark-a": noisy, "spark-b": noisy},
    )
    lines = text.splitlines()
    assert lines[:2] == ["The server exited", "Phase reached: loading weights"]
    assert lines[-3].startswith(f"Found: {OOM}")
    memory = BY_ID["gpu-memory"]
    assert lines[-2:] == [f"Cause: {memory.cause}", f"Remedy: {memory.remedy}"]
    assert "  rank 0: [I] waiting 29" in lines
    assert "  rank 1: [E] cleaning up 29" in lines
    assert "spark-b has 1.0 GB of 100.0 GB of memory available" in lines
    assert len(lines) <= 22
    assert max(map(len, lines)) < 220
    assert not re.search(r"File |Traceback|%\||start\(\)|-----", text)


def test_source_code_in_a_traceback_is_not_a_symptom():
    frame = ['  File "llm.py", line 9, in f', '    log("CUDA out of memory", size)']
    assert blamed(report(*frame, "NameError: name 'size' is not defined")) is None


def test_a_bare_assertion_is_read_from_its_source():
    frame = ['  File "attention.py", line 9, in f', "    assert self.num_heads % tp_size == 0"]
    assert blamed(report(*frame, "AssertionError")) == "heads-not-divisible"


def test_a_rejected_nested_key_is_quoted():
    error = "  Extra inputs are not permitted [type=extra_forbidden, input_value=1]"
    text = report("1 validation error for KvCacheConfig", "reuse_blocks", error, *"abcdefghijkl")
    assert "Found: reuse_blocks: Extra inputs are not permitted" in text


def test_phases_follow_the_log():
    log = engine_log.Log()
    phases = [log.phase]
    for line in (
        "[01/13/2026-06:16:56] [TRT-LLM] [RANK 0] [I] start MpiSession with 2 workers",
        "[1,1]<stderr>:\rLoading safetensors weights in parallel:  3%|[1,1]<stderr>:\r 4%|",
        "[TRT-LLM] [I] [Autotuner] Autotuning process starts ...",
        "[TRT-LLM] [I] Run generation only CUDA graph warmup for batch size=4",
        "[TRT-LLM] [I] Estimated max memory in KV cache : 12.00 GiB",
        READY,
    ):
        log.feed(line)
        phases.append(log.phase)
    assert phases == ["starting", *engine_log.PHASES]


def test_ranks_on_one_host_are_told_apart():
    text = report("[01/13/2026-06:16:56] [TRT-LLM] [RANK 1] [E] lost", "[rank0]: KeyError: 3")
    assert "  rank 0: KeyError: 3\n  rank 1: [E] lost" in text


def test_sockets_warn_once_and_are_not_blamed():
    log = fed(*["NCCL INFO NET/IB : No device found.", "NCCL INFO Using network Socket"] * 2)
    assert len(log.warnings) == 1
    assert "TCP sockets" in log.warnings[0]
    assert blamed(log.report("The server exited", PAIR)) is None


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([READY, LONG], None),
        ([LONG], "long-prompt"),
        ([OOM, READY], None),
        ([READY, OOM, REPLY], "gpu-memory"),
        ([READY, OOM, *[REPLY] * 50], None),
        (on(1, OOM, "Creating CUDA graph instances"), None),
        ([*on(1, OOM), *on(0, "Creating CUDA graph instances")], "gpu-memory"),
    ],
)
def test_what_the_server_outlived_is_not_blamed(lines, kind):
    assert blamed(report(*lines)) == kind


def test_an_hour_is_too_long_ago_only_for_a_server_that_came_up(monkeypatch):
    serving, stuck = fed(READY, OOM), fed(OOM)
    later = engine_log.time.monotonic() + 3600
    monkeypatch.setattr(engine_log.time, "monotonic", lambda: later)
    assert blamed(serving.report("It stalled", PAIR)) is None
    assert blamed(stuck.report("It is silent", PAIR)) == "gpu-memory"


@pytest.mark.parametrize(
    ("line", "minutes", "kind"),
    [(READY, 2, "host-memory"), (READY, 60, None), ("loading", 60, "host-memory")],
)
def test_recent_kernel_lines_count(line, minutes, kind):
    vitals = protocol.Vitals(1, 2, [f"NVRM: failed [NV_ERR_NO_MEMORY] ({minutes} min ago)"])
    assert blamed(report(line, vitals={"a": vitals})) == kind


def test_a_silent_host_suggests_memory_only_while_loading():
    vitals = {"spark-a": WELL, "spark-b": None}
    assert blamed(report("Loading weights concurrently", vitals=vitals)) == "host-memory"
    assert "spark-b does not answer" in report(READY, vitals=vitals)
    assert blamed(report(READY, vitals=vitals)) is None


def test_a_long_run_takes_no_more_memory():
    log = fed(READY, OOM, LONG, REPLY)
    tracemalloc.start()
    for number in range(300):
        log.feed(f"[1,0]<stdout>:{OOM} {number} {'x' * 5000}")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 100_000


def test_a_command_gets_the_cause_and_then_its_useful_lines():
    output = (
        "1.2.1: Pulling from a/b\n0123456789ab: Pulling fs layer\n0123456789ab: Download complete\n"
        "\rFetching 5 files:  20%|██  | 1/5\r  1,024  3%  1.10MB/s  0:00:01\n"
        "\x1b[1mwrite /var/lib/docker/tmp/x: no space left on device\x1b[0m\n"
    )
    assert engine_log.explain("The pull failed", output).splitlines() == [
        "The pull failed.",
        "Cause: The disk is full.",
        f"Remedy: {BY_ID['disk-full'].remedy}",
        "  1.2.1: Pulling from a/b",
        "  write /var/lib/docker/tmp/x: no space left on device",
    ]
    assert engine_log.explain("It failed", "odd\n") == "It failed.\n  odd"
    assert engine_log.explain("It failed", "") == "It failed."


def rows(section):
    text = PAGE.partition(section)[2].partition("|---")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in text.splitlines()[1:]]


def test_the_page_lists_every_signature_with_a_line_that_it_matches():
    listed = [(signatures.match(line.strip("`")), *rest) for line, *rest in rows("## Known log")]
    assert listed == [(each, each.cause, each.remedy) for each in signatures.TABLE]


def test_the_page_lists_every_check_and_only_harmless_lines_as_harmless():
    assert sorted(row[0].strip("`") for row in rows("## Checks")) == sorted(protocol.CHECKS)
    assert {signatures.match(row[0]) for row in rows("are harmless")} == {None}


def test_the_page_names_only_settings_that_exist():
    keys = set(SECRETS)
    for prefix, block in loading.blocks():
        keys |= {
            prefix.removeprefix("models[].") + each.alias for each in block.model_fields.values()
        }
    named = set(re.findall(r"`(serve\.\w+|[a-z]+[A-Z][a-z]\w+)[`:]", PAGE))
    assert "serve.kvCacheFraction" in named
    assert named - keys == {"ncclGinGdakiQueryLastError"}
