"""The slow builds: Debian root file systems, which depend only on their package lists."""

from pathlib import Path

from .system import cached, run, say

HOST = (
    "systemd systemd-sysv dbus udev openssh-server sudo docker.io iptables nftables iproute2 "
    "netplan.io curl ca-certificates python3 procps rsync iputils-ping"
)
IMAGE = (
    "openmpi-bin python3 python3-mpi4py python3-yaml openssh-client ca-certificates procps iproute2"
)
UNUSED = ("doc", "man", "info", "locale")


def host() -> Path:
    return _bootstrap("host", "apt", HOST)


def image() -> Path:
    return _bootstrap("image", "essential", IMAGE)


def servers() -> Path:
    """Only unpacked, because installing these packages would start them on this machine."""
    return _bootstrap("servers", "extract", "caddy docker-registry busybox")


def _bootstrap(name: str, variant: str, packages: str) -> Path:
    options = [f"--variant={variant}", f"--include={','.join(packages.split())}"]
    options += [f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in UNUSED]

    def build(folder: Path) -> None:
        say(f"building the {name} file system (once)")
        # A mount namespace keeps a killed build from leaving /dev and /proc mounted in the cache.
        run("unshare", "--mount", "mmdebstrap", *options, "bookworm", folder)

    return cached(f"debian-{name}", options, build)
