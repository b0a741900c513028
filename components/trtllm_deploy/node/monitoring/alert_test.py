"""Has Alertmanager send one alert, and reports what came back."""

import json
import re
import time
import uuid
from datetime import datetime, timezone

from .. import protocol
from ..host import local_http, system
from ..protocol.errors import Failure
from . import APPLIED, FOLDER

SECONDS = 20


def test_alert() -> dict[str, object]:
    """`receiver` is Alertmanager's name for the kind, and is empty if there is no webhook."""
    applied = system.load(protocol.Monitor, APPLIED)
    ports = {each.program: each.port for each in applied.services} if applied else {}
    if "alertmanager" not in ports:
        raise Failure("This stack runs no Alertmanager. Set `monitoring: true`.")
    config = FOLDER / "alertmanager/config"
    secrets = [system.read(each) for each in config.iterdir() if each.suffix != ".yml"]
    return send(ports["alertmanager"]) | {"log": _last_error(secrets)}


def send(port: int) -> dict[str, object]:
    before, started = _counts(port), time.time()
    if not before:
        return {"receiver": "", "sent": False, "failed": False}
    alert = {
        # An alert of an earlier test's group would wait for that group's next turn.
        "labels": {"alertname": "Test", "severity": "none", "test": uuid.uuid4().hex},
        "annotations": {
            "summary": "A test of the alerts",
            "description": "Someone ran the self-test. Nothing is wrong.",
        },
        "endsAt": datetime.fromtimestamp(started + SECONDS, timezone.utc).isoformat(),
    }
    local_http.post(port, "/api/v2/alerts", json.dumps([alert]))

    def grew(counter: str) -> bool:
        return _counts(port)[counter][1] > before[counter][1]

    # The latency is observed once the service has answered, just before a failure is counted.
    sent = system.wait(lambda: grew("latency_seconds_count"), SECONDS)
    failed = system.wait(lambda: grew("requests_failed_total"), 0.5)
    return {"receiver": before["requests_total"][0], "sent": sent, "failed": failed}


def _counts(port: int) -> dict[str, tuple[str, float]]:
    """Each counter of the webhook's receiver: the kind of receiver, and the count."""
    labels = rf'integration="(\w+)",receiver_name="{protocol.ALERT_RECEIVER}"'
    text = local_http.get(port, "/metrics").decode()
    found = re.findall(rf"(?m)^alertmanager_notification_(\w+){{{labels}}} (\S+)$", text)
    return {name: (kind, float(count)) for name, kind, count in found}


def _last_error(secrets: list[str]) -> str:
    log = system.attempt("docker", "logs", f"--since={SECONDS + 5}s", "trtllm-alertmanager")
    return last_error(log.stdout + log.stderr, secrets)


def last_error(log: str, secrets: list[str]) -> str:
    errors = re.findall(rf'receiver={protocol.ALERT_RECEIVER}.* err="(.*)"|err="(alerts/.*)"', log)
    text = "".join(errors[-1]).replace('\\"', '"') if errors else ""
    for secret in filter(None, secrets):
        text = text.replace(secret, "[secret]")
    return text[:600]
