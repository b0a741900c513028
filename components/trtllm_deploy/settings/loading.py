"""Turns Pulumi's config into settings, or raises one error that lists every mistake."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args, get_origin

import pydantic
from pydantic.alias_generators import to_camel

from ..node.protocol.errors import Failure
from . import recipe, recipe_gpus, sizes, upstream
from .cross_checks import check_settings
from .entries import ModelEntry
from .fields import SALVAGE, TWICE, Findings, Model, fold, nearest, trim
from .models import Settings
from .monitoring_options import check_webhooks
from .secrets import SECRETS, clean_secret, secret_key
from .serve import NAMES
from .server_checks import notes

Block = TypeVar("Block", bound=Model)

_STRUCTURES = (
    "hosts",
    "models",
    "monitoring",
    "speculative",
    "serve",
    "options",
    "env",
    "mounts",
    "gateway",
    "skipchecks",
)
# A refused value is read as its default. What follows from that alone is not reported as well.
_REFUSED_THEN_MISSING = (
    (r"models\[\d+\]\.load", r"models\[\d+\]\.idleMinutes"),
    (r"hosts\b|gpusPerHost|models\[\d+\]\.(gpus|hosts)", r".*recipe: \S+ is written for"),
    (r"expose:", r"gateway\.listen: needs"),
    (r"hosts\[\d+\]\.fabric", "hosts: no fabric"),
    (r"models\b", "model: is required"),
    (r"models\b", "image: is required"),
    (r"model:|models\[\d+\]\.(name|aliases)", r"keys\[\d+\]\.models"),
)
_MOST_EXPLAINED = 100  # Finding the nearest name for each unknown key takes time.
_BLOCK = "write a block of `key: value` lines, indented below it"
_REMEDIES = {
    "missing": "is required; add it",
    "too_short": "is empty; add an entry",
    "dict_type": _BLOCK,
    "model_type": _BLOCK,
    "list_type": "write a list, with a dash before each entry",
    "string_type": "write one piece of text",
    "int": "write a whole number, with no unit or separators",
    "float": "write a number with a decimal point, such as 0.9",
    "bool": "write true or false",
}


class SettingsError(Failure):
    """The stack's settings cannot be deployed."""


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    secrets: dict[str, str] = field(repr=False)
    warnings: list[str]
    notes: list[str]


def load(config: Mapping[str, str], secret_keys: Collection[str], recipes: str = "") -> Loaded:
    """Reads the project's config: keys without the prefix, and structures as JSON text.

    `recipes` is the text of the project's own recipes.yaml.
    """
    secrets, problems = _read_secrets(config, secret_keys)
    data = _parse_within_limits({k: text for k, text in config.items() if not secret_key(k)})
    hidden = set()
    known = {fold(name) for name in Settings.model_fields}
    for key in [key for key in data if key in secret_keys and fold(key) in known]:
        hidden.add(fold(key))
        del data[key]
        problems.append(
            f"{key}: is or holds a secret, which would be shown and stored in the clear; "
            f"set it without --secret. The secrets are {', '.join(SECRETS)}"
        )
    try:
        data, used = recipe.expand(data, recipes)
    except ValueError as unknown:  # All that the recipe was to set would be reported as missing.
        refuse(problems + str(unknown).splitlines())
    try:
        settings = Settings.model_validate(data)
    except pydantic.ValidationError as invalid:
        for error in invalid.errors()[:_MOST_EXPLAINED]:
            if fold(str(error["loc"][0])) not in hidden:
                problems += _explain(error)
        settings = Settings.model_validate(data, context=SALVAGE)
    settings, too_few = recipe_gpus.assign(settings, used)
    found = Findings(too_few) + recipe.check_images(settings.entries, used)
    found += check_settings(settings, secrets)
    found += check_webhooks(settings.monitoring, secrets)
    again = tuple(
        missing
        for refused, missing in _REFUSED_THEN_MISSING
        if any(re.match(refused, problem) for problem in problems)
    )
    problems += [error for error in found.errors if not any(re.match(m, error) for m in again)]
    refuse([recipe.attributed(problem, used) for problem in problems])
    remarks = [
        f"`trtllm-deploy recipes {each.name}` shows what {prefix}recipe sets. {each.recipe.tested}"
        for prefix, each in used.items()
    ]
    remarks += [
        f"{entry.name}: {note}" if entry.name else note
        for entry in settings.written.values()
        for note in notes(entry)
    ]
    return Loaded(settings, secrets, found.warnings, remarks)


def validated(model: type[Block], arguments: Mapping[str, Any]) -> Block:
    """Checks a component's arguments as the same block of a stack file is checked."""
    try:
        return model.model_validate(arguments)
    except pydantic.ValidationError as invalid:
        problems = (line for error in invalid.errors() for line in _explain(error))
        raise SettingsError("\n".join(problems)) from None


