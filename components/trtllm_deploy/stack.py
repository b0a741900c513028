"""A whole deployment from a stack's settings: its components and its outputs."""

import dataclasses
import gc
import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pulumi
from pulumi.runtime.config import CONFIG, get_config_env, is_config_secret

from ._steps import quiet_exit
from ._steps.inputs import report
from ._steps.step import combine, plainly
from .endpoint import Endpoint, Key, Lan, Open
from .gpu_host import GpuHost
from .monitoring import Monitoring
from .mpi_group import MpiGroup
from .node.protocol import Needs
from .plan import layout, needs
from .served_model import ServedModel
from .settings import Findings, Host, Settings, Target, catalog, load
from .settings.exposure import gateway_port
from .settings.loading import refuse
from .settings.models import PER_MODEL
from .settings.secrets import api_keys
from .ssh.ssh_config import Login
from .trtllm_container import RegistryLogin, TrtllmContainer

if TYPE_CHECKING:
    from .rented_vm import RentedVm

NAMESPACE = "trtllm"
Secrets = Mapping[str, pulumi.Input[str]]
# The keys of an entry that are also arguments of ServedModel.
_ARGUMENTS = (*PER_MODEL, "aliases", "gpus", "gpu_memory", "env", "mounts", "running")


def read_settings() -> tuple[Settings, Secrets]:
    """Reads this project's config, and refuses all its mistakes at once."""
    everything = {**get_config_env(), **CONFIG.get()}
    with plainly():
        own = _own_keys(everything)
        config = {key: everything[full] for key, full in own.items()}
        secret_keys = [key for key, full in own.items() if is_config_secret(full)]
        loaded = load(config, secret_keys, catalog.project_file())
    report(Findings(warnings=loaded.warnings))
    for note in loaded.notes:
        pulumi.log.info(note)
    return loaded.settings, {
        key: pulumi.Output.secret(value) for key, value in loaded.secrets.items()
    }


def _own_keys(config: Iterable[str]) -> dict[str, str]:
    """The full name of each of our keys, which are under `trtllm:` or the project's own name."""
    own: dict[str, str] = {}
    for full in sorted(config):
        namespace, _, key = full.partition(":")
        if namespace in (NAMESPACE, pulumi.get_project()) and own.setdefault(key, full) != full:
            raise ValueError(f"{key}: is set twice, as {own[key]} and as {full}; keep one")
    return own


def deploy(settings: Settings, secrets: Secrets) -> dict[str, pulumi.Input[Any]]:
    """Declares the resources, and returns the stack's outputs."""
    quiet_exit.install()
    gc.set_threshold(100_000)  # at Python's default, garbage collection dominates a large stack
    outputs: dict[str, pulumi.Input[Any]] = {}
    plan = layout.plan(settings)
    with plainly():
        refuse(plan.found.errors)
    vms = {each.name: _rent(each, secrets, outputs) for each in settings.hosts}
    hosts = {h.name: _host(h, settings, plan, secrets, vms[h.name]) for h in settings.hosts}
    served = _models(settings, plan, secrets, hosts)
    front: Endpoint | ServedModel = served[0]
    if settings.models:
        front = Endpoint(
            "api",
            on=hosts[settings.hosts[0].name],
            models=served,
            keys={} if settings.expose == "open" else _keys(settings, secrets),
            expose=settings.expose,
            gateway=settings.gateway,
        )
    if front.ca_certificate is not None:
        outputs["caCertificate"] = front.ca_certificate
    if settings.monitoring:
        monitoring = Monitoring(
            "monitoring",
            on=hosts[settings.hosts[0].name],
            models=served,
            hosts=list(hosts.values()),
            endpoint=front if isinstance(front, Endpoint) else None,
            rented={hosts[name]: vm for name, vm in vms.items() if vm},
            alert_webhook=secrets.get("alertWebhook"),
            options=settings.monitoring,
        )
        if monitoring.prometheus is None:
            outputs["metricsTargets"] = monitoring.targets
        else:
            outputs["prometheus"] = monitoring.prometheus
    logins = [host.host.login.apply(dataclasses.asdict) for host in hosts.values()]
    return outputs | {
        "endpoint": front.endpoint,
        "model": combine(lambda name, _: name, served[0].replica.name, served[0].model),
        "models": plan.described(),
        "tunnel": front.tunnel,
        "hosts": {name: host.host.login.apply(_destination) for name, host in hosts.items()},
        # Secret only so that it takes one line, and does not push an error off the screen.
        "logins": pulumi.Output.secret(logins),
        "enginePort": served[0].replica.port,
    }


