"""Publishes images by writing docker-registry's storage folder, which needs no Docker daemon."""

import hashlib
import json
import platform
from collections.abc import Mapping
from pathlib import Path

from .images import Image
from .system import write

NATIVE, FOREIGN = ("arm64", "amd64") if platform.machine() == "aarch64" else ("amd64", "arm64")
MEDIA = "application/vnd.docker"


def publish(storage: Path, reference: str, image: Image, architectures: tuple[str, ...]) -> None:
    """Store `repository:tag` as a manifest list. Every architecture gets the same layers."""
    name, tag = reference.split(":")
    repository = _Repository(storage / "docker/registry/v2", name)
    manifests = [
        {**repository.manifest(image, each), "platform": {"architecture": each, "os": "linux"}}
        for each in architectures
    ]
    index = repository.revision("distribution.manifest.list.v2+json", {"manifests": manifests})
    write(repository.folder / "_manifests/tags" / tag / "current/link", str(index["digest"]))


class _Repository:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self.folder = root / "repositories" / name

    def manifest(self, image: Image, architecture: str) -> dict[str, object]:
        layers = [
            self._blob("image.rootfs.diff.tar", layer.sha256, layer.path) for layer in image.layers
        ]
        config = {
            "architecture": architecture,
            "os": "linux",
            "created": "2026-01-01T00:00:00Z",
            "config": image.config,
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
        }
        body = {"config": self._document("container.image.v1+json", config), "layers": layers}
        return self.revision("distribution.manifest.v2+json", body)

    def revision(self, media: str, body: Mapping[str, object]) -> dict[str, object]:
        stored = self._document(
            media, {"schemaVersion": 2, "mediaType": f"{MEDIA}.{media}", **body}
        )
        digest = str(stored["digest"])
        write(self.folder / "_manifests/revisions" / digest.replace(":", "/") / "link", digest)
        return stored

    def _document(self, media: str, document: object) -> dict[str, object]:
        text = json.dumps(document)
        sha256 = hashlib.sha256(text.encode()).hexdigest()
        write(self.root / "documents" / sha256, text)
        return self._blob(media, sha256, self.root / "documents" / sha256)

    def _blob(self, media: str, sha256: str, source: Path) -> dict[str, object]:
        data = self.root / "blobs/sha256" / sha256[:2] / sha256 / "data"
        if not data.exists():
            data.parent.mkdir(parents=True)
            data.symlink_to(source)
        digest = f"sha256:{sha256}"
        write(self.folder / "_layers/sha256" / sha256 / "link", digest)
        return {"mediaType": f"{MEDIA}.{media}", "size": source.stat().st_size, "digest": digest}
