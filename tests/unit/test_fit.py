"""The memory arithmetic on the numbers in real models' configs, and `recipes --fit`."""

import json
from dataclasses import replace

import pytest

from lab import hub as lab_hub
from trtllm_deploy.cli import main, sizing
from trtllm_deploy.node.protocol import fit, support
from trtllm_deploy.node.protocol.checkpoint import Checkpoint
from trtllm_deploy.settings.gpus import gpu_named

GB = 10**9
NGC = "nvcr.io/nvidia/tensorrt-llm/release:"


def model(architecture, gigabytes, layers, heads, kv_heads, context, **more):
    config = {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
    }
    files = {"config.json": 1, "model.safetensors": gigabytes * GB}
    return Checkpoint("a/b", files, config | more, {})


LLAMA_405B = model("LlamaForCausalLM", 812, 126, 128, 8, 131072, hidden_size=16384)
QWEN3_30B = model("Qwen3MoeForCausalLM", 61, 48, 32, 4, 40960, hidden_size=2048, head_dim=128)
QWEN3_235B = model("Qwen3MoeForCausalLM", 470, 94, 64, 4, 262144, hidden_size=4096, head_dim=128)
GPT_OSS_120B = model(
    "GptOssForCausalLM",
    65,
    36,
    64,
    8,
    131072,
    hidden_size=2880,
    head_dim=64,
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 18,
    quantization_config={"quant_method": "mxfp4"},
)
DEEPSEEK_V3 = model(
    "DeepseekV3ForCausalLM",
    689,
    61,
    128,
    128,
    163840,
    hidden_size=7168,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
)


def having(checkpoint, **config):
    return replace(checkpoint, config=checkpoint.config | config)


def answer(checkpoint, gpu, count=1, gibibytes=0, image=""):
    return sizing.judge(checkpoint, gpu_named(gpu), count, gibibytes << 30, image)


@pytest.mark.parametrize(
    ("checkpoint", "ranks", "size"),
    [
        # DeepSeek published the first two, in table 1 of arXiv 2505.09343.
        (LLAMA_405B, 1, 516_096),
        (DEEPSEEK_V3, 1, 70_272),
        (DEEPSEEK_V3, 8, 70_272),  # every rank holds MLA's whole latent vector
        (LLAMA_405B, 8, 64_512),
        (QWEN3_30B, 1, 98_304),  # its head_dim is twice hidden_size / heads
        (QWEN3_235B, 4, 48_128),
        (QWEN3_235B, 8, 48_128),  # a KV head is copied, and never split
        (GPT_OSS_120B, 1, 73_728),
        (replace(QWEN3_235B, modelopt={"kv_cache_quant_algo": "FP8"}), 2, 48_128),
        (replace(QWEN3_30B, config={"architectures": ["Mistral3ForConditionalGeneration"],
                                    "text_config": QWEN3_30B.config}), 1, 98_304),
    ],
)  # fmt: skip
def test_bytes_of_kv_cache_for_a_token(checkpoint, ranks, size):
    assert fit.kv_bytes_per_token(checkpoint, ranks) == size


@pytest.mark.parametrize(
    "config",
    [
        {"hybrid_override_pattern": "M-M*"},
        {"full_attention_interval": 4},
        {"index_head_dim": 128},
        {"architectures": ["NovelForCausalLM"]},
        {"num_attention_heads": "32"},
        {"num_key_value_heads": [4, 0, 4]},
        {"num_hidden_layers": None},
    ],
)
def test_a_cache_that_cannot_be_sized_is_unknown(config):
    found = answer(having(QWEN3_30B, **config), "gb10")
    assert (found["fits"], found["kvTokens"]) == (True, None)
    assert "  KV cache: unknown" in sizing.describe(QWEN3_30B, [found])


def test_missing_keys_have_the_defaults_that_transformers_gives_them():
    """Gemma 3's config states only what differs from its class."""
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    gemma = replace(QWEN3_30B, config=config)
    assert fit.kv_bytes_per_token(gemma, 1) == 34 * 2 * 4 * 256 * 2
    assert (gemma.context, fit.heads_divide(gemma, 3)) == (131072, False)
    llava = replace(QWEN3_30B, config={"model_type": "llava_next", "text_config": {"a": 1}})
    assert llava.number("num_attention_heads") == 32


@pytest.mark.parametrize(("kind", "context"), [("linear", 81920), ("yarn", 40960)])
def test_the_context_is_scaled_as_the_engine_scales_it(kind, context):
    assert having(QWEN3_30B, rope_scaling={"rope_type": kind, "factor": 2.0}).context == context


def test_a_dtype_or_quantisation_counts_at_either_level():
    def vision(top, **text):
        decoder = {k: v for k, v in QWEN3_30B.config.items() if k != "torch_dtype"} | text
        config = {"architectures": ["Qwen3VLForConditionalGeneration"], "text_config": decoder}
        return Checkpoint("a/b", {"config.json": 1, "model.safetensors": 90 * GB}, config | top, {})

    nested = answer(vision({}, dtype="bfloat16"), "h100")
    assert "a quantised copy: in FP8 it would take about 51.3 GB." in nested["suggestions"]
    gptq = {"quant_method": "gptq", "bits": 4}
    packed = answer(vision({"dtype": "bfloat16"}, quantization_config=gptq), "h100")
    assert "quantised as gptq" in packed["warnings"][0]
    assert "FP8" not in str(packed["suggestions"])


