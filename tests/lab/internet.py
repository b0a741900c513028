"""The sites that hosts download from, under their real names, behind one uplink."""

import functools
import json
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import cgroups, debian, images, network, registry
from .certificates import SITES, certificates
from .hub import SHARD_BYTES
from .system import SOURCE, STATE, run, spawn, wait_until, write
from .vocabulary import vocabulary

REPOSITORY = "nvidia/tensorrt-llm/release"
VERSIONS = ("1.2.1", "1.3.0rc12", "1.3.0rc13", "1.3.0rc28")
UNVERSIONED_IMAGE = f"nvcr.io/{REPOSITORY}:spark-single-gpu-dev"  # holds 1.2.1
FOREIGN_IMAGE = f"nvcr.io/{REPOSITORY}:1.2.0"  # exists only for another architecture

# The private registry has these versions too.
PRIVATE_REGISTRY = "registry.example.com"
REGISTRY_USER, REGISTRY_PASSWORD = "lab", "lab-registry-password"
PASSWORD_BCRYPT = "$2b$04$Kfr1n6457ynY8AdXIItSV.RU5lDUEriuREP.ro/9VnBFOkfmHyQXm"

FOLDER = STATE / "internet"
HUB_LOG = FOLDER / "hub.jsonl"


@dataclass(frozen=True)
class Internet:
    lean: bool = False

    def start(self) -> None:
        _publish(self.lean)
        for site in ("nvcr.io", "registry-1.docker.io", PRIVATE_REGISTRY):
            _start_registry(site)
        site, tls = "openaipublic.blob.core.windows.net", certificates()
        arguments = (SITES[site], vocabulary().parent.parent, tls.certificate, tls.key)
        _start(site, sys.executable, "-I", SOURCE / "static_site.py", *arguments)
        self.restart_hub()
        for site in SITES:
            _wait_for(site)

    def restart_hub(self, shard_bytes: int = SHARD_BYTES) -> None:
        """Serve weights of another size, which changes every model's commit."""
        site, tls = "huggingface.co", certificates()
        cgroups.remove(f"internet/{site}")
        write(HUB_LOG, "")
        options = [f"--log={HUB_LOG}", f"--shard-bytes={shard_bytes}"]
        options += [f"--cert={tls.certificate}", f"--key={tls.key}"]
        _start(site, sys.executable, "-I", SOURCE / "hub", SITES[site], "443", *options)
        _wait_for(site)

    def hub_requests(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in HUB_LOG.read_text().splitlines()]

    def uplink_bytes(self) -> int:
        """How much the hosts have downloaded so far, with the packets' headers."""
        shown = run(*network.inside("switch"), "ip", "-json", "-stats", "link", "show", "uplink")
        return int(json.loads(shown.stdout)[0]["stats64"]["rx"]["bytes"])

    def throttle(self, megabits: float) -> None:
        """Limit all downloads together to this many megabits a second."""
        shape = ("tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "100ms")
        run(*network.inside("internet"), "tc", "qdisc", "replace", "dev", "eth0", "root", *shape)

    def cut(self) -> None:
        """New connections fail at once, and transfers under way stall."""
        run(*network.inside("switch"), "ip", "link", "set", "uplink", "down")

    def restore(self) -> None:
        """Undo `cut` and `throttle`."""
        run(*network.inside("switch"), "ip", "link", "set", "uplink", "up")
        run(*network.inside("internet"), "tc", "qdisc", "del", "dev", "eth0", "root", check=False)


def _publish(lean: bool) -> None:
    both = (registry.NATIVE, registry.FOREIGN)
    engine = functools.partial(images.tensorrt_llm, lean=lean)

    def publish(name: str, image: images.Image, architectures: tuple[str, ...] = both) -> None:
        site, _, reference = name.partition("/")
        registry.publish(FOLDER / site, reference, image, architectures)

    for version in VERSIONS:
        for site in ("nvcr.io", PRIVATE_REGISTRY):
            publish(f"{site}/{REPOSITORY}:{version}", engine(version))
    publish(UNVERSIONED_IMAGE, engine("1.2.1"))
    publish(FOREIGN_IMAGE, engine("1.2.0"), (registry.FOREIGN,))
    for name, image in images.PUBLIC.items():
        publish(name, image())


def _start_registry(site: str) -> None:
    tls = {"certificate": str(certificates().certificate), "key": str(certificates().key)}
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(FOLDER / site)}},
        "http": {"addr": f"{SITES[site]}:443", "tls": tls},
    }
    if site == PRIVATE_REGISTRY:
        write(FOLDER / "htpasswd", f"{REGISTRY_USER}:{PASSWORD_BCRYPT}\n")
        config["auth"] = {"htpasswd": {"realm": site, "path": str(FOLDER / "htpasswd")}}
    write(FOLDER / f"{site}.yml", json.dumps(config))
    _start(site, debian.registry(), "serve", FOLDER / f"{site}.yml")


def _start(site: str, *argv: str | Path) -> None:
    prefix = [*cgroups.inside(f"internet/{site}"), *network.inside("internet")]
    spawn([*prefix, *argv], FOLDER / f"{site}.log")


def _wait_for(site: str) -> None:
    def listening() -> bool:
        with network.entered("internet"), socket.socket() as probe:
            return probe.connect_ex((SITES[site], 443)) == 0

    wait_until(listening, f"{site} to start: see {FOLDER / site}.log")
