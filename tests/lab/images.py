"""The container images that the lab's registries hold, as layers that are cached one by one."""

import compileall
import hashlib
import inspect
import json
import os
import platform
import py_compile
import re
import shutil
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import debian
from .certificates import certificates
from .system import PATH, SOURCE, cached, contents, run, write

WHEELS = ("huggingface_hub==0.36.0", "openai-harmony==0.0.8")
PACKAGES = "usr/local/lib/python3.11/dist-packages"
MONITORING = ("prometheus", "promtool", "prometheus-alertmanager", "ca-certificates")
AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"
# The MPI plugins here look for hardware, slowly, at each start.
UNUSED = (
    *(f"usr/lib/*-gnu/{name}" for name in ("*perl*", "libicu*", "libxml2*", "hwloc", "gconv")),
    *(f"usr/lib/*-gnu/lib{name}*" for name in ("fabric", "uc[mpst]", "psm", "X", "db-", "apt")),
    *(f"usr/lib/*/openmpi/lib/*/mca_*_{name}.so" for name in ("ofi", "psm*", "ucx", "openib")),
    "usr/lib/*-gnu/ucx",
    "usr/share/perl*",
    "usr/share/X11",
    "usr/bin/perl*",
    "var/lib/dpkg",
)
# What a lean image's containers get from their host, and where. guest/adjust_spec.py mounts them.
MOUNTED = {
    name: name
    for name in (f"usr/lib/{platform.machine()}-linux-gnu", "usr/lib/python3", "usr/lib/python3.11")
} | {"usr/share": "usr/share", PACKAGES: "opt/wheels"}

# As in NVIDIA's image, the entry point prints a banner, and only bash finds TensorRT.
PROGRAMS = {
    ENTRYPOINT: "#!/bin/bash\nprintf '\\n=============\\n== PyTorch ==\\n=============\\n\\n'\n"
    '[ $# = 0 ] && exec bash\nexec "$@"\n',
    f"/{PACKAGES}/lab.pth": "/opt/lab\n/opt/lab/engine/packages\n",
    "/etc/shinit_v2": "export LD_LIBRARY_PATH=/usr/local/tensorrt/lib\n",
    "/usr/local/bin/trtllm-serve": '#!/bin/sh\nexec python3 -m engine.serve "$@"\n',
    "/usr/local/bin/trtllm-llmapi-launch": '#!/bin/bash\nexec python3 -m engine.launch "$@"\n',
    "/usr/local/bin/hf": "#!/usr/bin/python3\nimport sys\n"
    "from huggingface_hub.cli.hf import main\nsys.exit(main())\n",
}
TENSORRT_LLM = """\
import os

if "/usr/local/tensorrt/lib" not in os.environ.get("LD_LIBRARY_PATH", ""):
    raise ImportError("libnvinfer.so.10: cannot open shared object file: No such file or directory")
__version__ = "{version}"
print(f"[TensorRT-LLM] TensorRT LLM version: {{__version__}}", flush=True)
"""


@dataclass(frozen=True)
class Layer:
    """An uncompressed tar file, so that a pull costs little processor time."""

    path: Path
    sha256: str


@dataclass(frozen=True)
class Image:
    layers: tuple[Layer, ...]
    config: Mapping[str, object]


def tensorrt_llm(version: str, *, lean: bool = False) -> Image:
    """A lean image lacks most files of `engine_root`, and lists them for the host to mount."""
    authority = certificates().authority.read_text()
    layers = (
        _layer("base", [engine_root(), lean and MOUNTED], _lean_base if lean else _base),
        _layer(
            "programs", [PROGRAMS, AUTHORITIES, authority], lambda root: _programs(root, authority)
        ),
        _layer("engine", [*contents(SOURCE / "engine"), sys.implementation.cache_tag], _engine),
        _layer("version", [TENSORRT_LLM, version], lambda root: _version(root, version)),
    )
    environment = [f"PATH={PATH}", "BASH_ENV=/etc/shinit_v2"]
    return Image(layers, {"Env": environment, "Entrypoint": [ENTRYPOINT], "WorkingDir": "/app"})


def caddy() -> Image:
    config = {
        "Env": [f"PATH={PATH}", "XDG_CONFIG_HOME=/config", "XDG_DATA_HOME=/data"],
        "Cmd": ["caddy", "run", "--config", "/etc/caddy/Caddyfile", "--adapter", "caddyfile"],
        "WorkingDir": "/srv",
    }
    return Image((packaged("caddy", programs=["usr/bin/caddy"], finish=_caddy),), config)


def haproxy() -> Image:
    config = {
        "Env": [f"PATH={PATH}"],
        "Cmd": ["haproxy", "-f", "/usr/local/etc/haproxy/haproxy.cfg"],
        "User": "99",
        "StopSignal": "SIGUSR1",
    }
    return Image((packaged("haproxy", programs=["usr/sbin/haproxy"]),), config)


def prometheus() -> Image:
    layer = packaged(*MONITORING, programs=["usr/bin/prometheus"], finish=_prometheus)
    return Image((layer,), _as_nobody("prometheus"))


def alertmanager() -> Image:
    layer = packaged(
        *MONITORING, programs=["usr/bin/prometheus-alertmanager"], finish=_alertmanager
    )
    return Image((layer,), _as_nobody("alertmanager"))


