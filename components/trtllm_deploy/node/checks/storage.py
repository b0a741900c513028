"""Judges whether the models can be served, and whether they and the images fit on disk."""

from collections.abc import Iterator

from ..protocol import Finding, Needs, Preflight, fit, gigabytes, support
from . import context, offline
from .measurements import Host


def judge(request: Preflight, host: Host) -> Iterator[Finding]:
    for needs in request.all_needs:
        yield from _models(needs, host, checks_support="support" not in request.needs.skip)
    cache, download = host.cache, sum(model.to_download for model in host.models.values())
    if cache and cache.fault:
        text = f"The model cache {cache.path} is {cache.fault}. Mount its disk, or remove it."
        yield Finding("cache", text)
    elif host.unwritable:
        yield Finding("cache", host.unwritable)
    parts = ((host.layers, sum(host.images.values())), (cache, download))
    writes = [(folder, size) for folder, size in parts if folder and size and not folder.fault]
    for folder, _ in writes:
        same_disk = [(each.path, size) for each, size in writes if each.device == folder.device]
        if sum(size for _, size in same_disk) > folder.free:
            need = " and ".join(f"{gigabytes(size)} in {path}" for path, size in same_disk)
            yield Finding(
                "disk",
                f"The disk is too full: this needs {need}, and {gigabytes(folder.free)} is free. "
                "Free some space.",
            )
            if len(same_disk) > 1:
                return


def _models(needs: Needs, host: Host, *, checks_support: bool) -> Iterator[Finding]:
    gpus = [gpu for index, gpu in enumerate(host.gpus or ()) if index in needs.indices]
    capability = min((gpu.capability for gpu in gpus), default=0)
    for position, source in enumerate(needs.models):
        if not (found := host.models.get(source)):
            continue
        model, judged = found.checkpoint, checks_support and not needs.custom_loader
        if found.gaps and not (judged and support.file_format(model)):
            lacks = f"The folder {model.name} lacks {', '.join(found.gaps[:3])}."
            yield Finding("model", f"{lacks} Put the whole model there on every host.")
        elif judged and (needs.head or found.gaps):
            lacking = list(support.findings(model, needs.image, capability, draft=position > 0))
            yield from lacking
            if not any(each.blocks for each in lacking):
                yield from offline.judge(model, needs, draft=position > 0)
        if needs.head and position == 0 and (too_long := context.beyond_the_model(needs, model)):
            yield too_long
        ranks = needs.tensor_parallel or needs.nodes * max(1, needs.gpus)
        if needs.head and position == 0 and not fit.heads_divide(model, ranks):
            yield Finding(
                "fit",
                f"The {model.number('num_attention_heads')} attention heads of {model.name} do "
                f"not divide among {ranks} GPUs. `serve.tensorParallel` has to divide them; "
                "`serve.pipelineParallel` takes the rest.",
                blocks=bool(needs.tensor_parallel),  # otherwise the ranks may be pipeline stages
            )
