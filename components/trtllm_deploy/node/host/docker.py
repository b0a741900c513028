"""Docker's images and containers, through its command line."""

import json
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import protocol
from ..protocol.errors import Failure
from . import system

LABEL = "trtllm-deploy"
UNPACK_SECONDS = 1800  # `docker run` first unpacks an image whose load was interrupted
_LACKS_LAYERS = re.compile(
    r"(?i)content digest|snapshot .* (does not exist|not found)|extract layer|apply layer"
    r"|no such image|no match for platform"
)


@dataclass(frozen=True)
class Manifest:
    """An image for one architecture, as its registry describes it."""

    digest: str
    layers: dict[str, int]  # the download size of each, by digest


@dataclass(frozen=True)
class Usage:
    """An image's share of the disk."""

    id: str
    tags: list[str]
    size: int  # of the layers that no other image has
    containers: int


def architecture() -> str:
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def manifests(image: str) -> dict[str, Manifest]:
    """Asks the registry. The result is by architecture."""
    done = system.attempt("docker", "manifest", "inspect", "-v", image, seconds=8)
    if done.returncode:
        raise Failure(done.stderr.strip())
    listed, found = json.loads(done.stdout), {}
    for each in listed if isinstance(listed, list) else [listed]:
        layers = (each.get("SchemaV2Manifest") or each["OCIManifest"])["layers"]
        sizes, about = {layer["digest"]: layer["size"] for layer in layers}, each["Descriptor"]
        found[about.get("platform", {}).get("architecture")] = Manifest(about["digest"], sizes)
    return found


def _inspect(image: str) -> Any:
    done = system.attempt("docker", "image", "inspect", image)
    if done.returncode and "no such image" in done.stderr.lower():
        return None
    if done.returncode:
        raise system.failed("Docker does not answer", done.stderr)
    return json.loads(done.stdout)[0]


def fingerprint(image: str) -> str | None:
    """A hash of an image's content. Its id cannot serve: it differs between Docker's stores."""
    if not (found := _inspect(image)):
        return None
    config = [found["Config"].get(key) or None for key in ("Env", "Entrypoint", "Cmd")]
    return protocol.digest(found["Architecture"], found["RootFS"]["Layers"], config)


def identity(image: str) -> str | None:
    return (_inspect(image) or {}).get("Id")


def tags(image: str) -> list[str]:
    return [tag for tag in (_inspect(image) or {}).get("RepoTags") or () if "@" not in tag]


def mounts(folder: Path) -> bool:
    """Whether a running container has this folder mounted."""
    return bool(system.run("docker", "ps", "--quiet", "--filter", f"volume={folder}").strip())


def usage() -> list[Usage]:
    listed = system.run("docker", "system", "df", "-v", "--format", "{{json .Images}}", seconds=600)
    found = {}
    for each in json.loads(listed) or ():  # it shows only the first tag of each
        image, size, users = each["ID"], size_in_bytes(each["UniqueSize"]), each["Containers"]
        found[image] = Usage(image, tags(image), size, int(users) if users.isdecimal() else 0)
    return list(found.values())


def size(image: str) -> int:
    """About as many bytes as `docker save` writes."""
    return int((_inspect(image) or {}).get("Size", 0))


def size_in_bytes(text: str) -> int:
    """Reads a size as Docker prints it, such as 1.5GB. It is 0 for N/A."""
    found = re.match(r"([\d.]+) ?([kMGT]?)B", text)
    return int(float(found[1]) * 1000 ** " kMGT".index(found[2] or " ")) if found else 0


def runs(image: str) -> bool:
    """Runs `true` in the image, with no GPU. False means that the image lacks layers."""
    options = ("--rm", "--network=none", "--env=NVIDIA_VISIBLE_DEVICES=void", "--entrypoint=true")
    command = run_command(f"trtllm-deploy-try-{os.urandom(4).hex()}", *options, "--", image)
    done = system.attempt(*command, seconds=UNPACK_SECONDS)
    if done.returncode == 0 or "executable file not found" in done.stderr:  # as in distroless
        return True
    if _LACKS_LAYERS.search(done.stderr):
        return False
    raise system.failed(f"Docker cannot run {image}", done.stderr)


def layers_folder() -> Path:
    """Where images take their space. The containerd image store ignores Docker's `data-root`."""
    info = json.loads(system.run("docker", "info", "--format", "{{json .}}"))
    in_containerd = ["driver-type", "io.containerd.snapshotter.v1"] in (info["DriverStatus"] or ())
    # A containerd that dockerd started itself has this file, and lives under Docker's root.
    if not in_containerd or Path("/run/docker/containerd/containerd.toml").exists():
        return Path(info["DockerRootDir"])
    config = system.attempt("containerd", "config", "dump").stdout
    found = re.search(r"""^root = ["'](.+)["']$""", config, re.MULTILINE)
    return Path(found[1] if found else "/var/lib/containerd")


def run_command(name: str, *arguments: str) -> list[str]:
    """The start of every `docker run`. The container gets our label, and Docker never pulls."""
    return ["docker", "run", "--name", name, "--label", LABEL, "--pull", "never", *arguments]


def containers(*, ours: bool = True) -> dict[str, str]:
    """The state of each container, by name."""
    only = ["--filter", f"label={LABEL}"] if ours else []
    listing = system.run("docker", "ps", "--all", *only, "--format", "{{.Names}} {{.State}}")
    return dict(line.split() for line in listing.splitlines())


def remove(*names: str) -> None:
    """Kills those of the named containers that are ours, and waits until their names are free."""
    present = [name for name in containers() if name in names]
    if not present or system.attempt("docker", "rm", "--force", *present).returncode == 0:
        return
    # One that was started with --rm may be removing itself.
    if not system.wait(lambda: containers().keys().isdisjoint(names), 60):
        raise Failure(f"Docker cannot remove {', '.join(present)}. Restart Docker, or reboot.")
