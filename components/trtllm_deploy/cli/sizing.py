"""`trtllm-deploy recipes --fit`: whether a hub model fits some GPUs, and if not, what would."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from ..node.hub import Client
from ..node.protocol import Finding, Hub, Source, fit, gigabytes, support
from ..node.protocol.checkpoint import Checkpoint
from ..settings.gpus import Gpu

MOST_GPUS = 64
# A quantised copy's size against 16-bit weights, and the compute capability that it needs.
# Scales, and the layers that stay in 16 bits, put each above its nominal 1/2 or 1/4.
_QUANTISED = {"FP8": (0.57, 8.9), "NVFP4": (0.33, 10)}


def read(source: Source, hub: Hub) -> Checkpoint:
    """Fetches a model's file list and configs, and no weights."""
    token = (hub.token or os.environ.get("HF_TOKEN", "")).strip()
    client = Client(Hub(token, {**os.environ, **hub.env}), token_file=None)
    return client.checkpoint(client.files(source))


def judge(model: Checkpoint, gpu: Gpu, count: int, memory: int, image: str) -> dict[str, Any]:
    """The answer for `count` GPUs of one kind. None stands for unknown."""
    memory = memory or gpu.memory
    found = list(support.findings(model, image, gpu.capability))
    if not fit.heads_divide(model, count):
        heads = model.number("num_attention_heads")
        text = f"Its {heads} attention heads do not divide among {count} GPUs."
        found.append(Finding("fit", f"{text} Use `serve.pipelineParallel`.", blocks=False))
    known = memory and not support.file_format(model)
    size, blocked = fit.estimate(model, count, memory), any(each.blocks for each in found)
    return {
        "gpu": gpu.key,
        "gpus": count,
        "fits": False if blocked else size.fits if known else None,
        "memory": memory or None,
        "needed": size.needed if model.weights else None,
        "kvBytesPerToken": size.kv_bytes_per_token,
        "kvTokens": size.kv_tokens if known else None,
        "problems": [each.text for each in found if each.blocks],
        "warnings": [each.text for each in found if not each.blocks],
        "suggestions": _suggestions(model, gpu, size) if known and not blocked else [],
    }


def _suggestions(model: Checkpoint, gpu: Gpu, size: fit.Fit) -> list[str]:
    """What would make the weights fit or, if they do, one request of the full context."""
    context = model.context if size.fits else 0

    def enough(each: fit.Fit) -> bool:
        return each.fits and (each.kv_tokens is None or each.kv_tokens >= context)

    if enough(size):
        return []
    lines = []
    if size.kv_tokens:
        lines.append(f"a shorter context: `contextLength` of at most {size.kv_tokens:,}.")
    if size.kv_tokens_windowed:
        lines.append(
            "keeping only the window in its sliding layers, with `options.kv_cache_config."
            f"max_attention_window`: a context of up to {size.kv_tokens_windowed:,} tokens."
        )
    counts = (n for n in range(size.gpus + 1, MOST_GPUS + 1) if fit.heads_divide(model, n))
    if more := next((n for n in counts if enough(fit.estimate(model, n, size.memory))), None):
        what = "hosts" if gpu.unified_memory else "GPUs"
        lines.append(f"more {what}: {more} in all.")
    sixteen_bits = model.dtype.endswith("float16") and not model.quantization
    for name, (ratio, capability) in _QUANTISED.items():
        weights = round(model.weights * ratio)
        copy = dataclasses.replace(model, files={"model.safetensors": weights})
        usable = sixteen_bits and gpu.capability >= capability
        if usable and enough(fit.estimate(copy, size.gpus, size.memory)):
            lines.append(f"a quantised copy: in {name} it would take about {gigabytes(weights)}.")
    return lines


def describe(model: Checkpoint, answers: list[dict[str, Any]]) -> Iterator[str]:
    def amount(count: int | None) -> str:
        return gigabytes(count) if count else "unknown"

    length = f"{model.context:,} tokens" if model.context else "unknown"
    yield f"{model.name}: weights {amount(model.weights)}, context {length}"
    for answer in answers:
        verdict = {True: "fits", False: "does not fit", None: "unknown"}[answer["fits"]]
        verdict = "cannot be served" if answer["problems"] else verdict
        yield f"\n{answer['gpus']} x {answer['gpu']}: {verdict}"
        yield from (f"  {each}" for each in answer["problems"])
        yield from (f"  Warning: {each}" for each in answer["warnings"])
        if not answer["problems"]:
            tokens = answer["kvTokens"]
            yield f"  Each GPU: needs {amount(answer['needed'])}, has {amount(answer['memory'])}"
            yield "  KV cache: " + ("unknown" if tokens is None else f"about {tokens:,} tokens")
            if answer["suggestions"]:
                yield "  A full context does not fit. Try:" if answer["fits"] else "  Try:"
                yield from (f"  - {each}" for each in answer["suggestions"])
