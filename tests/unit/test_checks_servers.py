"""Preflight's judgement of a host with several servers, on made-up measurements."""

from dataclasses import replace
from pathlib import Path

import pytest

from trtllm_deploy.node import checks
from trtllm_deploy.node.checks import measure
from trtllm_deploy.node.checks.measurements import Container, Folder, Host, Model, Process
from trtllm_deploy.node.host.machine import Gpu
from trtllm_deploy.node.protocol import Context, Hub, Needs, Preflight, Source
from trtllm_deploy.node.protocol.checkpoint import Checkpoint
from trtllm_deploy.node.protocol.errors import Failure

GB = 10**9
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
}
BIG, SMALL, HYBRID = Source("a/big"), Source("a/small"), Source("a/hybrid")
CHAT = Needs(image="one", models=[BIG], ports=[8001], memory_share=50 * GB)
CODE = Needs(image="two", models=[SMALL], ports=[8002], memory_share=20 * GB)
OLLAMA = Process("ollama", 90, "0::/system.slice/ollama.service\n")


def model(source, gigabytes, **config):
    files = {"config.json": 1, "tokenizer.json": 1, "model.safetensors": gigabytes * GB}
    return Model(Checkpoint(source.model, files, CONFIG | config, {}), gigabytes * GB)


HOST = Host(
    containers=[],
    gpus=[Gpu("NVIDIA H100", 80 * GB, 0, f"GPU-{n}", 9) for n in range(2)],
    images={"one": 30 * GB, "two": 30 * GB},
    models={BIG: model(BIG, 40), SMALL: model(SMALL, 2)},
    layers=Folder(Path("/var/lib/containerd"), 1, 500 * GB),
    cache=Folder(Path("/home/cache"), 2, 500 * GB),
)


@pytest.fixture
def findings(monkeypatch):
    """Returns the lines of the refusal or, if there is none, the warnings marked as such."""

    def judge(*servers, needs=None, **changes):
        host = replace(HOST, **changes)
        monkeypatch.setattr(checks, "RECHECK_SECONDS", 0)
        monkeypatch.setattr(measure, "host", lambda _: host)
        monkeypatch.setattr(measure, "listeners", lambda: host.listeners)
        monkeypatch.setattr(measure, "containers", lambda: host.containers)
        try:
            result = checks.preflight(Preflight(needs or Needs(gpus=0), Hub(), list(servers)))
        except Failure as error:
            return str(error).split("\n- ")[1:]
        return [f"warning: {each}" for each in result["warnings"]]

    return judge


def test_shares_have_to_fit_the_gpu(findings):
    assert findings(CHAT, CODE) == []
    [text] = findings(CHAT, replace(CODE, memory_share=23 * GB))
    assert "GPU 0 ask for 50.0 GB + 23.0 GB, and 72.0 GB can be shared" in text
    assert findings(CHAT, replace(CODE, memory_share=70 * GB, gpu_indices=[1])) == []


def test_a_server_without_a_share_takes_the_whole_gpu_unless_it_is_stopped(findings):
    whole = replace(CODE, memory_share=0)
    [text] = findings(CHAT, whole)
    assert "50.0 GB + 80.0 GB" in text
    assert findings(CHAT, replace(whole, gpus=0)) == []
    assert findings(CHAT, replace(whole, gpu_indices=[1])) == []


def test_each_model_has_to_fit_its_share_and_is_named_once(findings):
    small_shares = [replace(each, memory_share=5 * GB, gpus=2) for each in (CHAT, CODE)]
    [text] = findings(*small_shares)
    assert "a/big needs 25.2 GB" in text
    assert len(findings(*(replace(each, gpus=1) for each in small_shares))) == 2


