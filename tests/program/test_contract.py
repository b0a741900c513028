"""What users' state and programs refer to. Add to these lists, and never take from them."""

import base64
import inspect
import pickletools
from collections import Counter
from pathlib import Path

import pulumi
import pytest
from pulumi.dynamic.dynamic import PROVIDER_KEY

import trtllm_deploy
from trtllm_deploy.node.protocol import paths

COMMAND, DYNAMIC = "command:remote:Command", "pulumi-python:dynamic/trtllm:"
SECRETS = {"apiKey": "k" * 20, "registryPassword": "password"}


def host(name):
    return {
        name: "trtllm:index:GpuHost",
        f"{name}-identity": f"{DYNAMIC}Identity",
        f"{name}-cleanup": f"{DYNAMIC}Cleanup",
        f"{name}-drift": f"{DYNAMIC}Drift",
        f"{name}-install": f"{DYNAMIC}Install",
        **commands(f"{name}-preflight model-stage-{name}"),
    }


def commands(names):
    return dict.fromkeys(names.split(), COMMAND)


MODEL = {
    "trtllm-claim": f"{DYNAMIC}Claim",
    "trtllm-relay": f"{DYNAMIC}Relay",
    "trtllm-models": "trtllm:index:Record",
    "trtllm": "trtllm:index:TrtllmContainer",
    "model": "trtllm:index:ServedModel",
    "model-cleanup": f"{DYNAMIC}Cleanup",
    **commands("trtllm-pull trtllm-smoke model-fetch-model model-activate"),
}
PAIR = {
    "group": "trtllm:index:MpiGroup",
    "group-wiring": f"{DYNAMIC}Wiring",
    "group-cleanup-spark-a": f"{DYNAMIC}Cleanup",
    "group-cleanup-spark-b": f"{DYNAMIC}Cleanup",
    **commands("""
        group-keygen group-join-spark-a
        group-join-spark-b group-link trtllm-send-image trtllm-smoke-group
        model-fetch-draft
    """),
}
GATEWAY_AND_REGISTRY = {
    "api": "trtllm:index:Endpoint",
    "api-keys-cleanup": f"{DYNAMIC}Cleanup",
    "api-gateway-cleanup": f"{DYNAMIC}Cleanup",
    "trtllm-docker": "pulumi:providers:docker",
    "trtllm-image": "docker:index/remoteImage:RemoteImage",
    **commands("api-keys api-gateway api-routes trtllm-expect-image"),
}
PROVIDERS = {
    "trtllm-claim": "claim.ClaimProvider",
    "trtllm-relay": "relay.RelayProvider",
    "h100-identity": "identity.IdentityProvider",
    "h100-cleanup": "cleanup.CleanupProvider",
    "h100-drift": "drift.DriftProvider",
    "h100-install": "install.InstallProvider",
    "h100-lease": "massed_compute.LeaseProvider",
    "h100-instance": "massed_compute.InstanceProvider",
    "h100-boot": "massed_compute.BootProvider",
    "h100-meter": "massed_compute.MeterProvider",
    "group-wiring": "wiring.WiringProvider",
    "model-cleanup": "cleanup.CleanupProvider",
}
ARGUMENTS = {
    "GpuHost": "name ssh needs host_key private_key key_passphrase sudo_password hf_token hub_env "
    "docker_group purge_on_destroy lease slots opts",
    "MpiGroup": "name hosts fabric opts",
    "TrtllmContainer": "name on image env mounts registry opts",
    "ServedModel": "name container model revision speculative serve options limits expose "
    "running served_as aliases gpus gpu_memory env mounts engine_metrics opts",
    "Monitoring": "name on models hosts endpoint rented alert_webhook options opts",
    "RentedVm": "name machine token private_key opts",
    "RegistryLogin": "password username",
    "Endpoint": "name on models keys expose gateway opts",
    "Key": "value models requests_per_minute",
    "Lan": "api_key gateway keys",
    "Open": "",
    "Needs": "gpu gpu_pattern gpus nodes head image private_image models ports skip",
    "Source": "model revision",
    "deploy": "settings secrets",
    "read_settings": "",
}
OUTPUTS = ("endpoint", "model", "tunnel", "hosts", "logins", "enginePort", "models")
SETTINGS = {"Eagle3", "Gateway", "Limits", "MassedCompute", "Mount", "Serve", "Settings"}
SETTINGS |= {"MonitoringOptions"}


