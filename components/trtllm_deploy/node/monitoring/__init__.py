"""Measures a host and its replicas, and runs Prometheus. No model depends on anything here."""

from ..protocol import paths

FOLDER = paths.STATE / "monitoring"  # for root only: it has the webhook's URL
APPLIED = FOLDER / "applied.json"
