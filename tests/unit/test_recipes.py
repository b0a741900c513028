"""Recipes in the settings, and the commands that offer them."""

import json
from pathlib import Path

import pytest
import yaml

from trtllm_deploy.cli import main, project
from trtllm_deploy.cli.arguments import STACKS
from trtllm_deploy.node.protocol import digest, versions
from trtllm_deploy.plan import layout
from trtllm_deploy.settings import SettingsError, catalog, load, recipe

SHIPPED = catalog.suitable(catalog.catalog(), None, None)
EAGLE, QWEN = "gpt-oss-120b-eagle3", "qwen3-8b-fp8"
OURS = """
House-Model:
  model: org/house
  revision: v2
  image: our/image:1
  env: {A: recipe, B: recipe}
qwen3-8b-fp8:
  DGX Spark: {model: org/qwen, image: our/image:2, runOnHardware: true}
"""


def loaded(project="", **config):
    config = {"hosts": ["a"], "gpu": "gb10"} | config
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in config.items()}
    return load(texts, [], project)


def settings(project="", **config):
    return loaded(project, **config).settings


def test_a_released_recipe_never_changes():
    """A change restarts the model of every stack that names it. Add a new name instead."""
    pinned = Path(__file__).with_name("recipe_digests.txt").read_text().splitlines()
    assert pinned == [
        f"{name} {gpu} {digest(recipe.expand({'recipe': name, 'gpu': gpu}, '')[0])}"
        for name, gpu, _ in SHIPPED
    ]


def test_each_names_its_source_and_gpu_and_claims_no_run():
    for _, gpu, each in SHIPPED:
        assert each.source.startswith("https://github.com/NVIDIA/")
        assert gpu in ("gb10", "h100")
        assert not each.run_on_hardware


def test_a_recipe_is_chosen_by_the_stacks_gpu():
    spark, h100 = loaded(recipe=" Qwen3-8B-FP8 "), loaded(recipe=QWEN, gpu="NVIDIA H100 PCIe")
    assert spark.settings.image.endswith(":1.3.0rc13")
    assert h100.settings.image.endswith(":1.2.1")
    assert h100.settings.serve.tool_parser == "qwen3"
    assert any("Nobody has run it on real hardware" in note for note in h100.notes)


def test_the_users_keys_win_in_any_spelling_and_the_rest_of_a_block_stays():
    found = settings(
        recipe=EAGLE,
        image="our/image:1",
        model=" ",
        serve={"max_batch_size": "4", "port": 9000},
        speculative={"draft-length": 2},
        options={"kvCacheConfig": {"enableBlockReuse": True}},
    )
    assert (found.image, found.model) == ("our/image:1", "openai/gpt-oss-120b")
    assert (found.serve.max_batch_size, found.serve.port) == (4, 9000)
    assert found.speculative.draft_length == 2
    assert found.speculative.model == "nvidia/gpt-oss-120b-Eagle3-long-context"
    assert found.options["kv_cache_config"] == {
        "enable_block_reuse": True,
        "free_gpu_memory_fraction": 0.9,
    }


def test_the_users_value_wins_wherever_the_same_thing_can_be_set():
    found = settings(
        recipe=EAGLE,
        serve={"kvCacheFraction": 0.5},
        options={
            "max_batch_size": 8,
            "cuda_graph_config": {"batch_sizes": [1, 8]},
            "speculative_config": {"max_draft_len": 2},
        },
    )
    assert (found.serve.max_batch_size, found.options["max_batch_size"]) == (None, 8)
    assert found.options["kv_cache_config"] == {"enable_block_reuse": False}
    assert found.options["cuda_graph_config"] == {"batch_sizes": [1, 8]}
    assert found.speculative.draft_length == 2


def test_the_users_way_of_drafting_replaces_the_recipes():
    ngram = {"decoding_type": "NGram", "max_draft_len": 3}
    found = settings(recipe=EAGLE, options={"speculative_config": ngram})
    assert (found.speculative, found.options["speculative_config"]) == (None, ngram)
    found = settings(recipe="llama-3.3-70b-nvfp4-draft", speculative={"model": "org/eagle"})
    assert "speculative_config" not in found.options


def test_none_drops_what_the_recipe_sets():
    found = settings(
        recipe=EAGLE,
        speculative="none",
        serve={"maxBatchSize": "none"},
        options={"cuda_graph_config": None},
    )
    assert found.speculative is found.serve.max_batch_size is None
    assert found.options["cuda_graph_config"] is None


def test_a_projects_recipes_win_over_the_packages():
    assert settings(OURS, recipe=QWEN).model == "org/qwen"
    assert settings(OURS, recipe="house-model", gpu="").revision == "v2"
    assert settings(OURS, recipe="house-model", model="org/other").revision is None