def _models(
    settings: Settings, plan: layout.Plan, secrets: Secrets, hosts: Mapping[str, GpuHost]
) -> list[ServedModel]:
    on: dict[layout.Hosts, GpuHost | MpiGroup] = {(name,): host for name, host in hosts.items()}
    for names in plan.groups:
        on[names] = MpiGroup(
            "group" if names == tuple(hosts) else f"group@{names[0]}",
            hosts=[hosts[name] for name in names],
            fabric={each.name: each.fabric for each in settings.hosts if each.name in names},
            ring=settings.ring and len(names) == len(hosts),
            host_numbers=[list(hosts).index(name) for name in names],
        )
    password = secrets.get("registryPassword")
    login = None if password is None else RegistryLogin(password, settings.registry_username)
    containers = {
        name: TrtllmContainer(
            name, on=on[each.placed.hosts], image=each.entry.image or "", registry=login
        )
        for name, each in {each.container: each for each in plan.replicas}.items()
    }
    expose: Lan | Open | None = None
    if settings.expose != "loopback" and not settings.models:
        lan = Lan(gateway=settings.gateway, keys=_keys(settings, secrets))
        expose = lan if settings.expose == "lan" else Open()
    return [
        ServedModel(
            each.name,
            container=containers[each.container],
            served_as=each.entry.name or None,
            limits=settings.limits,
            expose=expose,
            engine_metrics=bool(settings.monitoring and settings.monitoring.engine_metrics),
            **{key: getattr(each.entry, key) for key in _ARGUMENTS},
        )
        for each in plan.replicas
    ]


def _keys(settings: Settings, secrets: Secrets) -> dict[str, Key]:
    limits = {each.name: (each.models, each.requests_per_minute) for each in settings.keys}
    named = api_keys(secrets).items()
    return {label: Key(secrets[name], *limits.get(label, ((), None))) for label, name in named}


def _destination(login: Login) -> str:
    hop = login.host
    return str(Target(hop.user, hop.address, None if hop.port == 22 else hop.port))


def _rent(host: Host, secrets: Secrets, outputs: dict[str, pulumi.Input[Any]]) -> "RentedVm | None":
    if not host.massed_compute:
        return None
    from .rented_vm import RentedVm

    vm = RentedVm(
        host.name,
        machine=host.massed_compute,
        token=secrets["massedComputeToken"],
        private_key=secrets.get("sshPrivateKey"),
    )
    outputs["hourlyPrice"] = combine(
        lambda *prices: sum(filter(None, prices)), outputs.get("hourlyPrice"), vm.hourly_price
    )
    figures = {"hourlyPrice": vm.hourly_price, "launchedAt": vm.launched_at}
    outputs["rented"] = combine(operator.or_, outputs.get("rented", {}), {host.name: figures})
    return vm


def _host(
    host: Host, settings: Settings, plan: layout.Plan, secrets: Secrets, vm: "RentedVm | None"
) -> GpuHost:
    is_head = host is settings.hosts[0]
    pulls = any(each.hosts[0] == host.name for each in plan.on(host.name))
    by_default = settings.gpu == "gb10" or (pulls and "registryPassword" in secrets)
    return GpuHost(
        host.name,
        ssh=vm.ssh if vm else host.ssh or host.name,
        needs=Needs(
            gpu=settings.gpu or "",
            gpus=0,  # each ServedModel adds its own needs
            ports=[port] if is_head and (port := gateway_port(settings)) else [],
            skip=sorted(settings.skip_checks),
        ),
        host_key=host.host_key,
        private_key=secrets.get("sshPrivateKey"),
        key_passphrase=secrets.get("sshKeyPassphrase"),
        sudo_password=secrets.get(f"sudoPassword-{host.name}", secrets.get("sudoPassword")),
        hf_token=secrets.get("hfToken"),
        hub_env=needs.hub_env(plan.env_on(host.name)),
        docker_group=by_default if settings.docker_group is None else settings.docker_group,
        purge_on_destroy=settings.purge_on_destroy,
        lease=vm.uuid if vm else None,
        slots=[each.slot for each in plan.on(host.name)] if settings.models else None,
    )
