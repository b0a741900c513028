"""Monitoring on a serving pair, from the `up` that adds it to the one that removes it."""

import json
import re

from lab import team
from lab.monitoring import Webhook, promtool, query
from lab.network import CONTROLLER
from lab.observe import QWEN, chat, containers, inspect
from lab.snapshot import snapshot
from lab.system import CHECKOUT, wait_until

KEY, PROMPT = "canary-key-0123456789", "canary-prompt"
OPTIONS = {"alertAfterSeconds": 1}


def command(stack, *arguments):
    return stack.user.run("trtllm-deploy", *arguments, "--stack", stack.name)


def request(head, *flags, key=KEY, tokens=8):
    """A curl command that asks through the gateway."""
    body = {"model": "any", "prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True}
    return [
        "curl",
        "-s",
        f"http://{head.address}:8356/v1/completions",
        *flags,
        "-H",
        f"Authorization: Bearer {key}",
        "--json",
        json.dumps(body | {"stream": True}),
    ]


def top_under_load(stack, head):
    head.fault("slow-stream", 0.05)
    with stack.user.popen(*request(head, "-o", "/dev/null", tokens=2000)) as client:
        stack.user.run(*request(head))
        report = json.loads(command(stack, "top", "--json", "--seconds", "6").stdout)
        head.clear("slow-stream")
        assert client.wait(60) == 0
    return report


def test_monitoring_is_added_tells_of_a_lost_host_and_is_removed(lab, chat_pair):
    stack, (head, peer) = chat_pair.stack, chat_pair.hosts
    assert "1/1 serving" in command(stack, "top", "--seconds", "1").stdout
    assert "no keys or tokens" in command(stack, "usage").stderr
    before = snapshot(peer)

    with lab.network(), Webhook(CONTROLLER) as webhook, Webhook(CONTROLLER) as switch:
        stack.secret("alertHeartbeat", switch.url)
        stack.secret("alertWebhook", webhook.url)
        stack.secret("apiKey-ci", KEY)
        stack.configure(monitoring=OPTIONS, expose="lan", stallSeconds=20)
        assert stack.up().changes["model-activate"] == "update"
        outputs = stack.outputs()
        assert outputs["prometheus"] == "http://127.0.0.1:9090"
        check_commands(stack, head)
        check_a_chat_client(outputs)
        check_dashboard(head)
        check_confinement(stack, head, peer)
        switch.wait_for("Watchdog")
        assert not webhook.alerts("Watchdog", "firing")
        tested = json.loads(head.ssh("/usr/local/lib/trtllm-deploy/node test-alert").stdout)
        assert (tested["sent"], tested["failed"]) == (True, False) and webhook.wait_for("Test")

        peer.power_off(hard=True)
        lost = webhook.wait_for("HostLost")
        assert lost["labels"]["host"] == "spark-b"
        assert "power and network" in lost["annotations"]["description"]
        down = webhook.wait_for("ModelDown")["annotations"]
        assert down["summary"] == f"{QWEN} on spark-a is not generating"
        assert re.search("Phase waiting|stopped answering", down["description"])
        wait_until(lambda: query(head, "trtllm_deploy_peer_diagnosis"), "SSH to give up", 40)
        peer.power_on()
        webhook.wait_for("HostLost", "resolved")
        webhook.wait_for("ModelDown", "resolved")

    starts = len(head.starts())
    stack.configure(monitoring=OPTIONS | {"prometheusImage": "prom/prometheus:v0.0.1"})
    assert "Only monitoring is affected" in stack.failed_up()
    assert query(head, "up")

    stack.configure(monitoring=None)
    stack.up()
    assert len(head.starts()) == starts and chat(head)
    assert containers(head) == ["trtllm-gateway", "trtllm-gateway-reader", "trtllm-multinode"]
    assert head.ssh("docker volume ls --quiet").stdout == ""
    kept = head.path("/var/lib/trtllm-deploy/monitoring")
    assert [str(each.relative_to(kept)) for each in kept.glob("*/*")] == ["prometheus/data"]
    assert list(kept.glob("prometheus/data/wal/*"))
    left = snapshot(peer) - before
    assert not [each for each in left if re.search("monitoring/|exporter", each)]


def check_commands(stack, head):
    stack.user.run(*request(head))
    stack.user.run(*request(head, key="not-the-key-0123456789"))
    wait_until(lambda: query(head, "trtllm_deploy_first_token_seconds"), "a scrape", 30)
    report = top_under_load(stack, head)
    assert (report["problems"], report["note"]) == ({}, "")
    busy = [each["models"][QWEN] for each in report["history"]]
    for figure in ("tokens_per_second", "first_token_seconds", "drafts_accepted_ratio"):
        assert any(each[figure] for each in busy), figure
    assert report["hosts"]["spark-b"]["gpus"]["0"]["gpu_memory_used_bytes"] > 2**30

    usage = json.loads(command(stack, "usage", "--json", "--since", "1h").stdout)
    counts = {row["key"]: (row["ok"], row["refused"]) for row in usage["requests"]}
    assert counts == {"ci": (3, 0), "": (0, 1)}
    assert usage["tokens"][QWEN]["generated"] == 8 + 8 + 2000
    counter = 'sum(trtllm_deploy_tokens_total{key="ci", kind="completion"}) == 2016'
    wait_until(lambda: query(head, counter), "Prometheus to agree", 30)


def check_a_chat_client(outputs):
    long_prompt = [{"role": "user", "content": "word " * 3000}]
    with team.client(outputs["endpoint"], KEY) as api:
        reply = api.chat.completions.create(
            model=outputs["model"], messages=long_prompt, temperature=0.7
        )
    assert reply.choices[0].message.reasoning_content


def check_dashboard(head):
    assert {(each["metric"]["job"], each["value"][1]) for each in query(head, "up")} == {
        (job, "1") for job in ("host", "engine", "gateway")
    }
    dashboard = json.loads((CHECKOUT / "examples/grafana-dashboard.json").read_text())
    for target in (each for panel in dashboard["panels"] for each in panel["targets"]):
        expression = target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
        wait_until(lambda each=expression: query(head, each), f"a result for {expression}", 20)
    promtool("check", "metrics", stdin=head.ssh("curl -s 127.0.0.1:9089/metrics").stdout)


def check_confinement(stack, head, peer):
    listening = head.ssh("ss -Hltunp").stdout.splitlines()
    ours = {line.split()[4] for line in listening if re.search("prometheus|alertman|:9089", line)}
    assert ours == {"127.0.0.1:9089", "127.0.0.1:9090", "127.0.0.1:9093"}
    assert "--storage.tsdb.retention.size=2GB" in inspect(head, "trtllm-prometheus")["Args"]

    folder = "/var/lib/trtllm-deploy/monitoring"
    key = "/var/lib/trtllm-deploy/link/key"
    ssh = f"ssh -i {key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
    login = f"{peer.spec.login}@{peer.address}"
    assert head.ssh(f"{ssh} {login} id", check=False).returncode == 1
    assert "prohibited" in head.ssh(f"{ssh} -W 127.0.0.1:22 {login}", check=False).stderr

    stored = head.ssh(
        f"cat $(find {folder} -type f ! -name webhook ! -name heartbeat) | grep -ac canary; true"
    )
    assert stored.stdout.strip() == "0"
    assert "canary" not in json.dumps(stack.export())
