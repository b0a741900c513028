"""Judges whether a model has all that the engine loads with it, since it can fetch nothing."""

import re
from collections.abc import Iterator

from ..protocol import Finding, Needs, model_config, support, versions
from ..protocol.checkpoint import Checkpoint

_TOKENIZER = re.compile(r"tokenizer|vocab|tiktoken|tekken|spiece")
# The transformers 4 of images before this one knows these types only by the model's own code.
_TRANSFORMERS_5 = "1.3.0rc15"
_OWN_CODE_TYPES = ("minimax_m2", "nemotron-nas", "nemotron_h", "phi4mm")
_TRUST = "Read that code, and set `serve.trustRemoteCode: true`."


def judge(model: Checkpoint, needs: Needs, *, draft: bool) -> Iterator[Finding]:
    """A draft uses its model's tokenizer, and the engine runs its code unasked."""
    yield from _borrowed_code(model, _classes(model.config, "AutoConfig"))
    if draft:
        return
    if not needs.own_tokenizer:
        yield from _tokenizer(model, needs)
    is_native = model.model_type in model_config.DEFAULTS
    if _classes(model.config, "AutoConfig") and not (needs.trusts_code or is_native):
        old = versions.before(versions.image_version(needs.image), _TRANSFORMERS_5)
        sure = old and model.model_type in _OWN_CODE_TYPES
        verb = "needs" if sure else "may need"
        yield Finding("support", f"{model.name} {verb} its own code to load. {_TRUST}", sure)
    if needs.wants_json and (why := support.unguided(model, needs.image)):
        text = f"{model.name} will ignore `response_format`: {why}."
        yield Finding("support", text, blocks=False)


def _tokenizer(model: Checkpoint, needs: Needs) -> Iterator[Finding]:
    classes = _classes(model.tokenizer, "AutoTokenizer")
    if not any(_TOKENIZER.search(name) for name in model.files if "/" not in name):
        yield Finding(
            "support",
            f"{model.name} has no tokenizer. Put its base model's in a folder on every host, add "
            "that to `mounts`, and name it in `serve.flags.tokenizer`.",
        )
    elif needs.trusts_code:
        yield from _borrowed_code(model, classes)
    elif classes:
        sure = "tokenizer.json" not in model.files
        verb = "needs" if sure else "may need"
        text = f"The tokenizer of {model.name} {verb} the model's own code. {_TRUST}"
        yield Finding("support", text, sure)


def _classes(config: dict[str, object], kind: str) -> list[str]:
    """The model's own classes of a kind, each as `module.Class` or `owner/name--module.Class`."""
    mapped = config.get("auto_map")
    named = mapped.get(kind) if isinstance(mapped, dict) else mapped
    return [each for each in (named if isinstance(named, list) else [named]) if type(each) is str]


def _borrowed_code(model: Checkpoint, classes: list[str]) -> Iterator[Finding]:
    for each in classes:
        repository, _, name = each.rpartition("--")
        if repository and repository != model.name:
            yield Finding(
                "support",
                f"{model.name} loads {name} from {repository}, and serving is offline. Copy the "
                f"model and that code into one folder on every host, remove `{repository}--` from "
                "its `auto_map`, and set `model` to the folder.",
            )
