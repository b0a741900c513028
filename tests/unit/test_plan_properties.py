"""Whatever settings are accepted, the engine reads from the plan what the user wrote."""

import json

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trtllm_deploy.node import protocol
from trtllm_deploy.plan import containers, layout, server
from trtllm_deploy.settings import load

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
BASE = {"hosts": ["a"], "image": "example/engine:1", "model": "org/model"}
DEFAULTS = {
    "enable_iter_perf_stats": True,
    "guided_decoding_backend": "xgrammar",
    "print_iter_log": True,
}
FLAGS = {
    "maxNumTokens": "--max_num_tokens",
    "maxBatchSize": "--max_batch_size",
    "maxSeqLen": "--max_seq_len",
    "port": "--port",
}

lookalikes = ["1.10", "010", "0x1f", "1e3", "no", "true", "2026-01-01", "12:30", "*a", "--port"]
texts = (
    st.sampled_from(lookalikes)
    | st.text("a \t\n'\"$%\\#:,={}`;", min_size=2)
    | st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=5)
)
scalars = st.booleans() | st.integers(-(2**64), 2**64) | st.floats(-1e18, 1e18)
options = st.fixed_dictionaries(
    {},
    optional={
        "tokenizer_revision": texts,
        "enable_iter_perf_stats": st.booleans(),
        "env_overrides": st.dictionaries(st.sampled_from(["NO", "null", "A"]), texts, min_size=1),
        "kv_cache_config": st.fixed_dictionaries({"free_gpu_memory_fraction": st.floats(0, 1)}),
        "model_kwargs": st.fixed_dictionaries({"on": scalars, "1": st.lists(scalars, max_size=3)}),
    },
)


def accept(**changes):
    config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in (BASE | changes).items()}
    return load(config, []).settings


def plan(accepted):
    (replica,) = layout.plan(accepted).replicas
    return server.server_of(replica, None, is_open=False)


@seeded
@given(options)
def test_the_options_file_reads_back_as_given(written):
    read = yaml.safe_load(plan(accept(options=written)).options)
    assert read == DEFAULTS | written


@seeded
@given(st.integers(1, 20), st.booleans())
def test_a_draft_merges_with_the_users_own_keys(length, sampling):
    accepted = accept(
        speculative={"model": "org/draft", "draftLength": str(length)},
        options={"speculative_config": {"allow_advanced_sampling": json.dumps(sampling)}},
    )
    read = yaml.safe_load(plan(accepted).options)["speculative_config"]
    assert read.pop("speculative_model").startswith("/")
    assert read.pop("allow_advanced_sampling") is sampling
    assert read == {"decoding_type": "Eagle", "max_draft_len": length}


@seeded
@given(
    st.dictionaries(st.sampled_from(sorted(FLAGS)), st.integers(1, 65535)),
    texts,
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 8]),
)
def test_the_arguments_read_back_as_given(numbers, template, hosts, gpus):
    accepted = accept(
        hosts=[f"h{n}" for n in range(hosts)],
        gpusPerHost=gpus,
        serve={**numbers, "flags": {"chat-template": template}},
    )
    command = plan(accepted).command
    model, *words = command[command.index("trtllm-serve") + 1 :]
    read = dict(zip(words[::2], words[1::2], strict=True))
    assert len(read) * 2 == len(words), "a flag is given twice"
    assert (model, read["--chat_template"]) == ("org/model", template)
    assert {key: int(read[FLAGS[key]]) for key in numbers} == numbers
    assert int(read.get("--tp_size", 1)) == hosts * gpus
    if hosts > 1:
        assert command[command.index("-np") + 1] == str(hosts * gpus)


@seeded
@given(texts, st.text("a '\"$%,=é", max_size=6), st.sampled_from(["ro", "rw"]))
def test_variables_and_mounts_read_back_as_given(value, name, mode):
    mount = f"/data/{name}x:/in/{name}x:{mode}"
    accepted = accept(env={"MINE": value}, mounts=[mount])
    wanted = containers.Wanted(
        image=accepted.image,
        fingerprint="sha256:0",
        env=accepted.env,
        mounts=accepted.mounts,
        model=protocol.Weights(accepted.model, "0" * 40),
        draft=None,
        port=8000,
        ranks=1,
        is_open=False,
    )
    (planned,) = containers.containers(wanted, [])
    assert {f"--env=MINE={value}", f"--volume={mount}"} <= set(planned.arguments)
