"""What the engine is started with, and what a model can then do, with no tuning."""

import json

import pytest
import yaml

from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.capabilities import JSON_OUTPUT
from trtllm_deploy.node.protocol.paths import Inside
from trtllm_deploy.node.serving import guidance
from trtllm_deploy.plan import layout, server
from trtllm_deploy.settings import SettingsError, load

RELEASE = "nvcr.io/nvidia/tensorrt-llm/release:"
RECENT, QWEN = RELEASE + "1.3.0rc28", "nvidia/Qwen3-8B-FP8"
BASE = {"hosts": ["a"], "image": RELEASE + "1.2.1", "model": QWEN}
EMBED = {"task": "embed", "image": RECENT, "model": "Qwen/Qwen3-Embedding-0.6B"}
GUIDED = "guided_decoding_backend"


def read(**changes):
    config = BASE | changes
    return load({k: v if isinstance(v, str) else json.dumps(v) for k, v in config.items()}, [])


def servers(**changes):
    plan = layout.plan(read(**changes).settings)
    assert plan.found.errors == []
    return [server.server_of(each, None, is_open=False) for each in plan.replicas]


def flag(name, **changes):
    command = servers(**changes)[0].command
    return command[command.index(name) + 1] if name in command else None


def options(**changes):
    return yaml.safe_load(servers(**changes)[0].options)


@pytest.mark.parametrize(
    ("changes", "tokenizer"),
    [
        ({}, Inside.MODEL),
        ({"hosts": ["a", "b"]}, Inside.MODEL),
        ({"serve": {"flags": {"tokenizer": QWEN}}}, Inside.MODEL),
        ({"options": {"tokenizer": QWEN}}, Inside.MODEL),
        ({"serve": {"flags": {"tokenizer": "/mine"}}}, "/mine"),
        ({"model": "/models/qwen"}, None),
        ({"options": {"checkpoint_format": "mistral"}}, None),
    ],
)
def test_a_tokenizer_is_never_loaded_by_its_hub_id(changes, tokenizer):
    assert flag("--tokenizer", **changes) == tokenizer
    assert "tokenizer" not in options(**changes)


@pytest.mark.parametrize(
    ("model", "image", "tools", "reasoning"),
    [
        (QWEN, "1.2.1", "qwen3", "qwen3"),
        ("/models/qwen3_32b", "1.2.1", "qwen3", "qwen3"),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "1.2.1", "qwen3_coder", None),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", "1.2.1", "qwen3", None),
        ("Qwen/Qwen3-30B-A3B-Thinking-2507", "1.2.1", "qwen3", "deepseek-r1"),
        ("Qwen/Qwen3.5-27B", "1.3.0rc28", "qwen3_coder", "nano-v3"),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "1.2.1", None, "deepseek-r1"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8", "1.2.1", "qwen3_coder", "nano-v3"),
        ("google/gemma-4-31B-it", "1.3.0rc28", "gemma4", "gemma4"),
        ("zai-org/GLM-4.7", "1.3.0rc28", "glm47", "nano-v3"),
        ("zai-org/GLM-4.7", "1.2.1", None, None),
        ("Qwen/Qwen3-8B-Base", "1.2.1", None, None),
        ("openai/gpt-oss-20b", "1.2.1", None, None),
        (QWEN, "1.1.0", None, None),
    ],
)
def test_a_known_family_gets_the_parsers_that_its_image_has(model, image, tools, reasoning):
    stack = {"model": model, "image": RELEASE + image}
    assert (flag("--tool_parser", **stack), flag("--reasoning_parser", **stack)) == (
        tools,
        reasoning,
    )
    assert servers(**stack)[0].capabilities.tools == bool(tools or "gpt-oss" in model)
    assert "parser" not in str(read(**stack).warnings).lower()


@pytest.mark.parametrize("recipe", [{}, {"recipe": "qwen3-8b-fp8", "gpu": "h100"}])
@pytest.mark.parametrize("off", ["none", "None", "off", False])
def test_each_default_can_be_turned_off(recipe, off):
    stack = {"serve": {"toolParser": off, "reasoningParser": off}, "options": {GUIDED: off}}
    (started,) = servers(**recipe, **stack)
    assert "parser" not in " ".join(started.command)
    assert yaml.safe_load(started.options)[GUIDED] is None
    assert not (started.capabilities.tools or started.capabilities.reasoning)
    assert read(**recipe, **stack).warnings == []


