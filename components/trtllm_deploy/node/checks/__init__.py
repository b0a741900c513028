"""Preflight finds in seconds what would otherwise fail after a long download.

`measure` does all the I/O. `conflicts`, `hardware` and `storage` judge what it measured.
"""

import time
from dataclasses import replace

from .. import protocol
from ..artifacts import cache, holds, location
from ..protocol import fit
from ..protocol.checkpoint import Checkpoint
from ..protocol.errors import Failure
from . import conflicts, hardware, measure, storage

RECHECK_SECONDS = 0.7


def preflight(request: protocol.Preflight) -> dict[str, list[str]]:
    """Returns the warnings, or raises one Failure that lists everything that blocks."""
    location.choose(request.hub.cache)
    holds.keep_only(_wanted(request))
    host = measure.host(request)
    taken = list(conflicts.judge(request, host))
    if taken and host.containers is not None:
        # While one of our containers starts or stops, its port seems to be someone else's.
        time.sleep(RECHECK_SECONDS)
        listeners = measure.listeners() if host.listeners else []
        later = replace(host, listeners=listeners, containers=measure.containers())
        taken = [each for each in conflicts.judge(request, later) if each in taken]
    found = [*host.failures, *taken, *hardware.judge(request, host), *storage.judge(request, host)]
    kept = [each for each in dict.fromkeys(found) if each.check not in request.needs.skip]
    if blocking := [str(each).replace("\n", "\n  ") for each in kept if each.blocks]:
        raise Failure("This host is not ready:" + "".join(f"\n- {each}" for each in blocking))
    return {"warnings": [str(each) for each in kept]}


def _wanted(request: protocol.Preflight) -> set[holds.Key]:
    models = (cache.pinned(source) for needs in request.all_needs for source in needs.models)
    images = {(protocol.local_name(needs.image), "") for needs in request.all_needs}
    return images | {(each.model, each.commit) for each in models if each}


def size_cache(request: protocol.CacheSize) -> dict[str, int]:
    """Sizes the KV cache of a downloaded model that shares its GPUs."""
    downloaded = filter(None, (request.model, request.draft))
    models = [Checkpoint.on_disk(each.model, cache.folder_of(each)) for each in downloaded]
    ranks, stages = request.tensor_parallel * request.pipeline_parallel, request.pipeline_parallel
    split = 1 if request.attention_dp else request.tensor_parallel
    share, dtype, given = request.memory_share, request.kv_dtype, request.cache_tokens
    return {"tokens": fit.share_tokens(models, share, ranks, split, stages, dtype, given)}