def test_each_entry_of_models_has_its_own_recipe_below_the_users_shared_keys():
    models = [
        {"name": "chat", "recipe": "gpt-oss-20b", "gpuMemory": "40GiB"},
        {"name": "house", "recipe": "house-model", "gpuMemory": "9GiB"},
    ]
    chat, house = settings(OURS, models=models).entries.values()
    assert (chat.model, chat.serve.max_batch_size) == ("openai/gpt-oss-20b", 64)
    assert (house.image, house.env) == ("our/image:1", {"A": "recipe", "B": "recipe"})
    chat, house = settings(
        OURS, models=models, image="top/image:1", env={"A": "top"}
    ).entries.values()
    assert (chat.image[-10:], house.image) == (":1.3.0rc13", "our/image:1")
    assert house.env == {"A": "top", "B": "recipe"}


def replicas(entry, **stack):
    """The hosts and ranks of each replica of one entry."""
    plan = layout.plan(settings(models=[{"name": "m", **entry}], **stack))
    assert plan.found.errors == []
    return [("".join(each.hosts), each.entry.serve.ranks) for each in plan.replicas]


FOUR, EIGHT = {"hosts": [*"abcd"]}, {"gpu": "h100", "gpusPerHost": 8}
PAIR, TWO = "qwen3-235b-a22b-nvfp4", "llama-3.3-70b-fp8"


@pytest.mark.parametrize(
    ("entry", "stack", "placed"),
    [
        ({"recipe": QWEN}, FOUR, [("a", 1)]),
        ({"recipe": QWEN, "replicas": 3}, FOUR, [("a", 1), ("b", 1), ("c", 1)]),
        ({"recipe": PAIR}, FOUR, [("ab", 2)]),
        ({"recipe": PAIR, "replicas": 2}, FOUR, [("ab", 2), ("cd", 2)]),
        ({"recipe": QWEN}, EIGHT, [("a", 1)]),
        ({"recipe": TWO, "replicas": 3}, EIGHT, [("a", 2)] * 3),
        ({"model": "a/b", "image": "c:1", "task": "embed"}, FOUR, [("a", 1)]),
        # The entry says otherwise.
        ({"recipe": QWEN, "hosts": ["c", "d"]}, FOUR, [("cd", 2)]),
        ({"recipe": QWEN, "serve": {"tensorParallel": 2}}, FOUR, [("ab", 2)]),
        ({"recipe": PAIR, "hosts": [*"abcd"]}, FOUR, [("abcd", 4)]),
        ({"recipe": QWEN, "gpus": [2, 3]}, EIGHT, [("a", 2)]),
        ({"recipe": TWO, "serve": {"tensorParallel": 1}}, EIGHT, [("a", 1)]),
    ],
)
def test_an_entry_takes_the_gpus_that_its_recipe_was_written_for(entry, stack, placed):
    assert replicas(entry, **stack) == placed


@pytest.mark.parametrize(
    ("entry", "stack"),
    [
        ({"recipe": PAIR}, {}),
        ({"recipe": PAIR, "hosts": ["b"]}, FOUR),
        ({"recipe": PAIR, "replicas": 4}, FOUR),
        ({"recipe": TWO, "gpus": [0]}, EIGHT),
        ({"recipe": "gpt-oss-120b"}, {"gpu": "h100"}),
    ],
)
def test_too_few_gpus_are_blamed_on_the_recipe(entry, stack):
    says = r"1 problem.*\n  - models\[0\].recipe: \S+ is written for 2 GPUs, and .* have 1"
    with pytest.raises(SettingsError, match=says):
        replicas(entry, **stack)


def test_a_mistake_of_the_users_own_is_not_put_down_to_the_recipe():
    with pytest.raises(SettingsError) as caught:
        settings(recipe=EAGLE, serve={"maxBatchSize": 0}, stallSeconds="soon")
    assert "recipe" not in str(caught.value)


def test_an_image_that_is_too_old_for_a_recipe_is_warned_of():
    old = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13"
    (warning,) = loaded(recipe="qwen3.6-35b-a3b-nvfp4", image=old).warnings
    assert warning.startswith("image: the recipe qwen3.6-35b-a3b-nvfp4")
    assert "from 1.3.0rc26 on" in warning


@pytest.mark.parametrize("own", [{"contextLength": "8k"}, {"serve": {"maxSeqLen": 8192}}])
def test_the_users_context_replaces_the_recipes(own):
    (entry,) = settings(recipe="qwen3-coder-30b", **own).entries.values()
    assert entry.capabilities.prompt_length == entry.capabilities.context_length == 8192


def test_a_recipe_for_agents_has_tools_and_a_long_context():
    for name, gpu, each in SHIPPED:
        if each.context_length:
            hardware = {"hosts": [*"ab"][: each.gpus]} if gpu == "gb10" else {"gpusPerHost": 4}
            (entry,) = settings(recipe=name, gpu=gpu, **hardware).entries.values()
            assert entry.capabilities.tools, name
            assert entry.capabilities.prompt_length >= 131072, name
            assert not versions.before(versions.image_version(entry.image), each.first_image), name


def test_a_share_of_a_gpu_displaces_the_recipes_fraction():
    entry = {"name": "a", "recipe": "qwen3-30b-a3b", "gpuMemory": "70GiB"}
    assert loaded(gpu="h100", models=[entry]).warnings == []


