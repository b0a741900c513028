"""The alerting rules and both configurations, in Prometheus's own tools."""

import json

import pytest

from lab.monitoring import command, promtool
from lab.system import run
from trtllm_deploy.plan import alerts, prometheus_config
from trtllm_deploy.settings.monitoring_options import MonitoringOptions

pytestmark = pytest.mark.usefixtures("lab_builds")

CHAT = {"host": "a", "model": "chat", "slot": "chat"}
UNNAMED = {"host": "a", "model": "org/big"}
SEE = "See `trtllm-deploy status` and `trtllm-deploy logs`."
CAUSE = 'Cause: The "GPU" ran out of memory.'


def series(name, values, **labels):
    """`values` has one sample for each minute, in promtool's notation."""
    name = name if name == "up" else f"trtllm_deploy_{name}"
    pairs = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def replica(labels=CHAT, **values):
    values = {"wanted": "1x300"} | values
    return [
        *(series(f"replica_{name}", each, **labels) for name, each in values.items()),
        series("replica_diagnosis", "1x300", **labels, diagnosis=CAUSE),
        series("replica_diagnosis", "1x300", host="a", slot="other", diagnosis="not this one"),
    ]


def firing(labels, severity, summary, description):
    annotations = {"summary": summary, "description": description}
    return [{"exp_labels": labels | {"severity": severity}, "exp_annotations": annotations}]


def down(labels=CHAT):
    summary = f"{labels['model']} on a is not generating"
    return firing(labels, "critical", summary, f"{CAUSE}\n{SEE}")


def idle(host, cost):
    summary = f"The rented VM {host} has had no request for 3 h"
    return firing({"host": host}, "warning", summary, f"{cost} It bills until `pulumi destroy`.")


def disk(free, size):
    mount = {"host": "a", "mount": "/"}
    return [series("disk_available_bytes", free, **mount), series("disk_bytes", size, **mount)]


