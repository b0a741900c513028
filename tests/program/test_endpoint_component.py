"""Endpoint under Pulumi's mocks: what it declares, and what it refuses before any change."""

import pulumi
import pytest

from trtllm_deploy import Endpoint, Gateway, GpuHost, Key, Lan, Serve, ServedModel, TrtllmContainer

IMAGE, MODEL = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1", "nvidia/Qwen3-8B-FP8"
TEAM, SECRET = "examples/Pulumi.team.yaml", "canary-0123456789"


def test_only_the_other_hosts_get_a_login_for_the_gateway(preview_stack):
    def declared(**changes):
        resources = preview_stack(TEAM, {"apiKey-ci": SECRET}, **changes)
        assert not [name for name, each in resources.items() if SECRET in str(each.inputs)]
        return {name for name in resources if name.startswith(("api", "spark-a-links"))}

    alone = {"api", "api-routes", *with_cleanups("api-keys", "api-gateway")}
    steps = (f"spark-a-links-{each}" for each in ("keygen", "admit-spark-b", "to-spark-b"))
    assert (
        declared()
        == declared(monitoring=True)
        == alone | {"api-reach-spark-b", "spark-a-links", *with_cleanups(*steps)}
    )
    assert declared(models=[{"name": "chat", "model": MODEL, "hosts": ["spark-a"]}]) == alone


def with_cleanups(*steps):
    return [name for step in steps for name in (step, f"{step}-cleanup")]


def endpoint(aliases=(), twice=False, **arguments):
    host = GpuHost("vm", ssh="vm")
    container = TrtllmContainer("trtllm", on=host, image=IMAGE)
    common = {"container": container, "model": MODEL, "gpu_memory": "20GiB"}
    chat = ServedModel("chat", served_as="chat", serve=Serve(port=9000), **common)
    code = ServedModel("code", served_as="code", aliases=aliases, **common)
    for name in ("api", "again")[: 1 + twice]:
        Endpoint(name, **{"on": host, "models": [chat, code]} | arguments)


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ({"models": []}, "`models` is empty"),
        ({"expose": "world"}, "`expose` must be"),
        ({"expose": "lan"}, "needs `keys`"),
        ({"expose": "open", "keys": {"ci": SECRET}}, "asks for no key"),
        ({"keys": {"ci": "canary"}}, "apiKey-ci: use 16 or more"),
        ({"keys": {"c\ni": SECRET}}, "a key's label is"),
        ({"keys": {"ci": SECRET, "ann": SECRET}}, "is the same as apiKey-"),
        ({"keys": {"ci": Key(SECRET, models=["chatt"])}}, "did you mean chat"),
        ({"keys": {"ci": Key(SECRET, requests_per_minute=0)}}, "a whole number from 1"),
        ({"gateway": Gateway(port=9000)}, "gateway.port: "),
        ({"aliases": ["chat"]}, "chat stands for both chat and code"),
        ({"twice": True}, "cannot run the gateways of both api and again"),
    ],
)
def test_a_mistake_is_refused_in_a_preview(preview, arguments, refusal):
    with pytest.raises(pulumi.RunError, match=refusal) as refused:
        preview(lambda: endpoint(**arguments))
    assert "canary" not in str(refused.value)


def test_lan_needs_a_key(preview):
    def program():
        container = TrtllmContainer("trtllm", on=GpuHost("vm", ssh="vm"), image=IMAGE)
        ServedModel("model", container=container, model=MODEL, expose=Lan())

    with pytest.raises(pulumi.RunError, match="needs `api_key` or `keys`"):
        preview(program)