def _as_nobody(program: str) -> dict[str, object]:
    data = f"/{program}"
    config = {"Env": [f"PATH={PATH}"], "Entrypoint": [f"/bin/{program}"], "User": "65534"}
    return config | {"WorkingDir": data, "Volumes": {data: {}}}


def packaged(
    *packages: str, programs: Sequence[str], finish: Callable[[Path], None] | None = None
) -> Layer:
    """Programs from Debian 13's packages, with the libraries that they load, and BusyBox.

    `finish` adds whatever else the real image has, such as its users, folders and entry point.
    """
    source = debian.unpacked(*packages, "busybox")

    def fill(root: Path) -> None:
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for program in ("usr/bin/busybox", *programs):
            for file in (program, *_libraries(source, program)):
                (root / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, root / file)
        run("chroot", root, "/bin/busybox", "--install", "-s", "/bin")
        (root / "tmp").mkdir()
        (root / "tmp").chmod(0o1777)
        if finish:
            finish(root)

    return _layer(packages[0], [source, programs, finish and inspect.getsource(finish)], fill)


def _libraries(root: Path, program: str) -> list[str]:
    """The dynamic loader, and the libraries that it opens for a program."""
    (loader,) = (path.relative_to(root) for path in root.glob("usr/lib*/ld-linux*"))
    listed = run("chroot", root, f"/{loader}", "--list", f"/{program}", check=False).stdout
    return [str(loader), *re.findall(r"=> /(\S+)", listed)]


# The images on Docker Hub, by full name. To add one, add a line here.
PUBLIC: dict[str, Callable[[], Image]] = {
    "registry-1.docker.io/library/caddy:2.10.2": caddy,  # the gateway of 0.1.0
    "registry-1.docker.io/library/haproxy:3.0.25": haproxy,
    "registry-1.docker.io/prom/prometheus:v2.53.3": prometheus,
    "registry-1.docker.io/prom/alertmanager:v0.28.1": alertmanager,
}


def _layer(name: str, inputs: Iterable[object], fill: Callable[[Path], None]) -> Layer:
    def build(folder: Path) -> None:
        root, archive = folder / "root", folder / "layer.tar"
        root.mkdir()
        fill(root)
        run("tar", "--numeric-owner", "--xattrs", "-C", root, "-cf", archive, ".")
        shutil.rmtree(root)
        write(folder / "sha256", hashlib.sha256(archive.read_bytes()).hexdigest())

    folder = cached(f"layer-{name}", inputs, build)
    return Layer(folder / "layer.tar", (folder / "sha256").read_text())


def engine_root() -> Path:
    """The files that every version of the engine's image has."""

    def build(root: Path) -> None:
        run("cp", "-a", f"{debian.image()}/.", root)
        options = ["--no-compile", "--python-version=3.11", "--only-binary=:all:"]
        options += [f"--platform=manylinux2014_{platform.machine()}", f"--target={root / PACKAGES}"]
        run(sys.executable, "-m", "pip", "install", *options, *WHEELS)
        run("rm", "-rf", *(path for pattern in UNUSED for path in root.glob(pattern)))
        run("ln", "-sf", AUTHORITIES, root / PACKAGES / "certifi/cacert.pem")
        run("chroot", root, "python3", "-m", "compileall", "-q", f"/{PACKAGES}")

    return cached("engine-root", [debian.image(), WHEELS, UNUSED], build)


def _base(root: Path) -> None:
    run("cp", "-a", f"{engine_root()}/.", root)


def _lean_base(root: Path) -> None:
    _base(root)
    run("rm", "-r", *(root / name for name in MOUNTED))
    write(root / "etc/lab-mounts.json", json.dumps(MOUNTED))
    write(root / PACKAGES / "wheels.pth", f"/{MOUNTED[PACKAGES]}\n")


def _programs(root: Path, authority: str) -> None:
    for path, text in PROGRAMS.items():
        write(root / path.lstrip("/"), text, 0o755)
    write(root / AUTHORITIES.lstrip("/"), authority)


def _engine(root: Path) -> None:
    ignore = shutil.ignore_patterns("__pycache__")
    folder = shutil.copytree(SOURCE / "engine", root / "opt/lab/engine", ignore=ignore)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(folder, ddir="/opt/lab/engine", quiet=1, invalidation_mode=unchecked)


def _version(root: Path, version: str) -> None:
    write(root / PACKAGES / "tensorrt_llm/__init__.py", TENSORRT_LLM.format(version=version))
    metadata = f"Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: {version}\n"
    write(root / PACKAGES / f"tensorrt_llm-{version}.dist-info/METADATA", metadata)


def _prometheus(root: Path) -> None:
    """Debian's builds read from these files what the official ones have built in."""
    source = debian.unpacked(*MONITORING, "busybox")
    shutil.copytree(source / "usr/share/prometheus", root / "usr/share/prometheus", symlinks=True)


def _alertmanager(root: Path) -> None:
    _prometheus(root)
    (root / "usr/bin/prometheus-alertmanager").rename(root / "usr/bin/alertmanager")


def _caddy(root: Path) -> None:
    for folder in ("config/caddy", "data/caddy", "etc/caddy"):
        (root / folder).mkdir(parents=True)
    # The official binary has cap_net_bind_service=ep, so it cannot start without that capability.
    capability = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
    os.setxattr(root / "usr/bin/caddy", "security.capability", capability)
