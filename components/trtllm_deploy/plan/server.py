"""The server's command line and options file."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from ..node import protocol
from ..node.protocol import paths
from ..node.protocol.capabilities import JSON_OUTPUT
from ..node.protocol.paths import Inside
from ..settings import ModelEntry, Serve, prompts
from ..settings.engine_checks import backend
from ..settings.upstream import DRAFT_KEYS
from ..settings.values import GUIDED, block
from .placement import Placed

AUTOTUNER_CACHE = "TLLM_AUTOTUNER_CACHE_PATH"


def source(entry: ModelEntry) -> protocol.Source:
    return protocol.Source(entry.model, entry.revision or "main")


def listed_name(model: str) -> str:
    """The name that the engine gives a model at /v1/models."""
    return PurePosixPath(model).name if protocol.Source(model).is_folder else model


def draft_of(entry: ModelEntry) -> protocol.Source | None:
    """The draft model to deliver. A folder named under `options` is left for the user to mount."""
    if entry.speculative:
        return protocol.Source(entry.speculative.model, entry.speculative.revision or "main")
    draft = block(entry.options, "speculative_config")
    named = next((str(draft[key]) for key in DRAFT_KEYS if draft.get(key)), None)
    return protocol.Source(named) if named and not named.startswith("/") else None


def engine_options(entry: ModelEntry) -> dict[str, Any]:
    options = dict(entry.options)
    if options.get("tokenizer") == entry.model:
        del options["tokenizer"]
    if entry.task == "embed":  # that command has no flag for these
        own = {"tokenizer": _tokenizer(entry), "max_seq_len": entry.serve.max_seq_len}
        return options | {key: value for key, value in own.items() if value}
    # Monitoring reads the iteration records. The supervisor reads the iteration log, to tell a
    # busy server from a stuck one, and keeps it out of the journal.
    options = {"enable_iter_perf_stats": True, **options, "print_iter_log": True}
    draft = dict(block(options, "speculative_config"))
    if entry.speculative:  # in the spelling that both 1.2 and 1.3 take
        draft |= {"decoding_type": "Eagle", "max_draft_len": entry.speculative.draft_length}
    if draft_of(entry):
        draft = {key: value for key, value in draft.items() if key not in DRAFT_KEYS}
        draft["speculative_model"] = Inside.DRAFT
    return options | ({"speculative_config": draft} if draft else {})


def has_own_tokenizer(entry: ModelEntry) -> bool:
    """Whether the settings name another tokenizer, or have the engine do without the model's."""
    named = entry.serve.flags.get("tokenizer") or entry.options.get("tokenizer") or entry.model
    return named != entry.model or _skips_tokenizer(entry.options)


def _skips_tokenizer(options: Mapping[str, Any]) -> bool:
    other_format = options.get("checkpoint_format", "HF") != "HF"
    return other_format or bool(options.get("skip_tokenizer_init"))


def _tokenizer(entry: ModelEntry) -> str | None:
    """The folder of a hub model's tokenizer.

    Given the id, transformers 4.57.3 asks the hub about any vocabulary of over 100,000 entries.
    Offline that fails, and the engine goes on with no tokenizer and refuses every chat.
    """
    return None if source(entry).is_folder or has_own_tokenizer(entry) else Inside.MODEL


def wants_json(entry: ModelEntry) -> bool:
    """Whether guided decoding is on by default. Without it, `response_format` is ignored."""
    options = entry.options
    if entry.task != "generate" or GUIDED in options or _skips_tokenizer(options):
        return False
    return backend(entry.serve, options) == "pytorch"


def cache_size(
    placed: Placed, model: protocol.Weights, draft: protocol.Weights | None
) -> protocol.CacheSize:
    serve, options = placed.entry.serve, placed.entry.options
    return protocol.CacheSize(
        model,
        draft,
        placed.entry.memory_share,
        serve.tensor_parallel or 1,
        serve.pipeline_parallel,
        attention_dp=bool(options.get("enable_attention_dp")),
        kv_dtype=kv_dtype(placed.entry),
        cache_tokens=own_cache_tokens(placed.entry),
    )


def own_cache_tokens(entry: ModelEntry) -> int:
    """The user's own limit on the KV cache, or 0."""
    if entry.task == "embed":  # it has none, so a cache that cannot be sized is no obstacle
        return 1
    return prompts.cache_limit(entry.options)[0]


def kv_dtype(entry: ModelEntry) -> str:
    cache = block(entry.options, "kv_cache_config")
    return str(entry.serve.flags.get("kv_cache_dtype") or cache.get("dtype") or "")


def server_of(placed: Placed, cache_tokens: int | None, *, is_open: bool) -> protocol.Server:
    """`cache_tokens` is how much KV cache fits in the model's `gpuMemory`, if it has one."""
    entry, nodes = placed.entry, len(placed.hosts)
    serve, options = entry.serve, engine_options(entry)
    capabilities = entry.capabilities
    if cache_tokens and entry.task == "generate":
        capabilities = capabilities.lowered(cache_tokens, "gpuMemory")
        # The engine takes the smaller of max_tokens and a fraction of the memory that is free as
        # it starts. With a high fraction, the cache is the same whichever model starts first.
        cache = dict(block(options, "kv_cache_config"))
        cache["max_tokens"] = min(cache_tokens, cache.get("max_tokens") or cache_tokens)
        options["kv_cache_config"] = cache | {"free_gpu_memory_fraction": 0.95}
        serve = serve.model_copy(update={"kv_cache_fraction": None})
    text = yaml.safe_dump(options, allow_unicode=False) + (JSON_OUTPUT if wants_json(entry) else "")
    address = "0.0.0.0" if is_open or nodes == 1 else "127.0.0.1"  # one node publishes its port
    command, env = _command(entry, serve, address), {}
    if nodes > 1:
        command = [*_mpirun(serve.ranks), *command]
    else:
        # Ranks that load different autotuner caches take different paths through collective
        # tuning, and hang. So each replica has its own, and one that spans hosts has none.
        env[AUTOTUNER_CACHE] = f"{Inside.COMPILED}/autotuner-{protocol.digest(command, text)}.json"
    return protocol.Server(
        listed_name(entry.model),
        entry.image or "",
        serve.port,
        command,
        text,
        env,
        capabilities,
        step_tokens=prompts.batch_limit(serve, options)[0],
        working_gpus=entry.head_split,
    )


def _command(entry: ModelEntry, serve: Serve, address: str) -> list[str]:
    program = ["trtllm-serve"]
    if entry.task == "embed":
        program.append("embeddings")
        serve = serve.model_copy(update={"max_seq_len": None})
    elif folder := _tokenizer(entry):
        serve = serve.model_copy(update={"flags": serve.flags | {"tokenizer": folder}})
    where = ["--host", address, "--port", str(serve.port)]
    options = ["--extra_llm_api_options", Inside.OPTIONS]
    return [*program, entry.model, *where, *serve.arguments(), *options]


def _mpirun(ranks: int) -> list[str]:
    """As arguments, since Open MPI 5 ignores the guide's variables."""
    command = ["mpirun", "-np", str(ranks), "--hostfile", Inside.HOSTFILE]
    command += ["--mca", "plm_rsh_agent", str(paths.RSH_AGENT)]
    command += ["--bind-to", "none"]  # or it would pin the HTTP server to one core
    command += ["--tag-output", "-x", "CPATH", "-x", "TRITON_PTXAS_PATH"]
    return [*command, "trtllm-llmapi-launch"]
