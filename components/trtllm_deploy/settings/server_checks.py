"""Checks of one model's settings that need no host. Stack files and ServedModel share them."""

import re
from collections import Counter

from ..node.protocol.versions import image_version
from . import prompts
from .engine_checks import check_engine
from .entries import ModelEntry
from .families import base_name
from .fields import Findings, suggest
from .gpus import GPUS, gpu_named
from .image_checks import check_image
from .precedence import serve_wins
from .serve import Serve
from .task_checks import check_task
from .values import block

_HEADS = {"qwen3-235b-a22b": 64, "gpt-oss-": 64, "llama-3.1-8b": 32, "qwen3-8b": 32}


def check_server(entry: ModelEntry, hosts: int, gpu: str | None) -> Findings:
    """`hosts` is how many one replica spans, or 0 if that is not known yet."""
    serve, options, version = entry.serve, entry.options, image_version(entry.image or "")
    return (
        _check_model(entry, gpu)
        + check_engine(version, serve, options, entry.speculative)
        + check_image(entry, hosts, gpu)
        + check_task(entry)
        + _check_container(entry)
        + _check_share(entry)
    )


def _check_share(entry: ModelEntry) -> Findings:
    found = Findings()
    if len(set(entry.gpus)) < len(entry.gpus):
        found.errors.append("gpus: a GPU is listed twice; list each once")
    if (entry.name or entry.gpus or entry.gpu_memory) and "CUDA_VISIBLE_DEVICES" in entry.env:
        found.errors.append("env.CUDA_VISIBLE_DEVICES: remove it, and choose GPUs with `gpus`")
    if entry.gpu_memory and entry.serve.kv_cache_fraction:
        found.warnings.append(
            "serve.kvCacheFraction: is ignored, since gpuMemory sizes the KV cache; remove it"
        )
    return found


def check_topology(
    serve: Serve, hosts: int, gpus_per_host: int | None = None, gpu: str | None = None
) -> Findings:
    """Whether the ranks spread evenly over the hosts, at most one to a GPU."""
    found = Findings()
    serve = serve.sized(hosts, gpus_per_host)
    card = gpu_named(gpu)
    if card and card.unified_memory:
        if (gpus_per_host or 1) > 1:
            found.errors.append(f"gpusPerHost: a {card.key} host has one GPU; remove the key")
        gpus_per_host = 1
    ranks = (
        f"serve.tensorParallel: {serve.tensor_parallel} x pipelineParallel "
        f"{serve.pipeline_parallel} makes {serve.ranks} rank(s)"
    )
    if gpus_per_host and serve.ranks > hosts * gpus_per_host:
        found.errors.append(f"{ranks}, for {hosts * gpus_per_host} GPU(s); lower it or add hosts")
    elif serve.ranks % hosts:
        found.errors.append(f"{ranks}; make that a multiple of the {hosts} hosts")
    if (serve.tensor_parallel or 1) % (serve.expert_parallel or 1):
        found.errors.append(
            f"serve.expertParallel: use a divisor of tensorParallel, {serve.tensor_parallel}"
        )
    return found


def _check_model(entry: ModelEntry, gpu: str | None) -> Findings:
    """What the model's name tells about its precision, its shape and the drafts that suit it."""
    found, options, speculative = Findings(), entry.options, entry.speculative
    name, card = base_name(entry.model), gpu_named(gpu)
    if gpu and not card:
        hint = suggest(gpu, (known.key for known in GPUS))
        found.warnings.append(f"gpu: {gpu} is not known{hint}, so the model is not checked for it")
    if card and not card.fp8 and "fp8" in name:
        found.warnings.append(f"model: FP8 may not load on {card.key}; if not, use a BF16 model")
    moe = str(block(options, "moe_config").get("backend")).upper()
    if card and moe == "TRTLLM" and card.capability not in (10, 10.3):
        found.warnings.append(
            "options.moe_config.backend: TRTLLM has kernels only for SM100 and SM103, and not "
            f"for {card.key}; remove the key, or use CUTLASS"
        )
    split = entry.head_split
    heads = next((count for family, count in _HEADS.items() if name.startswith(family)), None)
    remedy = "use a power of two, with pipelineParallel for the rest"
    if heads and heads % split:
        found.errors.append(
            f"serve.tensorParallel: {split} does not divide the {heads} attention heads; {remedy}"
        )
    elif split.bit_count() > 1:
        found.warnings.append(
            f"serve.tensorParallel: {split} must divide the attention heads; if not, {remedy}"
        )
    method = str(block(options, "speculative_config").get("decoding_type"))
    if "gpt-oss" in name and (speculative or method.startswith("Eagle")):
        found.warnings.append(
            "speculative: with Eagle3, gpt-oss can lose its tool calls; remove it if you use tools"
        )
    if speculative and not _same_base(name, base_name(speculative.model)):
        found.warnings.append(
            f"speculative.model: {speculative.model} seems made for another base than "
            f"{entry.model}; use a draft that was trained for this one"
        )
    return found


def _same_base(model: str, draft: str) -> bool:
    """Compare family and size, where both names give a size."""
    sizes = [re.search(r"(?<![a-z\d.])\d+(\.\d+)?b\b", n) for n in (model, draft)]
    if not (sizes[0] and sizes[1]):
        return True
    family = re.sub(r"^meta|[-_]", "", model[: sizes[0].start()])
    return sizes[0][0] == sizes[1][0] and family in re.sub(r"[-_]", "", draft)


def _check_container(entry: ModelEntry) -> Findings:
    found = Findings()
    for key, chosen in (("revision", entry), ("speculative.revision", entry.speculative)):
        if chosen and chosen.revision and chosen.model.startswith("/"):
            found.errors.append(f"{key}: a folder has no revisions; remove it, or use a hub id")
        elif chosen and re.fullmatch(r"\d+\.\d+", chosen.revision or ""):
            found.warnings.append(
                f"{key}: read as {chosen.revision}; if you wrote more zeros, put it in quotes"
            )
    for target, count in Counter(mount.target for mount in entry.mounts).items():
        if count > 1:
            found.errors.append(f"mounts: {count} have the target {target}; keep one")
    if "NCCL_IB_GID_INDEX" in entry.env:
        found.warnings.append(
            "env.NCCL_IB_GID_INDEX: the index can move at a reboot and hang the ranks; remove it"
        )
    if entry.options.get("cuda_graph_config", {}) is None:
        found.warnings.append(
            "options.cuda_graph_config: empty or null switches CUDA graphs off; "
            "for the engine's defaults, remove the key"
        )
    return found


def notes(entry: ModelEntry) -> list[str]:
    """What is not wrong, but surprises people, about an entry as it was written."""
    lines = serve_wins(entry.serve, entry.options)[1]
    if entry.context_length:
        lines += prompts.overruled(entry.context_length, entry.serve, entry.options)
    draft = block(entry.options, "speculative_config")
    if entry.speculative and not draft.get("allow_advanced_sampling"):
        lines.append(
            "Eagle3 decodes greedily and ignores temperature, unless "
            "options.speculative_config.allow_advanced_sampling is true."
        )
    return lines
