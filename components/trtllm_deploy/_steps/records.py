"""Reads what Pulumi's state had before this run, which only a resource's hooks are told."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import pulumi

from .step import Resources

Inputs = Mapping[str, Any]


class Past:
    """The former inputs of the resources that have these hooks, by name.

    Each is there once its resource's `urn` is known. A new resource has empty inputs, and one that
    does not change has no entry.
    """

    def __init__(self) -> None:
        self.inputs: dict[str, Inputs] = {}
        hook = pulumi.ResourceHook("trtllm-recall", self._note, pulumi.ResourceHookOptions(True))
        self.hooks = pulumi.ResourceHookBinding(before_create=[hook], before_update=[hook])

    async def _note(self, args: pulumi.ResourceHookArgs) -> None:
        # Secrets come as Outputs.
        self.inputs[args.name] = (
            await pulumi.Output.from_input(args.old_inputs or {}).future() or {}
        )


def past() -> Past:
    return _past(pulumi.runtime.get_root_resource())


@functools.cache
def _past(_stack: object) -> Past:
    return Past()


def keep(
    name: str,
    value: Inputs,
    then: Callable[[Inputs | None], object],
    after: Resources = (),
) -> None:
    """Stores values in state, once `after` has succeeded, and calls `then` with the former ones."""
    options = pulumi.ResourceOptions(hooks=past().hooks, depends_on=after)
    record = pulumi.ComponentResource("trtllm:index:Record", name, value, options)
    record.register_outputs({})
    record.urn.apply(lambda _: then(past().inputs.get(name)))
