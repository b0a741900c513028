"""Everything that the program tells the user passes through here, to get its `--stack`."""

import pulumi

from ..node.protocol import errors
from ..providers.base import stack_name


def pasteable(message: str) -> str:
    return errors.pasteable(message, stack_name())


def info(message: str, resource: pulumi.Resource | None = None, *, ephemeral: bool = False) -> None:
    pulumi.log.info(pasteable(message), resource, ephemeral=ephemeral)


def warn(message: str, resource: pulumi.Resource | None = None) -> None:
    pulumi.log.warn(pasteable(message), resource)


def refusal(message: str) -> pulumi.RunError:
    """An error to raise, which Pulumi shows without a traceback."""
    return pulumi.RunError(pasteable(message))
