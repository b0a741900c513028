"""One model on the LAN: its gateway through good and bad changes, until it is removed."""

import contextlib
import json
import ssl

import httpx
import openai
import pytest

from lab import team
from lab.observe import TINYLLAMA, chat, containers, recovers
from lab.system import wait_until

KEY, OLD_KEY, NEW_KEY = team.KEY, "first-key-0123456789", "second-key-0123456789"
HELLO = {"model": TINYLLAMA, "messages": [{"role": "user", "content": "Paris is great because"}]}


def client(outputs, key):
    trusted = ssl.create_default_context(cadata=outputs.get("caCertificate"))
    http = httpx.Client(verify=trusted, trust_env=False)
    return openai.OpenAI(base_url=outputs["endpoint"], api_key=key, max_retries=0, http_client=http)


def answers(lab, url, key=KEY):
    with lab.network(), team.client(url, key) as api:
        return api.chat.completions.create(model="any", messages=team.HELLO, max_tokens=4).choices


def test_the_gateway_passes_only_inference_with_the_key(lab, h100):
    stack, host = h100.stack, h100.head
    stack.secret("apiKey", OLD_KEY)
    stack.secret("apiKey-ann", KEY)
    stack.configure(expose="lan")
    stack.up()
    outputs = stack.outputs()
    assert outputs["endpoint"] == f"http://{host.address}:8001/v1"
    with lab.network(), client(outputs, KEY) as api:
        assert api.chat.completions.create(**HELLO).choices[0].message.content
        assert len(list(api.chat.completions.create(**HELLO, stream=True))) > 3
        with pytest.raises(openai.AuthenticationError):
            client(outputs, NEW_KEY).models.list()
    base = outputs["endpoint"].removesuffix("/v1")
    with lab.network(), httpx.Client(base_url=base, trust_env=False) as plain:
        assert plain.get("/v1/models").status_code == 401
        keyed = {"Authorization": f"Bearer {KEY}"}
        for route in ("/release_memory", "/v1/responses/%2e%2e/%2e%2e/release_memory"):
            assert plain.post(route, headers=keyed).status_code == 404
        with pytest.raises(httpx.ConnectError):
            plain.get(f"http://{host.address}:8000/health")


def listed_keys(stack):
    printed = stack.user.run("trtllm-deploy", "keys", "--json", "--stack", stack.name).stdout
    return {each["name"]: each["status"] for each in json.loads(printed)}


def test_a_failed_change_is_rolled_back_and_holds_back_no_revocation(lab, h100):
    stack, host = h100.stack, h100.head
    url = f"http://{host.address}:8001/v1"
    no_haproxy = {"image": stack.settings()["image"]}
    with stack.trying(gateway=no_haproxy), lab.network(), team.steady_load(url, "any") as tally:
        assert "previous gateway is still serving" in stack.failed_up()
    assert tally.answered and not tally.failures, str(tally)
    assert containers(host) == ["trtllm-gateway", "trtllm-gateway-reader", "trtllm-openai"]

    stack.configure(apiKey=None)
    assert listed_keys(stack) == {"ann": "works", "default": "works, and is revoked at the next up"}
    assert answers(lab, url, OLD_KEY)
    assert "The key default stops working." in stack.preview().output
    with stack.trying(serve=stack.settings().get("serve", {}) | {"kvCacheFraction": 0.00001}):
        assert "previous release was restored" in stack.failed_up()
    assert listed_keys(stack) == {"ann": "works"}
    with pytest.raises(openai.AuthenticationError):
        answers(lab, url, OLD_KEY)
    wait_until(lambda: is_answered(lab, url), "the restored model")


def is_answered(lab, url):
    with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
        return answers(lab, url)
    return False


def test_a_new_key_and_tls_need_no_restart(lab, h100):
    stack, host = h100.stack, h100.head
    starts = len(host.starts())
    stack.secret("apiKey-ann", NEW_KEY)
    stack.configure(gateway={"tls": True, "port": 8443})
    stack.up()
    outputs = stack.outputs()
    assert len(host.starts()) == starts
    assert NEW_KEY not in json.dumps(stack.export())
    with lab.network():
        accepts_only_the_new_key(outputs)


def accepts_only_the_new_key(outputs):
    assert [each.id for each in client(outputs, NEW_KEY).models.list()] == [TINYLLAMA]
    with pytest.raises(openai.AuthenticationError):
        client(outputs, KEY).models.list()


def test_it_swaps_ports_with_the_engine_and_listens_on_one_interface(lab, h100):
    stack, host = h100.stack, h100.head
    add = "ip link add vpn0 type veth peer vpn1; ip address add {} dev vpn0; ip link set vpn0 up"

    def listening():
        return {line.split()[3] for line in host.ssh("ss -Hltn sport = :8000").stdout.splitlines()}

    serve = stack.settings().get("serve", {}) | {"port": 8001}
    stack.configure(serve=serve, gateway={"port": 8000, "listen": "vpn0", "tls": True})
    assert "vpn0 is no address of this host" in stack.failed_up()
    host.ssh(add.format("100.64.0.7"))
    stack.up()
    outputs = stack.outputs()
    assert outputs["endpoint"] == "https://100.64.0.7:8000/v1"
    assert listening() == {"100.64.0.7:8000", "127.0.0.1:8000"}
    assert chat(host, 8001)

    def is_served_at(address):
        curl = f'echo "$1" | curl -sf --cacert /dev/stdin https://{address}:8000/health'
        return host.ssh(curl, outputs["caCertificate"], check=False).ok

    assert is_served_at("100.64.0.7")
    recovers(host, host.reboot, 8001)
    wait_until(lambda: is_served_at("127.0.0.1"), "the gateway to start with no interface")
    assert listening() == {"100.64.0.7:8000", "127.0.0.1:8000"}
    host.ssh(add.format("100.64.0.8"))
    wait_until(lambda: is_served_at("100.64.0.8"), "the gateway to follow the interface")
    assert listening() == {"100.64.0.8:8000", "127.0.0.1:8000"}
    with host.network():
        accepts_only_the_new_key(outputs | {"endpoint": "https://100.64.0.8:8000/v1"})
    host.ssh("ip link delete vpn0")


def test_an_open_engine_takes_the_port_of_the_gateway_that_goes_unless_it_fails(lab, h100):
    stack, host = h100.stack, h100.head
    stack.configure(expose="open", gateway=None, serve=stack.settings()["serve"] | {"port": 8000})
    with stack.trying(options={"kv_cache_config": {"free_gpu_memory_fraction": 0.00001}}):
        failed = stack.up(check=False)
    assert "previous release was restored" in failed.errors[0]
    assert "expose" in "".join(failed.warnings)
    assert host.ssh("curl -skf https://127.0.0.1:8000/health").ok

    stack.up()
    outputs = stack.outputs()
    assert containers(host) == ["trtllm-openai"]
    assert not host.ssh("ls /var/lib/trtllm-deploy | grep -E 'gateway|keys'", check=False).stdout
    with lab.network():
        assert [each.id for each in client(outputs, "none").models.list()] == [TINYLLAMA]
