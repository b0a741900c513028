"""Prometheus's alerting rules."""

from collections.abc import Callable
from typing import Any

from ..node.protocol import METRIC_PREFIX as OUR
from ..settings.monitoring_options import MonitoringOptions

WATCHDOG = "Watchdog"
_REPLICA = "host, model, slot"
_WHERE = "{{ $labels.model }} on {{ $labels.host }}"
_LOST = 'up{job="host"} == 0'


def _look_up(metric: str, show: str, otherwise: str = "", **labels: str) -> str:
    """A template that shows something of another series. `labels` maps its labels to the alert's.

    A diagnosis is looked up and not joined, as an alert whose labels change is a new alert.
    """
    matchers = ",".join(f"{name}=%q" for name in labels)
    values = " ".join(f"$labels.{each}" for each in labels.values())
    found = f'printf "{OUR}{metric}{{{matchers}}}" {values} | query'
    return f"{{{{ with {found} }}}}{show}{{{{ else }}}}{otherwise}{{{{ end }}}}"


_DIAGNOSIS = '{{ . | first | label "diagnosis" }}\n'
_OF_REPLICA = _look_up("replica_diagnosis", _DIAGNOSIS, host="host", slot="slot")
_OF_REPLICA += "See `trtllm-deploy status` and `trtllm-deploy logs`."


def _alert(
    name: str, condition: str, by: str, seconds: int, severity: str, summary: str, description: str
) -> dict[str, Any]:
    # A lost host's series vanish, which would resolve its other alerts. This keeps them firing.
    held = f'ALERTS{{alertname="{name}", alertstate="firing"}} and on (host) {_LOST}'
    return {
        "alert": name,
        "expr": f"max by ({by}) ({condition}) or max by ({by}) ({held})",
        "for": f"{seconds}s",
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": description},
    }


def rules(options: MonitoringOptions, reword: Callable[[str], str] = str) -> dict[str, Any]:
    delay = options.alert_after_seconds
    alerts = [*_of_models(delay), *_of_hosts(delay), _idle(options.idle_hours), _watchdog()]
    for each in alerts:
        each["annotations"]["description"] = reword(each["annotations"]["description"])
    return {"groups": [{"name": "trtllm-deploy", "rules": alerts}]}


def _watchdog() -> dict[str, Any]:
    return {
        "alert": WATCHDOG,
        "expr": "vector(1)",
        "labels": {"severity": "none"},
        "annotations": {
            "summary": "Alerts are being sent",
            "description": "This always fires. A dead man's switch tells you when it stops.",
        },
    }


def _of_models(delay: int) -> list[dict[str, Any]]:
    return [
        _alert(
            "ModelDown",
            f"{OUR}replica_serving == 0 and {OUR}replica_wanted == 1",
            _REPLICA,
            delay,
            "critical",
            f"{_WHERE} is not generating",
            _OF_REPLICA,
        ),
        _alert(
            "RestartLoop",
            f"round(increase({OUR}replica_restarts_total[1h])) >= 3",
            _REPLICA,
            0,
            "warning",
            f"{_WHERE} failed 3 or more times in an hour",
            _OF_REPLICA,
        ),
        _alert(
            "GaveUp",
            f'{OUR}replica_phase{{phase="gave-up"}} and ignoring (phase) {OUR}replica_wanted == 1',
            _REPLICA,
            0,
            "critical",
            f"{_WHERE} is no longer being restarted",
            _OF_REPLICA,
        ),
        _alert(
            "KvCacheFull",
            f"{OUR}kv_cache_ratio >= 0.9 and {OUR}requests_waiting > 0",
            _REPLICA,
            delay,
            "warning",
            f"{_WHERE} has a full KV cache, and requests wait",
            _look_up(
                "requests_waiting",
                "{{ . | first | value }} requests are waiting for room in the cache. ",
                host="host",
                slot="slot",
            )
            + "Raise gpuMemory or serve.kvCacheFraction, add a replica, or limit a key's rate.",
        ),
        _alert(
            "GatewayDown",
            'up{job="gateway"} == 0 and on (host) up{job="host"} == 1',
            "host",
            delay,
            "critical",
            "The gateway on {{ $labels.host }} does not answer",
            "No client can reach a model. See `journalctl -t trtllm-gateway` there, and run "
            "`pulumi up --refresh`.",
        ),
    ]


def _of_hosts(delay: int) -> list[dict[str, Any]]:
    free = f"{OUR}disk_available_bytes"
    return [
        _alert(
            "HostLost",
            _LOST,
            "host",
            delay,
            "critical",
            "{{ $labels.host }} does not answer",
            _look_up("peer_diagnosis", _DIAGNOSIS, peer="host")
            + "Check its power and network. If SSH works, see `systemctl status trtllm-exporter`.",
        ),
        _alert(
            "DiskNearlyFull",
            f"{free} < 0.1 * {OUR}disk_bytes and {free} < 50e9",
            "host, mount",
            delay,
            "warning",
            "{{ $labels.mount }} on {{ $labels.host }} is nearly full",
            _look_up(
                "disk_available_bytes",
                "{{ . | first | value | humanize }}B is free. ",
                host="host",
                mount="mount",
            )
            + "`trtllm-deploy gc` removes the images and weights that no model uses.",
        ),
        _alert(
            "GpuClockStuck",
            f"{OUR}gpu_clock_stuck == 1",
            "host",
            300,
            "warning",
            "The GPU of {{ $labels.host }} is stuck at a low clock, so its models are slow",
            "A reboot does not help: shut the Spark down, and unplug its power supply for some "
            "minutes.",
        ),
        _alert(
            "FabricDown",
            f"{OUR}fabric_up == 0",
            "host, port",
            delay,
            "critical",
            "The fabric port {{ $labels.port }} of {{ $labels.host }} is down",
            "It has lost its link or its address, which a model that spans hosts needs. Check the "
            "cable and the host at its other end, then run `pulumi up --refresh`.",
        ),
    ]


def _idle(hours: int) -> dict[str, Any]:
    requests = f"sum by (host) (increase({OUR}engine_requests_total[5m])) > 0"
    running = f"sum by (host) ({OUR}requests_running) > 0"
    busy = f'label_replace({requests} or {running}, "head", "$1", "host", "(.*)")'
    cost = 'It has cost about ${{ . | first | value | printf "%.2f" }} so far. '
    return _alert(
        "RentedVmIdle",
        f"{OUR}rented unless on (head) {busy}",
        "host",
        hours * 3600,
        "warning",
        f"The rented VM {{{{ $labels.host }}}} has had no request for {hours} h",
        _look_up("rented_cost_dollars", cost, "Its price is not known. ", host="host")
        + "It bills until `pulumi destroy`.",
    )