def test_the_users_parser_wins_and_auto_is_the_default():
    assert flag("--tool_parser", serve={"toolParser": "qwen3_coder"}) == "qwen3_coder"
    assert flag("--tool_parser", serve={"toolParser": "auto"}) == "qwen3"
    assert flag("--reasoning_parser", options={"reasoning_parser": "deepseek-r1"}) is None


def test_json_output_is_on_unless_the_user_chose():
    assert options()[GUIDED] == "xgrammar"
    assert options(options={GUIDED: "llguidance"})[GUIDED] == "llguidance"
    assert GUIDED not in options(options={"skip_tokenizer_init": True})


@pytest.mark.parametrize(
    ("config", "tokenizer", "image", "guided"),
    [
        ({}, "tokenizer.json", "1.2.1", True),
        ({}, "tokenizer.model", "1.2.1", False),
        ({"vision_config": {}}, "tokenizer.json", "1.3.0rc13", False),
        ({"vision_config": {}}, "tokenizer.json", "1.3.0rc28", True),
        ({"vision_config": {}, "architectures": ["Llama4For"]}, "tokenizer.json", "1.2.1", True),
    ],
)
def test_the_host_drops_it_where_the_engine_would_crash(tmp_path, config, tokenizer, image, guided):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / tokenizer).write_text("{}")
    weights, stack = protocol.Weights(str(tmp_path)), {"image": RELEASE + image}
    assert (JSON_OUTPUT in guidance.allowed(*servers(**stack), weights).options) == guided
    (chosen,) = servers(**stack, options={GUIDED: "xgrammar"})
    assert guidance.allowed(chosen, weights) == chosen


def test_no_two_hosts_or_replicas_can_have_different_parts_of_one_autotuner_cache():
    (pair,) = servers(hosts=["a", "b"])
    assert "AUTOTUNER" not in str((pair.env, pair.command))
    entry = {"name": "m", "model": QWEN, "replicas": 2}
    first, second = servers(model="", models=[entry], gpusPerHost=4)
    assert first.env[server.AUTOTUNER_CACHE] != second.env[server.AUTOTUNER_CACHE]


@pytest.mark.parametrize("name", ["input-processor-workers", "media-load-workers"])
def test_flags_that_the_engine_spells_with_dashes(name):
    stack = {"image": RECENT, "serve": {"flags": {name.replace("-", "_"): 4}}}
    assert flag(f"--{name}", **stack) == "4"


def test_the_iteration_log_stays_on_for_the_supervisor():
    assert options(options={"print_iter_log": False})["print_iter_log"] is True


