"""The block `monitoring`."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from .fields import Count, Findings, Image, Model, Port
from .secrets import ALERT_URLS

WebhookFormat = Literal[
    "alertmanager", "slack", "discord", "teams", "telegram", "rocketchat", "ntfy"
]


class MonitoringOptions(Model):
    """Metrics and alerts. `monitoring: true` takes all the defaults."""

    prometheus: bool = Field(
        default=True,
        description="`false` runs no Prometheus or Alertmanager: scrape `metricsTargets` yourself.",
    )
    engine_metrics: bool = Field(
        default=True,
        description="Turns on the engines' own metrics, which restarts each model once.",
    )
    port: Port = Field(default=9090, description="Prometheus's port, on the first host's loopback.")
    alertmanager_port: Port = Field(
        default=9093, description="Alertmanager's port, on the first host's loopback."
    )
    exporter_port: Port = Field(
        default=9089, description="The exporter's port, on each host's loopback."
    )
    retention_days: Annotated[Count, Field(le=3650)] = Field(
        default=30, description="How long samples are kept."
    )
    disk_gib: Annotated[Count, Field(le=1024)] = Field(
        default=2, description="Above this size, the oldest samples are deleted."
    )
    memory_mib: Annotated[Count, Field(ge=128, le=65536)] = Field(
        default=384, description="The most memory that Prometheus may use."
    )
    alert_after_seconds: Annotated[Count, Field(le=86400)] = Field(
        default=120, description="How long a fault lasts before its alert is sent."
    )
    idle_hours: Annotated[Count, Field(le=8760)] = Field(
        default=3, description="How long a rented VM has no request before its alert is sent."
    )
    webhook_format: WebhookFormat | None = Field(
        default=None,
        description="What `alertWebhook` takes: `slack`, `discord`, `teams`, `telegram`, "
        "`rocketchat`, `ntfy` or `alertmanager`. Default: by its URL, else the last.",
    )
    prometheus_image: Image = Field(
        default="prom/prometheus:v2.53.3", description="Pinned by tag or digest."
    )
    alertmanager_image: Image = Field(
        default="prom/alertmanager:v0.28.1", description="Pinned by tag or digest."
    )

    def ports(self, *, first_host: bool) -> dict[str, int]:
        """The ports that monitoring uses on one host, by the key that sets each."""
        servers = {"port": self.port, "alertmanagerPort": self.alertmanager_port}
        return {"exporterPort": self.exporter_port} | (
            servers if first_host and self.prometheus else {}
        )


def switch_or_block(value: object) -> object:
    if value is None or isinstance(value, dict | MonitoringOptions):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValueError:
        raise ValueError("write true, false or a block of `key: value` lines") from None


def check_ports(
    options: MonitoringOptions, taken: Collection[int], *, first_host: bool
) -> Findings:
    """`taken` has the ports of one host's engines and gateway."""
    ports = options.ports(first_host=first_host)
    return Findings(
        [
            f"monitoring.{key}: {port} is also the port of a model, the gateway or another part of "
            "monitoring; set another"
            for key, port in ports.items()
            if [*taken, *ports.values()].count(port) > 1
        ]
    )


def check_webhooks(options: MonitoringOptions | None, secrets: Collection[str]) -> Findings:
    """`secrets` has the names of those that are set."""
    needed = "monitoring.prometheus" if options else "monitoring"
    unused = [] if options and options.prometheus else [n for n in ALERT_URLS if n in secrets]
    return Findings(warnings=[f"{n}: no alert is sent unless {needed} is true" for n in unused])
