"""Images and models, and the requests to download or copy them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .errors import Failure

DOCKER_HUB = "registry-1.docker.io"
_UNWRITABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")


@dataclass(frozen=True)
class Source:
    """A model on the hub or, if it starts with a slash, in a folder."""

    model: str
    revision: str = "main"

    @property
    def is_folder(self) -> bool:
        return self.model.startswith("/")


@dataclass(frozen=True)
class Hub:
    token: str = field(default="", repr=False)
    env: dict[str, str] = field(default_factory=dict)  # HF_ENDPOINT and proxies
    cache: str = ""  # `cacheDir`; empty for the login's ~/.cache/huggingface


@dataclass(frozen=True)
class Manifest:
    """The files of one commit of a model, with their sizes."""

    model: str
    commit: str
    files: dict[str, int]
    listed: bool = True  # False if the hub did not answer and the files were found in the cache
    revision: str = "main"  # what was asked for

    def size(self, names: Iterable[str]) -> int:
        return sum(self.files[name] for name in names)

    def only(self, names: Iterable[str]) -> "Manifest":
        return replace(self, files={name: self.files[name] for name in names})

    def checked(self) -> "Manifest":
        """Itself, unless a name in it would lead root out of the model's folder."""
        for name in (self.model, self.commit, self.revision, *self.files):
            if {"", ".", ".."} & set(name.split("/")) or _UNWRITABLE.search(name):
                raise Failure(f"The hub lists {name!r} in {self.model}: not a usable path.")
        return self


@dataclass(frozen=True)
class Pull:
    image: str
    peers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Fetch:
    source: Source
    image: str
    hub: Hub
    peers: list[str]
    commit: str = ""  # the one that another host has pinned for this revision


@dataclass(frozen=True)
class Share:
    """Asks the first host that fetches a model to pass it on to the head of another replica."""

    fetch: Fetch
    host: str


@dataclass(frozen=True)
class ShareImage:
    pull: Pull
    host: str


@dataclass(frozen=True)
class Weights:
    """A model as it was pinned. A folder has no commit."""

    model: str
    commit: str = ""
    harmony: bool = False
    context: int = field(default=0, compare=False)  # the most tokens that its config allows


@dataclass(frozen=True)
class Stored:
    """An image, a model's revision or a compile cache on a host's disk."""

    kind: str  # image, weights, partial or compiled
    name: str
    size: int
    state: str

    IN_USE = "in use"
    HELD = "held"  # for an `up` that has not finished
    SHARED = "shared"  # another host or stack uses it, in a folder that both have
    YOURS = "yours"  # we did not fetch it
    UNUSED = "unused"

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Gc:
    remove: list[str]  # the keys of what the user agreed to remove


def registry_of(image: str) -> str:
    server, slash, _ = image.partition("/")
    is_host = slash and any(mark in server for mark in (".", ":", "localhost"))
    return server if is_host and not f".{server}".endswith(".docker.io") else DOCKER_HUB


def local_name(image: str) -> str:
    """A name that survives `docker save` and `load`, as a digest does not."""
    name, _, digest = image.partition("@sha256:")
    if not digest:
        return image
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}{last.partition(':')[0]}:sha256-{digest[:32]}"
