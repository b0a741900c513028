"""What preflight is to look for on each host."""

from collections.abc import Mapping

from ..node import protocol
from ..settings import ModelEntry
from ..settings.engine_checks import backend
from ..settings.values import block
from . import server
from .placement import Placed

HUB_VARIABLES = ("HF_ENDPOINT", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")
_LOADERS = {"checkpoint_format", "custom_module_dirs", "load_format"}


def hub_env(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that decide how downloads reach the hub."""
    return {
        key: value
        for key, value in env.items()
        if key.upper() in HUB_VARIABLES or key.startswith("HF_XET_")
    }


def all_reduce(placed: Placed) -> protocol.AllReduce | None:
    """The test of the GPUs that a replica spans within each host, if there are several."""
    entry = placed.entry
    gpus = placed.pinned_gpus or list(range(entry.serve.ranks // len(placed.hosts)))
    env = {key: value for key, value in entry.env.items() if key.startswith(("NCCL_", "CUDA_"))}
    request = protocol.AllReduce(protocol.local_name(entry.image or ""), gpus, env)
    return request if entry.running and len(gpus) > 1 else None


def needs(placed: Placed, host: str, private_image: bool) -> protocol.Needs:
    """What one replica needs from one of its hosts."""
    entry, head = placed.entry, host == placed.hosts[0]
    serve, options = entry.serve, entry.options
    is_stock = backend(serve, options) == "pytorch"
    return protocol.Needs(
        gpus=serve.ranks // len(placed.hosts) if entry.running else 0,
        nodes=len(placed.hosts),
        head=head,
        image=entry.image or "",
        private_image=private_image,
        models=[server.source(entry), *filter(None, [server.draft_of(entry)])],
        ports=[serve.port] if head else [],
        gpu_indices=placed.pinned_gpus,
        memory_share=entry.memory_share,
        tensor_parallel=entry.head_split,
        custom_loader=not (is_stock and _LOADERS.isdisjoint([*options, *serve.flags])),
        cache_tokens=server.own_cache_tokens(entry),
        on_demand=entry.on_demand,
        context=_context(entry),
        own_tokenizer=server.has_own_tokenizer(entry),
        trusts_code=bool(serve.trust_remote_code or options.get("trust_remote_code")),
        wants_json=server.wants_json(entry),
    )


def _context(entry: ModelEntry) -> protocol.Context | None:
    if not entry.context_length:
        return None
    cache = block(entry.options, "kv_cache_config")
    return protocol.Context(
        entry.context_length,
        stretched=entry.capabilities.stretched,
        cached=entry.task == "generate" and "max_attention_window" not in cache,
        stages=entry.serve.pipeline_parallel,
        kv_dtype=server.kv_dtype(entry),
        kv_fraction=entry.serve.kv_cache_fraction or cache.get("free_gpu_memory_fraction") or 0,
    )
