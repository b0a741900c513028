"""A GPU machine that can be reached over SSH."""

from collections.abc import Mapping, Sequence

import pulumi

from ._steps import order
from ._steps.bookings import Bookings
from ._steps.engine_version import require_recent_pulumi
from ._steps.handles import Machine
from ._steps.host import claim
from ._steps.inputs import when_known
from ._steps.step import combine
from .node import protocol
from .settings import Host, clean_env, parse_target, validated
from .settings.fields import suggest
from .settings.secrets import clean_secret


class GpuHost(pulumi.ComponentResource):
    """Claims a machine for this stack, checks it, and on `destroy` undoes all that was done to it.

    Args:
        name: The host's identity, which stays when its address changes.
        ssh: An ssh_config alias, or `[user@]host[:port]`.
        needs: The GPU model, the checks to skip, and anything for preflight to check that its
            ServedModels do not already ask for.
        host_key: Its public key. Default: from known_hosts, else the first one seen.
        private_key: In place of the user's own key files and agent.
        hub_env: HF_ENDPOINT and proxies, for this host's downloads.
        docker_group: Whether the login user is to be in the docker group.
        purge_on_destroy: Whether `destroy` removes the images and weights that this stack fetched.
        lease: For a rented machine, its unique id. The host key is pinned again when this changes,
            and `destroy` goes on if the machine is unreachable.
        slots: The `served_as` of any model that is declared late, inside an `apply`, with `.2`,
            `.3`… for further replicas. The host learns of all the others by itself.
        logins: Other users, such as teammates, who keep the sudo rule that their own `up` made.
        cache_dir: Where the weights go, as `HF_HOME`. Default: the login's ~/.cache/huggingface.
    """

    def __init__(
        self,
        name: str,
        *,
        ssh: pulumi.Input[str],
        needs: protocol.Needs | None = None,
        host_key: pulumi.Input[str] | None = None,
        private_key: pulumi.Input[str] | None = None,
        key_passphrase: pulumi.Input[str] | None = None,
        sudo_password: pulumi.Input[str] | None = None,
        hf_token: pulumi.Input[str] | None = None,
        hub_env: pulumi.Input[Mapping[str, pulumi.Input[str]]] | None = None,
        docker_group: bool = False,
        purge_on_destroy: bool = False,
        lease: pulumi.Input[str] | None = None,
        slots: Sequence[str] | None = None,
        logins: Sequence[str] = (),
        cache_dir: pulumi.Input[str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        require_recent_pulumi()
        super().__init__("trtllm:index:GpuHost", name, None, opts)
        gpu, skip = (needs.gpu, needs.skip) if needs else ("", [])
        variables = when_known(clean_env, {} if hub_env is None else hub_env)
        cache = "" if cache_dir is None else when_known(_checked_folder, cache_dir)
        hub = combine(protocol.Hub, _secret("hfToken", hf_token), variables, cache)
        self.name = name
        self.host = claim(
            name,
            parent=self,
            ssh=when_known(_checked_ssh, ssh, host_key, skip),
            host_key="" if host_key is None else host_key,
            private_key=_secret("sshPrivateKey", private_key),
            key_passphrase=_secret("sshKeyPassphrase", key_passphrase),
            sudo_password=_secret("sudoPassword", sudo_password),
            docker_group=docker_group,
            purge=purge_on_destroy,
            lease=lease,
            logins=logins,
            waits_for=order.keys(unless=name),
        )
        bookings = Bookings(self.host, needs, hub, slots or (), parent=self)
        self.machine = Machine(
            self.host, gpu, skip, hub, docker_group and private_key is None, bookings
        )
        self.register_outputs({})


def _checked_ssh(ssh: str, host_key: str | None, skip: Sequence[str]) -> str:
    parse_target(ssh)
    validated(Host, {"name": "any", "hostKey": host_key})
    for name in skip:
        if name not in protocol.CHECKS:
            raise ValueError(
                f"needs.skip: there is no check {name}{suggest(name, protocol.CHECKS)}"
            )
    return ssh


def _checked_folder(folder: str) -> str:
    return validated(Host, {"name": "any", "cacheDir": folder}).cache_dir or ""


def _secret(key: str, value: pulumi.Input[str] | None) -> pulumi.Output[str]:
    """A missing value is not made secret, so that the request it goes into stays readable."""

    def clean(text: str | None) -> str:
        try:
            return clean_secret(key, text) if text else ""
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None

    if value is None:
        return pulumi.Output.from_input("")
    return pulumi.Output.secret(when_known(clean, value))
