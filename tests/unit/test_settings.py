"""Stack settings as Pulumi hands them over: what is refused, warned of, or read as meant."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from trtllm_deploy.settings import (
    Eagle3,
    Host,
    Limits,
    Mount,
    Serve,
    SettingsError,
    Target,
    check_engine,
    gpu_named,
    image_version,
    load,
    parse_target,
)
from trtllm_deploy.settings.loading import blocks

ROOT = Path(__file__).parents[2]
STACKS = [ROOT / f"Pulumi.{name}.yaml" for name in ("spark", "h100", "gpt-oss")]
STACKS += sorted(ROOT.glob("examples/Pulumi.*.yaml"))
RELEASE = "nvcr.io/nvidia/tensorrt-llm/release:"
BASE = {"hosts": ["a"], "image": RELEASE + "1.2.1", "model": "org/model"}
PAIR = {"hosts": ["a", "b"], "gpu": "gb10", "image": RELEASE + "1.3.0rc12"}
EAGLE = {"method": "eagle3", "model": "nvidia/Qwen3-235B-A22B-Eagle3"}
RENTED = {"name": "vm", "massedCompute": {"product": "gpu_1x_h100", "image": 184}}
KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nY2FuYXJ5\n-----END OPENSSH PRIVATE KEY-----\n"
CANARY = "hf_" + "canary" * 6


def read(changes, secrets=None):
    secrets = secrets or {}
    values = {**BASE, **changes, **secrets}
    config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
    return load(config, list(secrets))


def problems(changes, secrets=None):
    with pytest.raises(SettingsError) as refusal:
        read(changes, secrets)
    return [line.removeprefix("  - ") for line in str(refusal.value).splitlines()[1:]]


def wired(*fabrics):
    return {"hosts": [{"name": f"h{n}", "fabric": fabric} for n, fabric in enumerate(fabrics)]}


def drafting(**config):
    return {"options": {"speculative_config": config}}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"modle": "x"}, "modle: .*did you mean model"),
        ({"hfTokn": "x"}, "hfTokn: .*did you mean hfToken"),
        ({"tpSize": 2}, "tpSize: .*serve.tensorParallel"),
        ({"serve": {"enable_autotuner": False}}, "serve.enable_autotuner: .*options.enable_auto"),
        ({"hosts": [{"name": "a", "shh": "b"}]}, r"hosts\[0\].shh: .*hosts\[\].ssh"),
        ({"serve": {"maxSeqLen": 1, "max_seq_len": 2}}, "serve.maxSeqLen: is given twice"),
        ({"model": ""}, "model: is required"),
        ({"model": "~/models/x"}, "model: .*absolute folder"),
        ({"model": "--help"}, "model: write a hub id"),
        ({"model": "https://huggingface.co/a/b/tree/v2"}, "model: .*set revision"),
        ({"model": "/models/x", "revision": "main"}, "revision: a folder"),
        ({"image": RELEASE + "latest"}, "image: latest floats"),
        ({"image": "registry:5000/trtllm"}, "image: latest floats"),
        ({"image": "--privileged"}, "image: write an image"),
        ({**PAIR, "image": RELEASE + "1.3.0rc10"}, "image: 1.3.0rc10"),
        ({"hosts": []}, "hosts: is empty"),
        ({"hosts": "a,b"}, "hosts: write a list"),
        ({"hosts": [f"h{n}" for n in range(128)]}, "hosts: .*at most 64"),
        ({"hosts": [{"name": "a", "ssh": "x"}, {"name": "A", "ssh": "y"}]}, "hosts: the name a"),
        ({"hosts": ["a", {"name": "b", "ssh": "me@a:22"}]}, "hosts: the ssh a"),
        ({"hosts": [{"name": "a", "ssh": "-v"}]}, r"hosts\[0\].ssh: write an ssh_config alias"),
        ({"hosts": [{"name": "a", "hostKey": "ssh-dss AAAAB3"}]}, r"hosts\[0\].hostKey: paste"),
        ({"hosts": [{**RENTED, "ssh": "b"}]}, r"hosts\[0\]: has both"),
        ({"hosts": [RENTED]}, "massedComputeToken: .*--secret"),
        (wired({"e": "10.0.0.1/24"}, {"e": "10.0.0.1/24"}), "hosts: the fabric address 10.0.0.1"),
        (wired({"e": "10.0.0.1/24"}, {"e": "10.0.1.2/24"}), "hosts: .*shares no subnet"),
        (wired({"e": "10.0.0.1/24"}, {}), "hosts: no fabric on h1"),
        (wired({"e": "10.0.0.1/24"}, {"e": "10.0.0.2"}), r"hosts\[1\].fabric.e: add the prefix"),
        (wired({"e": "10.0.0.0/24"}), r"hosts\[0\].fabric.e: a host cannot"),
        ({**PAIR, "serve": {"tensorParallel": 4}}, r"serve.tensorParallel: .*for 2 GPU"),
        ({**PAIR, "serve": {"tensorParallel": 1}}, "serve.tensorParallel: .*multiple of the 2"),
        ({"gpusPerHost": 2, "serve": {"tensorParallel": 4}}, "serve.tensorParallel: .*for 2 GPU"),
        ({"hosts": ["a", "b", "c"], "model": "x/Qwen3-8B"}, "serve.tensorParallel: .*32 attention"),
        ({"gpu": "gb10", "gpusPerHost": 2, "serve": {"tensorParallel": 1}}, "gpusPerHost: "),
        ({"serve": {"expertParallel": 2}}, "serve.expertParallel: use a divisor"),
        ({"gpu": "h100", "model": "x/Qwen3-8B-NVFP4"}, "model: in this image FP4 needs Blackwell"),
        ({"speculative": EAGLE, "serve": {"pipelineParallel": 2}}, "serve.pipelineParallel: Eagle"),
        ({"speculative": {**EAGLE, "method": "mtp"}}, "speculative.method: .*speculative_config"),
        ({"speculative": {**EAGLE, "draftLength": 0}}, "speculative.draftLength: must be greater"),
        ({"speculative": EAGLE, **drafting(max_draft_len=2)}, ".*max_draft_len: speculative sets"),
        (drafting(decoding_type="Eagle", max_draft_len=2), ".*needs a draft model"),
        (drafting(decoding_type="PARD"), ".*decoding_type: TensorRT-LLM 1.2.1 rejects PARD"),
        (drafting(decoding_type="NGram", eagle_choices=1), ".*rejects eagle_choices"),
        ({"serve": {"port": True}}, "serve.port: write a number"),
        ({"serve": {"port": 70000}}, "serve.port: must be less"),
        ({"serve": {"maxNumTokens": "1,024"}}, "serve.maxNumTokens: write a whole number"),
        ({"serve": {"kvCacheFraction": "0,9"}}, "serve.kvCacheFraction: .*decimal point"),
        ({"serve": {"kvCacheFraction": 90}}, "serve.kvCacheFraction: must be less than 1"),
        ({"serve": {"toolParser": "qwen"}}, "serve.toolParser: .*did you mean qwen3"),
        ({"serve": {"flags": {"--host": "x"}}}, "serve.flags.host: set expose"),
        ({"serve": {"flags": {"max-seq-len": 9}}}, "serve.flags.max_seq_len: set serve.maxSeqLen"),
        ({"serve": {"flags": {"kv_cache_dtype": "fp8"}}}, ".*1.2.1 rejects kv_cache_dtype"),
        ({"serve": {"flags": {"log_level": True}}}, "serve.flags.log_level: takes a value"),
        ({"serve": {"flags": {"enable_chunked_prefill": 4}}}, ".*takes no value"),
        ({"options": {"tensor_parallel_size": 2}}, ".*set serve.tensorParallel"),
        ({"options": {"enable_autotunr": False}}, ".*did you mean enable_autotuner"),
        ({"options": {"kv_cache_config": {"max_token": 1}}}, ".*max_token: .*mean max_tokens"),
        ({"options": {"kv_cache_config": 0.9}}, "options.kv_cache_config: write a block"),
        ({"options": {"kv_cache_config": {"free_gpu_memory_fraction": "90%"}}}, ".*from 0 to 1"),
        ({**PAIR, "options": {"use_cuda_graph": True}}, ".*use options.cuda_graph_config"),
        ({**PAIR, "options": {"autotuner_enabled": True}}, ".*use options.enable_autotuner"),
        ({**PAIR, "options": {"kv_cache_dtype": "fp8"}}, ".*use options.kv_cache_config.dtype"),
        ({"options": {"tokenizer_revision": 1.1}}, "options.tokenizer_revision: .*quotes"),
        ({"options": {"env_overrides": {"HF_TOKEN": "x"}}}, "options.env_overrides.HF_TOKEN: "),
        ({"env": {"V": 1.1}}, "env.V: put the value in quotes"),
        ({"env": {"V": "2026-01-01 00:00:00 +0000 UTC"}}, "env.V: .*read it as a date"),
        ({"revision": "1.234e+59"}, "revision: quote"),
        ({"env": {"A B": "x"}}, "env.A B: name a variable"),
        ({"env": {"V": "a\0b"}}, "env.V: remove the NUL"),
        ({"env": {"OMPI_MCA_x": "$HOME"}}, "env.OMPI_MCA_x: .*shell"),
        ({"env": {"HF_HUB_OFFLINE": 0}}, "env.HF_HUB_OFFLINE: remove it"),
        ({"env": {"HF_TOKEN": "x"}}, "env.HF_TOKEN: .*hfToken"),
        ({"mounts": ["/a:/b:z"]}, r"mounts\[0\]: write source:target"),
        ({"mounts": [{"source": "/a:b", "target": "/b"}]}, r"mounts\[0\].source: .*colon"),
        ({"mounts": ["/a:/b", "/c:/b/"]}, "mounts: 2 have the target /b"),
        ({"expose": "public"}, "expose: must be 'loopback', 'lan' or 'open'"),
        ({"expose": "lan"}, "apiKey: expose: lan needs it"),
        ({"running": "maybe"}, "running: write true or false"),
        ({"skipChecks": ["disc"]}, r"skipChecks\[0\]: .*did you mean disk"),
    ],
)
def test_one_mistake_is_one_problem(changes, problem):
    (found,) = problems(changes)
    assert re.match(problem, found)


@pytest.mark.parametrize(
    ("changes", "secrets", "problem"),
    [
        ({"hfToken": CANARY}, {}, "hfToken: is stored in the clear"),
        ({"sudoPassword-a": CANARY}, {}, "sudoPassword-a: is stored in the clear"),
        ({"env": {"MINE": CANARY}}, {}, "env.MINE: holds a hub token"),
        ({"hosts": [{"name": "a", "sudoPassword": CANARY}]}, {}, ".*secrets are top-level"),
        ({}, {"env": {"MINE": CANARY}}, "env: is or holds a secret"),
        ({}, {"hosts": [CANARY, CANARY]}, "hosts: is or holds a secret"),
        ({}, {"hf_tokn": CANARY}, "hf_tokn: .*did you mean hfToken"),
        ({}, {"hfToken": CANARY, "hf_token": CANARY}, "hfToken: is given twice"),
        ({}, {"hfToken": f"Bearer {CANARY}"}, "hfToken: paste the token alone"),
        ({}, {"sudoPassword": f"{CANARY}\nmore"}, "sudoPassword: give it on one line"),
        ({}, {"sshPrivateKey": f"~/.ssh/{CANARY}"}, "sshPrivateKey: .*not a path"),
        ({"expose": "lan"}, {"apiKey": "canary"}, "apiKey: use 16 or more"),
        ({"expose": "lan"}, {"apiKey": CANARY + "{x}"}, "apiKey: use 16 or more"),
        ({"expose": "lan", "gateway": {"port": 8000}}, {"apiKey": CANARY}, "gateway.port: "),
        ({"expose": "lan", "serve": {"port": 65535}}, {"apiKey": CANARY}, "gateway.port: "),
        ({}, {"registryPassword": CANARY, "sshPrivateKey": KEY}, "registryPassword: .*agent"),
        ({"dockerGroup": False}, {"registryPassword": CANARY}, "dockerGroup: "),
    ],
)
def test_mistakes_with_secrets_never_show_them(changes, secrets, problem):
    (found,) = problems(changes, secrets)
    assert re.match(problem, found)
    assert "canary" not in found


def test_all_problems_come_at_once():
    changes = {
        **PAIR,
        "image": RELEASE + "latest",
        "gpus": 1,
        "serve": {"port": "x", "tensorParallel": 8},
        "options": {"use_cuda_graph": True},
        "env": {"HF_TOKEN": "x", "HF_HUB_CACHE": "/x"},
        "hfToken": "x",
    }
    assert {problem.partition(": ")[0] for problem in problems(changes)} == {
        "image",
        "gpus",
        "serve.port",
        "serve.tensorParallel",
        "options.use_cuda_graph",
        "env.HF_TOKEN",
        "env.HF_HUB_CACHE",
        "hfToken",
    }


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"gpu": "L40", "model": "x/y-FP8"}, "model: FP8 may not load on l40"),
        ({"gpu": "RTX A6000", "model": "x/y-FP8"}, "model: FP8 may not load on a6000"),
        ({"gpu": "mi300x", "model": "x/y-FP4"}, "gpu: mi300x is not known"),
        ({"model": "x/Qwen3-8B", "speculative": EAGLE}, "speculative.model: .*another base"),
        (
            {"model": "x/Llama-3.1-8B", "speculative": {"model": "x/Qwen3-8B_eagle3"}},
            "speculative.model: .*another base",
        ),
        (
            {"model": "openai/gpt-oss-120b", "speculative": {"model": "x/gpt-oss-120b-Eagle3"}},
            "speculative: .*tool calls",
        ),
        ({"image": RELEASE + "gpt-oss-dev"}, "image: .*1.3.0rc13"),
        ({"image": RELEASE + "spark-single-gpu-dev"}, "image: .*1.3.0rc13"),
        ({**PAIR, "image": RELEASE + "1.3.0rc9"}, "image: NVIDIA's playbooks lack this tag"),
        ({**PAIR, "options": {"enable_autotunr": True}}, ".*not known to accept enable_autotunr"),
        ({"hosts": ["a", "b", "c"]}, "serve.tensorParallel: 3 must divide"),
        (wired({"e": "10.0.0.1/24", "f": "10.0.0.2/24"}), "hosts: two fabric ports share a subnet"),
        ({"env": {"NCCL_IB_GID_INDEX": 3}}, "env.NCCL_IB_GID_INDEX: "),
        ({"options": {"cuda_graph_config": None}}, ".*switches CUDA graphs off"),
        ({"serve": {"maxNumTokens": 1024}}, "serve.maxNumTokens: 1024 tokens"),
        ({"revision": "1.1"}, "revision: read as 1.1"),
        ({"expose": "open"}, "expose: open lets anyone"),
        ({"gateway": {"tls": True}}, "gateway: has no effect"),
    ],
)
def test_warnings(changes, warning):
    (found,) = read(changes).warnings
    assert re.match(warning, found)


@pytest.mark.parametrize(
    "changes",
    [
        {"gpu": "h100", "model": "x/gpt-oss-20b-MXFP4"},
        {"gpu": "RTX PRO 6000 Blackwell", "model": "x/y-NVFP4"},
        {"gpu": "h100", "serve": {"tensorParallel": 2, "pipelineParallel": 2}},
        {"gpusPerHost": 8, "serve": {"tensorParallel": 1}},
        {"hosts": ["a", "b", "c"], "serve": {"pipelineParallel": 3}},
        {"hosts": [f"h{n}" for n in range(64)]},
        {"hosts": [{"name": "a", "ssh": "x:2201"}, {"name": "b", "ssh": "x:2202"}]},
        {"image": "registry:5000/trtllm@sha256:" + "0" * 64, "options": {"newer": 1}},
        {
            "model": "meta-llama/Meta-Llama-3.1-8B-Instruct",
            "speculative": {"model": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"},
        },
        drafting(decoding_type="NGram", max_draft_len=4, max_matching_ngram_size=2),
    ],
)
def test_sound_settings_get_no_warning(changes):
    assert read(changes).warnings == []


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({"gpu": " NVIDIA H100 PCIe"}, {"gpu": "h100"}),
        ({"gpu": "DGX Spark"}, {"gpu": "gb10"}),
        ({"purge_on_destroy": " True "}, {"purgeOnDestroy": True}),
        ({"serve": {"max_seq_len": " 4096 "}}, {"serve": {"maxSeqLen": 4096}}),
        ({"serve": {"kvCacheFraction": "0.30"}}, {"serve": {"kvCacheFraction": 0.3}}),
        ({"model": "https://huggingface.co/org/model/tree/main?x=1"}, {}),
        ({"model": "hf.co/org/model/\u00a0"}, {}),
        ({"image": "https://" + BASE["image"] + "\n"}, {}),
        ({"serve": "", "options": None, "speculative": {}, "mounts": [], "gpu": ""}, {}),
        ({"options": {"kv_cache_config": "", "moe_config": {}}}, {}),
        ({"hosts": [{"Name": " a ", "ssh": "", "fabric": None}, None]}, {}),
        ({"options": {"kv_cache_config": {"enable_block_reuse": None, "dtype": ""}}}, {}),
        ({"expose": "Loopback"}, {}),
        ({"mounts": ["/a/:/b"]}, {"mounts": [{"source": "/a", "target": "/b", "readOnly": "yes"}]}),
        ({"env": {"A": 1, "B": True, "C": None}}, {"env": {"C": "", "B": "true", "A": "1"}}),
        (
            {"serve": {"flags": {"--log-level": " info", "enableChunkedPrefill": "true"}}},
            {"serve": {"flags": {"enable_chunked_prefill": True, "log_level": "info"}}},
        ),
        (
            {"options": {"kvCacheConfig": {"free_gpu_memory_fraction": "0.9", "use_uvm": "no"}}},
            {"options": {"kv_cache_config": {"use_uvm": False, "free_gpu_memory_fraction": 0.9}}},
        ),
        (
            {"options": {"cuda_graph_config": {"batch_sizes": ["1", "2.0"]}}},
            {"options": {"cuda_graph_config": {"batch_sizes": [1, 2]}}},
        ),
    ],
)
def test_typed_forms_equal_the_clean_form(typed, clean):
    assert read(typed).settings.model_dump_json() == read(clean).settings.model_dump_json()


def test_text_stays_text():
    options = {
        "tokenizer_revision": "1.10",
        "postprocess_tokenizer_dir": 123,
        "env_overrides": {"A": "1"},
    }
    env = {"A": " a 'b' \"c\" $d %e\n", "B": "1.10"}
    settings = read({"revision": "1234e56", "options": options, "env": env}).settings
    assert settings.revision == "1234e56"
    assert settings.options == {**options, "postprocess_tokenizer_dir": "123"}
    assert settings.env == env


def test_secrets_are_mended_and_stay_out_of_the_repr():
    loaded = read(
        {"apiKey": ""},
        {
            "hf_token": CANARY + "\r\n",
            "sudoPassword": " pass word \n",
            "sudo_password-c": "other",
            "sshPrivateKey": KEY.strip().replace("\n", "\r\n"),
        },
    )
    assert loaded.secrets == {
        "hfToken": CANARY,
        "sudoPassword": " pass word ",
        "sudoPassword-c": "other",
        "sshPrivateKey": KEY,
    }
    assert loaded.warnings[0].startswith("sudoPassword-c: no host has this name")
    assert CANARY not in repr(loaded)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("spark-a", Target(None, "spark-a", None)),
        (" ssh://Ubuntu@10.0.0.1:2222", Target("Ubuntu", "10.0.0.1", 2222)),
        ("me@corp.example@gpu_1", Target("me@corp.example", "gpu_1", None)),
        ("me@FD00:0::1", Target("me", "fd00::1", None)),
        ("fd00::1:22", Target(None, "fd00::1:22", None)),
        ("[fe80::1%eth0]:22", Target(None, "fe80::1%eth0", 22)),
    ],
)
def test_targets(text, target):
    assert parse_target(text) == target == parse_target(str(target))


@pytest.mark.parametrize(
    "text", ["", "-v", "-l@a", "me@-a", "ssh a", "a:0", "a:65536", "a:b", "[a]", ":::", "a;b", "@a"]
)
def test_bad_targets(text):
    with pytest.raises(ValueError, match=r"write|use"):
        parse_target(text)


def test_targets_need_no_pydantic():
    code = "from trtllm_deploy.settings import parse_target; import sys; print(*sys.modules)"
    assert "pydantic" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_arguments_use_the_guides_spelling():
    serve = Serve(kv_cache_fraction=0.3, flags={"--no-telemetry": True, "tokenizer": "a b"})
    tail = ["--kv_cache_free_gpu_memory_fraction", "0.3", "--no-telemetry", "--tokenizer", "a b"]
    assert serve.sized(1).arguments() == tail
    assert serve.sized(2, 4).arguments() == ["--tp_size", "8", *tail]
    piped = Serve(pipeline_parallel=2).sized(2)
    assert (piped.arguments(), piped.ranks) == (["--pp_size", "2"], 2)


def test_direct_construction_is_validated():
    assert Eagle3("hf.co/a/b", draft_length=2).model == "a/b"
    assert Host(name="a").ssh == "a"
    assert read({"stallSeconds": "5"}).settings.limits == Limits(stall_seconds=5)
    for build, key in [
        (lambda: Eagle3("a b"), "model"),
        (lambda: Serve(port=0), "port"),
        (lambda: Mount(source="a", target="/b"), "source"),
    ]:
        with pytest.raises(ValueError, match=key):
            build()


def test_the_reported_version_checks_an_image_that_has_none_in_its_tag():
    assert image_version(RELEASE + "1.3.0rc12@sha256:" + "0" * 64) == "1.3.0rc12"
    assert image_version("registry:5000/mine:1.2.1") is None
    found = {
        version: check_engine(version, Serve(), {"model_kwargs": {"a": 1}}, None)
        for version in (None, "1.1.0", "1.2.1", "1.3.0rc12")
    }
    counts = [(len(each.errors), len(each.warnings)) for each in found.values()]
    assert counts == [(0, 0), (0, 1), (1, 0), (0, 0)]


@pytest.mark.parametrize(
    ("key", "name", "other"),
    [
        ("gb10", "NVIDIA GB10", "NVIDIA GB100"),
        ("h100", "NVIDIA H100 80GB HBM3", "NVIDIA H200"),
        ("h200", "NVIDIA H200 NVL", "NVIDIA GH200 480GB"),
        ("b200", "NVIDIA B200", "NVIDIA H200"),
        ("l40", "NVIDIA L40", "NVIDIA L40S"),
        ("a6000", "NVIDIA RTX A6000", "NVIDIA RTX 6000 Ada Generation"),
        ("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "NVIDIA RTX A6000"),
    ],
)
def test_gpus_match_their_own_name_only(key, name, other):
    gpu = gpu_named(key)
    assert re.search(gpu.match, name) and not re.search(gpu.match, other)
    assert gpu.unified_memory == (key == "gb10")


@pytest.mark.parametrize("path", STACKS, ids=lambda path: path.name)
def test_shipped_stacks_load(path):
    config = yaml.safe_load(path.read_text())["config"]
    plain = {
        key.removeprefix("trtllm:"): value
        for key, value in config.items()
        if not (isinstance(value, dict) and "secure" in value)
    }
    warnings = read({"model": None} | plain, {"massedComputeToken": "t", "apiKey": CANARY}).warnings
    expected = ["serve.maxNumTokens"] if path.name == "Pulumi.spark.yaml" else []
    assert [warning.partition(":")[0] for warning in warnings] == expected


def test_the_reference_is_complete_and_fresh():
    assert all(info.description for _, model in blocks() for info in model.model_fields.values())
    script = [sys.executable, ROOT / "scripts/settings-reference", "--print"]
    page = subprocess.check_output(script, text=True)
    assert (ROOT / "docs/settings.md").read_text() == page, "run scripts/settings-reference"