def types(resources):
    return {name: each.typ for name, each in resources.items() if name != "trtllm-notices"}


def test_resource_names_and_outputs(preview_stack):
    assert types(preview_stack("Pulumi.h100.yaml")) == host("h100") | MODEL
    assert types(preview_stack("Pulumi.gpt-oss.yaml")) == host("spark-a") | MODEL
    assert set(preview_stack.outputs) == set(OUTPUTS)
    everything = preview_stack("Pulumi.spark.yaml", SECRETS, expose="lan", gateway={"tls": True})
    pair = host("spark-a") | host("spark-b") | MODEL | PAIR
    assert types(everything) == pair | GATEWAY_AND_REGISTRY
    assert "caCertificate" in preview_stack.outputs


def test_provider_paths(preview_stack):

    def path(resource):
        pickled = pickletools.genops(base64.b64decode(resource.inputs[PROVIDER_KEY]))
        module, name, *_ = (value for _, value, _ in pickled if isinstance(value, str))
        return f"{module}.{name}"

    resources = preview_stack("examples/Pulumi.rented.yaml", {"massedComputeToken": "token"})
    assert {"hourlyPrice", "rented"} <= preview_stack.outputs.keys()
    resources["group-wiring"] = preview_stack("Pulumi.spark.yaml")["group-wiring"]
    stored = {name: path(each) for name, each in resources.items() if PROVIDER_KEY in each.inputs}
    assert stored == {name: f"trtllm_deploy.providers.{each}" for name, each in PROVIDERS.items()}


def test_public_names():
    assert set(trtllm_deploy.__all__) == ARGUMENTS.keys() | SETTINGS
    assert all(getattr(trtllm_deploy, name).__name__ == name for name in trtllm_deploy.__all__)


@pytest.mark.parametrize(("name", "arguments"), ARGUMENTS.items())
def test_arguments(name, arguments):
    today = inspect.signature(getattr(trtllm_deploy, name)).parameters
    released = arguments.split()
    assert [each for each in today if each in released] == released
    assert all(it.default is not it.empty for key, it in today.items() if key not in released)


def test_where_a_later_release_finds_a_hosts_program_and_ledger():
    assert str(paths.NODE) == "/usr/local/lib/trtllm-deploy/node"
    assert str(paths.LEDGER) == "/etc/trtllm-deploy/ledger.json"


def test_no_two_modules_share_a_name():
    names = [each.name for each in Path(trtllm_deploy.__file__).parent.rglob("[!_]*.py")]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_components_show_only_their_documented_attributes_and_their_handles(preview):
    def public(component):
        inherited = {*dir(pulumi.ComponentResource), "id"}
        return {name for name in dir(component) if name[0] != "_"} - inherited

    def program():
        hosts = [trtllm_deploy.GpuHost(name, ssh=name) for name in "ab"]
        group = trtllm_deploy.MpiGroup("pair", hosts=hosts)
        container = trtllm_deploy.TrtllmContainer("trtllm", on=group, image="org/image:1")
        model = trtllm_deploy.ServedModel("m", container=container, model="org/model")
        assert public(hosts[0]) == {"name", "host", "machine"}
        assert public(group) == {"hosts", "members", "group"}
        assert public(container) == {"hosts", "members", "image", "version", "runtime"}
        assert public(model) == {"endpoint", "model", "tunnel", "ca_certificate", "replica"}

    assert "m-activate" in preview(program)
