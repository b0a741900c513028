"""Merges a recipe into the user's raw settings, before they are validated. The user's win."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..node.protocol import versions
from . import catalog
from .entries import ModelEntry
from .fields import Findings, fold, trim
from .serve import NAMES
from .values import GUIDED

REMOVE = "none"  # as a user's value, drops what the recipe sets there
# There the word stays, to turn off the default too.
_TURNED_OFF = [
    fold(key) for key in ("serve.toolParser", "serve.reasoningParser", f"options.{GUIDED}")
]
_DRAFT = "options.speculative_config"

# Each group lists the places where one thing can be set. If the user sets one, the recipe's go.
_SAME = [
    *((f"serve.{field}", f"options.{names[-1]}") for field, names in NAMES.items()),
    ("contextLength", "serve.maxSeqLen", "options.max_seq_len"),
    ("serve.kvCacheFraction", "options.kv_cache_config.free_gpu_memory_fraction"),
    ("serve.flags.kv_cache_dtype", "options.kv_cache_config.dtype"),
    ("options.cuda_graph_config.batch_sizes", "options.cuda_graph_config.max_batch_size"),
]
# If the user sets this key, these parts of the recipe no longer fit, and are dropped.
_OUTDATES = {
    "model": ("revision", "contextLength"),
    "gpuMemory": ("serve.kvCacheFraction",),
    "speculative.model": ("speculative.revision",),
    f"{_DRAFT}.speculative_model": (f"{_DRAFT}.speculative_model_dir",),
    f"{_DRAFT}.decoding_type": ("speculative", _DRAFT),
}
# Engine options that `speculative` also sets.
_DRAFT_KEYS = {
    "max_draft_len": "draftLength",
    "speculative_model": "model",
    "speculative_model_dir": "model",
}


@dataclass(frozen=True)
class Used:
    """A recipe that a stack names."""

    name: str
    recipe: catalog.Recipe
    own: frozenset[str]  # the keys that the user set beside it, as `fold` spells them

    @property
    def resized(self) -> bool:
        return any(
            fold(key) in self.own for key in ("serve.tensorParallel", "serve.pipelineParallel")
        )

    def has_set(self, key: str) -> bool:
        return fold(key) not in self.own and _get(self.recipe.settings, key) is not None


def expand(config: Mapping[str, Any], project: str) -> tuple[dict[str, Any], dict[str, Used]]:
    """Fills in each `recipe` of a stack. Also returns them, by a prefix such as "models[0].".

    `project` is the text of the project's own recipes. Raises a ValueError that has a
    "key: remedy" line for each recipe that cannot be had.
    """
    gpu, used, problems = _get(config, "gpu"), {}, []

    def filled(block: Any, prefix: str, env: object = None) -> Any:
        """`env` is the user's top-level one, which reaches an entry of `models`."""
        if not isinstance(block, Mapping) or (name := _get(block, "recipe")) is None:
            return block
        try:
            recipe = catalog.choose(catalog.catalog(project), str(name), gpu and str(gpu))
        except ValueError as error:
            problems.append(f"{prefix}recipe: {error}")
            return block
        used[prefix] = Used(trim(str(name)).lower(), recipe, frozenset(dict(_paths(block))))
        settings = recipe.settings
        for variable in env if isinstance(env, Mapping) else ():
            settings.get("env", {}).pop(trim(variable), None)
        return fill(block, settings)

    if isinstance(entries := _get(config, "models"), list):
        env = _get(config, "env")
        entries = [filled(each, f"models[{n}].", env) for n, each in enumerate(entries)]
        if _get(config, "recipe"):
            problems.append("recipe: with models, each entry has its own; move it into one")
        expanded = {key: entries if fold(key) == "models" else v for key, v in config.items()}
    else:
        expanded = dict(filled(config, ""))
    if problems:
        raise ValueError("\n".join(problems))
    return expanded, used


def attributed(problem: str, used: Mapping[str, Used]) -> str:
    """Says so if a "key: remedy" line is about a key that the user never wrote."""
    key = problem.partition(": ")[0]
    for prefix, each in used.items():
        if key.startswith(prefix) and each.has_set(key.removeprefix(prefix)):
            return f"{problem} (the recipe {each.name} sets it; a key of your own wins)"
    return problem


