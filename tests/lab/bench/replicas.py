"""The first `up` of several replicas, against that of one."""

from .. import deployed
from ..core import Lab
from ..observe import TINYLLAMA
from ..system import LabError
from . import measure
from .measure import Reading

LOAD_SECONDS = 20


def first_up(lab: Lab) -> Reading:
    """Each runs once, on a new host with four GPUs."""
    raw = {"four_s": _first_up(lab, 4), "one_s": _first_up(lab, 1)}
    return Reading(raw["four_s"] / raw["one_s"], raw)


def _first_up(lab: Lab, replicas: int) -> float:
    new = deployed.begin(lab, "h100")
    new.head.fit_gpus(4)
    new.head.fault("slow-load", LOAD_SECONDS)
    entry = {"name": "chat", "model": TINYLLAMA, "replicas": replicas, "gpus": [*range(replicas)]}
    new.stack.configure(model=None, serve=None, options=None, gpusPerHost=4, models=[entry])
    seconds = measure.up(new.stack)
    if (started := len(new.head.starts())) != replicas:
        raise LabError(f"Expected {replicas} engines to start. There were {started}")
    return seconds