def entry_of(arguments: Mapping[str, Any]) -> ModelEntry:
    """As `validated`, for an entry whose name may be missing."""
    entry = validated(ModelEntry, {**arguments, "name": arguments["name"] or "unnamed"})
    return entry if arguments["name"] else entry.model_copy(update={"name": ""})


def refuse(problems: list[str]) -> None:
    if problems:
        lines = "".join(f"\n  - {problem}" for problem in problems)
        raise SettingsError(f"The stack's settings have {len(problems)} problem(s):{lines}")


def _parse_within_limits(config: Mapping[str, str]) -> dict[str, object]:
    """Refuses oversized settings on their own, since no other check can safely read them."""
    data, problems = {}, []
    try:
        sizes.check_size("", dict.fromkeys(config))
    except ValueError as error:
        refuse([f"config: {error}"])
    for key, text in config.items():
        try:
            data[key] = _parse(key, text)
            sizes.check_size(key, data[key])
        except RecursionError:
            problems.append(f"{key}: {sizes.TOO_DEEP}")
        except ValueError as error:
            problems.append(sizes.located(key, error))
    refuse(problems)
    return data


def _read_secrets(
    config: Mapping[str, str], secret_keys: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    secrets: dict[str, str] = {}
    problems = []
    for typed, value in config.items():
        key = secret_key(typed)
        if key is None or not value.strip("\r\n"):
            continue
        if key in secrets:
            problems.append(f"{key}: is given twice, in two spellings: keep one")
        if typed not in secret_keys:
            problems.append(
                f"{typed}: is stored in the clear; run `pulumi config set --secret {typed}`, "
                "and change the secret if the file was shared"
            )
        try:
            secrets[key] = clean_secret(key, value)
        except ValueError as error:
            secrets[key] = ""
            problems.append(f"{typed}: {error}")
    return secrets, problems


def _parse(key: str, text: str) -> object:
    """Scalars stay text, so that a commit such as 1234567 or 1234e56 survives."""
    if fold(key) not in _STRUCTURES and not text.startswith(("{", "[")):
        return None if trim(text) in ("null", "~") else text
    try:
        return json.loads(trim(text))
    except ValueError:
        return text


def blocks(model: type[Model] = Settings, prefix: str = "") -> Iterator[tuple[str, type[Model]]]:
    """Each model in a stack file, with the prefix of its keys, such as "hosts[]."."""
    yield prefix, model
    for info in model.model_fields.values():
        inner: Any = (get_args(info.annotation) or [info.annotation])[0]
        if isinstance(inner, type(Model)):
            many = "[]" if get_origin(info.annotation) is list else ""
            yield from blocks(inner, f"{prefix}{info.alias}{many}.")


def _explain(error: Mapping[str, Any]) -> list[str]:
    """Rewords a pydantic error for the stack file, without the value, which may be a secret."""
    parts = [f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"] if p != "[key]"]
    key, kind = "".join(parts)[1:], error["type"]
    if key.endswith(TWICE):
        return [f"{key.removesuffix(TWICE)}: is given twice, in two spellings: keep one"]
    if kind == "extra_forbidden":
        parent = re.sub(r"\[\d+\]", "[]", "".join(parts[:-1]) + ".")[1:]
        return [f"{key}: {_unknown_key(parent, error['loc'][-1])}"]
    if kind == "value_error":
        return [sizes.located(key, line) for line in str(error["ctx"]["error"]).splitlines()]
    if kind == "too_long":
        return [f"{key}: has too many entries; give at most {error['ctx']['max_length']}"]
    remedy = _REMEDIES.get(kind) or _REMEDIES.get(kind.partition("_")[0])
    if key == "speculative.method":
        remedy = "write eagle3; other methods go under options.speculative_config"
    return [f"{key}: {remedy or error['msg'].replace('Input should be', 'must be')}"]


def _unknown_key(parent: str, name: str) -> str:
    if secret := secret_key(name):
        return (
            f"secrets are top-level keys; remove it and run `pulumi config set --secret {secret}`"
        )
    keys = {p: [str(f.alias) for f in model.model_fields.values()] for p, model in blocks()}
    keys[""] += SECRETS
    paths = {key: prefix + key for prefix in (*reversed(keys), parent) for key in keys[prefix]}
    for field_name, aliases in {**NAMES, "draft_length": ("max_draft_len",)}.items():
        paths |= dict.fromkeys(set(aliases) - {field_name}, paths[to_camel(field_name)])
    taken = {fold(key) for key in paths}
    paths |= {key: f"options.{key}" for key in upstream.NEWER["options"] if fold(key) not in taken}
    if close := nearest(name, paths):
        return f"no such setting; did you mean {paths[close]}?"
    return f"no such setting; the keys here are {', '.join(keys[parent])}"
