"""The GPUs that the checks know. Any other is allowed, and goes unchecked."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """`match` is searched for in the name that nvidia-smi prints; it ignores case."""

    key: str
    match: str
    fp8: bool = True
    fp4: bool = False
    unified_memory: bool = False


GPUS = (
    Gpu("gb10", r"(?i)\bGB10\b", fp4=True, unified_memory=True),
    Gpu("h100", r"(?i)\bH100"),
    Gpu("h200", r"(?i)\bH200"),
    Gpu("b200", r"(?i)\bB200", fp4=True),
    Gpu("rtx-pro-6000", r"(?i)\bRTX.?PRO.?6000", fp4=True),
    Gpu("l40", r"(?i)\bL40\b", fp8=False),
    Gpu("l40s", r"(?i)\bL40S\b", fp8=False),
    Gpu("a6000", r"(?i)\b(RTX)?A6000\b", fp8=False),
    Gpu("a100", r"(?i)\bA100\b", fp8=False),
)


def gpu_key(name: str) -> str:
    """One spelling for "H100", "NVIDIA H100 PCIe" and "h100"."""
    key = re.sub(r"[\s_-]+", "-", name.strip().lower()).removeprefix("nvidia-")
    if key in ("spark", "dgx-spark"):
        return "gb10"
    spellings = (key, key.replace("-", ""))
    return next((g.key for g in GPUS if any(re.search(g.match, s) for s in spellings)), key)


def gpu_named(key: str | None) -> Gpu | None:
    return next((gpu for gpu in GPUS if gpu.key == gpu_key(key or "")), None)
