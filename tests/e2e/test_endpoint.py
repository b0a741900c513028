"""gpt-oss, harmony and the gateway, on one Spark. The tests run in order."""

import json
import ssl

import httpx
import openai
import pytest

from lab import spec
from lab.internet import PRIVATE_REGISTRY, REGISTRY_PASSWORD, REGISTRY_USER, REPOSITORY
from lab.observe import CACHE, chat, containers, models, recovers
from lab.system import wait_until

KEY, NEW_KEY = "first-key-0123456789", "second-key-0123456789"
MODEL = "openai/gpt-oss-20b"
HELLO = [{"role": "user", "content": "Paris is great because"}]


@pytest.fixture(scope="module")
def stack(lab):
    return lab.up("gpt-oss")


@pytest.fixture
def host(lab, stack):
    with lab.network():
        yield lab["spark-a"]


def client(stack, key):
    outputs = stack.outputs()
    trusted = ssl.create_default_context(cadata=outputs.get("caCertificate"))
    http = httpx.Client(verify=trusted, trust_env=False)
    return openai.OpenAI(base_url=outputs["endpoint"], api_key=key, max_retries=0, http_client=http)


def test_gpt_oss_serves_from_a_third_of_its_files_and_restarts_offline(lab, stack, host):
    stack.up()
    assert models(host) == [MODEL]
    assert not [
        r
        for r in lab.internet.hub_requests()
        if "/original/" in r["path"] or "/metal/" in r["path"]
    ]
    lab.internet.cut()
    recovers(host, host.reboot)
    lab.internet.restore()


def test_harmony_comes_raw_or_by_channel(lab, host):
    command = ("trtllm-deploy", "harmony", "--stack", "gpt-oss", "Paris is great because")
    assert "<|channel|>analysis<|message|>" in lab.run(*command).stdout
    reply = json.loads(lab.run(*command, "--json").stdout)["channels"]
    assert reply["analysis"]
    assert reply["final"]


def test_a_lost_vocabulary_breaks_chat_and_a_refresh_mends_it(stack, host):
    host.ssh(f"rm {CACHE}/harmony/*; systemctl restart trtllm-openai")
    wait_until(lambda: "vocab" in host.ssh("cat /var/lib/trtllm-deploy/status.json").stdout, "it")
    stack.up("--refresh")
    assert chat(host)


def test_the_gateway_passes_only_inference_and_only_with_the_key(stack, host):
    starts = len(host.starts())
    stack.secret("apiKey", KEY)
    stack.configure(expose="lan")
    stack.up()
    endpoint = stack.outputs()["endpoint"]
    assert endpoint == f"http://{host.address}:8356/v1"
    with client(stack, KEY) as api:
        assert api.chat.completions.create(model=MODEL, messages=HELLO).choices[0].message.content
        assert len(list(api.chat.completions.create(model=MODEL, messages=HELLO, stream=True))) > 3
    with pytest.raises(openai.AuthenticationError):
        client(stack, NEW_KEY).models.list()
    with httpx.Client(base_url=endpoint.removesuffix("/v1"), trust_env=False) as plain:
        assert plain.get("/v1/models").status_code == 401
        keyed = {"Authorization": f"Bearer {KEY}"}
        for route in ("/release_memory", "/v1/responses/%2e%2e/%2e%2e/release_memory"):
            assert plain.post(route, headers=keyed).status_code == 404
        with pytest.raises(httpx.ConnectError):
            plain.get(f"http://{host.address}:8355/health")
    assert len(host.starts()) == starts


def test_a_new_key_and_tls_do_not_reload_the_model(stack, host):
    starts = len(host.starts())
    stack.secret("apiKey", NEW_KEY)
    stack.configure(gateway={"tls": True, "port": 8443})
    stack.up()
    assert len(host.starts()) == starts
    assert NEW_KEY not in json.dumps(stack.export())
    recovers(host, host.reboot)
    assert [each.id for each in client(stack, NEW_KEY).models.list()] == [MODEL]
    with pytest.raises(openai.AuthenticationError):
        client(stack, KEY).models.list()


def test_open_warns_and_removes_the_gateway(stack, host):
    stack.configure(expose="open", gateway=None)
    assert "expose" in "".join(stack.up().warnings)
    assert containers(host) == ["trtllm-openai"]
    assert not host.path("/etc/trtllm-deploy/gateway.json").exists()
    assert [each.id for each in client(stack, "none").models.list()] == [MODEL]


def test_a_private_registrys_password_never_rests_on_the_host(stack, host):
    image = f"{PRIVATE_REGISTRY}/{REPOSITORY}:1.3.0rc12"
    stack.secret("registryPassword", REGISTRY_PASSWORD)
    stack.configure(image=image, registryUsername=REGISTRY_USER)
    assert stack.preview(offline=True).changes["trtllm-image"] == "create"
    stack.up()
    assert host.ssh("docker ps --format '{{.Image}}'").stdout.split() == [image]
    assert not host.ssh("ls /root/.docker /home/*/.docker 2>&-", check=False).stdout
    assert REGISTRY_PASSWORD not in host.ssh("journalctl").stdout + json.dumps(stack.export())


def test_the_examples_for_a_pair_serve(lab, stack, host):
    lab.add(spec.spark("spark-b"))
    stack.imitate("gpt-oss-120b")
    stack.up()
    assert models(host) == ["openai/gpt-oss-120b"]
    assert chat(host)
    assert host.ssh("docker images").stdout.count(PRIVATE_REGISTRY) == 1  # kept, as all images are

    stack.imitate("chat")
    stack.secret("apiKey", KEY)
    stack.configure(expose="lan")
    stack.up()
    long_prompt = [{"role": "user", "content": "word " * 3000}]
    with client(stack, KEY) as api:
        reply = api.chat.completions.create(model="any", messages=long_prompt, temperature=0.7)
    assert reply.choices[0].message.reasoning_content