@pytest.mark.parametrize(
    ("changes", "context", "summary"),
    [
        ({}, 40960, "8,192 tokens (`serve.maxNumTokens`). For more, set `contextLength`"),
        ({"serve": {"maxSeqLen": 32768}}, 32768, "8,192 tokens (`serve.maxNumTokens`)"),
        ({"serve": {"maxSeqLen": 4000}}, 4000, "4,000 tokens (`serve.maxSeqLen`)"),
        ({"options": {"max_num_tokens": "4096"}}, 40960, "4,096 tokens (`options.max_num_tokens`)"),
        ({"options": {"enable_chunked_prefill": True}}, 40960, "40,960 tokens, the model's whole"),
        ({"contextLength": "32k"}, 32768, "32,768 tokens (`contextLength`). For more, raise it"),
        ({"contextLength": "131,072"}, 40960, "40,960 tokens, the model's whole"),
        ({"contextLength": 65536, "env": {"TLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}}, 65536, "65,536"),
    ],
)
def test_the_limit_in_effect(changes, context, summary):
    limits = servers(**changes)[0].capabilities.within(40960)
    assert limits.context_length == context
    assert summary in limits.summary


def test_a_small_kv_cache_lowers_the_limit_too():
    entry = {"name": "m", "model": QWEN, "gpuMemory": "15GiB"}
    (placed,) = layout.plan(read(model="", models=[entry]).settings).replicas
    limits = server.server_of(placed, 5000, is_open=False).capabilities.within(40960)
    assert "5,000 tokens (`gpuMemory`). For more, raise it" in limits.summary
    (own,) = servers(options={"kv_cache_config": {"max_tokens": 3000}})
    assert own.capabilities.context_length == 3000


def test_context_length_sets_all_that_a_long_prompt_needs():
    stack = {
        "contextLength": 32768,
        "serve": {"maxNumTokens": 1024, "maxSeqLen": 2048},
        "options": {"enable_chunked_prefill": False},
    }
    assert (flag("--max_seq_len", **stack), flag("--max_num_tokens", **stack)) == ("32768", "1024")
    assert options(**stack)["enable_chunked_prefill"] is True
    assert read(**stack).warnings == []
    assert [note.split()[3] for note in read(**stack).notes] == [
        "serve.maxSeqLen,",
        "options.enable_chunked_prefill,",
    ]


def test_an_embedding_model_gets_only_what_its_command_takes():
    (started,) = servers(**EMBED, contextLength=16384)
    assert started.command[:3] == ["trtllm-serve", "embeddings", EMBED["model"]]
    flags = started.command[3::2]
    assert flags == ["--host", "--port", "--max_num_tokens", "--extra_llm_api_options"]
    assert yaml.safe_load(started.options) == {"tokenizer": Inside.MODEL, "max_seq_len": 16384}
    assert (started.capabilities.task, started.capabilities.prompt_length) == ("embed", 16384)


FP4 = {"gpu": "h100", "model": "acme/Chat-30B-NVFP4"}
MARLIN = {
    "moe_config": {"backend": "MARLIN"},
    "nvfp4_gemm_config": {"allowed_backends": ["marlin"]},
}
AUTODEPLOY = {
    "serve": {"flags": {"backend": "_autodeploy"}},
    "options": {"runtime": "trtllm", "transforms": {"a": {"b": 1}}, "cuda_graph_batch_sizes": [1]},
}
OWN_DRAFT = {"decoding_type": "DraftTarget", "max_draft_len": 3, "speculative_model": QWEN}
ON_DEMAND = {"name": "m", "model": QWEN, "load": "on-demand", "idleMinutes": "0.5"}


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (FP4 | {"image": RELEASE + "1.3.0rc20", "options": MARLIN}, None),
        (FP4 | {"image": RELEASE + "1.3.0rc20"}, "model: FP4 may not load on h100"),
        (FP4 | {"skipChecks": ["support"]}, None),
        (AUTODEPLOY, None),
        (AUTODEPLOY | {"image": RELEASE + "1.3.0rc12"}, None),
        ({"gpu": "gb10", "image": RELEASE + "1.3.0rc15"}, "image: 1.3.0rc15 is known to hang"),
        ({"gpu": "h100", "image": RELEASE + "1.3.0rc15"}, None),
        ({"options": {"speculative_config": OWN_DRAFT | {"decoding_type": "MTP"}}}, None),
        ({"serve": {"flags": {"log_level": "error"}}}, "serve.flags.log_level: the supervisor"),
        ({"model": "", "models": [ON_DEMAND]}, None),
    ],
)
def test_what_is_accepted(changes, warning):
    assert [each.startswith(warning) for each in read(**changes).warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"speculative": {"model": QWEN.lower()}}, "speculative.model: .* is the model itself"),
        ({"options": {"speculative_config": OWN_DRAFT}}, "speculative_model: .* the model itself"),
        ({"options": {"tokenizer": "Qwen/Qwen3-8B"}}, "options.tokenizer: serving is offline"),
        ({"serve": {"flags": {"chat_template": f"{Inside.CACHE}/t.jinja"}}}, "add it to mounts"),
        ({"contextLength": "long"}, "contextLength: write a number of tokens"),
        ({"contextLength": 32}, "contextLength: must be greater than or equal to 64"),
        (
            {"contextLength": 8192, "options": {"kv_cache_config": {"max_tokens": 4096}}},
            "max_tokens: 4,096 cannot hold",
        ),
        (EMBED | {"image": BASE["image"]}, "task: TensorRT-LLM 1.2.1 serves no embeddings"),
        (EMBED | {"hosts": ["a", "b"]}, "task: embed runs on one GPU"),
        (EMBED | {"serve": {"toolParser": "qwen3"}}, "serve.toolParser: a model with task: embed"),
        ({"model": "", "models": [ON_DEMAND | {"load": "always"}]}, "idleMinutes: only a model"),
        ({"model": "", "models": [ON_DEMAND], "contextLength": 8192}, "contextLength: with models"),
        # What follows from a refused value is not reported as well.
        ({"model": "", "models": [ON_DEMAND | {"load": "lazy"}]}, "load: must be 'always' or"),
        ({"expose": "LAN.", "gateway": {"listen": "tailscale0"}}, "expose: must be"),
        (
            {
                "model": "",
                "models": [{"name": "a b", "model": QWEN}],
                "keys": [{"name": "default", "models": ["a"]}],
            },
            r"models\[0\].name: use up to 100",
        ),
    ],
)
def test_what_is_refused(changes, says):
    config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in (BASE | changes).items()}
    with pytest.raises(SettingsError, match=rf"1 problem\(s\):\n  - .*{says}"):
        load(config | {"apiKey": "k" * 32}, ["apiKey"])
