"""Several models on one host with two GPUs, reached from a stack that had `model`."""

import json
import re

from lab import team
from lab.observe import TINYLLAMA, containers
from lab.selftest import having, report, selftest
from lab.system import wait_until

SECRETS = {
    "apiKey-ci": "CANARY-key-of-the-ci-job",
    "apiKey-team": "CANARY-key-of-the-team",
    "sudoPassword": 'CANARY "pass" \\ wörd',
    "sshKeyPassphrase": "CANARY-passphrase",
    "massedComputeToken": "CANARY-vendor-token",
    "alertWebhook": "http://127.0.0.1:9/services/CANARY-webhook",
}
ENV = {"WANDB_API_KEY": "CANARY-wandb", "LICENCE": "CANARY-licence", "NCCL_DEBUG": "VERSION"}
CHAT = {
    "name": "chat",
    "model": "nvidia/Qwen3-8B-FP8",
    "serve": {"toolParser": "qwen3", "reasoningParser": "qwen3"},
    "options": {"guided_decoding_backend": "xgrammar"},
    "env": ENV,
}


def entry(name, gpu, **keys):
    return {"name": name, "model": TINYLLAMA, "gpus": [gpu]} | keys


def is_draining(host, path):
    return host.ssh('test -e "/run/trtllm-deploy/$1"', path, check=False).ok


def test_a_lone_model_is_closed_to_other_containers_and_drains_before_a_change(h100):
    stack, host = h100.stack, h100.head
    address = host.ssh("docker exec trtllm-openai hostname -i").stdout.strip()
    connect = f"import socket; socket.create_connection(('{address}', 8000), 3)"
    run = 'docker run --rm --network "$1" --entrypoint python3 "$2" -c "$3"'
    image = stack.settings()["image"]
    assert host.ssh(run, "trtllm-deploy", image, connect).ok  # the test itself can connect
    assert "timed out" in host.ssh(run, "bridge", image, connect, check=False).stderr

    with stack.trying(stallSeconds=99):
        assert team.foretold(stack) == [f"{TINYLLAMA} goes on serving, with no restart."]
    stack.configure(serve=stack.settings().get("serve", {}) | {"maxBatchSize": 7})
    assert f"{TINYLLAMA} restarts, and is down while it loads." in team.foretold(stack)
    host.fault("slow-stream", 1)
    starts = len(host.starts())
    with host.network(), team.client("http://127.0.0.1:8000/v1") as api:
        stream = team.open_stream(api, TINYLLAMA)
        with stack.start_up() as up:
            wait_until(lambda: is_draining(host, "draining"), "the drain to begin", 120)
            assert len(host.starts()) == starts
            host.clear()
            assert list(stream)[-1].choices[0].finish_reason == "length"
            said = up.communicate()[0]
    assert (up.returncode, len(host.starts())) == (0, starts + 1), said


