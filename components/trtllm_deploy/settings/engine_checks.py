"""Checks of flags and options against what a version of TensorRT-LLM accepts."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from . import upstream
from .entries import Eagle3
from .fields import Findings, suggest
from .serve import OFF, OWNED, Serve
from .values import block

_RETIRED = {
    "pytorch_backend_config": "move its keys up, directly under options",
    "use_cuda_graph": "use options.cuda_graph_config",
    "cuda_graph_padding_enabled": "use options.cuda_graph_config.enable_padding",
    "cuda_graph_batch_sizes": "use options.cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "use options.cuda_graph_config.max_batch_size",
    "autotuner_enabled": "use options.enable_autotuner",
    "enable_overlap_scheduler": "use options.disable_overlap_scheduler",
    "kv_cache_dtype": "use options.kv_cache_config.dtype",
    "moe_backend": "use options.moe_config.backend",
    "tool_parser": "use serve.toolParser",
    "ep_size": "use serve.expertParallel",
}
_DRAFT_KEYS = ("decoding_type", "max_draft_len", *upstream.DRAFT_KEYS)


def backend(serve: Serve, options: Mapping[str, Any]) -> str:
    return str(serve.flags.get("backend") or options.get("backend") or "pytorch")


def check_engine(
    version: str | None, serve: Serve, options: Mapping[str, Any], speculative: Eagle3 | None
) -> Findings:
    """An unknown name is an error where the version's list is exact, and otherwise a warning."""
    is_pytorch = backend(serve, options) == "pytorch"
    found = Findings(
        [
            *_misplaced(options, is_pytorch),
            *_bad_values(serve, options),
            *_speculation(serve, block(options, "speculative_config"), speculative),
        ]
    )
    if version is None:
        return found
    names = upstream.names(version)
    for key, name, known in _names_used(names, serve, options, speculative):
        if not is_pytorch and key.startswith("options."):
            continue  # another backend has options of its own, which are not listed
        if name in known:
            continue
        hint = suggest(name, known)
        if not hint and len(known) < 10:
            hint = f" (it has {', '.join(sorted(known))})"
        if version == upstream.EXACT and name not in upstream.UNCONFIRMED:
            found.errors.append(
                f"{key}: TensorRT-LLM {version} rejects {name}{hint}; "
                "correct or remove it, or change the image"
            )
        else:
            found.warnings.append(
                f"{key}: TensorRT-LLM {version} is not known to accept {name}{hint}; "
                "if it does not, the server will not start"
            )
    return found


def _names_used(
    names: Mapping[str, frozenset[str]],
    serve: Serve,
    options: Mapping[str, Any],
    speculative: Eagle3 | None,
) -> Iterator[tuple[str, str, Collection[str]]]:
    """Each name given: its key, the name, and the names that are accepted there."""
    for flag, value in serve.flags.items():
        if value is not False:
            yield f"serve.flags.{flag}", flag, names["flags"]
    for key in options:
        if key not in OWNED and key not in _RETIRED:
            yield f"options.{key}", key, names["options"]
    draft = block(options, "speculative_config")
    method = "Eagle" if speculative else str(draft.get("decoding_type"))
    for name in upstream.BLOCKS:
        known = names[name]
        if name == "speculative_config":
            known |= names.get(method.replace("Eagle3", "Eagle"), frozenset())
        for key in block(options, name):
            yield f"options.{name}.{key}", key, known
    for key, choice, kind in (
        ("serve.reasoningParser", serve.reasoning_parser, "reasoning_parsers"),
        ("serve.toolParser", serve.tool_parser, "tool_parsers"),
        ("serve.flags.backend", serve.flags.get("backend"), "backends"),
        ("options.reasoning_parser", options.get("reasoning_parser"), "reasoning_parsers"),
        ("options.speculative_config.decoding_type", draft.get("decoding_type"), "decoding_types"),
    ):
        if choice not in (None, OFF):
            yield key, str(choice), names[kind]


def _misplaced(options: Mapping[str, Any], is_pytorch: bool) -> Iterator[str]:
    for key in options:
        if key in OWNED:
            yield f"options.{key}: {OWNED[key]}"
        elif key in _RETIRED and is_pytorch:
            yield f"options.{key}: TensorRT-LLM has no such option any more; {_RETIRED[key]}"


def _bad_values(serve: Serve, options: Mapping[str, Any]) -> Iterator[str]:
    for flag, value in serve.flags.items():
        if flag in upstream.SWITCHES and not isinstance(value, bool):
            yield f"serve.flags.{flag}: takes no value; write true or false"
        elif value is True and flag in upstream.VALUE_FLAGS:
            yield f"serve.flags.{flag}: takes a value; write it in place of true"
    for name in upstream.BLOCKS:
        if not isinstance(options.get(name), Mapping | None):
            yield f"options.{name}: write a block, with its keys indented below it"
    fraction = block(options, "kv_cache_config").get("free_gpu_memory_fraction")
    if fraction is not None and not (type(fraction) in (int, float) and 0 <= fraction <= 1):
        yield "options.kv_cache_config.free_gpu_memory_fraction: write a number from 0 to 1"
    for key in ("max_num_tokens", "max_seq_len", "max_batch_size"):
        if options.get(key) is not None and not (type(options[key]) is int and options[key] > 0):
            yield f"options.{key}: write a whole number above 0, with no separators"


def _speculation(serve: Serve, draft: Mapping[str, Any], eagle: Eagle3 | None) -> Iterator[str]:
    key = "options.speculative_config"
    method = "Eagle3" if eagle else draft.get("decoding_type")
    if method in ("Eagle", "Eagle3", "MTP") and serve.pipeline_parallel > 1:
        yield f"serve.pipelineParallel: {method} cannot run with it; use tensorParallel instead"
    if draft.get("max_concurrency") and draft.get("draft_len_schedule"):
        yield f"{key}: max_concurrency and draft_len_schedule exclude each other; keep one"
    if eagle:
        yield from (
            f"{key}.{k}: speculative sets it too; keep one" for k in _DRAFT_KEYS if k in draft
        )
    elif draft and not method:
        yield f"{key}: add decoding_type, or set the top-level key speculative"
    elif method in ("Medusa", "Lookahead"):
        yield f"{key}.decoding_type: the PyTorch backend has no {method}; use Eagle or NGram"
    elif method in ("Eagle", "Eagle3", "DraftTarget", "Draft_Target"):
        if not (draft.get("speculative_model") or draft.get("speculative_model_dir")):
            yield f"{key}: {method} needs a draft model; add speculative_model"
        if not draft.get("max_draft_len"):
            yield f"{key}: {method} needs a draft length; add max_draft_len, such as 3"
