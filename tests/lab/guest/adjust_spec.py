#!/usr/bin/python3 -IS
"""Edits a container's OCI specification just before the real runc reads it."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

DRIVER = {
    "/var/lib/lab": ("/lab", "rw"),
    "/usr/lib/lab/libraries": ("/lab-libraries", "rw"),
    "/usr/lib/libcuda.so.1": ("/usr/lib/libcuda.so.1", "ro"),
    "/usr/bin/nvidia-smi": ("/usr/bin/nvidia-smi", "ro"),
}


def lower_limits(process: dict[str, Any]) -> None:
    """A host may lack CAP_SYS_RESOURCE, and then runc cannot grant `--ulimit memlock=-1`."""
    for limit in process.get("rlimits", []):
        most = resource.getrlimit(getattr(resource, limit["type"]))[1]
        if most != resource.RLIM_INFINITY:
            limit["hard"], limit["soft"] = min(limit["hard"], most), min(limit["soft"], most)


def bind(source: str, target: str, mode: str) -> dict[str, Any]:
    return {"type": "bind", "source": source, "destination": target, "options": ["bind", mode]}


def complete_lean_image(spec: dict[str, Any], bundle: Path) -> None:
    if (listed := bundle / spec["root"]["path"] / "etc/lab-mounts.json").exists():
        for source, target in json.loads(listed.read_text()).items():
            spec["mounts"].append(bind(f"/usr/lib/lab/engine-root/{source}", f"/{target}", "ro"))


def inject_driver(spec: dict[str, Any]) -> None:
    hooks = spec.get("hooks", {}).get("prestart", [])
    if any("nvidia-container-runtime-hook" in hook["path"] for hook in hooks):
        spec["mounts"] += [bind(source, *place) for source, place in DRIVER.items()]
        update = {"path": "/usr/bin/nvidia-smi", "args": ["nvidia-smi", "--lab-update-meminfo"]}
        spec["hooks"]["poststop"] = [*(spec["hooks"].get("poststop") or ()), update]


def main(arguments: list[str]) -> None:
    if "--process" in arguments:
        path = Path(arguments[arguments.index("--process") + 1])
    else:
        path = Path(arguments[arguments.index("--bundle") + 1]) / "config.json"
    spec = json.loads(path.read_text())
    lower_limits(spec.get("process", spec))
    inject_driver(spec)
    if "root" in spec:
        complete_lean_image(spec, path.parent)
    path.write_text(json.dumps(spec))


if __name__ == "__main__":
    main(sys.argv[1:])