def check_images(entries: Mapping[str, ModelEntry], used: Mapping[str, Used]) -> Findings:
    """Warns where the user has put an older image under a recipe."""
    found = Findings()
    for prefix, each in used.items():
        first, image = each.recipe.first_image, prefix in entries and entries[prefix].image
        if first and image and versions.before(versions.image_version(image), first):
            found.warnings.append(
                f"{prefix}image: the recipe {each.name} is known to have what it needs from "
                f"{first} on; remove the key to use the recipe's image"
            )
    return found


def sets(config: Mapping[str, Any], project: str, setting: str) -> bool:
    """Whether a recipe has a value for a path such as models[0].serve.maxBatchSize."""
    block = config
    if entry := re.match(r"models\[(\d+)\]\.", setting):
        block, setting = _get(config, "models")[int(entry[1])], setting[entry.end() :]
    bare = {"gpu": _get(config, "gpu"), "recipe": _get(block, "recipe")}
    return _get(expand(bare, project)[0], setting) is not None


def _get(block: Mapping[str, Any], path: str) -> Any:
    return dict(_paths(block)).get(fold(path))


def fill(own: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Merges block by block. The user's keys win, in any spelling; blank ones count as unset."""
    own = copy.deepcopy(dict(own))
    if "speculative" in recipe:
        recipe = {**recipe, "speculative": fill(_take_draft_keys(own), recipe["speculative"])}
    given = dict(_paths(own))
    displaced = {fold(p) for group in _SAME if given.keys() & map(fold, group) for p in group}
    for path in given:  # any other flag, and the option of the same name
        displaced.add(path.replace("serve.flags.", "options.", 1))
        displaced.add(path.replace("options.", "serve.flags.", 1))
    displaced -= given.keys()
    displaced.update(fold(p) for key, old in _OUTDATES.items() if fold(key) in given for p in old)
    if "speculative.model" in given and "speculative" not in recipe:
        displaced.add(fold(_DRAFT))  # the recipe drafts by another method
    return _merge(own, recipe, displaced, "")


def _take_draft_keys(own: dict[str, Any]) -> dict[str, Any]:
    """Removes the user's options that tune the recipe's draft, as keys for `speculative`."""
    draft = _get(own, _DRAFT)
    typed = {fold(key): key for key in draft} if isinstance(draft, dict) else {}
    if not isinstance(draft, dict) or "decodingtype" in typed:
        return {}
    return {to: draft.pop(typed[fold(k)]) for k, to in _DRAFT_KEYS.items() if fold(k) in typed}


def _blank(value: object) -> bool:
    return (trim(value) if isinstance(value, str) else value) in (None, "", {}, "null", "~")


def _paths(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value that is set, with its path in the spelling that `fold` gives."""
    for key, value in block.items():
        if not _blank(value):
            yield prefix + fold(str(key)), value
        if isinstance(value, Mapping):
            yield from _paths(value, f"{prefix}{fold(str(key))}.")


def _merge(
    own: Mapping[str, Any], recipe: Mapping[str, Any], displaced: set[str], prefix: str
) -> dict[str, Any]:
    merged = dict(own)
    spell = trim if prefix == "env." else fold  # variables are case-sensitive
    typed = {spell(key): key for key in own}
    for name, value in recipe.items():
        key, path = typed.get(spell(str(name)), name), prefix + fold(str(name))
        mine = own.get(key)
        if mine == REMOVE and path not in _TURNED_OFF:
            del merged[key]
        elif path in displaced or (path == "options.cudagraphconfig" and key in own and not mine):
            continue  # a blank cuda_graph_config is how CUDA graphs are switched off
        elif isinstance(value, Mapping) and (_blank(mine) or isinstance(mine, Mapping)):
            inner = mine if isinstance(mine, Mapping) else {}
            merged[key] = _merge(inner, value, displaced, f"{path}.")
        elif _blank(mine):
            merged[key] = value
    return merged
