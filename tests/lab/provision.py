"""Turns a copy of the Debian file system into one Spark or H100 machine, before its first boot."""

import json
import shutil
import uuid
from pathlib import Path

import yaml

from .certificates import SITES, certificates
from .network import LAN_INTERFACE, ROUTER
from .spec import HostSpec
from .system import SOURCE, cached, run, write

PROGRAMS = {
    "nvidia_smi.py": "usr/bin/nvidia-smi",
    "nvidia-container-runtime-hook": "usr/bin/nvidia-container-runtime-hook",
    "adjust_spec.py": "usr/lib/lab/adjust-spec",
    "runc": "usr/local/sbin/runc",
    "udevadm": "usr/local/bin/udevadm",
}
IDLE_UNITS = (
    "systemd-networkd-wait-online.service",
    "NetworkManager-wait-online.service",
    "systemd-logind.service",
    "iperf3.service",
    "ldconfig.service",
    "console-getty.service",
    "getty-static.service",
    "timers.target",
)
GPUS = {
    "spark": {"name": "NVIDIA GB10", "compute_cap": "12.1", "memory_mib": None},
    "h100": {"name": "NVIDIA H100 80GB HBM3", "compute_cap": "9.0", "memory_mib": 81559},
}
MEMORY_KIB = {
    "MemTotal": 127600812,
    "MemFree": 121634816,
    "MemAvailable": 123731968,
    "Buffers": 102400,
    "Cached": 2414592,
    "SwapCached": 0,
    "Shmem": 5428,
    "SReclaimable": 98304,
    "SwapTotal": 16777212,
    "SwapFree": 16777212,
}
MEMINFO = "".join(f"{name + ':':<16}{kib:>9} kB\n" for name, kib in MEMORY_KIB.items())


def provision(root: Path, state: Path, spec: HostSpec) -> None:
    """Fill in the file system, and the folder that the host will see as /var/lib/lab."""
    _identity(root, spec.name)
    _services(root)
    _account(root, spec)
    _hardware(root, state, spec)
    if spec.containerd_store:
        features = {"features": {"containerd-snapshotter": True}}
        write(root / "etc/docker/daemon.json", json.dumps(features))
    if spec.kind == "spark":
        _spark(root)
        write_lan_profile(root, spec)
    else:
        _enable(root, "systemd-networkd.service")
        (root / "etc/systemd/system/NetworkManager.service").symlink_to("/dev/null")


def write_lan_profile(root: Path, spec: HostSpec) -> None:
    """As on DGX OS, netplan hands every interface to NetworkManager."""
    lan = {
        "addresses": [f"{spec.address}/24"],
        "routes": [{"to": "default", "via": ROUTER}],
        "nameservers": {"addresses": [ROUTER]},
    }
    ethernets = {LAN_INTERFACE[spec.kind]: lan}
    config = {"network": {"version": 2, "renderer": "NetworkManager", "ethernets": ethernets}}
    write(root / "etc/netplan/00-installer-config.yaml", yaml.safe_dump(config), 0o600)


def libcuda() -> Path:
    source = SOURCE / "guest/libcuda.c"

    def build(folder: Path) -> None:
        flags = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
        run("gcc", *flags, "-o", folder / "libcuda.so.1", source)

    return cached("libcuda", [source.read_text()], build) / "libcuda.so.1"


def _install(source: str, target: Path) -> None:
    write(target, (SOURCE / "guest" / source).read_text(), 0o755)


def _identity(root: Path, name: str) -> None:
    write(root / "etc/hostname", f"{name}\n")
    write(root / "etc/machine-id", f"{uuid.uuid4().hex}\n", 0o444)
    (root / "var/lib/dbus/machine-id").unlink(missing_ok=True)
    for inherited in (root / "etc/ssh").glob("ssh_host_*"):
        inherited.unlink()
    for kind, bits in (("ed25519", "256"), ("ecdsa", "256"), ("rsa", "2048")):
        key = root / f"etc/ssh/ssh_host_{kind}_key"
        run("ssh-keygen", "-q", "-t", kind, "-b", bits, "-N", "", "-C", f"root@{name}", "-f", key)


def _services(root: Path) -> None:
    names = {"localhost": "127.0.0.1", (root / "etc/hostname").read_text().strip(): "127.0.1.1"}
    write(root / "etc/hosts", "".join(f"{ip} {name}\n" for name, ip in (names | SITES).items()))
    (root / "etc/resolv.conf").unlink(missing_ok=True)
    write(root / "etc/resolv.conf", f"nameserver {ROUTER}\n")  # refuses at once
    write(root / "etc/ssl/certs/ca-certificates.crt", certificates().authority.read_text())
    units = root / "etc/systemd/system"
    for unit in IDLE_UNITS:
        (units / unit).symlink_to("/dev/null")
    shutil.copy(SOURCE / "guest/lab-memory.service", root / "lib/systemd/system")
    _enable(root, "lab-memory.service")


def _enable(root: Path, unit: str) -> None:
    link = root / "etc/systemd/system/multi-user.target.wants" / unit
    link.symlink_to(f"/lib/systemd/system/{unit}")


def _account(root: Path, spec: HostSpec) -> None:
    groups = "sudo,docker" if spec.docker_group else "sudo"
    run("chroot", root, "useradd", "--badname", "-m", "-s", "/bin/bash", "-G", groups, spec.login)
    if spec.sudo_password is None:
        write(root / "etc/sudoers.d/90-login", f"{spec.login} ALL=(ALL) NOPASSWD:ALL\n", 0o440)
    else:
        entry = f"{spec.login}:{spec.sudo_password}\n"
        run("chroot", root, "chpasswd", "--crypt-method", "SHA512", stdin=entry)


def _hardware(root: Path, state: Path, spec: HostSpec) -> None:
    for source, target in PROGRAMS.items():
        _install(source, root / target)
    shutil.copy(libcuda(), root / "usr/lib")
    write(state / "gpus.json", json.dumps([GPUS[spec.kind]] * spec.gpus))
    write(state / "meminfo", MEMINFO)
    write(state / "drop_caches", "", 0o200)
    write(state / "starts.jsonl", "", 0o666)
    (state / "faults").mkdir()


def _spark(root: Path) -> None:
    _install("ibdev2netdev", root / "usr/sbin/ibdev2netdev")
    (root / "usr/bin/ibdev2netdev").symlink_to("../sbin/ibdev2netdev")
    for program in ("ib_write_bw", "ib_write_lat"):
        _install("perftest.py", root / "usr/bin" / program)
    write(root / "etc/lab-port-speed", "200000\n")
    shutil.copy(SOURCE / "guest/lab-port-speed.service", root / "lib/systemd/system")
    _enable(root, "lab-port-speed.service")
    write(root / "etc/dgx-release", 'DGX_NAME="DGX Spark"\nDGX_SWBUILD_VERSION="7.2.3"\n')
    # On a real host NetworkManager's own udev rule, 85-nm-unmanaged.rules, says this. With no udev
    # it would take containers' interfaces off their bridge.
    unmanaged = "[device-containers]\nmatch-device=interface-name:veth*\nmanaged=0\n"
    write(root / "etc/NetworkManager/conf.d/containers.conf", unmanaged)
    devices = ["rdma_cm", *(f"uverbs{index}" for index in range(4))]
    lines = (f"c /dev/infiniband/{device} 0666 - - - 1:3\n" for device in devices)
    write(root / "etc/tmpfiles.d/infiniband.conf", "".join(lines))
