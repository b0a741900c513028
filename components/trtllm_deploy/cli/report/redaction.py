"""Removes secrets from a report: those whose values are known, and whatever looks like one."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, urlsplit

from ...settings.secrets import secret_key

REMOVED = "[removed]"
_FRAGMENT = 6  # the shortest piece of a secret that is looked for
_SHORT = 4  # a shorter value of an ordinary variable is removed only where its name is beside it
_LONG = 8  # a shorter secret is removed only where it is a whole word
_SWITCH = re.compile(r"(?i)[01]?|true|false|yes|no|on|off|none")  # as in USE_TOKEN_CACHE=1
# Where a word starts, also after an escape such as \n or %3D.
_WORD_START = r"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[\dA-F]{2}))"

_SECRET_WORD = (
    r"(?:(?<!tik)token(?!s|izer)|secret|passw(?:or)?d|passphrase|credential|webhook"
    r"|(?:api|access|private|hmac)[_-]?key)"
)
_SECRET_NAME = re.compile(rf"(?i){_SECRET_WORD}|(^|_)(auth|pass|pw)(_|$)|_key$")
_VARIABLE_BLOCKS = ("env", "env_overrides")
# Variables that tune the engine or say where things are. The values of all others are removed.
_HARMLESS_VARIABLE = re.compile(
    r"(?i)(NCCL|UCX|OMPI|CUDA|TLLM|TRT_?LLM|TRITON|(PY)?TORCH\w*|TIKTOKEN|FLASHINFER|HF)_\w+"
    r"|\w+_PROXY|(C|LD_LIBRARY_)?PATH"
)
_CUT = re.compile(r"( ?\.\.\. ?|\n)")  # where a program may have shortened a line
# In each pattern, group 1 is kept and the rest of the match is removed.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"()-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
        r"(://)[^/\s]+(?=@)",
        r"(?i)(\b(?:bearer|authorization\W{1,4}basic) )[\w.~+/=-]{8,}",
        r"\b()(?:hf_\w{20,}|nvapi-[\w-]{20,}|sk-[\w-]{20,})",
        rf"(?i)({_SECRET_WORD}[\w-]{{0,40}}(?:=|[\"']: ?(?=[\"'])))"
        r"(?:\"[^\"\n]*\"|'[^'\n]*'|[^\s&]+)",
        # The engine logs the whole request, prompt included, when it cannot render it in harmony.
        r"(\[E\] (?:\[\w+\] ?)?(?:messages_dict|tools_dict|request): ).*",
    )
]


class Redactor:
    """Give `learn` everything that may name a secret, and only then call `clean`."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._variables: set[str] = set()  # whose values are removed wherever they are assigned

    def add(self, secret: str) -> None:
        """Remembers a value, in each form in which a program might print it."""
        parts = [secret, *re.split(r"[\r\n]|\\n", secret)]
        if re.match(r"\s*https?://[\w.:@-]+[/?]", secret):  # HTTP clients log the path by itself
            url = urlsplit(secret.strip())
            parts += [each for each in (url.path, url.query) if len(each) >= _LONG]
        for part in filter(None, (each.strip().strip("\ufeff\"'") for each in parts)):
            self._known |= {part, json.dumps(part)[1:-1], repr(part)[1:-1]}
            raw = part.encode(errors="replace")
            self._known |= {quote(raw, safe=""), quote_plus(raw), base64.b64encode(raw).decode()}

    def learn(self, document: object) -> None:
        """Finds the secrets in parsed JSON, by the names that they have there."""
        for name, value, is_variable in _named_values(document):
            unknown = is_variable and not _HARMLESS_VARIABLE.fullmatch(name)
            private = is_secret_name(name) or (unknown and len(value) >= _SHORT)
            if private and not _SWITCH.fullmatch(value):
                self.add(value)
            if unknown or (is_variable and private):
                self._variables.add(name)
            for password in re.findall(r"://[^/\s:]*:([^/\s]+)@", value):
                self.add(password)

    def clean(self, document: Any) -> Any:
        """A copy of text, or of parsed JSON, without the secrets."""
        secrets = sorted(self._known, key=len, reverse=True)
        forms = [
            re.escape(each) if len(each) >= _LONG else rf"{_WORD_START}{re.escape(each)}(?![^\W_])"
            for each in secrets
        ]
        known = re.compile("|".join(forms) or "(?!)")
        names = "|".join(map(re.escape, self._variables)) or "(?!)"
        assigned = re.compile(rf"(\b(?:{names})(?:=|[\"']?: ?)[\"']?)[^\s\"',]+")

        def clean_text(text: str) -> str:
            pieces = _CUT.split(known.sub(REMOVED, text))
            text = "".join(_without_fragments(piece, secrets) for piece in pieces)
            for pattern in (assigned, *_PATTERNS):
                text = pattern.sub(rf"\1{REMOVED}", text)
            return text

        return _cleaned(document, clean_text, self._variables)


def is_secret_name(name: str) -> bool:
    return bool(secret_key(name) or _SECRET_NAME.search(name))


def _named_values(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str, bool]]:
    """Each string or number, with its name and whether it is an environment variable."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _named_values(inner, (*path, str(key)))
    elif isinstance(value, list):
        for inner in value:
            yield from _named_values(inner, path)
    elif isinstance(value, str | int):
        is_variable = any(each.lower() in _VARIABLE_BLOCKS for each in path[:-1])
        yield "".join(path[-1:]), str(value), is_variable
        if found := re.fullmatch(r"(?s)(?:--env=)?([A-Za-z_]\w*)=(.+)", str(value)):
            yield found[1], found[2], True  # as in Docker's arguments, or `env` written as a list


def _without_fragments(piece: str, secrets: list[str]) -> str:
    """Removes a secret that was cut: its start at the text's end, or its end at the start."""
    for secret in secrets:
        if len(secret) <= _FRAGMENT or len(piece) < _FRAGMENT:
            break
        start, last = piece.rfind(secret[:_FRAGMENT]), piece.find(secret[-_FRAGMENT:])
        if start >= 0 and secret.startswith(piece[start:]):
            piece = piece[:start] + REMOVED
        if last >= 0 and secret.endswith(piece[: last + _FRAGMENT]):
            piece = REMOVED + piece[last + _FRAGMENT :]
    return piece


def _cleaned(value: Any, clean: Callable[[str], str], variables: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {
            key: REMOVED
            if is_secret_name(key) or key in variables
            else _cleaned(inner, clean, variables)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [_cleaned(inner, clean, variables) for inner in value]
    if isinstance(value, str | int) and (text := clean(str(value))) != str(value):
        return text
    return value
