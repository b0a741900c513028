"""The recipes that a stack can name: those that ship with the package, and the project's own."""

import functools
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator

from .fields import SALVAGE, Model, Text, Word, suggest, trim
from .gpus import gpu_key
from .serve import Serve

FILE = "recipes.yaml"  # in this package, and beside a project's Pulumi.yaml
ANY_GPU = "any"


class Recipe(Model):
    """A model's settings for one kind of GPU. They are validated as part of the stack's."""

    source: Text = ""
    note: Text = ""
    run_on_hardware: bool = False
    first_image: Text = ""  # the oldest version that is known to have all that it needs
    image: Text | None = None
    model: Text
    revision: Text | None = None
    task: Text | None = None
    context_length: int | Text | None = None
    speculative: dict[str, Any] | None = None
    serve: dict[str, Any] | None = None
    options: dict[str, Any] | None = None
    env: dict[str, Any] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        about = {"source", "note", "run_on_hardware", "first_image"}
        return self.model_dump(exclude=about, exclude_unset=True, by_alias=True)

    @property
    def gpus(self) -> int:
        """The fewest that it runs on."""
        return Serve.model_validate(self.serve or {}, context=SALVAGE).ranks

    @property
    def tested(self) -> str:
        who = "It has been run" if self.run_on_hardware else "Nobody has run it"
        return f"{who} on real hardware with this tool."


Catalog = dict[str, dict[str, Recipe]]  # by name, then by GPU
_Name = Annotated[Word, AfterValidator(str.lower)]
_Variants = Annotated[
    dict[Annotated[Text, AfterValidator(gpu_key)], Recipe],
    BeforeValidator(lambda v: {ANY_GPU: v} if isinstance(v, dict) and "model" in v else v),
]


def project_file(folder: Path = Path()) -> str:
    """The text of the recipes beside Pulumi.yaml, which is found as Pulumi finds it."""
    here = folder.resolve()
    file = next((f for f in (here, *here.parents) if (f / "Pulumi.yaml").exists()), here) / FILE
    return file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""


def shipped() -> str:
    return resources.files(__package__).joinpath(FILE).read_text("utf-8")


def catalog(project: str = "") -> Catalog:
    """`project` is the text of the project's file. Raises ValueError if that has a mistake.

    The project's names win, so a name that a later package adds cannot displace one.
    """
    return _parse(shipped()) | _parse(project)


@functools.cache
def _parse(text: str) -> Catalog:
    try:
        adapter = pydantic.TypeAdapter(dict[_Name, _Variants])
        return adapter.validate_python(yaml.safe_load(text) or {})
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{FILE} is not valid YAML: {' '.join(str(error).split())}") from None
    except pydantic.ValidationError as invalid:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in invalid.errors()[:5])
        raise ValueError(
            f"{FILE} has a mistake ({'; '.join(faults)}); "
            "write a recipe's name, below it any GPU that it is for, and below that its keys"
        ) from None


def suitable(recipes: Catalog, gpu: str | None, gpus: int | None) -> list[tuple[str, str, Recipe]]:
    """The name, GPU and content of each recipe that runs on `gpus` of `gpu`. None allows any."""
    return [
        (name, kind, recipe)
        for name, found in sorted(recipes.items())
        for kind, recipe in found.items()
        if (not gpu or kind == (gpu if gpu in found else ANY_GPU))
        and (not gpus or recipe.gpus <= gpus)
    ]


def variants(recipes: Catalog, name: str) -> dict[str, Recipe]:
    if found := recipes.get(trim(name).lower()):
        return found
    hint = suggest(name := name[:80], recipes)
    raise ValueError(f"there is no recipe {name}{hint}; `trtllm-deploy recipes` lists them")


def choose(recipes: Catalog, name: str, gpu: str | None) -> Recipe:
    """Never guesses the GPU: a variant that a later package adds would change the guess."""
    found = variants(recipes, name)
    if recipe := found.get(gpu_key(gpu or "")) or found.get(ANY_GPU):
        return recipe
    remedy = f"`trtllm-deploy recipes --gpu {gpu}` lists those that suit" if gpu else "set gpu"
    raise ValueError(f"{name} is for gpu {' or '.join(found)}; {remedy}")
