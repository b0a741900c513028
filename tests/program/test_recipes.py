"""Stacks that name a recipe, under Pulumi's mocks."""

import dataclasses
import json
from pathlib import Path

import pytest

from lab.system import CHECKOUT
from trtllm_deploy.settings import catalog
from trtllm_deploy.ssh.relay_address import Address

SHIPPED = catalog.suitable(catalog.catalog(), None, None)
RELEASED = min(CHECKOUT.glob("tests/*/released/*/h100.json"))
BLANK = dict.fromkeys(("image", "model", "serve"), "")


@pytest.fixture
def declared(preview_stack, tmp_path, monkeypatch):
    """Runs a stack in an empty project, and returns what each Command runs and is given.

    Unless it is a preview, the host answers as it did for a released h100 stack.
    """
    monkeypatch.chdir(tmp_path)
    state = json.loads(RELEASED.read_text())["deployment"]["resources"]
    stored = {each["urn"].rpartition("::")[2]: each.get("outputs", {}) for each in state}

    def answers(resource):
        if resource.name == "trtllm-relay":
            return {"address": dataclasses.asdict(Address.new())}
        known = {"stdout": "{}", "serial": "0"} | stored.get(resource.name, {})
        return {key: known[key] for key in ("stdout", "login", "serial", "epoch") if key in known}

    def run(*, preview=False, **settings):
        outputs = None if preview else answers
        resources = preview_stack("Pulumi.h100.yaml", outputs=outputs, **BLANK | settings)
        commands = {name: each.inputs for name, each in resources.items() if "stdin" in each.inputs}
        return {name: (each.get("create"), each["stdin"]) for name, each in commands.items()}

    return run


@pytest.mark.parametrize(
    ("name", "gpu", "recipe"), SHIPPED, ids=[f"{n}-{g}" for n, g, _ in SHIPPED]
)
def test_every_recipe_previews(declared, name, gpu, recipe):
    if gpu == "gb10":
        hardware = {"hosts": ["a", "b"][: recipe.gpus]}
    else:
        hardware = {
            "gpusPerHost": min(8, recipe.gpus),
            "hosts": ["a", "b"][: 1 + recipe.gpus // 16],
        }
    inputs = str(declared(preview=True, recipe=name, gpu=gpu, **hardware))
    assert recipe.model in inputs
    assert recipe.image in inputs


def test_a_recipe_declares_what_its_settings_would(declared):
    """So a user can move between the two without a restart."""
    written_out = catalog.choose(catalog.catalog(), "qwen3-30b-a3b", "h100").settings
    assert declared(recipe="qwen3-30b-a3b") == declared(**written_out)


def test_recipes_that_a_later_package_adds_change_nothing(declared, monkeypatch):
    Path("recipes.yaml").write_text("ours: {model: org/ours, image: our/image:1}")
    before = [declared(recipe=name) for name in ("ours", "tinyllama-1.1b")]
    later = catalog.shipped().replace("tinyllama-1.1b:\n", "tinyllama-1.1b:\n  gb10: *spark\n")
    monkeypatch.setattr(catalog, "shipped", lambda: later + "ours: {h100: *llama}\n")
    assert "gb10" in catalog.catalog()["tinyllama-1.1b"]
    assert [declared(recipe=name) for name in ("ours", "tinyllama-1.1b")] == before
    assert "our/image:1" in before[0]["model-activate"][1]


def test_one_model_gets_a_gateway_for_the_agents_apis(declared):
    plain = declared(preview=True, recipe="qwen3-coder-30b")
    agents = declared(preview=True, recipe="qwen3-coder-30b", gateway={"agents": True})
    assert not [name for name in plain if name.startswith("api-")]
    assert [name for name in agents if name.startswith("api-")]
    assert agents["model-activate"][1] == plain["model-activate"][1]
