"""Checks that this machine can run the lab, and installs and builds what is missing."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cgroups, debian, images, toolchain
from .certificates import certificates
from .internet import VERSIONS
from .libraries import libraries
from .provision import libcuda
from .system import PATH, run, say
from .vocabulary import vocabulary

# Each package, and a program or file that shows it is there.
PACKAGES = {
    "mmdebstrap": "mmdebstrap",
    "debian-archive-keyring": "/usr/share/keyrings/debian-archive-keyring.gpg",
    "systemd-container": "systemd-nspawn",
    "iproute2": "tc",
    "openssh-client": "ssh-agent",
    "openssl": "openssl",
    "curl": "curl",
    "gcc": "gcc",
    "libc6-dev": "/usr/include/stdio.h",
}


def obstacle() -> str | None:
    """Why the lab cannot run on this machine, if it cannot."""
    if sys.platform != "linux":
        return "the lab needs Linux"
    if os.geteuid() != 0:
        return "the lab needs root"
    if missing := [] if shutil.which("apt-get") else _missing():
        return f"the lab needs apt-get, or else these packages: {', '.join(missing)}"
    if not run("unshare", "--net", "--mount", "true", check=False).ok:
        return "the lab needs to make namespaces, which this container or sandbox forbids"
    if not os.access(cgroups.TREES[0] / "cgroup.subtree_control", os.W_OK):
        return "the lab needs a writable cgroup v2 tree"
    return None


def prepare() -> None:
    """Quick when everything is there. The first time, the slow builds run side by side."""
    if missing := _missing():
        say(f"installing {', '.join(missing)}")
        apt = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300")
        run(*apt, "update", check=False)  # an unrelated source may be broken
        run(*apt, "install", "--yes", "--no-install-recommends", *missing)
    certificates()
    jobs = [toolchain.ensure, debian.host, debian.registry, _engine_images, vocabulary, libcuda]
    jobs += [libraries, *images.PUBLIC.values()]
    with ThreadPoolExecutor(len(jobs)) as pool:
        for job in [pool.submit(job) for job in jobs]:
            job.result()


def _engine_images() -> None:
    for version in VERSIONS:
        images.tensorrt_llm(version)


def _missing() -> list[str]:
    return [
        package
        for package, sign in PACKAGES.items()
        if not (Path(sign).exists() if sign.startswith("/") else shutil.which(sign, path=PATH))
    ]
