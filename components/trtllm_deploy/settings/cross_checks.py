"""Checks of a stack file's settings against each other."""

from collections import Counter
from collections.abc import Collection

from pydantic.alias_generators import to_camel

from .exposure import check_exposure
from .fields import Findings, suggest
from .hosts import check_fabric, check_hosts
from .image_checks import check_fp4
from .models import OWN_KEYS, Settings
from .ring_checks import check_ring
from .secrets import PER_HOST
from .serve import Serve
from .server_checks import check_server, check_topology


def check_settings(settings: Settings, secrets: Collection[str] = ()) -> Findings:
    """What can be known before the models are placed. `secrets` are the keys of those given."""
    found = check_hosts(settings.hosts)
    if settings.ring and settings.hosts:
        found += check_ring(settings.hosts, declared=True)
    found += _check_models(settings) if settings.models else _check_only_model(settings)
    if "support" not in settings.skip_checks:
        for prefix, entry in settings.entries.items():
            found += check_fp4(entry, settings.gpu).under(prefix)
    return found + check_exposure(settings, secrets) + _check_logins(settings, secrets)


def _check_only_model(settings: Settings) -> Findings:
    given = settings.model_fields_set  # a value that was refused is blank, but counts as given
    found = Findings([f"{k}: is required; add it" for k in ("image", "model") if k not in given])
    found += check_fabric(settings.hosts)  # with `models`, each MpiGroup checks its own hosts
    hosts, entry = len(settings.hosts), settings.entries[""]
    serve = entry.serve.sized(hosts, settings.gpus_per_host)
    if hosts:
        found += check_topology(serve, hosts, settings.gpus_per_host, settings.gpu)
    return found + check_server(entry.model_copy(update={"serve": serve}), hosts, settings.gpu)


def _check_models(settings: Settings) -> Findings:
    found = Findings(
        [
            f"{to_camel(key)}: with models, each entry has its own; move it into one"
            for key in OWN_KEYS
            if getattr(settings, key) not in ("", None, {}, Serve(), "generate")
        ]
    )
    for own, (prefix, entry) in zip(settings.models, settings.entries.items(), strict=True):
        if "image" not in settings.model_fields_set | own.model_fields_set:
            found.errors.append(f"{prefix}image: is required; add it here or at the top level")
        found += check_server(entry, 0, settings.gpu).under(prefix)
    names = Counter(name for each in settings.models for name in (each.name, *each.aliases))
    found.errors.extend(
        f"models: {name} is a name or an alias {count} times; keep one. For copies, set replicas"
        for name, count in names.items()
        if name and count > 1
    )
    return found


def _check_logins(settings: Settings, secrets: Collection[str]) -> Findings:
    found = Findings()
    if "registryPassword" in secrets and "sshPrivateKey" in secrets:
        found.errors.append(
            "registryPassword: pulls with a login cannot use sshPrivateKey; "
            "put the key in a file or an agent, and remove that secret"
        )
    if "registryPassword" in secrets and settings.docker_group is False:
        found.errors.append(
            "dockerGroup: pulls with registryPassword need the group; remove the key"
        )
    if any(host.massed_compute for host in settings.hosts) and "massedComputeToken" not in secrets:
        found.errors.append(
            "massedComputeToken: a host with massedCompute needs it; "
            "run `pulumi config set --secret massedComputeToken`"
        )
    if any(host.massed_compute for host in settings.hosts) and not settings.running:
        found.warnings.append(
            "running: false does not stop the bill for a rented VM; only `pulumi destroy` does"
        )
    known = [PER_HOST + host.name for host in settings.hosts]
    found.warnings.extend(
        f"{key}: no host has this name{suggest(key, known)}, so it is not used; rename or remove it"
        for key in secrets
        if key.startswith(PER_HOST) and key not in known
    )
    return found