def test_models_come_change_and_go_while_the_others_serve(lab, h100):
    stack, host = h100.stack, h100.head

    def command(*arguments):
        return stack.user.run("trtllm-deploy", *arguments, "--stack", stack.name, check=False)

    def caches(since):
        return {each["port"]: each["kv_tokens"] for each in host.starts()[since:]}

    host.fit_gpus(2)
    models = [entry("a", 0, gpuMemory="20GiB"), entry("b", 0, gpuMemory="30GiB"), entry("c", 1)]
    stack.configure(model=None, serve=None, options=None, gpusPerHost=2, models=models)
    before, asked = len(host.starts()), len(lab.internet.hub_requests())
    stack.up()
    downloads = [each for each in lab.internet.hub_requests()[asked:] if "/resolve/" in str(each)]
    assert not [each for each in downloads if "safetensors" in str(each)]
    engines = [name for name in containers(host) if "gateway" not in name]
    assert engines == [f"trtllm-model-{name}" for name in "abc"]

    first, starts = caches(before), len(host.starts())
    host.reboot()
    wait_until(lambda: len(host.starts()) >= starts + 3 and command("status").ok, "all three", 120)
    assert caches(starts) == first

    starts = len(host.starts())
    # a needs memory that b gives up, and d needs the whole of c's GPU.
    models = [entry("a", 0, gpuMemory="50GiB"), entry("b", 0, gpuMemory="10GiB"), entry("d", 1)]
    stack.configure(models=models)
    assert [each for each in team.foretold(stack) if each[1] == " "] == [
        "a restarts, and is down while it loads.",
        "b restarts, and is down while it loads.",
        "c is removed, once its open requests have ended.",
        "d starts on h100.",
    ]
    stack.up()
    started = sorted(each["port"] for each in host.starts()[starts:])
    assert started == sorted(team.ports(stack).values())
    replicas = json.loads(command("status", "--json").stdout)["replicas"]
    assert {each["name"]: each["generation"]["ok"] for each in replicas} == dict.fromkeys(
        "abd", True
    )
    assert command("chat", "--model", "d", "Hello").stdout
    log = command("logs", "--gateway", "--since", "5m").stdout
    assert re.match(r"\d{4}-\d\d-\d\dT", log) and '"model":"d"' in log
    assert "Application startup complete" in command("logs", "--model", "b").stdout
    assert "It has a, b, d" in command("chat", "--model", "c", "Hello").stderr

    stack.destroy()
    assert h100.left_behind(host) == set()


def test_two_models_behind_a_gateway_and_reports_that_hold_no_secret(lab, h100):
    stack, host = h100.stack, h100.head
    models = [
        each | {"gpuMemory": "20GiB"} for each in (CHAT, {"name": "small", "model": TINYLLAMA})
    ]
    keys = [{"name": "ci", "models": ["small"]}]
    stack.configure(model=None, serve=None, models=models, keys=keys)
    stack.configure(expose="lan", gateway={"tls": True})
    for name, value in SECRETS.items():
        stack.secret(name, value)
    leak = " ".join([*SECRETS.values(), json.dumps(SECRETS), *ENV.values()])

    host.fault("fail-start", f"RuntimeError: leaked {leak}")
    stack.failed_up()
    files = report(lab, stack)  # although the stack has no outputs yet
    # Whichever has its weights first fails, and Pulumi then starts no other.
    logs = [files.get(f"hosts/h100/logs/trtllm-model@{each['name']}.log", "") for each in models]
    assert "leaked [removed]" in "".join(logs)
    assert "CANARY" in host.ssh("journalctl -u 'trtllm-model@*'").stdout
    assert "selftest: The stack lacks outputs" in files["problems.txt"]
    assert "h100-preflight" in json.loads(files["checks.json"])

    host.clear()
    stack.up()
    checks = selftest(lab, stack)
    assert not having("fail", checks)
    assert {name for name in having("skip", checks) if "chat " in name} == {
        "chat rdma",
        "chat drafts",
    }
    assert "a wrong key" in having("pass", checks)["endpoint closed-routes"]
    assert "small chat" in having("pass", checks)

    files = report(lab, stack)
    assert files["problems.txt"] == ""
    assert '"key":"team"' in files["hosts/h100/logs/trtllm-gateway-container.log"]
    assert json.loads(files["selftest.json"]) and "H100" in files["hosts/h100/gpus.txt"]
    assert json.loads(files["settings.json"])["trtllm:models"][0]["env"]["NCCL_DEBUG"] == "VERSION"

    port = stack.outputs()["models"]["chat"]["replicas"][0]["port"]
    address = host.ssh("docker exec trtllm-model-chat hostname -i").stdout.strip()
    forward = f"-p tcp -d {host.address} --dport {port} -j DNAT --to-destination {address}"
    host.ssh(f"iptables -t nat -I PREROUTING {forward}; iptables -I FORWARD -j ACCEPT")
    host.ssh("systemctl stop trtllm-model@small")
    failed = having("fail", selftest(lab, stack, "--model", "small"))
    assert list(failed) == ["endpoint closed-routes", "small replicas", "small chat"]
    assert f"The engine answers at http://{host.address}:{port}" in failed["endpoint closed-routes"]
