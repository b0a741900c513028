"""Gives a recipe the number of GPUs that it was written for, unless its entry says otherwise."""

import math
from collections.abc import Mapping

from .entries import ModelEntry
from .models import Settings
from .recipe import Used

_SPREAD = {"tensor_parallel": None}  # over all the GPUs that the entry has
_UNSIZED = {"tensor_parallel": None, "expert_parallel": None}  # so that no other check blames them


def assign(settings: Settings, used: Mapping[str, Used]) -> tuple[Settings, list[str]]:
    """The settings with `hosts` and `tensorParallel` filled in, and the errors.

    `used` has each recipe by its keys' prefix. An embedding model is treated as a recipe for one
    GPU. The top-level `model` has no `hosts`, and so spreads over all that the stack has.
    """
    per_host, errors = settings.known_gpus_per_host, []
    names, models = [host.name for host in settings.hosts], []
    for prefix, entry in settings.written.items():
        recipe = used.get(prefix)
        if names and (recipe or entry.task == "embed"):
            if prefix:
                entry = _with_hosts(entry, names, per_host or 1)
            if not (recipe and recipe.resized):
                entry, error = _sized(entry, names, per_host or (1 if prefix else None))
                if error and recipe:
                    errors.append(f"{prefix}recipe: {recipe.name} {error}")
        models.append(entry)
    update = {"models": models} if settings.models else {"serve": models[0].serve}
    return settings.model_copy(update=update), errors


def _with_hosts(entry: ModelEntry, names: list[str], per_host: int) -> ModelEntry:
    """Each replica gets the first hosts that are enough for it."""
    span = math.ceil(entry.serve.ranks / (len(entry.gpus) or per_host))
    return entry.model_copy(update={"hosts": entry.hosts or names[: span * entry.replicas]})


def _sized(entry: ModelEntry, names: list[str], per_host: int | None) -> tuple[ModelEntry, str]:
    """`per_host` is None where only the hosts can tell."""
    hosts, needed = len(entry.hosts or names), entry.serve.ranks
    span, stacked = max(1, hosts // entry.replicas), max(1, entry.replicas // hosts)
    each = len(entry.gpus) or per_host or needed
    has = span * (each // stacked if each % stacked == 0 else each)
    change: Mapping[str, int | None] = {}
    error = ""
    if has < needed:
        change = _UNSIZED
        error = (
            f"is written for {needed} GPUs, and a replica would have {has}; "
            f"{'list more gpus' if entry.gpus else 'add hosts, correct gpusPerHost'}, "
            "or choose a smaller recipe"
        )
    elif entry.gpus or needed % span:
        change = _SPREAD
    elif entry.name:
        change = {"tensor_parallel": entry.serve.tensor_parallel or 1}
    return entry.model_copy(update={"serve": entry.serve.model_copy(update=change)}), error
