"""How long a prompt may be, which several of the engine's settings decide together."""

from collections.abc import Mapping
from typing import Any

from .serve import Serve
from .values import block

BATCH_TOKENS = 8192  # the engine's default max_num_tokens
LONG_CONTEXT = "TLLM_ALLOW_LONG_MAX_MODEL_LEN"
_CHUNKED = "enable_chunked_prefill"

Limit = tuple[int, str]  # tokens, and the setting that says so


def batch_limit(serve: Serve, options: Mapping[str, Any]) -> Limit:
    if isinstance(tokens := options.get("max_num_tokens"), int):
        return tokens, "options.max_num_tokens"
    return serve.max_num_tokens or BATCH_TOKENS, "serve.maxNumTokens"


def sequence_limit(serve: Serve, options: Mapping[str, Any]) -> Limit | None:
    if isinstance(tokens := options.get("max_seq_len"), int):
        return tokens, "options.max_seq_len"
    return (serve.max_seq_len, "serve.maxSeqLen") if serve.max_seq_len else None


def cache_limit(options: Mapping[str, Any]) -> Limit:
    """The user's own limit on the KV cache, or 0. The engine takes no longer sequence."""
    tokens = block(options, "kv_cache_config").get("max_tokens")
    return tokens if isinstance(tokens, int) else 0, "options.kv_cache_config.max_tokens"


def is_chunked(serve: Serve, options: Mapping[str, Any]) -> bool:
    """Whether a prompt may span several batches."""
    return bool(options.get(_CHUNKED) or serve.flags.get(_CHUNKED))


def with_context(
    length: int, serve: Serve, options: Mapping[str, Any], *, can_chunk: bool
) -> tuple[Serve, dict[str, Any]]:
    """The flags and options with all that a context of this length needs.

    A long prompt is cut into batches, since start-up runs a whole batch and a large one can take
    all the memory. Only a server that cannot do so gets a batch as long as the context.
    """
    flags = {key: value for key, value in serve.flags.items() if key != _CHUNKED}
    update: dict[str, Any] = {"max_seq_len": length, "flags": flags}
    if not can_chunk:
        update["max_num_tokens"] = max(length, batch_limit(serve, options)[0])
    return serve.model_copy(update=update), {**options, **({_CHUNKED: True} if can_chunk else {})}


def overruled(length: int, serve: Serve, options: Mapping[str, Any]) -> list[str]:
    """A note for each of the user's settings that `contextLength` replaces."""
    sequence = sequence_limit(serve, options)
    keys = [sequence[1]] if sequence and sequence[0] != length else []
    if options.get(_CHUNKED) is False:
        keys.append(f"options.{_CHUNKED}")
    return [f"contextLength wins over {key}, which is ignored." for key in keys]
