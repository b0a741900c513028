"""The stand-in engine refuses what the real one refuses, or the lab would prove nothing."""

import asyncio
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import openai
import pytest

from lab.engine.loopback import Loopback
from lab.system import wait_until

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
        (["--tool_parser", "auto"], None, "'auto' is not one of"),
        (["--tokenizer", "org/absent"], None, "couldn't find them in the cached files"),
        ([], {"max_seq_len": "long"}, "Input should be a valid int"),
        ([], {"tp_size": 1}, "LLM got invalid argument: tp_size"),
        ([], {"kv_cache_config": {"fraction": 1}}, "Extra inputs are not permitted"),
        ([], {"speculative_config": EAGLE | {"decoding_type": "Eagle3"}}, "Invalid decoding type"),
        ([], {"speculative_config": EAGLE}, "Cannot find an appropriate cached snapshot folder"),
        (["--free_gpu_memory_fraction=0.000001"], None, "Impossible to fit in any sequence"),
        (["--free_gpu_memory_fraction=1"], None, "must be smaller than 1.0"),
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


def test_a_half_written_autotuner_cache_fails_every_start(host):
    host.cache(MODEL)
    (host.folder / "tuned.json").write_text('{"metadata": ')
    host.environment["TLLM_AUTOTUNER_CACHE_PATH"] = str(host.folder / "tuned.json")
    assert "Failed to load cache with JSON" in refusal(host)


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
        assert "`tools` must be set" in chat(host, tool_choice="auto").json()["message"]
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        for turn, status in [
            ({"content": None, "tool_calls": [call]}, 200),
            ({"content": None, "tool_calls": [call | {"index": 0}]}, 400),
            ({"content": None, "reasoning_content": "Hm"}, 400),
            ({"content": "", "reasoning_content": "Hm"}, 200),
        ]:
            assert chat(host, messages=[{"role": "assistant"} | turn]).status_code == status
        assert "schema is required" in chat(host, response_format={"type": "json"}).text
    assert '"POST /v1/chat/completions HTTP/1.1" 400 Bad Request' in host.log


def test_a_zombie_looks_healthy(host):
    with host.serving(MODEL):
        host.fault("zombie", "empty")
        assert chat(host).json()["usage"]["completion_tokens"] == 0
        host.fault("zombie", "hang")
        with pytest.raises(httpx.ReadTimeout):
            chat(host, timeout=0.5)
        assert get(host, "/health?probe").status_code == 200


@pytest.mark.parametrize(
    ("version", "fault", "has_records", "logs"),
    [
        ("1.2.1", "busy", True, True),
        ("1.3.0rc28", "busy", False, True),
        ("1.2.1", "long-prefill", False, False),
    ],
)
def test_a_server_at_work_may_show_no_iteration(tmp_path, version, fault, has_records, logs):
    host = Loopback(tmp_path, version)
    shown = ("enable_iter_perf_stats", "return_perf_metrics", "print_iter_log")
    host.fault(fault, "600")
    with host.serving(MODEL, options=dict.fromkeys(shown, True)):
        with pytest.raises(httpx.ReadTimeout):
            chat(host, timeout=0.5)
        if logs:
            wait_until(lambda: "iter = 1, global_rank = 0" in host.log, "an iteration")
        assert bool(get(host, "/metrics").json()) == has_records
        assert ("iter = " in host.log) == logs
        host.clear(fault)
        assert chat(host).status_code == 200


def test_gpt_oss_fails_at_the_first_chat_without_its_vocabulary(host):
    with host.serving("openai/gpt-oss-20b"):
        assert get(host, "/health_generate").status_code == 200
        assert chat(host).json()["type"] == "internal_error"


