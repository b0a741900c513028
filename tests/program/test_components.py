"""The rules of docs/architecture.md, and what the components refuse in a user's own program."""

import json

import pulumi
import pytest
from pulumi.runtime.rpc import is_rpc_secret

from trtllm_deploy import (
    Eagle3,
    GpuHost,
    MpiGroup,
    RegistryLogin,
    Serve,
    ServedModel,
    TrtllmContainer,
)

IMAGE, MODEL = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1", "nvidia/Qwen3-8B-FP8"
READERS = {
    "hfToken": {"spark-a-preflight", "spark-b-preflight"},  # and `fetch`, once its peers are known
    "sudoPassword": {"spark-a-install", "spark-b-install"},
    "registryPassword": {"trtllm-docker"},
}


def in_the_clear(value):
    if isinstance(value, dict):
        return "" if is_rpc_secret(value) else " ".join(map(in_the_clear, value.values()))
    return " ".join(map(in_the_clear, value)) if isinstance(value, list) else str(value)


def test_no_command_has_a_delete_a_trigger_or_an_environment(preview_stack):
    resources = preview_stack("Pulumi.spark.yaml", {"apiKey": "k" * 20}, expose="lan")
    commands = [each.inputs for each in resources.values() if each.typ.startswith("command:")]
    assert len(commands) > 15
    assert not [each for each in commands if each.keys() & {"delete", "triggers", "environment"}]


def test_each_secret_is_encrypted_and_goes_only_to_those_that_need_it(preview_stack):
    resources = preview_stack("Pulumi.spark.yaml", {key: f"canary{key}" for key in READERS})
    assert not [name for name, each in resources.items() if "canary" in in_the_clear(each.inputs)]
    for key, readers in READERS.items():
        assert {n for n, each in resources.items() if f"canary{key}" in str(each.inputs)} == readers


def test_the_switch_stays_readable_in_a_stack_with_secrets(preview_stack):
    resources = preview_stack("Pulumi.h100.yaml", {"hfToken": "hf_x", "sudoPassword": "x"})
    request = json.loads(resources["model-activate"].inputs["stdin"])
    assert request["server"]["command"][0] == "trtllm-serve"


def hosts(*names):
    return [GpuHost(name, ssh=name) for name in names]


def container(*names):
    on = MpiGroup("pair", hosts=hosts(*names)) if len(names) > 1 else hosts(*names)[0]
    return TrtllmContainer("trtllm", on=on, image=IMAGE)


def test_the_library_needs_nothing_but_hosts_an_image_and_a_model(preview):
    def program():
        draft = Eagle3("org/draft", draft_length=4)
        ServedModel("qwen", container=container("a", "b"), model=MODEL, speculative=draft)

    server = json.loads(preview(program)["qwen-activate"].inputs["stdin"])["server"]
    assert "--tp_size 2" in " ".join(server["command"])
    assert "max_draft_len: 4" in server["options"]


def two_models():
    shared = container("a")
    for name in ("first", "second"):
        ServedModel(name, container=shared, model=MODEL)


def served(**arguments):
    return lambda: ServedModel("m", container=container("a", "b"), **{"model": MODEL} | arguments)


REFUSED = {
    "two hosts or more": lambda: MpiGroup("g", hosts=hosts("a")),
    "`fabric` names c": lambda: MpiGroup("g", hosts=hosts("a", "b"), fabric={"c": {}}),
    "latest": lambda: TrtllmContainer("t", on=hosts("a")[0], image="org/image:latest"),
    "docker_group=True": lambda: TrtllmContainer(
        "t", on=hosts("a")[0], image=IMAGE, registry=RegistryLogin("password")
    ),
    "cannot serve both first and second": two_models,
    "tensorParallel": served(serve=Serve(tensor_parallel=3)),
    "no_such_option": served(options={"no_such_option": 1}),
    "hub id": served(model="two words"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_mistakes_are_refused_without_a_traceback(preview, words):
    with pytest.raises(pulumi.RunError, match=words):
        preview(REFUSED[words])