def test_a_gpu_of_no_usual_size_is_unknown_until_its_memory_is_given():
    assert [answer(QWEN3_30B, "a100", gibibytes=n)["fits"] for n in (0, 40, 80)] == [
        None,
        False,
        True,
    ]


def test_only_the_weights_that_are_loaded_count():
    others = (
        "original/model.safetensors",
        "consolidated.safetensors",
        "pytorch_model.bin",
        "a.gguf",
    )
    assert replace(QWEN3_30B, files=QWEN3_30B.files | dict.fromkeys(others, GB)).weights == 61 * GB


def test_a_model_that_fits_has_its_tokens_and_no_advice():
    found = answer(QWEN3_30B, "h100")
    room = (81559 << 20) - 67_100_000_000 - (3 << 30)
    assert (found["fits"], found["suggestions"]) == (True, [])
    assert found["kvTokens"] == int(room * 0.9 / 98_304)


def test_too_large_a_model_gets_what_would_fit():
    assert answer(QWEN3_235B, "gb10", 2)["suggestions"] == [
        "more hosts: 8 in all.",  # 5 would hold it, but do not divide 64 heads
        "a quantised copy: in NVFP4 it would take about 155.1 GB.",
    ]
    assert answer(QWEN3_235B, "h100", 4)["suggestions"] == [
        "more GPUs: 8 in all.",
        "a quantised copy: in FP8 it would take about 267.9 GB.",
    ]


def test_too_long_a_context_gets_a_shorter_one_or_the_sliding_window():
    found = answer(GPT_OSS_120B, "h100", gibibytes=76)
    shorter, window, more = found["suggestions"]
    assert (found["fits"], found["kvTokens"]) == (True, 84_022)
    assert "`contextLength` of at most 84,022" in shorter
    assert f"up to {2 * 84_022 - 128:,} tokens" in window
    assert more == "more GPUs: 2 in all."


def quantised(method, **more):
    return having(QWEN3_30B, quantization_config={"quant_method": method, **more})


def compressed(**weights):
    return quantised("compressed-tensors", config_groups={"group_0": {"weights": weights}})


@pytest.mark.parametrize(
    "checkpoint",
    [
        quantised("awq", bits=4),
        quantised("gptq"),
        quantised("bitsandbytes"),
        quantised("fp8"),
        compressed(num_bits=4, strategy="group"),
        having(QWEN3_30B, architectures=["NovelForCausalLM"]),
        replace(QWEN3_30B, modelopt={"quant_algo": "NVFP4"}),
    ],
)
def test_only_an_image_whose_source_was_read_is_refused(checkpoint):
    images = (NGC + "1.2.1", NGC + "1.3.0rc3", NGC + "1.3.0rc30", "our/own:1.2.1")
    blocks = [[each.blocks for each in support.findings(checkpoint, i, 9)] for i in images]
    assert blocks == [[True], [True], [False], [False]]


@pytest.mark.parametrize(
    "checkpoint",
    [
        GPT_OSS_120B,
        quantised("fp8", weight_block_size=[128, 128]),
        compressed(num_bits=8, strategy="channel"),
        replace(quantised("modelopt"), modelopt={"quant_algo": "FP8"}),
    ],
)
def test_formats_that_the_engine_reads_pass(checkpoint):
    assert list(support.findings(checkpoint, NGC + "1.2.1", 9)) == []


@pytest.fixture
def command(model_hub, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_ENDPOINT", model_hub.access().env["HF_ENDPOINT"])
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return lambda *flags: (main(["recipes", "--fit", *flags]), "".join(capsys.readouterr()))


def test_the_command_reads_only_the_listing_and_the_config(command, model_hub):
    status, said = command("https://huggingface.co/nvidia/Qwen3-8B-FP8", "--json")
    hardware = json.loads(said)["hardware"]
    assert status == 0
    assert [(each["gpu"], each["fits"]) for each in hardware] == [("gb10", True), ("h100", True)]
    assert hardware[0]["kvBytesPerToken"] == 36 * 2 * 8 * 128 * 2
    assert not [each for each in model_hub.hub.requests if "safetensors" in each.path]


@pytest.mark.parametrize(
    ("flags", "status", "says"),
    [
        ([lab_hub.TOO_LARGE, "--gpu", "DGX Spark", "--gpus", "2"], 0, "2 x gb10: does not fit"),
        (["odd/GGUF-Only"], 0, "cannot be served\n  odd/GGUF-Only has its weights only as GGUF"),
        ([lab_hub.GATED], 1, "is gated"),
        (["no/such"], 1, "no model no/such"),
        ([lab_hub.TAGGED, "--revision", "v7"], 1, "no revision 'v7'"),
        ([lab_hub.TAGGED, "--gpu", "mi300"], 1, "mi300 is not known"),
        (["/a/folder"], 1, "give a hub model"),
        (["a/../b"], 1, "write a hub id"),
    ],
)
def test_the_command_answers_or_names_the_cause(command, flags, status, says):
    result = command(*flags)
    assert result[0] == status
    assert says in result[1]


def test_a_token_opens_a_gated_model(command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", lab_hub.TOKEN + "\n")
    assert "h100: fits" in command(lab_hub.GATED)[1]
