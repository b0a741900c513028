"""Cleans `env`, `options` and `serve.flags`, where YAML and Pulumi may change a value's type."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from . import upstream
from .fields import as_text, fold, trim
from .sizes import check_size, located

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,30})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_TEXT_KEY = re.compile(
    r"(.*_)?(dirs?|path|file|name|revision|tokenizer|template|uri|endpoint|model)"
)
_SWITCH_KEY = re.compile(r"(enable|disable|use|allow|is|return|print|skip|trust)_.*|.*_one_model")
_TRUTH = {"true": True, "false": False}
_SWITCHED = {**_TRUTH, "yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
OFF_WORDS = ("none", "off", "false", "no")
GUIDED = "guided_decoding_backend"
_OWNED_ENV = ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_TOKEN_ENV = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_TOKEN")
_SPELLINGS = {fold(name): name for name in upstream.OPTION_NAMES}


def block(options: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = options.get(name)
    return value if isinstance(value, Mapping) else {}


def _safe_text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("remove the NUL or broken Unicode, which no process can be given")
    if re.search(r"\bhf_[A-Za-z0-9]{30,}", text):
        raise ValueError("holds a hub token, and serving is offline: set the secret hfToken")
    return text


def scalar(key: str, value: object) -> object:
    """Restores a value's type. A key that names a path, model or revision always holds text."""
    if _SWITCH_KEY.fullmatch(key) and isinstance(value, str | int):
        value = _SWITCHED.get(trim(str(value)).lower(), value)
    elif _TEXT_KEY.fullmatch(key):
        return _safe_text(str(as_text(value)))
    if isinstance(value, str):
        word = trim(_safe_text(value))
        if not _NUMBER.fullmatch(word):
            return _TRUTH.get(word.lower(), word if re.fullmatch(r"[\w-]+", word) else value)
        value = int(word) if word.lstrip("+-").isdigit() else float(word)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("write a finite number")
    # Pulumi passes an unquoted 1.0 as 1, so a quoted one must also become 1.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def entries(
    block: Mapping[Any, Any], spell: Callable[[str], str], clean: Callable[[str, Any], object]
) -> dict[str, Any]:
    """Cleans and sorts a block. Raises one ValueError, with a ".key: remedy" line per fault."""
    cleaned: dict[str, Any] = {}
    faults = []
    for typed, value in block.items():
        key = spell(trim(str(typed)))
        try:
            if key in cleaned:
                raise ValueError("is given twice, in two spellings: keep one")
            cleaned[key] = clean(_safe_text(key), value)
        except ValueError as error:
            faults += [located(f".{key}", line) for line in str(error).splitlines()]
    if faults:
        raise ValueError("\n".join(faults))
    return dict(sorted(cleaned.items()))


def _variable(name: str, value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("name a variable with letters, digits and _")
    if name in _TOKEN_ENV:
        raise ValueError("serving is offline and needs no token: set the secret hfToken instead")
    if name in _OWNED_ENV:
        raise ValueError("remove it: the deployment serves offline from the cache that it fills")
    text = as_text("" if value is None else value)
    if not isinstance(text, str):
        raise ValueError("write one value, not a list or a block")
    if name.startswith("OMPI_MCA_") and re.search(r"[\"$`\\\n]", text):
        raise ValueError('remove any " $ ` \\ and line break: mpirun hands this value to a shell')
    return _safe_text(text)


def clean_env(env: Mapping[str, object]) -> dict[str, str]:
    """Variables as text. Raise ValueError for those that cannot or must not be set."""
    check_size("env", env)
    return entries(env, str, _variable)


def _option(key: str, value: object) -> object:
    if isinstance(value, Mapping):
        if key == "env_overrides":
            return clean_env(value)
        return clean_options(value) if key in upstream.BLOCKS else entries(value, str, _option)
    if isinstance(value, list | tuple):
        return [_option(key, item) for item in value]
    if key == GUIDED and trim(str(value)).lower() in ("", *OFF_WORDS):
        return None
    if value is None or value in ("null", "~") or (value == "" and key in upstream.BLOCKS):
        return None
    if not isinstance(value, str | int | float):
        raise ValueError("use text, numbers, true or false, lists and blocks only")
    return scalar(key, value)


def _spelling(key: str) -> str:
    return _SPELLINGS.get(fold(key), key)


def clean_options(options: Mapping[str, object]) -> dict[str, Any]:
    """The engine's options with their types restored, and without blank values.

    A null stays where it switches off CUDA graphs, or JSON output.
    """
    check_size("options", options)
    return {
        key: value
        for key, value in entries(options, _spelling, _option).items()
        if value not in (None, "", {}) or key in ("cuda_graph_config", GUIDED)
    }


def block_of(clean: Callable[[Any], object]) -> BeforeValidator:
    """Clean a block, and leave anything else for pydantic to refuse."""
    return BeforeValidator(lambda value: clean(value) if isinstance(value, Mapping) else value)


Options = Annotated[dict[str, Any], AfterValidator(clean_options)]
Env = Annotated[dict[str, str], block_of(clean_env)]
