"""The TensorRT-LLM image, present and tested on every host."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pulumi

from ._steps.handles import Group, Machine, Runtime
from ._steps.image_delivery import deliver_image
from ._steps.inputs import report, when_known
from ._steps.step import Step, combine, plainly
from .gpu_host import GpuHost
from .mpi_group import MpiGroup
from .node import protocol
from .node.protocol.errors import Failure
from .plan import transport
from .settings import Mount, Target, entry_of, image_reference, parse_target
from .settings.ring_checks import check_ring_image
from .ssh.ssh_config import Login


@dataclass(frozen=True)
class RegistryLogin:
    """For a registry that needs one. The password is never stored on a host."""

    password: pulumi.Input[str]
    username: pulumi.Input[str] = "$oauthtoken"  # as NGC has it


class TrtllmContainer(pulumi.ComponentResource):
    """Fetches the image once, copies it to the other hosts, and tries it on their GPUs.

    Args:
        on: One host, or a group.
        image: Pinned by tag or digest.
        env: Variables for every rank.
        mounts: More host paths, which have to exist on every host.
    """

    version: pulumi.Output[str | None]
    """The TensorRT-LLM version that the image reports, unless `smoke` is skipped."""

    def __init__(
        self,
        name: str,
        *,
        on: GpuHost | MpiGroup,
        image: pulumi.Input[str],
        env: pulumi.Input[Mapping[str, pulumi.Input[str]]] | None = None,
        mounts: pulumi.Input[Sequence[pulumi.Input[Mount]]] = (),
        registry: RegistryLogin | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("trtllm:index:TrtllmContainer", name, None, opts)
        # Each is checked apart, so that a secret in `env` does not make the image a secret.
        self.image: pulumi.Input[str] = when_known(image_reference, image)
        variables = when_known(_checked, "env", {} if env is None else env)
        volumes = when_known(_checked, "mounts", mounts)
        group = on.group if isinstance(on, MpiGroup) else _alone(on.machine)
        self.hosts, self.members = on.hosts if isinstance(on, MpiGroup) else [on], group.members
        (head, *workers), peers = group.hosts, group.peers
        accepted = self._accept_image(group) if workers else self.image
        login = (
            functools.partial(self._pull_with_login, name, registry, group) if registry else None
        )
        pulled = deliver_image(name, group, self.image, accepted, parent=self, with_login=login)
        fingerprint, sent = pulled.fingerprint, pulled.on_peers
        step, after = functools.partial(Step, parent=self), [group.epoch, fingerprint]

        # The head's smoke test runs while the image is still being copied to the peers.
        on_head, on_all = pulled.on_head, [pulled.on_head, *sent]
        self.version = pulumi.Output.from_input(None)
        if "smoke" not in group.head.skip:
            local = when_known(protocol.local_name, self.image)
            on_head = smoke = step(
                f"{name}-smoke", head, "smoke", combine(protocol.Smoke, local, [], []), after=after
            )
            self.version = smoke.result["version"]
            if workers:
                across = combine(
                    protocol.Smoke, local, peers, group.members.apply(transport.mpirun)
                )
                earlier = [smoke, *sent]
                on_all = [
                    step(
                        f"{name}-smoke-group", head, "smoke", across, waits_for=earlier, after=after
                    )
                ]
        self.runtime = Runtime(
            group,
            self.image,
            registry is not None,
            fingerprint,
            self.version,
            variables,
            volumes,
            on_head,
            on_all,
        )
        self.register_outputs({})

    def _accept_image(self, group: Group) -> pulumi.Output[str]:
        """Returns the image, once it is known that its NCCL can work on the group's fabric."""

        def check(image: str, ring: object) -> str:
            if ring:
                report(check_ring_image(image))
            return image

        when_known(check, self.image, group.ring)  # runs even in the first preview
        return combine(check, self.image, group.members[0].lan)

    def _pull_with_login(
        self, name: str, registry: RegistryLogin, group: Group, earlier: Sequence[pulumi.Resource]
    ) -> pulumi.Resource:
        """The provider hands the password to the daemon with the request, over the user's ssh."""
        import pulumi_docker  # slow to import, and seldom needed

        head = group.head.host
        with plainly():
            if not group.head.takes_registry_login:
                raise Failure(
                    "A registry login needs `docker_group=True` on the head, and a key file or "
                    "agent in place of `private_key`."
                )
        login = pulumi_docker.ProviderRegistryAuthArgs(
            address=when_known(protocol.registry_of, self.image),
            username=registry.username,
            password=pulumi.Output.secret(registry.password),
        )
        provider = pulumi_docker.Provider(
            f"{name}-docker",
            host=head.login.apply(_docker_host),
            ssh_opts=head.login.apply(_ssh_options),
            registry_auth=[login],
            disable_docker_daemon_check=True,
            opts=pulumi.ResourceOptions(parent=self),
        )
        # The step comes first, so that the ledger knows of the image for a purge.
        noted = Step(
            f"{name}-expect-image",
            head,
            "expect-image",
            combine(protocol.Pull, self.image),
            parent=self,
            waits_for=earlier,
        )
        return pulumi_docker.RemoteImage(
            f"{name}-image",
            name=self.image,
            keep_locally=True,
            triggers={"host": head.epoch},
            opts=pulumi.ResourceOptions(
                parent=self,
                provider=provider,
                depends_on=[noted],
                custom_timeouts=pulumi.CustomTimeouts(create="12h"),
            ),
        )


def _alone(machine: Machine) -> Group:
    return Group([machine], pulumi.Output.from_input([]), machine.host.epoch, machine.checked)


def _checked(key: str, value: object) -> Any:
    """Checks an argument as the same key is checked in an entry of `models`."""
    return getattr(entry_of({"name": "", "model": "any", key: value}), key)


def _docker_host(login: Login) -> str:
    alias = Target(login.host.user, parse_target(login.host.target).host, login.host.port)
    return f"ssh://{alias}"


def _ssh_options(login: Login) -> list[str]:
    options = {
        "BatchMode": "yes",
        "ControlPath": "none",  # an open connection of the user's would bypass the pinned host key
        "StrictHostKeyChecking": "yes",
        "HostKeyAlias": "pinned",
        "UserKnownHostsFile": "/dev/null",
        "KnownHostsCommand": f"/bin/echo pinned {login.host.host_key}",
    }
    return [f"-o{key}={value}" for key, value in options.items()]
