"""Checks of `expose`, `gateway`, `keys` and the API keys' secrets against each other."""

from collections.abc import Collection

from .access import DEFAULT_PORT, Gateway, check_gateway, check_keys
from .fields import Findings
from .models import Settings
from .secrets import DEFAULT_LABEL, api_keys


def model_names(settings: Settings) -> list[str]:
    """Every name by which a key's `models` may refer to a model."""
    entries = settings.entries.values()
    return [name for each in entries for name in (each.name or each.model, *each.aliases)]


def gateway_port(settings: Settings) -> int | None:
    """None for a stack that has no gateway."""
    if not settings.has_gateway:
        return None
    if settings.models:
        return settings.gateway.port or DEFAULT_PORT
    return settings.gateway.port_beside(settings.serve.port)


def check_exposure(settings: Settings, secrets: Collection[str]) -> Findings:
    """`secrets` has the names of those that are set."""
    labels, port = api_keys(secrets), gateway_port(settings)
    found = check_keys(labels, settings.keys, model_names(settings))
    if port:  # The ports of `models` are checked once they are placed.
        engines = [] if settings.models else [settings.serve.port]
        found += check_gateway(settings.gateway, port, engines)
    elif settings.gateway != Gateway():
        found.warnings.append("gateway: has no effect without expose: lan; set that, or remove it")
    if settings.gateway.listen and settings.expose == "loopback":
        found.errors.append("gateway.listen: needs expose: lan; set that, or remove this")
    if settings.expose == "lan" and not labels:
        found.errors.append(
            "apiKey: expose: lan needs it; run `pulumi config set --secret apiKey`, or have one "
            "made with `trtllm-deploy keys add NAME`"
        )
    if settings.expose == "open":
        what = "every model" if settings.models else "the model and its control routes"
        found.warnings.append(
            f"expose: open lets anyone who reaches the head use {what}, with no key; "
            "expose: lan requires apiKey"
        )
    elif not port and set(labels) - {DEFAULT_LABEL}:
        found.warnings.append("apiKey: nothing asks for a key without expose: lan; set that")
    return found
