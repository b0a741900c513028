"""Seeded searches for settings that crash the reader or are misread."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from trtllm_deploy.settings import Settings, SettingsError, clean_options, load, parse_target
from trtllm_deploy.settings.loading import blocks
from trtllm_deploy.settings.upstream import BLOCKS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
BASE = {"hosts": '["a", "b"]', "image": "x/tensorrt-llm:1.2.1", "model": "org/model-8B"}
KEYS = sorted({str(info.alias) for _, model in blocks() for info in model.model_fields.values()})
INNER = ["decoding_type", "free_gpu_memory_fraction", "max_num_tokens", "env_overrides", "backend"]
numbers = st.integers(-(10**9), 10**9) | st.floats(-1e6, 1e6).map(lambda n: round(n, 6))
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=6) | st.sampled_from(["a", "/a", "1"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*BLOCKS, *INNER]) | st.sampled_from(KEYS), inner)
    ),
    max_leaves=5,
)


@settings(seeded, max_examples=400)
@given(st.sampled_from([*Settings.model_fields, *["options", "serve", "hosts"] * 5]), anything)
def test_any_config_is_refused_or_reads_back_the_same(key, value):
    config = {**BASE, key: value if isinstance(value, str) else json.dumps(value)}
    try:
        first = load(config, []).settings
    except SettingsError as refusal:
        assert "\n  - " in str(refusal)
    else:
        assert Settings.model_validate(first.model_dump(by_alias=True)) == first


@seeded
@given(st.lists(numbers | st.booleans(), min_size=1, max_size=4))
def test_quoting_an_option_changes_nothing(values):
    def cleaned(items):
        return json.dumps(clean_options({"block": {"one": items[0], "many": items}}))

    assert cleaned([json.dumps(value) for value in values]) == cleaned(values)


@seeded
@given(st.text("ab1 \t\n'\"$%\\#:{}é", min_size=1) | st.from_regex(r"\d\.\d0", fullmatch=True))
def test_text_arrives_unchanged(text):
    blocks = {
        "env": {"V": text},
        "options": {"tokenizer_revision": text},
        "serve": {"flags": {"chat_template": text + "."}},
    }
    loaded = load(BASE | {key: json.dumps(block) for key, block in blocks.items()}, []).settings
    assert loaded.env["V"] == loaded.options["tokenizer_revision"] == text
    assert loaded.serve.arguments() == ["--chat_template", text + "."]


@seeded
@given(st.text("a1-@:[]. %=", max_size=8))
def test_no_target_looks_like_an_option(text):
    try:
        target = parse_target(text)
    except ValueError:
        return
    assert not target.host.startswith("-") and not (target.user or "").startswith("-")
    assert parse_target(str(target)) == target
