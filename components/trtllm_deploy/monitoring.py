"""Metrics and alerts for served models, their gateway and their hosts."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import pulumi

from ._steps import console, linking
from ._steps.handles import Replica
from ._steps.host import Host
from ._steps.inputs import report, shared, when_known
from ._steps.step import Cleanup, Step, combine
from .endpoint import Endpoint, gateway_port
from .gpu_host import GpuHost
from .node import protocol
from .plan import prometheus_config as plan
from .plan import receivers
from .served_model import PlacedModel
from .settings.monitoring_options import MonitoringOptions, check_ports, check_webhooks
from .settings.secrets import clean_secret
from .ssh import remote_node

if TYPE_CHECKING:
    from .rented_vm import RentedVm


class Monitoring(pulumi.ComponentResource):
    """Runs an exporter on each host, and Prometheus and Alertmanager on one.

    `up` changes it after the models, and they do not depend on it.

    Args:
        on: Prometheus's host. It must be able to reach the SSH port of every other.
        models: Give each `engine_metrics=True` to have its engine's own metrics too.
        hosts: More hosts to watch, besides those of the models.
        endpoint: The Endpoint in front of them, if there is one.
        rented: The RentedVm behind each rented host, for the cost in its idle alert.
        alert_webhook: The URL to which alerts are posted.
        alert_heartbeat: The URL of a dead man's switch, which is called every minute.
    """

    prometheus: pulumi.Output[str] | None = None
    """Its URL on the loopback of `on`, unless `options.prometheus` is false."""
    targets: pulumi.Output[str]
    """Every scrape target, on the loopback of `on`: the text of a file for `file_sd_configs`."""
    rules: str
    """The alerting rules: the text of a file for `rule_files`."""

    def __init__(
        self,
        name: str,
        *,
        on: GpuHost,
        models: Sequence[PlacedModel],
        hosts: Sequence[GpuHost] = (),
        endpoint: Endpoint | None = None,
        rented: "Mapping[GpuHost, RentedVm] | None" = None,
        alert_webhook: pulumi.Input[str] | None = None,
        alert_heartbeat: pulumi.Input[str] | None = None,
        options: MonitoringOptions | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("trtllm:index:Monitoring", name, None, opts)
        self._prefix = name
        self._rented = {host.machine.host: vm for host, vm in (rented or {}).items()}
        self._options = options = options or MonitoringOptions()
        self._replicas = [model.replica for model in models]
        self._last: list[pulumi.Resource] = [*models, *filter(None, [endpoint])]
        listed = [each.machine.host for each in (on, *hosts)]
        listed += [host for each in self._replicas for host in each.hosts]
        first, *peers = everyone = list(
            dict.fromkeys(listed + ([endpoint.host] if endpoint else []))
        )
        urls = {"alertWebhook": alert_webhook, "alertHeartbeat": alert_heartbeat}
        report(check_webhooks(options, [key for key, url in urls.items() if url is not None]))
        for host in everyone:
            self._reserve(host, first=host is first)
        watched = [
            combine(plan.Watched, each.name, self._names(each), gateway_port(each) is not None)
            for each in everyone
        ]
        targets = combine(plan.targets, options, watched)
        self.rules = plan.rules_file(options, console.pasteable)
        secrets = [self._checked_url(*each) for each in urls.items()]
        services = combine(plan.services, options, targets, self.rules, *secrets)

        earlier = [*(linking.between(first, each) for each in peers), *map(self._monitor, peers)]
        step = self._monitor(first, earlier, peers=[each.name for each in peers], services=services)
        # As text, because Pulumi drops keys such as __metrics_path__ from a stack's outputs.
        self.targets = combine(lambda known, _: json.dumps(known), targets, step.id)
        if options.prometheus:
            self.prometheus = step.id.apply(lambda _: f"http://127.0.0.1:{options.port}")
        self.register_outputs({"prometheus": self.prometheus, "targets": self.targets})

    def _headed_by(self, host: Host) -> list[Replica]:
        return [each for each in self._replicas if each.hosts[0] is host]

    def _names(self, host: Host) -> dict[str, pulumi.Input[str]]:
        return {each.slot: each.name for each in self._headed_by(host)}

    def _reserve(self, host: Host, *, first: bool) -> None:
        owners: dict[Host, str] = shared("monitoring", {})
        if owners.setdefault(host, self._prefix) != self._prefix:
            raise console.refusal(
                f"{host.name} cannot be watched by both {owners[host]} and {self._prefix}. Give "
                "all its models to one Monitoring."
            )
        when_known(
            lambda taken: report(check_ports(self._options, taken, first_host=first)),
            [gateway_port(host), *(each.port for each in self._headed_by(host))],
        )

    def _checked_url(self, key: str, url: pulumi.Input[str] | None) -> pulumi.Input[str]:
        def check(given: str) -> str:
            try:
                cleaned = clean_secret(key, given)
                if key == "alertWebhook":
                    receivers.of(cleaned, self._options.webhook_format)
            except ValueError as error:
                raise console.refusal(f"{key}: {error}") from None
            return cleaned

        return "" if url is None else pulumi.Output.secret(url).apply(check)

    def _monitor(
        self, host: Host, earlier: Sequence[pulumi.Resource] = (), **fields: pulumi.Input[Any]
    ) -> Step:
        name = f"{self._prefix}-cleanup-{host.name}"
        cleanup = Cleanup(name, host, "monitoring", self._prefix, parent=self, waits_for=self._last)
        request = {
            "owner": self._prefix,
            "port": self._options.exporter_port,
            "measure": {
                "models": self._names(host),
                "fabric": self._fabric(host),
                "rental": self._rental(host),
            },
        }
        return Step(
            f"{self._prefix}-{host.name}",
            host,
            "monitor",
            request | fields,
            parent=self,
            waits_for=[host.installed, *earlier],
            after=[cleanup.serial, remote_node.version()],  # the exporter runs the new code too
            job="monitor",
        )

    def _fabric(self, host: Host) -> pulumi.Input[dict[str, str]]:
        for each in self._replicas:
            if len(each.hosts) > 1 and host in each.hosts:
                return combine(
                    lambda all, n: all[n].addresses, each.members, each.hosts.index(host)
                )
        return {}

    def _rental(self, host: Host) -> pulumi.Input[protocol.Rental] | None:
        if not host.rented:
            return None
        head = next((each.hosts[0] for each in self._replicas if host in each.hosts), host)
        if vm := self._rented.get(host):
            return combine(_rental, head.name, vm.hourly_price, vm.launched_at)
        return protocol.Rental(head.name)


def _rental(head: str, price: float | None, launched_at: str | None) -> protocol.Rental:
    launched = datetime.fromisoformat(launched_at).timestamp() if launched_at else None
    return protocol.Rental(head, price, launched)
