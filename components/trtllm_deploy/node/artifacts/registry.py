"""Pulls an image from its registry, with progress in bytes."""

import contextlib
import os
import re

from .. import protocol
from ..host import docker, system
from ..protocol.errors import Failure
from . import progress, transfer

TRIES = 3
# Docker 29.5 fails with this on the attestations that some of NGC's tags list beside the image.
BAD_INDEX = "Incorrect Repository Format"

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SIZE = r"[\d.]+ ?[kMGT]?B"
_LAYER = re.compile(r"([0-9a-f]{12}): (.*)")
_DOWNLOADED = ("Verifying Checksum", "Download complete", "Extracting", "Pull complete")


class Screen:
    """Reads what `docker pull` draws on a terminal. Without one, it prints no byte counts."""

    def __init__(self, layers: dict[str, int]) -> None:
        self._sizes = {digest.partition(":")[2][:12]: size for digest, size in layers.items()}
        self._done: dict[str, int] = {}
        self._rest = ""
        self.messages: list[str] = []  # the lines that are not about a layer

    @property
    def done(self) -> int:
        return sum(self._done.values())

    @property
    def total(self) -> int:
        return sum(self._sizes.values())

    def feed(self, text: str) -> None:
        *lines, self._rest = re.split(r"[\r\n]", self._rest + text)
        for line in filter(None, (_ESCAPE.sub("", each).strip() for each in lines)):
            if found := _LAYER.fullmatch(line):
                self._update(*found.groups())
            else:
                self.messages.append(line)

    def _update(self, layer: str, status: str) -> None:
        if count := re.match(rf"Downloading\b.*?({_SIZE})/({_SIZE})", status):
            self._done[layer] = docker.size_in_bytes(count[1])
            self._sizes.setdefault(layer, docker.size_in_bytes(count[2]))
        elif status.startswith(_DOWNLOADED) and layer in self._sizes:
            self._done[layer] = self._sizes[layer]
        elif status.startswith("Already exists"):
            self._sizes.pop(layer, None)


def manifests(image: str) -> dict[str, docker.Manifest] | None:
    """The image for each architecture, or None where asking has a price.

    Docker Hub counts the manifest of each architecture as one of its few anonymous pulls.
    """
    return None if protocol.registry_of(image) == protocol.DOCKER_HUB else docker.manifests(image)


def pull(image: str) -> None:
    manifest = None
    with contextlib.suppress(Failure):  # the daemon may reach a registry that the client cannot
        manifest = (manifests(image) or {}).get(docker.architecture())
    try:
        _pull(image, manifest.layers if manifest else {})
    except Failure as error:
        if not manifest or BAD_INDEX not in str(error):
            raise
        repository = re.sub(r"(:[^/@]*)?(@.*)?$", "", image, count=1)
        _pull(own := f"{repository}@{manifest.digest}", manifest.layers)
        # The digest's name stays, and goes with the tag. Removing it would remove the tag too.
        system.run("docker", "tag", own, protocol.local_name(image))


def _pull(image: str, layers: dict[str, int]) -> None:
    """A pull that breaks off, as when containerd restarts, is tried again. Docker keeps layers."""
    for _ in range(TRIES):
        screen = Screen(layers)
        if _run(image, screen):
            return
        output = "\n".join(screen.messages)
        if not screen.done or re.search(f"(?i){BAD_INDEX}|no space left", output):
            break
    raise system.failed(f"Pulling {image} failed", output)


def _run(image: str, screen: Screen) -> bool:
    meter, folder = progress.Meter(f"Pulling {image}"), docker.layers_folder()
    reader, writer = os.openpty()
    os.set_blocking(reader, False)

    def finished() -> bool:
        ended = process.poll() is not None
        with contextlib.suppress(BlockingIOError):
            while data := os.read(reader, 1 << 16):
                screen.feed(data.decode(errors="replace"))
        meter.total = screen.total
        return ended

    with (
        os.fdopen(reader, "rb"),
        os.fdopen(writer, "wb") as terminal,
        system.start(["docker", "pull", image], terminal) as process,
    ):
        try:  # While Docker unpacks, the only sign of progress is the disk's free space.
            transfer.follow(meter, finished, lambda: screen.done, lambda: system.free_space(folder))
        finally:
            process.kill()
    return process.returncode == 0
