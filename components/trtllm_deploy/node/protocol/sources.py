"""Images and models, and the requests to download or copy them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

DOCKER_HUB = "registry-1.docker.io"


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


@dataclass(frozen=True)
class Weights:
    """A model as it was pinned. A folder has no commit."""

    model: str
    commit: str = ""
    harmony: bool = False
    context: int = field(default=0, compare=False)  # the most tokens that its config allows


@dataclass(frozen=True)
class Send:
    weights: Weights
    peer: str


@dataclass(frozen=True)
class Stored:
    """An image, a model's revision or a compile cache on a host's disk."""

    kind: str  # image, weights or compiled
    name: str
    size: int
    state: str

    IN_USE = "in use"
    HELD = "held"  # for an `up` that has not finished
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
