"""Refuses a Pulumi engine that is too old, before any resource is registered."""

import functools

import pulumi

from ..vendors import pulumi_cli
from . import console


@functools.cache
def require_recent_pulumi() -> None:
    """One call to the running engine. It starts no process."""
    try:
        pulumi.require_pulumi_version(f">={pulumi_cli.OLDEST}")
    except AttributeError:
        pass  # Pulumi's mocks, in a user's unit tests, do not have this call.
    except Exception as error:  # The SDK raises no narrower type.
        raise console.refusal(f"{error}\n{pulumi_cli.UPGRADE}") from None