# Each case has the alert, its input, and what fires at some minutes.
CASES = {
    "the watchdog always fires": (
        "Watchdog",
        [],
        {
            0: firing(
                {},
                "none",
                "Alerts are being sent",
                "This always fires. A dead man's switch tells you when it stops.",
            )
        },
    ),
    "down for over two minutes": (
        "ModelDown",
        replica(serving="1 1 0 0 0 0 1 1"),
        {1: [], 3: [], 5: down(), 7: []},
    ),
    "down in a stack with one model": (
        "ModelDown",
        replica(UNNAMED, serving="0x5"),
        {5: down(UNNAMED)},
    ),
    "stopped on purpose": ("ModelDown", replica(serving="0x9", wanted="0x9"), {9: []}),
    "a lost host does not resolve its alerts": (
        "ModelDown",
        [
            *replica(serving="0x4 stale _x9 1x3"),
            series("up", "1x4 0x9 1x3", job="host", host="a"),
        ],
        {4: down(), 12: down(), 17: []},
    ),
    "three restarts within an hour": (
        "RestartLoop",
        replica(restarts_total="0x20 1x5 2x5 3x100"),
        {
            30: [],
            35: firing(
                CHAT, "warning", "chat on a failed 3 or more times in an hour", f"{CAUSE}\n{SEE}"
            ),
            100: [],
        },
    ),
    "gave up": (
        "GaveUp",
        [*replica(), series("replica_phase", "_ 1 1 stale", **CHAT, phase="gave-up")],
        {
            0: [],
            1: firing(
                CHAT, "critical", "chat on a is no longer being restarted", f"{CAUSE}\n{SEE}"
            ),
            4: [],
        },
    ),
    "host lost": (
        "HostLost",
        [
            series("up", "1 0 0 0 0 1", job="host", host="b"),
            series("up", "0x5", job="engine", host="a"),
            series("peer_diagnosis", "1x5", host="a", peer="b", diagnosis="No route to host"),
        ],
        {
            2: [],
            4: firing(
                {"host": "b"},
                "critical",
                "b does not answer",
                "No route to host\nCheck its power and network. If SSH works, see "
                "`systemctl status trtllm-exporter`.",
            ),
            5: [],
        },
    ),
    "gateway down": (
        "GatewayDown",
        [series("up", "0x3 1", job="gateway", host="a"), series("up", "1x4", job="host", host="a")],
        {
            3: firing(
                {"host": "a"},
                "critical",
                "The gateway on a does not answer",
                "No client can reach a model. See `journalctl -t trtllm-gateway` there, and run "
                "`pulumi up --refresh`.",
            ),
            4: [],
        },
    ),
    "disk nearly full": (
        "DiskNearlyFull",
        disk("20e9x3 200e9", "1e12x4"),
        {
            3: firing(
                {"host": "a", "mount": "/"},
                "warning",
                "/ on a is nearly full",
                "20GB is free. `trtllm-deploy gc` removes the images and weights that no model "
                "uses.",
            ),
            4: [],
        },
    ),
    "a large disk with room left": ("DiskNearlyFull", disk("300e9x4", "4e12x4"), {4: []}),
    "a small disk that is half empty": ("DiskNearlyFull", disk("20e9x4", "40e9x4"), {4: []}),
    "a GPU at a low clock": (
        "GpuClockStuck",
        [series("gpu_clock_stuck", "1x6 0", host="a", gpu="0")],
        {
            4: [],
            6: firing(
                {"host": "a"},
                "warning",
                "The GPU of a is stuck at a low clock, so its models are slow",
                "A reboot does not help: shut the Spark down, and unplug its power supply for some "
                "minutes.",
            ),
            7: [],
        },
    ),
    "fabric down": (
        "FabricDown",
        [series("fabric_up", "0x3 1", host="a", port="enp1")],
        {
            3: firing(
                {"host": "a", "port": "enp1"},
                "critical",
                "The fabric port enp1 of a is down",
                "It has lost its link or its address, which a model that spans hosts needs. Check "
                "the cable and the host at its other end, then run `pulumi up --refresh`.",
            ),
            4: [],
        },
    ),
    "a full cache, first with no queue and then with one": (
        "KvCacheFull",
        [
            series("kv_cache_ratio", "0.97x9 0.5x4", **CHAT),
            series("requests_waiting", "0x4 7x9", **CHAT),
        ],
        {
            4: [],
            9: firing(
                CHAT,
                "warning",
                "chat on a has a full KV cache, and requests wait",
                "7 requests are waiting for room in the cache. Raise gpuMemory or "
                "serve.kvCacheFraction, add a replica, or limit a key's rate.",
            ),
            14: [],
        },
    ),
    "a VM is idle until a request comes": (
        "RentedVmIdle",
        [
            series("rented", "1x200", host="a", head="a"),
            series("rented_cost_dollars", "0+0.05x200", host="a"),
            series("engine_requests_total", "0x195 1x5", **CHAT),
        ],
        {170: [], 190: idle("a", "It has cost about $9.50 so far."), 198: []},
    ),
    "a VM works for its group's head, and another is idle": (
        "RentedVmIdle",
        [
            series("rented", "1x200", host="b", head="a"),
            series("rented", "1x200", host="c", head="c"),
            series("engine_requests_total", "0+1x200", **CHAT),
        ],
        {200: idle("c", "Its price is not known.")},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_alert(tmp_path, case):
    name, given, expected = CASES[case]
    checks = [
        {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": each}
        for minute, each in expected.items()
    ]
    test = {"interval": "1m", "input_series": given, "alert_rule_test": checks}
    (tmp_path / "rules").write_text(json.dumps(alerts.rules(MonitoringOptions())))
    (tmp_path / "test").write_text(json.dumps({"rule_files": ["rules"], "tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test").output


def test_every_rule_has_a_case():
    (group,) = alerts.rules(MonitoringOptions())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {case[0] for case in CASES.values()}


@pytest.mark.parametrize(
    ("webhook", "chosen", "receiver"),
    [
        ("", None, "name: alerts"),
        ("https://example.com/hook", None, "webhook_configs"),
        ("https://hooks.slack.com/services/T/B/x", None, "slack_configs"),
        ("https://chat.example.com/hooks/x", "slack", "slack_configs"),
    ],
)
def test_configurations(tmp_path, webhook, chosen, receiver):
    options = MonitoringOptions(webhook_format=chosen)
    hosts = [
        prometheus_config.Watched("no", {"": "org/big"}, has_gateway=True),
        prometheus_config.Watched("1.5", {"a.2": "null"}),
    ]
    targets = prometheus_config.targets(options, hosts)
    rules = prometheus_config.rules_file(options)
    for service in prometheus_config.services(options, targets, rules, webhook):
        for name, text in service.files.items():
            (tmp_path / name).write_text(text)
    promtool("check", "config", tmp_path / "prometheus.yml")
    run(*command("amtool"), "check-config", tmp_path / "alertmanager.yml")
    assert receiver in (tmp_path / "alertmanager.yml").read_text()
    assert "https" not in (tmp_path / "alertmanager.yml").read_text()
