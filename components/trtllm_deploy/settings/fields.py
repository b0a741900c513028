"""The base of the models, and the kinds of value that several of them share."""

import difflib
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo
from pydantic.alias_generators import to_camel

from .sizes import LARGEST_NUMBER, check_size, check_text, located
from .spelling import fold as fold
from .spelling import trim as trim

TWICE = " (twice)"
SALVAGE = "salvage"
LONGEST_NAME = 512  # in bytes, of an image or a hub model, even as an address with a digest
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*).*", re.I)
_IMAGE = re.compile(
    r"(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::\d+)?/)?[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)


@dataclass(frozen=True)
class Findings:
    """Lines of the form "key: what is wrong and what to do"."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(self.errors + other.errors, self.warnings + other.warnings)

    def under(self, prefix: str) -> "Findings":
        return Findings([prefix + e for e in self.errors], [prefix + w for w in self.warnings])


def nearest(name: str, known: Iterable[str]) -> str | None:
    folded = {fold(each): each for each in sorted(known)}
    close = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.66)
    return folded[close[0]] if close else None


def suggest(name: str, known: Iterable[str]) -> str:
    close = nearest(name, known)
    return f" (did you mean {close}?)" if close else ""


def as_text(value: object) -> object:
    """Undo YAML's typing where the text can be recovered."""
    if isinstance(value, float):
        raise ValueError("put the value in quotes: YAML reads 1.10 as the number 1.1")
    if isinstance(value, str) and value.endswith(" 00:00:00 +0000 UTC"):
        raise ValueError("put the value in quotes: Pulumi has read it as a date and added a time")
    return str(value).lower() if isinstance(value, int) else value


def matching(pattern: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(remedy)
        return text

    return AfterValidator(check)


def absolute_path(text: str) -> str:
    if not text.startswith("/") or ":" in text or not text.isprintable():
        raise ValueError("write an absolute path, with no ~, colon or control character")
    check_text(text)
    path = posixpath.normpath("/" + text.lstrip("/"))
    if path == "/":
        raise ValueError("name a folder below /")
    return path


def model_reference(text: str) -> str:
    """A hub id, also from a pasted address, or an absolute folder."""
    if (text := trim(text)).startswith("/"):
        return absolute_path(text)
    check_text(text, LONGEST_NAME)
    if url := _HUB_URL.fullmatch(text):
        text = re.sub(r"/(tree|blob|resolve)/main(/.*)?$", "", url[1])
        if re.search(r"/(tree|blob|resolve|commit)/", text):
            raise ValueError("this address names a revision: write owner/name, and set revision")
    text = text.rstrip("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII) or re.search(r"--|\.\.", text):
        raise ValueError("write a hub id such as nvidia/Qwen3-8B-FP8, or an absolute folder")
    return text


def image_reference(text: str) -> str:
    """An image reference that is pinned by a tag other than `latest`, or by a digest."""
    check_text(text, LONGEST_NAME)
    found = _IMAGE.fullmatch(re.sub(r"^(https?|docker)://", "", trim(text)))
    if not found:
        raise ValueError("write an image as registry/name:tag")
    if found["tag"] in (None, "latest") and not found["digest"]:
        raise ValueError("latest floats, as does an image with no tag: pin a version or a digest")
    return found[0]


def image_tag(image: str) -> str:
    found = _IMAGE.fullmatch(image)
    return (found["tag"] or "") if found else ""


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number, not true or false")
    return value


def _listed(value: object) -> object:
    """Takes `hosts: spark-b` and `gpus: 0,1` as the lists that they stand for."""
    return re.split(r"[\s,]+", str(value)) if type(value) in (str, int) else value


Number = BeforeValidator(_number)
Listed = BeforeValidator(_listed)
AnyCase = BeforeValidator(lambda value: fold(value) if isinstance(value, str) else value)
Text = Annotated[str, BeforeValidator(as_text)]
Word = Annotated[Text, matching(r"\w[\w.-]{0,62}", "use up to 63 of A-Z a-z 0-9 . _ and -")]
Count = Annotated[int, Field(ge=1, le=LARGEST_NUMBER), Number]
Natural = Annotated[int, Field(ge=0, le=LARGEST_NUMBER), Number]
Port = Annotated[int, Field(ge=1, le=65535), Number]
Fraction = Annotated[float, Field(gt=0, lt=1), Number]
Price = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Folder = Annotated[str, AfterValidator(absolute_path)]
Image = Annotated[str, AfterValidator(image_reference)]
ModelName = Annotated[Text, AfterValidator(model_reference)]
Revision = Annotated[Text, matching(r"(?!.*\.\.)\w[\w./-]*", "quote a branch, tag or commit")]


def _tidy(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_tidy(item) for item in value if item not in (None, "")]
    return trim(value) if isinstance(value, str) else value


class Model(pydantic.BaseModel):
    """Takes a key in any spelling, and a blank value as one that was left out.

    With the context SALVAGE, defaults replace bad values, so that the cross-checks can run
    on what is left and one preview reports every mistake.
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        populate_by_name=True,
        hide_input_in_errors=True,
        defer_build=True,
    )
    _blanks: ClassVar[dict[str, object]] = {}

    @classmethod
    def _from_text(cls, text: str) -> object:
        """The block that a one-line form stands for."""
        return text

    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults that depend on other keys."""
        return given

    @pydantic.model_validator(mode="before")
    @classmethod
    def _spell(cls, data: object, info: ValidationInfo) -> object:
        data = cls._from_text(data) if isinstance(data, str) else data
        if not isinstance(data, Mapping):
            return data
        keys = {fold(name): to_camel(name) for name in cls.model_fields}
        given: dict[str, Any] = {}
        for typed, raw in data.items():
            try:
                check_size(str(typed), raw)
            except ValueError as error:
                raise ValueError(located(f".{typed}", error)) from None
            key, value = keys.get(fold(str(typed)), str(typed)), _tidy(raw)
            if value not in (None, "", {}) or key not in keys.values():
                given[key + TWICE if key in given else key] = value
        if info.context == SALVAGE:
            given = {**cls._blanks, **{k: v for k, v in given.items() if k in keys.values()}}
        return cls._complete(given)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _salvage(cls, value: object, check: Callable[[Any], Any], info: ValidationInfo) -> object:
        try:
            valid = check(value)
            for text in valid if isinstance(valid, list) else [valid]:
                if isinstance(text, str):
                    check_text(text)
            return valid
        except ValueError:
            name = str(info.field_name)
            if info.context == SALVAGE and name in cls._blanks:
                return cls._blanks[name]
            if info.context == SALVAGE and not cls.model_fields[name].is_required():
                return cls.model_fields[name].get_default(call_default_factory=True)
            raise
