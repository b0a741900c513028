"""The HTTP process's tokenizer and chat template, which transformers loads."""

import functools
import json
import time
from pathlib import Path
from typing import Any, NoReturn

from . import host, libraries, weights
from .arguments import Arguments
from .host import Fatal, Json, log
from .server import Refusal


class Tokenizer:
    def __init__(self, arguments: Arguments, name: str) -> None:
        self._version, trust = arguments.version, arguments.trusts_remote_code
        loaded = libraries.call(self._version, "tokenizer", name, trust_remote_code=trust)
        self._file, self._special = libraries.ANSWERS / loaded["file"], loaded["special_tokens"]
        given = arguments.values.get("chat_template")
        if given and len(given) < 256 and Path(given).is_file():
            given = Path(given).read_text()
        self.template: str | None = given or loaded["chat_template"]

    @functools.cached_property
    def _backend(self) -> Any:
        return libraries.module(self._version, "tokenizers").Tokenizer.from_file(str(self._file))

    def count(self, text: str) -> int:
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])

    def render(self, template: str | None, **variables: object) -> str:
        """The prompt for `messages`, as apply_chat_template gives it. A test compares the two."""
        if not (template := template or self.template):
            message = "No chat template found for the given tokenizer and tools."
            log(f"Traceback (most recent call last):\nValueError: {message}", "E")
            raise Refusal(message)
        try:
            return str(_compile(self._version, template).render(self._special | variables))
        except Exception as error:
            raise Refusal(str(error)) from None


def named(arguments: Arguments) -> Tokenizer | None:
    """The one that `--tokenizer` names. Failing to load it ends the start."""
    name = arguments.values.get("tokenizer")
    return Tokenizer(arguments, name) if name else None


def of_model(arguments: Arguments) -> Tokenizer | None:
    """Loaded by the model's name as it was given. The server goes on without it."""
    if host.fault("tokenizer-by-id") is not None:
        return Tokenizer(arguments, weights.resolve(arguments, arguments.model))
    try:
        return Tokenizer(arguments, arguments.model)
    except Fatal as error:
        cause = str(error).partition(": ")[2]
        log(f"Failed to load hf tokenizer from {arguments.model}, encounter error: {cause}", "W")
        log(f"Failed to load tokenizer from {arguments.model}", "W")
    if arguments.values.get("guided_decoding_backend"):
        raise Fatal(
            "ValueError: Cannot get the vocabulary of the tokenizer <class 'NoneType'>. "
            "The tokenizer should have a get_vocab method."
        )
    return None


@functools.lru_cache
def _compile(version: str, template: str) -> Any:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Json, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False} | options)

    environment = libraries.module(version, "jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": time.strftime}
    return environment.from_string(template)