def test_a_share_needs_a_model_whose_cache_can_be_sized(findings):
    models = {HYBRID: model(HYBRID, 2, hybrid_override_pattern="M*")}
    [text] = findings(replace(CODE, models=[HYBRID]), models=models)
    assert "cannot be held to a share. Set `options.kv_cache_config.max_tokens`" in text
    limited = replace(CODE, models=[HYBRID], cache_tokens=4096)
    assert findings(limited, models=models) == []
    assert (
        "its share is 5.0 GB" in findings(replace(limited, memory_share=5 * GB), models=models)[0]
    )
    assert findings(replace(CODE, models=[HYBRID], memory_share=0), models=models) == []


def test_a_gpu_that_the_host_lacks_is_named(findings):
    [text] = findings(replace(CODE, gpu_indices=[2]))
    assert "lists 2 of the 3 GPUs" in text


def test_another_process_counts_only_on_its_own_gpu(findings):
    busy = [("GPU-0", 40 * GB, OLLAMA)]
    [text] = findings(CHAT, gpu_processes=busy)
    assert "needs 50.0 GB on GPU 0, and 40.0 GB is free" in text
    assert findings(replace(CHAT, gpu_indices=[1]), gpu_processes=busy) == []


def test_our_containers_and_units_are_never_in_the_way(findings):
    slot = Container("c" * 64, "trtllm-model-old", True, "127.0.0.1:8001->8001/tcp", ours=True)
    engine = Process("python3", 500, f"0::/system.slice/docker-{slot.id}.scope\n")
    unit = Process("ssh", 600, "0::/system.slice/system-x.slice/trtllm-link@b.service\n")
    running = {
        "listeners": [(8002, unit)],
        "gpu_processes": [("GPU-0", 70 * GB, engine)],
        "gpus": [Gpu("NVIDIA H100", 80 * GB, 70 * GB, "GPU-0", 9)],
    }
    assert findings(CHAT, CODE, containers=[slot], our_units=["trtllm-link@b"], **running) == []
    foreign = findings(CHAT, CODE, containers=[replace(slot, ours=False)], **running)
    assert [text.rpartition(" ")[2] for text in foreign] == ["port)", "port)", "memory)"]


def test_only_a_head_needs_its_ports(findings):
    taken = [(8001, OLLAMA), (8002, OLLAMA)]
    [text] = findings(replace(CHAT, head=False), CODE, listeners=taken)
    assert "Port 8002" in text


def test_each_disk_holds_what_is_written_to_it(findings):
    layers, cache = replace(HOST.layers, free=59 * GB), replace(HOST.cache, free=41 * GB)
    images, weights = findings(CHAT, CODE, layers=layers, cache=cache)
    assert "60.0 GB in /var/lib/containerd, and 59.0 GB" in images
    assert "42.0 GB in /home/cache, and 41.0 GB" in weights


def test_the_users_own_needs_count_but_are_not_added_to_the_servers(findings):
    same = Needs(models=[BIG], ports=[9000])
    assert findings(CHAT, CODE, needs=same) == []
    [text] = findings(CHAT, CODE, needs=same, listeners=[(9000, OLLAMA)])
    assert "Port 9000" in text
    assert findings(CHAT, CHAT, needs=Needs(skip=["fit"])) == []


def test_heads_that_do_not_divide_block_only_if_the_layout_is_known(findings):
    three = Needs(models=[SMALL], nodes=3)
    [warning], [refusal] = findings(three), findings(replace(three, tensor_parallel=3))
    assert warning == f"warning: {refusal}"
    assert findings(replace(three, tensor_parallel=1)) == []


def test_a_custom_loader_may_read_any_format(findings):
    models = {SMALL: model(SMALL, 2, architectures=None, architecture="Llama", dtype="float16")}
    server = replace(CODE, memory_share=0)
    assert "TensorRT backend" in findings(server, models=models)[0]
    assert findings(replace(server, custom_loader=True), models=models) == []


