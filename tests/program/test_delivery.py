"""Which host downloads first, and which commit each replica is given."""

import json

import pulumi
import pytest

from trtllm_deploy import GpuHost, ServedModel, TrtllmContainer
from trtllm_deploy._steps.step import Step

IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"


@pytest.fixture
def commits(preview, monkeypatch):
    """Each host's hub has moved on since the last host asked. Returns what each fetch is told."""

    def result(step):
        commit = f"as {step._name} found it"
        if "-model" not in step._name:
            return real.fget(step)
        return pulumi.Output.from_input({"model": "org/model", "commit": commit})

    real = Step.result
    monkeypatch.setattr(Step, "result", property(result))
    monkeypatch.setattr("trtllm_deploy._steps.linking.between", lambda _, target: target.installed)

    def run(*replicas, wrap=lambda model: model):
        def program():
            hosts = {
                name: GpuHost(name, ssh=name) for name in dict.fromkeys(r[0] for r in replicas)
            }
            on = {
                name: TrtllmContainer(f"on-{name}", on=h, image=IMAGE) for name, h in hosts.items()
            }
            for number, (host, served_as, model) in enumerate(replicas):
                settings = {"served_as": served_as, "model": wrap(model), "gpus": [number]}
                ServedModel(f"{served_as}-{host}", container=on[host], **settings)

        run.resources = preview(program)
        return {
            name.removesuffix("-fetch-model"): json.loads(each.inputs["stdin"]).get("commit", "")
            for name, each in run.resources.items()
            if name.endswith("-fetch-model")
        }

    return run


def test_every_head_takes_a_revision_from_the_first_that_needs_it(commits):
    told = commits(
        ("a", "chat", "org/model"),
        ("b", "chat", "org/model"),
        ("b", "twin", "org/model"),
        ("c", "other", "org/other"),
    )
    shared = "as chat-b-share-model found it"
    assert told == {"chat-a": "", "chat-b": shared, "twin-b": shared, "other-c": ""}
    copies = {name for name in commits.resources if "-share-" in name}
    assert copies == {"chat-b-share-model", "on-b-share-image", "on-c-share-image"}


def test_replicas_of_a_model_that_is_an_output_have_one_commit_too(commits):
    replicas = [("a", "chat", "org/model"), ("b", "chat", "org/model"), ("c", "chat", "org/other")]
    told = commits(*replicas, wrap=pulumi.Output.from_input)
    assert told == {"chat-a": "", "chat-b": "as chat-a-fetch-model found it", "chat-c": ""}