def test_the_kv_cache_is_sized_from_what_is_free_and_only_max_tokens_caps_it(host):
    capped, greedy = Loopback(host.folder), Loopback(host.folder)
    cap = {"kv_cache_config": {"max_tokens": 6400}}
    ignored = {"kv_cache_config": {"max_gpu_total_bytes": 1 << 30}}
    with host.serving(MODEL, options=ignored), greedy.serving(MODEL):
        with capped.start(MODEL, options=cap) as server:
            assert server.wait(60) == 1
        assert "insufficient GPU memory" in capped.log
    with capped.serving(MODEL, options=cap):
        pass
    assert "KV cache : 1.00 GiB" in host.log
    assert host.starts()[0]["kv_bytes"] / 2**30 == pytest.approx(0.9 * 116, abs=0.01)
    assert greedy.starts()[0]["kv_bytes"] / 2**30 == pytest.approx(0.9 * 9.6, abs=0.01)
    assert [each.get("kv_tokens") for each in capped.starts()] == [None, 6400]


@pytest.mark.parametrize(
    ("docker", "cuda", "gpus"), [("all", "2,0", [2, 0]), ("1,2", "1", [2]), ("1", "0,1", [1])]
)
def test_sees_only_the_gpus_that_it_is_given(host, docker, cuda, gpus):
    (host.folder / "gpus.json").write_text(json.dumps([{"compute_cap": "9.0"}] * 3))
    host.environment |= {"NVIDIA_VISIBLE_DEVICES": docker, "CUDA_VISIBLE_DEVICES": cuda}
    with host.serving(MODEL):
        assert host.starts()[0]["gpus"] == gpus


def test_keeps_the_last_sixteen_responses(host):
    with (
        host.serving(MODEL),
        openai.OpenAI(
            base_url=host.url, api_key="x", http_client=httpx.Client(trust_env=False)
        ) as client,
    ):
        create = client.responses.create
        *_, done = create(model="any", input="Hi", stream=True)
        first = done.response
        assert (first.model, first.output_text[:10]) == (MODEL, "This reply")
        assert client.responses.retrieve(first.id).output_text == first.output_text
        create(model="any", input="More", previous_response_id=first.id)
        for _ in range(16):
            create(model="any", input="Hi", max_output_tokens=1)
        with pytest.raises(openai.NotFoundError):
            create(model="any", input="More", previous_response_id=first.id)


def test_serves_many_slow_streams_and_cancels_those_that_hang_up(host):
    body = json.dumps({"model": "any", "prompt": "Hi", "stream": True})
    request = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"

    async def first_token():
        reader, writer = await asyncio.open_connection("127.0.0.1", host.port)
        writer.write(request.encode())
        await reader.readuntil(b"data: ")
        return writer

    async def open_and_hang_up(count):
        for writer in await asyncio.gather(*(first_token() for _ in range(count))):
            writer.close()

    host.fault("slow-stream", "60")
    with host.serving(MODEL):
        asyncio.run(open_and_hang_up(200))
        deadline = time.monotonic() + 30
        while len(host.requests()) < 200 and time.monotonic() < deadline:
            time.sleep(0.1)
    ended = [(each["outcome"], each["tokens"]) for each in host.requests()]
    assert ended == [("cancelled", 1)] * 200


@pytest.mark.parametrize(
    ("version", "records_left", "counts_tokens"),
    [("1.2.1", True, False), ("1.3.0rc13", False, True)],
)
def test_metrics_differ_by_version(tmp_path, version, records_left, counts_tokens):
    host = Loopback(tmp_path, version)
    with host.serving(MODEL, options={"enable_iter_perf_stats": True, "return_perf_metrics": True}):
        assert get(host, "/prometheus/metrics").text == ""
        chat(host)
        text = get(host, "/prometheus/metrics").text
        assert 'finished_reason="stop"} 1.0' in text
        assert ("trtllm_generation_tokens_total" in text) == counts_tokens
        assert ("trtllm_kv_cache_utilization" in text) != records_left


def mpirun(ranks):
    local = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"]
    return ["mpirun", *local, "-np", str(ranks), sys.executable, "-m", "engine.launch"]


@needs_mpi
def test_needs_a_rank_and_a_gpu_for_each_part(host):
    host.cache(MODEL)
    assert "world size (2) must equal" in refusal(host, launcher=mpirun(2))
    assert "Only 1 GPUs are available, but 2 are" in refusal(host, "--tp_size", "2")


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
