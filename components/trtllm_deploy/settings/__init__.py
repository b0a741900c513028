"""What a stack file may say, and the checks that need no host. Nothing here does I/O."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..node.protocol.versions import image_version
    from .access import Gateway
    from .engine_checks import check_engine
    from .entries import Eagle3, ModelEntry, Mount
    from .fields import Findings, image_reference
    from .gpus import gpu_named
    from .hosts import Host, MassedCompute, check_hosts
    from .loading import SettingsError, entry_of, load, validated
    from .models import Limits, Settings
    from .secrets import SECRETS
    from .serve import Serve
    from .server_checks import check_server, check_topology
    from .target import Target, parse_target
    from .values import clean_env, clean_options
else:

    def __getattr__(name):
        """Imports on first use, so that importing parse_target does not load pydantic."""
        homes = "target gpus fields hosts values serve access entries models engine_checks secrets"
        for home in [*homes.split(), "server_checks", "loading"] if name in __all__ else ():
            module = importlib.import_module(f".{home}", __name__)
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "SECRETS",
    "Eagle3",
    "Findings",
    "Gateway",
    "Host",
    "Limits",
    "MassedCompute",
    "ModelEntry",
    "Mount",
    "Serve",
    "Settings",
    "SettingsError",
    "Target",
    "check_engine",
    "check_hosts",
    "check_server",
    "check_topology",
    "clean_env",
    "clean_options",
    "entry_of",
    "gpu_named",
    "image_reference",
    "image_version",
    "load",
    "parse_target",
    "validated",
]
