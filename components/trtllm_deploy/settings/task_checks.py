"""Checks of a model's task, its draft, its context, and the files that its settings name."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from ..node.protocol import versions
from ..node.protocol.paths import Inside
from . import prompts, upstream
from .entries import ModelEntry
from .fields import Findings
from .serve import OFF, Serve
from .values import block

_SHORT_PROMPT = 2048
_QUIET_LEVELS = ("warning", "error", "internal_error")


def check_task(entry: ModelEntry) -> Findings:
    found = Findings([*_draft(entry), *_files(entry), *_context(entry)])
    if entry.idle_minutes and not entry.on_demand:
        found.errors.append("idleMinutes: only a model with `load: onDemand` sleeps; add that")
    if entry.task == "embed":
        return found + Findings(list(_embeddings(entry)))
    limits = entry.capabilities
    if 0 < limits.prompt_length < _SHORT_PROMPT and not entry.context_length:
        found.warnings.append(
            f"{limits.limited_by}: {limits.prompt_length} tokens suit a demo; "
            "set contextLength before you use a chat client"
        )
    levels = {
        "serve.flags.log_level": entry.serve.flags.get("log_level"),
        "env.TLLM_LOG_LEVEL": entry.env.get("TLLM_LOG_LEVEL"),
    }
    found.warnings.extend(
        f"{key}: the supervisor tells a busy server from a stuck one by its info lines, so a long "
        "queue may get it restarted; remove the key"
        for key, level in levels.items()
        if str(level).lower() in _QUIET_LEVELS
    )
    return found


def _draft(entry: ModelEntry) -> Iterator[str]:
    config = block(entry.options, "speculative_config")
    named = {f"options.speculative_config.{key}": config.get(key) for key in upstream.DRAFT_KEYS}
    if config.get("decoding_type") == "MTP":  # its draft layers are in the model's own files
        named = {}
    if entry.speculative:
        named["speculative.model"] = entry.speculative.model
    for key, draft in named.items():
        if entry.model and str(draft).lower() == entry.model.lower():
            yield (
                f"{key}: {draft} is the model itself, which cannot be its own draft; "
                "name a draft that was made for it, or remove speculation"
            )


def _files(entry: ModelEntry) -> Iterator[str]:
    """The server is offline, and sees nothing of the user's cache but its own models."""
    flags, options = entry.serve.flags, entry.options
    remedy = "put the files in a folder on every host, add it to mounts, and name it here"
    named = {
        "serve.flags.tokenizer": flags.get("tokenizer"),
        "options.tokenizer": options.get("tokenizer"),
        "serve.flags.chat_template": flags.get("chat_template"),
    }
    targets = [entry.model, *(each.target for each in entry.mounts)]
    for key, name in ((key, str(name)) for key, name in named.items() if name):
        path = PurePosixPath(name)
        if key.endswith("tokenizer") and not path.is_absolute() and name != entry.model:
            yield f"{key}: serving is offline, so {name[:80]} cannot be fetched; {remedy}"
        elif (
            path.is_relative_to(Inside.CACHE)
            and entry.model.replace("/", "--") not in name
            and not any(path.is_relative_to(each) for each in targets)
        ):
            yield f"{key}: the server sees only its own models in {Inside.CACHE}; {remedy}"


def _context(entry: ModelEntry) -> Iterator[str]:
    tokens, key = prompts.cache_limit(entry.options)
    if 0 < tokens < (entry.context_length or 0):
        yield f"{key}: {tokens:,} cannot hold a contextLength of {entry.context_length:,}; raise it"
    batch, key = prompts.batch_limit(entry.serve, entry.options)
    if entry.context_length and batch < 64:
        yield f"{key}: a long prompt cannot be cut into batches of {batch} tokens; raise it"


def _embeddings(entry: ModelEntry) -> Iterator[str]:
    version, serve = versions.image_version(entry.image or ""), entry.serve
    if versions.before(version, upstream.FIRST_EMBEDDINGS):
        yield (
            f"task: TensorRT-LLM {version} serves no embeddings; "
            f"use the image {upstream.FIRST_EMBEDDINGS} or later"
        )
    if serve.ranks > 1:
        yield "task: embed runs on one GPU; give it one host and one GPU, or a replica for each"
    unused = [f"serve.flags.{flag}" for flag in serve.flags if flag not in upstream.EMBEDDING_FLAGS]
    for name in ("expert_parallel", "kv_cache_fraction", "reasoning_parser", "tool_parser"):
        if getattr(serve, name) not in (None, OFF):
            unused.append(f"serve.{Serve.model_fields[name].alias}")
    if entry.speculative:
        unused.append("speculative")
    yield from (f"{key}: a model with task: embed does not take it; remove it" for key in unused)
