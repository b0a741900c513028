"""A dynamic resource whose provider is pickled once for each program."""

from collections.abc import Mapping
from typing import Any

import pulumi
from pulumi.dynamic.dynamic import PROVIDER_KEY, serialize_provider

from ..providers.base import Provider, stack_name
from . import quiet_exit

_pickles: dict[tuple[type[Provider], str], str] = {}


class Provided(pulumi.CustomResource):
    """The same in state as a `dynamic.Resource`, with a type that is named after its provider.

    That class pickles the provider for each resource, and each time wraps a method of `pickle`
    once more, so that a large stack is slow and ends in a RecursionError.
    """

    def __init__(
        self,
        provider: type[Provider],
        name: str,
        props: Mapping[str, Any],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        quiet_exit.install()  # every component has such a resource, before any that can fail
        kind = f"pulumi-python:dynamic/trtllm:{provider.__name__.removesuffix('Provider')}"
        super().__init__(kind, name, {**props, PROVIDER_KEY: _pickled(provider)}, opts)


def _pickled(provider: type[Provider]) -> str:
    if (key := (provider, stack_name())) not in _pickles:
        _pickles[key] = serialize_provider(provider())
    return _pickles[key]
