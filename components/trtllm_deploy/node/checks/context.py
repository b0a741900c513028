"""Judges `contextLength` against the model and the memory. The engine would lower it in silence."""

from ..protocol import Finding, Needs, fit, gigabytes
from ..protocol.checkpoint import Checkpoint

_HALVE = ", halve the cache with `options.kv_cache_config.dtype: fp8`,"


def beyond_the_model(needs: Needs, model: Checkpoint) -> Finding | None:
    wanted = needs.context
    if not wanted or wanted.stretched or not 0 < model.context < wanted.length:
        return None
    return Finding(
        "fit",
        f"`contextLength` is {wanted.length:,}, and {model.name} takes at most {model.context:,} "
        "tokens. Lower it, or choose another `model`.",
    )


def beyond_the_memory(needs: Needs, models: list[Checkpoint], memory: int) -> Finding | None:
    """`models` are the model and any draft, and `memory` is that of one GPU."""
    wanted, ranks = needs.context, needs.nodes * len(needs.indices)
    if not (wanted and wanted.cached and models):
        return None
    split = needs.tensor_parallel or ranks
    sizes = [fit.least_kv_bytes_per_token(m, split, wanted.stages, wanted.kv_dtype) for m in models]
    if None in sizes:
        return None
    per_token = sum(filter(None, sizes))
    free = fit.left(sum(each.weights for each in models), ranks, needs.memory_share or memory)
    room = int(free * (1 if needs.memory_share else wanted.kv_fraction or fit.KV_FRACTION))
    if (tokens := room // per_token) >= wanted.length:
        return None
    more = "raise `gpuMemory`" if needs.memory_share else "add GPUs or `hosts`"
    fp8 = "" if fit.kv_value_bytes(models[0], wanted.kv_dtype) < 2 else _HALVE
    return Finding(
        "fit",
        f"A `contextLength` of {wanted.length:,} needs {gigabytes(wanted.length * per_token)} of "
        f"KV cache on each GPU, and {models[0].name} leaves {gigabytes(room)}. "
        f"Lower it to {tokens:,}{fp8} or {more}.",
        # Newer images keep only the window in sliding layers.
        blocks=(fit.windowed(models[0], tokens) or tokens) < wanted.length,
    )
