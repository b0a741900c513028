"""The real Alertmanager, with our configuration, against each chat service and the real ntfy."""

import contextlib
import subprocess

import httpx
import pytest

from lab import chat_services as services
from lab import monitoring
from lab.chat_services import BOT, TOKEN, USER, Chat
from lab.monitoring import Webhook, command
from lab.proxy import free_port
from lab.system import wait_until
from trtllm_deploy.cli.selftest import alert_checks
from trtllm_deploy.node.host import local_http
from trtllm_deploy.node.monitoring import alert_test
from trtllm_deploy.plan import prometheus_config, receivers
from trtllm_deploy.settings.monitoring_options import MonitoringOptions

pytestmark = pytest.mark.usefixtures("lab_builds")

HOOK = f"/hooks/{'6' * 24}/{'canary' * 8}"


@contextlib.contextmanager
def running(argv, port, path, log):
    with log.open("w") as file, subprocess.Popen(argv, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: process.poll() or local_http.answers(port, path), log.name, 60)
            assert process.poll() is None, log.read_text()
            yield
        finally:
            process.kill()


@pytest.fixture
def alertmanager(tmp_path):
    """Starts it, and returns a function that gives the self-test's outcome."""

    def start(webhook, chosen=None, heartbeat=""):
        options = MonitoringOptions(webhook_format=chosen, alertmanager_port=free_port())
        service, _ = prometheus_config.services(options, [], "", webhook, heartbeat)
        for name, text in service.files.items():
            (tmp_path / name).write_text(text.replace(receivers.FOLDER, str(tmp_path)))
        assert "canary" not in service.files.pop("alertmanager.yml")
        folders = {receivers.FOLDER: str(tmp_path), "=/alertmanager": f"={tmp_path}/data"}
        argv = monitoring.alertmanager()
        for each in service.arguments:
            argv.append(next((each.replace(a, b) for a, b in folders.items() if a in each), each))
        stack.enter_context(running(argv, service.port, "/-/ready", tmp_path / "log"))

        def test():
            sent, log = alert_test.send(service.port), (tmp_path / "log").read_text()
            error = alert_test.last_error(log, list(service.files.values()))
            return alert_checks.outcome(sent | {"log": error})

        test.port = service.port
        return test

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("service", "url", "chosen"),
    [
        (services.slack, "http://{}/services/canary", "slack"),
        (services.discord, "http://{}/api/webhooks/1/canary", "discord"),
        (services.teams, "http://{}/workflows/1/triggers/manual/paths/invoke?sig=canary", "teams"),
        (services.telegram, f"http://{{}}/bot{BOT}/sendMessage?chat_id=-1001", "telegram"),
        (services.rocketchat, f"http://{USER}:{TOKEN}@{{}}/channel/ops", "rocketchat"),
        (services.rocketchat, f"http://{{}}{HOOK}", "slack"),
    ],
)
def test_the_service_shows_the_alert_and_alertmanager_does_not_repeat_it(
    alertmanager, service, url, chosen
):
    with Chat(service) as chat:
        outcome = alertmanager(url.format(chat.address), chosen)()
    assert outcome.result == "pass", outcome
    (shown,) = chat.shown
    assert "FIRING: Test" in shown and "A test of the alerts\nSomeone ran" in shown


def test_ntfy_shows_text_and_not_json(alertmanager, tmp_path):
    port = free_port()
    argv = [*command("ntfy", "ntfy"), "serve", f"--listen-http=127.0.0.1:{port}"]
    with running(argv, port, "/v1/health", tmp_path / "ntfy"):
        assert alertmanager(f"http://127.0.0.1:{port}/canary?tags=gpu", "ntfy")().result == "pass"
        shown = httpx.get(f"http://127.0.0.1:{port}/canary/json?poll=1", trust_env=False).json()
    assert (shown["title"], shown["tags"]) == ("firing: Test", ["gpu"])
    assert shown["message"].startswith("A test of the alerts. Someone ran")


def test_the_self_test_says_what_came_back(alertmanager):
    with Chat(services.discord) as chat:
        outcome = alertmanager(f"http://{chat.address}/api/webhooks/1/canary")()
    assert outcome.result == "fail"
    assert "400" in outcome.detail and "Cannot send an empty message" in outcome.detail
    assert "canary" not in outcome.detail


def test_the_watchdog_goes_to_the_heartbeat_alone(alertmanager):
    with Webhook("127.0.0.1") as switch:
        test = alertmanager("", heartbeat=switch.url)
        local_http.post(test.port, "/api/v2/alerts", '[{"labels": {"alertname": "Watchdog"}}]')
        switch.wait_for("Watchdog")
        assert "there is no webhook" in test().detail


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://discord.com/api/webhooks/1/x", "discord"),
        ("https://ptb.discordapp.com/api/v10/webhooks/1/x", "discord"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/x", "msteamsv2"),
        ("https://a.b.environment.api.powerplatform.com:443/powerautomate/x", "msteamsv2"),
        (f"https://api.telegram.org/bot{BOT}/sendMessage?chat_id=5", "telegram"),
        (f"https://chat.example.com{HOOK}", "msteams"),
        ("https://example.com/hooks.slack.com/x", "webhook"),
    ],
)
def test_the_format_follows_from_the_url(url, kind):
    assert receivers.of(url, None).kind == kind
