"""The step that puts the adapter for coding agents on the gateway's host."""

import pulumi

from ..providers import adapter_archive
from .host import Host
from .provided import Provided
from .step import Cleanup


def install(
    owner: str, host: Host, *, parent: pulumi.Resource, waits_for: pulumi.Resource
) -> pulumi.Resource:
    name, version = f"{owner}-adapter", adapter_archive.version()
    cleanup = Cleanup(
        f"{name}-cleanup",
        host,
        "adapter",
        owner,
        parent=parent,
        intent=version,
        waits_for=[waits_for],
    )
    props = {"owner": owner, "version": version, "after": [host.epoch, cleanup.serial]}
    options = pulumi.ResourceOptions(parent=parent)
    return Provided(adapter_archive.AdapterProvider, name, host.access | props, options)
