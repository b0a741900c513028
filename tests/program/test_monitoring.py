"""`monitoring` in a preview: what it adds, what it changes, and what it refuses."""

import json

import pulumi
import pytest

H100, SPARK, TEAM = "Pulumi.h100.yaml", "Pulumi.spark.yaml", "examples/Pulumi.team.yaml"
KEY = {"apiKey-ci": "k" * 20}


def added(before, after):
    return set(after) - set(before)


@pytest.mark.parametrize("off", [False, "false", "No", None])
def test_it_is_off_until_asked_for(preview_stack, off):
    assert set(preview_stack(H100, monitoring=off)) == set(preview_stack(H100))
    assert "prometheus" not in preview_stack.outputs


@pytest.mark.parametrize("on", [True, "True", " yes ", {"retention_days": "7"}])
def test_one_host_needs_no_key(preview_stack, on):
    assert added(preview_stack(H100), preview_stack(H100, monitoring=on)) == {
        "monitoring",
        "monitoring-cleanup-h100",
        "monitoring-h100",
    }
    assert "prometheus" in preview_stack.outputs


def test_resource_names_on_a_pair(preview_stack):
    names = added(preview_stack(SPARK), preview_stack(SPARK, monitoring=True))
    assert {each for each in names if not each.startswith("spark-a-links")} == {
        "monitoring",
        "monitoring-spark-a",
        "monitoring-spark-b",
        "monitoring-cleanup-spark-a",
        "monitoring-cleanup-spark-b",
    }


def test_only_engine_metrics_change_a_models_step(preview_stack):
    def activation(**settings):
        return json.loads(preview_stack(H100, **settings)["model-activate"].inputs["stdin"])

    plain = activation()
    assert activation(monitoring=True) == plain | {"engine_metrics": True}
    assert activation(monitoring={"engineMetrics": False}) == plain


def test_with_their_own_prometheus_users_get_the_targets(preview_stack):
    preview_stack(TEAM, KEY, monitoring={"prometheus": False})
    assert "metricsTargets" in preview_stack.outputs
    assert "prometheus" not in preview_stack.outputs


@pytest.mark.parametrize(
    ("monitoring", "secrets", "message"),
    [
        ("sometimes", {}, "monitoring: write true, false or a block"),
        ([1], {}, "monitoring: write true, false or a block"),
        ({"retensionDays": 3}, {}, "did you mean monitoring.retentionDays"),
        ({"memoryMib": 16}, {}, "monitoring.memoryMib: must be greater than or equal to 128"),
        ({"prometheusImage": "prom/prometheus"}, {}, "pin a version"),
        ({"port": 8000}, {}, "monitoring.port: 8000 is also the port"),
        ({"exporterPort": 9093}, {}, "monitoring.exporterPort: 9093 is also the port"),
        (True, {"alertHeartbeat": "canary"}, "alertHeartbeat: paste one URL"),
        (True, {"alertWebhook": "https://api.telegram.org/bot1:canary"}, "for Telegram, write"),
        (True, {"alertWebhook": "hooks.example.com/canary"}, "alertWebhook: paste one URL"),
        (True, {"alertWebhook": "https://example.com/a canary"}, "alertWebhook: paste one URL"),
    ],
)
def test_mistakes_are_refused_in_a_preview(preview_stack, monitoring, secrets, message):
    with pytest.raises(pulumi.RunError) as refusal:
        preview_stack(TEAM, KEY | secrets, monitoring=monitoring)
    assert message in str(refusal.value)
    assert "canary" not in str(refusal.value)


def test_a_webhook_that_nothing_would_call_gets_a_warning(preview_stack, monkeypatch):
    warnings = []
    monkeypatch.setattr(pulumi.log, "warn", lambda text, *_: warnings.append(text))
    preview_stack(H100, {"alertWebhook": "https://example.com/hook"})
    assert "alertWebhook: no alert is sent unless monitoring is true" in warnings
