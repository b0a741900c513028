"""The stand-in engine refuses what the real one refuses, or the lab would prove nothing."""

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from lab.engine.loopback import Loopback

MODEL = "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
DRAFT = "nvidia/Qwen3-235B-A22B-Eagle3"
EAGLE = {"decoding_type": "Eagle", "max_draft_len": 3, "speculative_model": DRAFT}

needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")),
    reason="needs Open MPI and mpi4py; the lab has both",
)


@pytest.fixture
def host(tmp_path):
    return Loopback(tmp_path, version="1.2.1")


def refusal(host, *flags, **how):
    with host.start(MODEL, *flags, **how) as server:
        assert server.wait(60) != 0
    return host.log


def chat(host, text="Hi", timeout=30, **fields):
    request = {"model": "any", "messages": [{"role": "user", "content": text}], **fields}
    return httpx.post(
        f"{host.url}/chat/completions", json=request, timeout=timeout, trust_env=False
    )


def get(host, path):
    return httpx.get(host.url.removesuffix("/v1") + path, trust_env=False, timeout=30)


@pytest.mark.parametrize(
    ("flags", "options", "line"),
    [
        (["--served_model_name", "x"], None, "No such option: --served_model_name"),
        (["--config", os.devnull], None, "'NoneType' is not iterable"),
        (["--revision", "v2"], None, "Cannot find an appropriate cached snapshot folder"),
        ([], {"tp_size": 1}, "LLM got invalid argument: tp_size"),
        ([], {"kv_cache_config": {"fraction": 1}}, "Extra inputs are not permitted"),
        ([], {"speculative_config": EAGLE | {"decoding_type": "Eagle3"}}, "Invalid decoding type"),
        ([], {"speculative_config": EAGLE}, "Cannot find an appropriate cached snapshot folder"),
        (["--free_gpu_memory_fraction=0.001"], None, "Impossible to fit in any sequence"),
    ],
)
def test_refuses_bad_settings(host, flags, options, line):
    host.cache(MODEL)
    assert line in refusal(host, *flags, options=options)


def test_needs_the_gpu_and_whole_shards(host):
    os.truncate(next(host.cache(MODEL).glob("*.safetensors")), 1000)
    assert "file not fully covered" in refusal(host)
    (host.folder / "gpus.json").unlink()
    assert "libcuda.so.1" in refusal(host)


def test_cannot_bind_after_it_closed_a_connection(host):
    with host.serving(MODEL), socket.create_connection(("127.0.0.1", host.port)) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert b"200 OK" in client.makefile("rb").read()
    assert "Address already in use" in refusal(host)


def test_refuses_bad_requests(host):
    with host.serving(MODEL, "--max_num_tokens", "16"):
        assert chat(host).json()["choices"][0]["avg_decoded_tokens_per_iter"] == 1
        assert "Extra inputs" in chat(host, colour="red").json()["message"]
        assert "exceed max_num_tokens (16)" in chat(host, "word " * 20).json()["message"]
        assert chat(host, stream_options={}).status_code == 400
    assert '"POST /v1/chat/completions HTTP/1.1" 400 Bad Request' in host.log


def test_a_zombie_looks_healthy(host):
    with host.serving(MODEL):
        host.fault("zombie", "empty")
        assert chat(host).json()["usage"]["completion_tokens"] == 0
        host.fault("zombie", "hang")
        with pytest.raises(httpx.ReadTimeout):
            chat(host, timeout=0.5)
        assert get(host, "/health?probe").status_code == 200


def test_a_busy_server_goes_on_iterating(host):
    host.fault("busy", "60")
    with host.serving(MODEL, options={"enable_iter_perf_stats": True}):
        assert [entry["iter"] for entry in get(host, "/metrics").json()][:2] == [1, 2]


def test_gpt_oss_fails_at_the_first_chat_without_its_vocabulary(host):
    with host.serving("openai/gpt-oss-20b"):
        assert get(host, "/health_generate").status_code == 200
        assert chat(host).json()["type"] == "internal_error"


def mpirun(ranks):
    local = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"]
    return ["mpirun", *local, "-np", str(ranks), sys.executable, "-m", "engine.launch"]


@needs_mpi
def test_needs_a_rank_and_a_gpu_for_each_part(host):
    host.cache(MODEL)
    assert "world size (2) must equal" in refusal(host, launcher=mpirun(2))
    assert "invalid device ordinal" in refusal(host, "--tp_size", "2")


@needs_mpi
def test_a_frozen_rank_stops_generation_only(host):
    (host.folder / "gpus.json").write_text('[{"compute_cap": "9.0"}, {"compute_cap": "9.0"}]')
    with host.serving(MODEL, "--tp_size", "2", launcher=mpirun(2)) as server:
        assert chat(host).status_code == 200
        rank = int(subprocess.check_output(["pgrep", "-n", "-P", str(server.pid)]))
        os.kill(rank, signal.SIGSTOP)
        with pytest.raises(httpx.ReadTimeout):
            chat(host, timeout=0.5)
        assert get(host, "/v1/models").json()["data"][0]["id"] == MODEL
        os.kill(rank, signal.SIGCONT)
        assert chat(host).status_code == 200
