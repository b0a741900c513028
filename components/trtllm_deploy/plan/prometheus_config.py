"""What Prometheus scrapes, and how it and Alertmanager are run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from ..node import protocol
from ..settings.monitoring_options import MonitoringOptions
from . import alerts, receivers

SCRAPE_SECONDS = 5
ALERTMANAGER_MIB = 96


@dataclass(frozen=True)
class Watched:
    """One host. The first in a list is the one that Prometheus runs on."""

    name: str
    models: Mapping[str, str]  # by slot
    has_gateway: bool = False


def targets(options: MonitoringOptions, hosts: list[Watched]) -> list[dict[str, Any]]:
    """In the form of Prometheus's `static_configs` and `file_sd_configs`."""

    def of_host(host: Watched) -> Iterator[tuple[str, dict[str, str]]]:
        yield "/metrics", {"job": "host"}
        if host.has_gateway:
            yield "/gateway", {"job": "gateway"}
        for slot, model in host.models.items() if options.engine_metrics else ():
            yield protocol.engine_path(slot), {"job": "engine", "model": model, "slot": slot}

    return [
        {
            "targets": [f"127.0.0.1:{options.exporter_port}"],
            "labels": {
                **labels,
                "host": host.name,
                "instance": host.name,
                "__metrics_path__": (protocol.peer_path(host.name) if number else "") + path,
            },
        }
        for number, host in enumerate(hosts)
        for path, labels in of_host(host)
    ]


def services(
    options: MonitoringOptions,
    scraped: list[dict[str, Any]],
    rules: str,
    webhook: str = "",
    heartbeat: str = "",
) -> list[protocol.Service]:
    if not options.prometheus:
        return []
    return [_alertmanager(options, webhook, heartbeat), _prometheus(options, scraped, rules)]


def rules_file(options: MonitoringOptions, reword: Callable[[str], str] = str) -> str:
    """`reword` is applied to each alert's description."""
    return _dump(alerts.rules(options, reword))


def _prometheus(
    options: MonitoringOptions, scraped: list[dict[str, Any]], rules: str
) -> protocol.Service:
    interval, alertmanager = f"{SCRAPE_SECONDS}s", f"127.0.0.1:{options.alertmanager_port}"
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "rule_files": ["alerts.yml"],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
        "scrape_configs": [{"job_name": "trtllm", "static_configs": scraped}],
    }
    arguments = [
        "--config.file=/etc/prometheus/prometheus.yml",
        f"--web.listen-address=127.0.0.1:{options.port}",
        "--storage.tsdb.path=/prometheus",
        f"--storage.tsdb.retention.time={options.retention_days}d",
        f"--storage.tsdb.retention.size={options.disk_gib}GB",  # its GB is a GiB
        "--query.max-samples=2000000",
        "--query.max-concurrency=4",
    ]
    files = {"prometheus.yml": _dump(config), "alerts.yml": rules}
    return protocol.Service(
        "prometheus", options.prometheus_image, options.port, options.memory_mib, arguments, files
    )


def _alertmanager(options: MonitoringOptions, webhook: str, heartbeat: str) -> protocol.Service:
    beat = {
        "receiver": "heartbeat",
        "matchers": [f"alertname={alerts.WATCHDOG}"],
        "group_wait": "0s",
        "group_interval": "1m",
        "repeat_interval": "50s",  # checked at each `group_interval`
    }
    route = {
        "receiver": protocol.ALERT_RECEIVER,
        "group_by": ["alertname", "host", "slot", "test"],
        "group_wait": "2s",
        "group_interval": "10s",
        "repeat_interval": "4h",
        "routes": [beat],
    }
    chosen = {
        protocol.ALERT_RECEIVER: receivers.of(webhook, options.webhook_format) if webhook else None,
        "heartbeat": receivers.heartbeat(heartbeat) if heartbeat else None,
    }
    listed = [each.named(name) if each else {"name": name} for name, each in chosen.items()]
    port = options.alertmanager_port
    arguments = [
        "--config.file=/etc/alertmanager/alertmanager.yml",
        f"--web.listen-address=127.0.0.1:{port}",
        "--storage.path=/alertmanager",
        "--cluster.listen-address=",  # else it listens for other Alertmanagers, on every address
        "--enable-feature=receiver-name-in-metrics",  # for the self-test
    ]
    files = {"alertmanager.yml": _dump({"route": route, "receivers": listed})}
    for each in chosen.values():
        files |= each.files if each else {}
    return protocol.Service(
        "alertmanager", options.alertmanager_image, port, ALERTMANAGER_MIB, arguments, files
    )


def _dump(document: object) -> str:
    return yaml.safe_dump(document, sort_keys=False, width=1000)
