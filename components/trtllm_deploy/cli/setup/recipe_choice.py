"""Offers the recipes that suit a stack, and switches the stack to one."""

import shutil
import time
from functools import partial

from ...node.protocol.errors import Failure
from ...settings.fields import fold
from ...settings.models import OWN_KEYS
from .. import recipes
from ..project import Config
from .terminal import ask, say

# Left in place, these would win over the recipe.
_REPLACED = {fold(key) for key in ("recipe", "image", *OWN_KEYS)}


def offer(config: Config) -> None:
    values = config.values
    context, now = recipes.hardware(values), values.get("recipe") or values.get("model")
    if "models" not in values and recipes.print_list(context):
        question = f"Serve one of these recipes? Its name, or Enter to keep {now}"
        if name := ask(question, partial(recipes.checked, gpu=context.gpu)):
            use(config, name)


def use(config: Config, name: str) -> None:
    """Removes the old model's settings, except its port, after saving a copy of the file."""
    if "models" in config.values:
        raise Failure(f"This stack has `models`. Add `recipe: {name}` to one of its entries.")
    context = recipes.hardware(config.values)
    name = recipes.checked(name, context.gpu)
    if config.values.get("recipe") == name:
        return
    if old := [key for key in config.values if fold(key) in _REPLACED]:
        file = f"Pulumi.{config.stack}.yaml"
        copy = shutil.copy(file, f"{file}.{time.strftime('%Y%m%d-%H%M%S')}.bak")
        say(f"the recipe replaces {', '.join(old)}. The file as it was is {copy}")
        config.remove(*old)
    config.set("recipe", name)
    config.set("serve", {"port": context.port})
