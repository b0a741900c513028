"""`trtllm-deploy recipes`"""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from ..node.protocol import Hub, Source
from ..node.protocol.errors import Failure
from ..settings import Settings, catalog
from ..settings.fields import SALVAGE, model_reference, trim
from ..settings.gpus import GPUS, gpu_key, gpu_named
from ..settings.secrets import secret_key
from . import output, project, sizing


@dataclass(frozen=True)
class Context:
    """What the flags and the stack say. Without `gpu` or `gpus`, any will do."""

    gpu: str | None = None
    gpus: int | None = None
    image: str = ""
    hub: Hub = field(default_factory=Hub)
    port: int = 0


def run(args: Namespace) -> int:
    context = _context(args)
    try:
        if args.fit:
            _fit(Source(model_reference(args.fit), args.revision), context, args)
        elif args.name:
            _show(args.name, context, as_json=args.json)
        else:
            print_list(context, as_json=args.json)
    except ValueError as error:
        raise Failure(f"{'--fit' if args.fit else 'recipe'}: {error}.") from None
    return 0


def _config(args: Namespace) -> dict[str, Any]:
    """The stack's config, which is empty outside a project or if only --gpu is given."""
    if not args.stack and (args.gpu or not Path("Pulumi.yaml").exists()):
        return {}
    try:
        return project.Config(args.stack, reveal=bool(args.fit)).values
    except Failure as error:
        if args.stack:
            raise
        output.note(f"Going on without a stack: {str(error).splitlines()[0]}")
        return {}


def hardware(config: Mapping[str, Any]) -> Context:
    """Reads a stack leniently, because one that has no model yet is the usual case here."""
    stack = Settings.model_validate(config, context=SALVAGE)
    token = next((v for k, v in config.items() if secret_key(k) == "hfToken"), None)
    gpus = len(stack.hosts) * (stack.gpus_per_host or 1)
    hub = Hub(token or "", stack.env)
    return Context(stack.gpu, gpus or None, stack.image or "", hub, stack.serve.port)


def _catalog(folder: Path = Path()) -> catalog.Catalog:
    try:
        return catalog.catalog(catalog.project_file(folder))
    except ValueError as error:
        raise Failure(f"{error}.") from None


def checked(name: str, gpu: str | None, folder: Path = Path()) -> str:
    """The name as it is to be written in a stack file, if there is such a recipe for the GPU."""
    try:
        catalog.choose(_catalog(folder), name, gpu)
    except ValueError as error:
        raise Failure(f"recipe: {error}.") from None
    return trim(name).lower()


def _context(args: Namespace) -> Context:
    context = hardware(_config(args))
    if args.gpu:
        context = replace(context, gpu=gpu_key(args.gpu), gpus=None)
    return replace(context, gpus=args.gpus or context.gpus)


def _as_json(name: str, gpu: str, recipe: catalog.Recipe) -> dict[str, Any]:
    about = {"source": recipe.source, "note": recipe.note, "runOnHardware": recipe.run_on_hardware}
    about["firstImage"] = recipe.first_image or None
    return {"name": name, "gpu": gpu, "gpus": recipe.gpus, **about, "settings": recipe.settings}


def print_list(context: Context, *, as_json: bool = False) -> bool:
    """Prints the recipes that suit the context, and returns whether there are any."""
    found = catalog.suitable(_catalog(), context.gpu, context.gpus)
    if as_json:
        output.print_json([_as_json(*each) for each in found])
    elif found:
        rows = (
            (name, f"{r.gpus} x {gpu}", r.model, "yes" if r.run_on_hardware else "no")
            for name, gpu, r in found
        )
        output.print_table(("NAME", "GPUS", "MODEL", "RUN ON HARDWARE"), *rows)
    else:
        output.note(f"There is no recipe for {context.gpu}. Try `recipes --fit MODEL`.")
    return bool(found)


def _show(name: str, context: Context, *, as_json: bool) -> None:
    variants = catalog.variants(_catalog(), name)
    if context.gpu in variants:
        variants = {context.gpu: variants[context.gpu]}
    if as_json:
        output.print_json([_as_json(name.lower(), *each) for each in variants.items()])
        return
    for gpu, recipe in variants.items():
        source = recipe.source and f"Source: {recipe.source}"
        first = recipe.first_image and f"Needs the image {recipe.first_image} or later."
        about = (f"{name}, for {recipe.gpus} x {gpu}. {recipe.tested}", source, first, recipe.note)
        print(*(f"# {line}" for part in about for line in part.splitlines()), sep="\n")
        keys = {f"{project.NAMESPACE}:{key}": value for key, value in recipe.settings.items()}
        print(yaml.safe_dump(keys, sort_keys=False))


def _fit(source: Source, context: Context, args: Namespace) -> None:
    if source.is_folder:
        raise ValueError("give a hub model; `pulumi up` checks a folder on the host")
    cards = [gpu_named(key) for key in ([context.gpu] if context.gpu else ["gb10", "h100"])]
    if None in cards:
        known = ", ".join(each.key for each in GPUS)
        raise Failure(f"The GPU {context.gpu} is not known. Give --gpu one of {known}.")
    model = sizing.read(source, context.hub)
    answers = [
        sizing.judge(model, card, context.gpus or 1, (args.memory or 0) << 30, context.image)
        for card in filter(None, cards)
    ]
    if args.json:
        about = {"model": model.name, "weights": model.weights, "context": model.context or None}
        output.print_json(about | {"hardware": answers})
    else:
        print(*sizing.describe(model, answers), sep="\n")
