"""Pulumi components that turn GPU machines into a TensorRT-LLM endpoint that stays up."""

import gc
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .endpoint import Endpoint as Endpoint
    from .endpoint import Key as Key
    from .endpoint import Lan as Lan
    from .endpoint import Open as Open
    from .gpu_host import GpuHost as GpuHost
    from .monitoring import Monitoring as Monitoring
    from .mpi_group import MpiGroup as MpiGroup
    from .node.protocol import Needs as Needs
    from .node.protocol import Source as Source
    from .rented_vm import RentedVm as RentedVm
    from .served_model import ServedModel as ServedModel
    from .settings import Eagle3 as Eagle3
    from .settings import Gateway as Gateway
    from .settings import Limits as Limits
    from .settings import MassedCompute as MassedCompute
    from .settings import Mount as Mount
    from .settings import Serve as Serve
    from .settings import Settings as Settings
    from .settings.monitoring_options import MonitoringOptions as MonitoringOptions
    from .stack import deploy as deploy
    from .stack import read_settings as read_settings
    from .trtllm_container import RegistryLogin as RegistryLogin
    from .trtllm_container import TrtllmContainer as TrtllmContainer

# Imported on first use, so that the providers' process and the command start quickly.
_HOMES = {
    "endpoint": ["Endpoint", "Key", "Lan", "Open"],
    "gpu_host": ["GpuHost"],
    "monitoring": ["Monitoring"],
    "mpi_group": ["MpiGroup"],
    "node.protocol": ["Needs", "Source"],
    "rented_vm": ["RentedVm"],
    "served_model": ["ServedModel"],
    "settings": ["Eagle3", "Gateway", "Limits", "MassedCompute", "Mount", "Serve", "Settings"],
    "settings.monitoring_options": ["MonitoringOptions"],
    "stack": ["deploy", "read_settings"],
    "trtllm_container": ["RegistryLogin", "TrtllmContainer"],
}

if not TYPE_CHECKING:
    __all__ = [name for names in _HOMES.values() for name in names]

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                gc.set_threshold(100_000)  # at Python's default, collecting dominates a large stack
                return getattr(importlib.import_module(f".{home}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