@pytest.mark.parametrize(("gpu", "warned"), [("gb10", True), ("h100", True), ("b200", False)])
def test_the_moe_backend_of_nvidias_b200_guides_is_warned_of_elsewhere(gpu, warned):
    options = {"moe_config": {"backend": "TRTLLM"}}
    warnings = loaded(OURS, recipe="house-model", gpu=gpu, options=options).warnings
    assert ["SM100 and SM103" in each for each in warnings] == [True] * warned


@pytest.mark.parametrize(
    ("config", "project", "says"),
    [
        ({"recipe": "qwen3-8b-pf8"}, "", f"no recipe qwen3-8b-pf8 (did you mean {QWEN}?)"),
        ({"recipe": EAGLE, "gpu": "h100"}, "", f"recipe: {EAGLE} is for gpu gb10; `trtllm-deploy"),
        ({"recipe": EAGLE, "gpu": ""}, "", "set gpu"),
        ({"recipe": [QWEN]}, "", "recipe: there is no recipe"),
        ({"models": [{"name": "a", "recipe": "x"}]}, "", "models[0].recipe: there is no"),
        ({"recipe": QWEN, "models": [{"name": "a", "recipe": QWEN}]}, "", "recipe: "),
        ({"recipe": "qwen3-235b-a22b-nvfp4"}, "", "nvfp4 is written for 2 GPUs"),
        ({"recipe": QWEN, "serve": "fast"}, "", "serve: write a block"),
        ({"recipe": "a"}, "a: [", "recipes.yaml is not valid YAML"),
        ({"recipe": "a"}, "a: " + "{b: " * 600, "recipes.yaml is not valid YAML"),
        ({"recipe": "a"}, "a: {model: b/c, hosts: [d]}", "a.any.hosts: Extra inputs"),
        ({"recipe": "a"}, "a: {model: b/c, image: d:1, serve: {maxBatchSize: 0}}", "a sets it"),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_a_mistake_is_one_problem_that_names_its_cause(config, project, says):
    with pytest.raises(SettingsError, match="1 problem") as caught:
        settings(project, **config)
    assert says in str(caught.value)


def test_a_broken_file_of_recipes_does_not_stop_a_stack_that_names_none():
    assert settings("a: [", image="our/image:1", model="a/b").model == "a/b"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr()[status]

    return run


def names(listing):
    return {each["name"] for each in json.loads(listing)}


def test_the_list_is_for_the_named_gpu_or_the_stacks(command, monkeypatch):
    one = names(command("recipes", "--gpu", "H100", "--gpus", "1", "--json"))
    assert {"qwen3-coder-30b", QWEN, "tinyllama-1.1b"} < one
    assert len(one) >= 8
    assert "llama-3.3-70b-fp8" not in one
    stack = {"trtllm:gpu": {"value": "gb10"}, "trtllm:hosts": {"objectValue": ["a"]}}
    monkeypatch.setattr(project, "pulumi", lambda *_, **__: json.dumps(stack))
    single = names(command("recipes", "--stack", "spark", "--json"))
    stack["trtllm:hosts"]["objectValue"].append("b")
    pair = names(command("recipes", "--stack", "spark", "--json"))
    assert pair - single > {"qwen3-235b-a22b-nvfp4", "qwen3-235b-a22b-nvfp4-eagle3"}
    assert "tinyllama-1.1b" not in pair


def test_the_list_has_the_projects_own(command):
    Path("recipes.yaml").write_bytes(b"\xef\xbb\xbf" + OURS.replace("\n", "\r\n").encode())
    rows = [line.split() for line in command("recipes", "--gpu", "gb10").splitlines()]
    assert ["house-model", "1", "x", "any", "org/house", "no"] in rows
    assert [QWEN, "1", "x", "gb10", "org/qwen", "yes"] in rows


def test_what_is_shown_can_be_pasted_into_a_stack_file(command):
    shown = command("recipes", EAGLE, "--gpu", "gb10")
    pasted = {key.removeprefix("trtllm:"): v for key, v in yaml.safe_load(shown).items()}
    assert settings(**pasted) == settings(recipe=EAGLE).model_copy(update={"recipe": None})
    assert "# Source: https://github.com/NVIDIA/dgx-spark-playbooks" in shown


@pytest.mark.parametrize("stack", STACKS)
def test_init_starts_a_stack_from_a_recipe(command, stack):
    assert "there is no recipe" in command("init", stack, "--recipe", "nothing", status=1)
    assert not list(Path().iterdir())
    command("init", stack, "--recipe", QWEN)
    config = yaml.safe_load(Path(f"Pulumi.{stack}.yaml").read_text())["config"]
    found = settings(**{key.partition(":")[2]: value for key, value in config.items()})
    assert (found.model, found.speculative) == ("nvidia/Qwen3-8B-FP8", None)
    assert found.serve.port == (8000 if stack == "h100" else 8355)
