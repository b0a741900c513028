"""A whole deployment from a stack's settings: its components and its outputs."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pulumi
from pulumi.runtime.config import CONFIG, get_config_env, is_config_secret

from . import endpoint
from ._steps.inputs import begin_registering, report
from ._steps.replica import Serving
from ._steps.step import combine, plainly
from .endpoint import Endpoint, Key, Open
from .gpu_host import GpuHost
from .monitoring import Monitoring
from .mpi_group import MpiGroup
from .node.protocol import Needs, Slot
from .plan import layout, needs, placement
from .served_model import PlacedModel
from .settings import Findings, Host, Settings, Target, catalog, load
from .settings.exposure import gateway_port
from .settings.loading import refuse
from .settings.secrets import api_keys
from .ssh.ssh_config import Login
from .trtllm_container import RegistryLogin, TrtllmContainer

if TYPE_CHECKING:
    from .rented_vm import RentedVm

NAMESPACE = "trtllm"
Secrets = Mapping[str, pulumi.Input[str]]


def read_settings() -> tuple[Settings, Secrets]:
    """Reads this project's config, and refuses all its mistakes at once."""
    everything = {**get_config_env(), **CONFIG.get()}
    with plainly():
        own = _own_keys(everything)
        config = {key: everything[full] for key, full in own.items()}
        secret_keys = [key for key, full in own.items() if is_config_secret(full)]
        loaded = load(config, secret_keys, catalog.project_file())
    report(Findings(warnings=loaded.warnings), notes=loaded.notes)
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
    plan = layout.plan(settings)
    with plainly():
        refuse(plan.found.errors)
    report(Findings(), notes=plan.notes)
    vms = _rent(settings.hosts, secrets)
    hosts = {h.name: _host(h, settings, plan, secrets, vms.get(h.name)) for h in settings.hosts}
    served, first = _models(settings, plan, secrets, hosts), hosts[settings.hosts[0].name]
    outputs = _prices(vms) if vms else {}
    replica, api = served[0].replica, None
    if port := gateway_port(settings):
        api = Endpoint(
            "api",
            on=first,
            models=served,
            keys={} if settings.expose == "open" else _keys(settings, secrets),
            expose=settings.expose,
            gateway=settings.gateway.model_copy(update={"port": port}),
        )
        outputs |= {"endpoint": api.endpoint, "tunnel": api.tunnel}
        if api.ca_certificate is not None:
            outputs["caCertificate"] = api.ca_certificate
        if settings.gateway.agents:
            outputs["agents"] = True
    else:
        expose = Open() if settings.expose == "open" else None
        outputs["endpoint"] = endpoint.reach("", expose, first.machine, replica, served[0]).url
    if not api or (replica.any_name and settings.expose == "lan"):  # there, it needs no key
        outputs["tunnel"] = combine(endpoint.tunnel, replica.port, first.host.login)
    if settings.monitoring:
        monitoring = Monitoring(
            "monitoring",
            on=first,
            models=served,
            hosts=list(hosts.values()),
            endpoint=api,
            rented={hosts[name]: vm for name, vm in vms.items()},
            alert_webhook=secrets.get("alertWebhook"),
            alert_heartbeat=secrets.get("alertHeartbeat"),
            options=settings.monitoring,
        )
        if monitoring.prometheus is None:
            outputs |= {"metricsTargets": monitoring.targets, "alertRules": monitoring.rules}
        else:
            outputs["prometheus"] = monitoring.prometheus
    logins = [host.host.login.apply(dataclasses.asdict) for host in hosts.values()]
    outputs |= {
        "model": combine(lambda name, _: name, replica.name, replica.ready),
        "models": _described(plan, served),
        "hosts": {name: host.host.login.apply(_destination) for name, host in hosts.items()},
        # Secret only so that it takes one line, and does not push an error off the screen.
        "logins": pulumi.Output.secret(logins),
        "enginePort": replica.port,
    }
    begin_registering()
    return outputs


def _models(
    settings: Settings, plan: layout.Plan, secrets: Secrets, hosts: Mapping[str, GpuHost]
) -> list[PlacedModel]:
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
        name: TrtllmContainer(name, on=on[each.hosts], image=each.entry.image or "", registry=login)
        for name, each in {layout.container_name(each): each for each in plan.replicas}.items()
    }
    return [
        PlacedModel(
            Serving(
                name=layout.replica_name(each),
                runtime=containers[layout.container_name(each)].runtime,
                served_as=each.entry.name,
                slot=Slot(each.slot),
                placed=each,
                limits=settings.limits,
                has_draft=each.entry.speculative is not None,
                sizes_cache=bool(each.entry.memory_share) and each.entry.task == "generate",
                is_open=settings.expose == "open" and not settings.has_gateway,
                demand=placement.demand(each, settings.gpu, plan.replicas),
                engine_metrics=bool(settings.monitoring and settings.monitoring.engine_metrics),
            )
        )
        for each in plan.replicas
    ]


def _described(plan: layout.Plan, served: Sequence[PlacedModel]) -> dict[str, Any]:
    """The output `models`, with what is known once the weights are there."""
    found = {each.replica.name: each.replica.measured for each in reversed(served)}
    return {
        name: about | {"capabilities": found[name].apply(dataclasses.asdict)}
        for name, about in plan.described().items()
    }


def _keys(settings: Settings, secrets: Secrets) -> dict[str, Key]:
    keys = {label: Key(secrets[name]) for label, name in api_keys(secrets).items()}
    for each in settings.keys:
        keys[each.name] = Key(
            keys[each.name].value, each.models, each.requests_per_minute, each.expires
        )
    return keys


def _destination(login: Login) -> str:
    hop = login.host
    return str(Target(hop.user, hop.address, None if hop.port == 22 else hop.port))


def _rent(hosts: Sequence[Host], secrets: Secrets) -> "dict[str, RentedVm]":
    if not (machines := {each.name: each.massed_compute for each in hosts if each.massed_compute}):
        return {}
    from .rented_vm import RentedVm, keeping_vms

    token, key = secrets["massedComputeToken"], secrets.get("sshPrivateKey")
    return {
        name: RentedVm(name, machine=machines[name], token=token, private_key=key, opts=options)
        for name, options in keeping_vms(machines).items()
    }


def _prices(vms: "Mapping[str, RentedVm]") -> dict[str, pulumi.Input[Any]]:
    each = {
        n: {"hourlyPrice": vm.hourly_price, "launchedAt": vm.launched_at} for n, vm in vms.items()
    }
    prices = [vm.hourly_price for vm in vms.values()]
    return {"hourlyPrice": combine(lambda known: sum(filter(None, known)), prices), "rented": each}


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
            gpus=0,  # each model adds its own needs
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
        logins=host.logins,
        cache_dir=host.cache_dir or settings.cache_dir,
    )