def test_a_model_on_demand_has_to_fit_only_beside_those_that_always_run(findings):
    one, other = (replace(CHAT, on_demand=True, ports=[port]) for port in (8001, 8003))
    assert findings(one, other, CODE) == []
    (full,) = findings(one, other, replace(CODE, memory_share=30 * GB))
    assert "30.0 GB + 50.0 GB" in full


def long(length, needs=CHAT, **context):
    return replace(needs, context=Context(length, **context))


def test_a_context_has_to_fit_the_kv_cache_and_the_message_has_one_that_does(findings):
    tokens = (50 * GB - 44 * GB - (3 << 30)) // 524_288
    (short,) = findings(long(8192))
    assert "A `contextLength` of 8,192 needs 4.3 GB" in short
    assert f"Lower it to {tokens:,}, halve the cache" in short
    assert findings(long(tokens)) == findings(long(8192, kv_dtype="fp8")) == []
    whole = replace(CHAT, memory_share=0)
    assert findings(long(32768, whole)) == []
    assert "add GPUs" in findings(long(32768, whole, kv_fraction=0.3))[0]


@pytest.mark.parametrize(
    "config", [{"full_attention_interval": 4}, {"hybrid_override_pattern": "M-M*" * 8}]
)
def test_only_the_attention_layers_of_a_hybrid_model_count_for_its_context(findings, config):
    models, whole = {BIG: model(BIG, 40, **config)}, replace(CHAT, memory_share=0)
    assert findings(long(131072, whole), models=models) == []
    assert "needs 34.4 GB" in findings(long(262144, whole), models=models)[0]


def test_a_context_has_to_fit_the_model(findings):
    models = {SMALL: model(SMALL, 2, max_position_embeddings=2048)}
    (beyond,) = findings(long(4096, CODE), models=models)
    assert "a/small takes at most 2,048 tokens" in beyond
    assert findings(long(4096, CODE, stretched=True), models=models) == []


OLD = replace(CODE, image="nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13")
TRUSTING = replace(OLD, trusts_code=True)
OWN_CONFIG = {"model_type": "nemotron_h", "auto_map": {"AutoConfig": "configuration.Config"}}
OWN_TOKENIZER = {"auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", None]}}


@pytest.mark.parametrize(
    ("needs", "tokenizer_file", "config", "tokenizer", "says"),
    [
        (OLD, "", {}, {}, "a/small has no tokenizer"),
        (replace(OLD, own_tokenizer=True), "", {}, {}, None),
        (OLD, "tokenizer.json", OWN_CONFIG, {}, "a/small needs its own code"),
        (OLD, "tokenizer.json", OWN_CONFIG | {"model_type": "deepseek_v3"}, {}, None),
        (TRUSTING, "tokenizer.json", OWN_CONFIG, OWN_TOKENIZER, None),
        (OLD, "tiktoken.model", {}, OWN_TOKENIZER, "The tokenizer of a/small needs"),
        (
            TRUSTING,
            "vocab.txt",
            {"auto_map": {"AutoConfig": "b/c--d.E"}},
            {},
            "a/small loads d.E from b/c",
        ),
        (TRUSTING, "vocab.txt", {}, {"auto_map": ["b/c--t.T", None]}, "a/small loads t.T from b/c"),
        (TRUSTING, "vocab.txt", {"auto_map": {"AutoConfig": "a/small--d.E"}}, {}, None),
        (replace(OLD, wants_json=True), "vocab.txt", {}, {}, "warning: a/small will ignore"),
    ],
)
def test_what_a_model_could_not_load_offline_is_named(
    findings, needs, tokenizer_file, config, tokenizer, says
):
    files = {"config.json": 1, "model.safetensors": GB, tokenizer_file: 1}
    checkpoint = Checkpoint(SMALL.model, files, CONFIG | config, {}, tokenizer)
    found = findings(needs, models={SMALL: Model(checkpoint, GB)})
    assert [each.startswith(says) for each in found] == [True] * bool(says)
