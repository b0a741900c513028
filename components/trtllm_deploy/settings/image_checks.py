"""What an image is known not to do on a GPU, said before it is downloaded."""

import re
from dataclasses import dataclass

from ..node.protocol import support
from . import families
from .entries import ModelEntry
from .fields import Findings, image_tag
from .gpus import gpu_named
from .ring_checks import check_ring_image
from .values import block

_KERNELS = ("moe_config", "nvfp4_gemm_config")
_SPARK_PAIR_TAGS = ("1.2.0rc6", "1.3.0rc5", "1.3.0rc12", "1.3.0rc13")  # in NVIDIA's playbooks


@dataclass(frozen=True)
class Hang:
    """One that users have reported upstream."""

    tag: str
    gpu: str
    what: str
    hosts: int = 1  # the fewest with which it happens
    model: str = ""  # a pattern for the names of the models that it affects
    always: bool = False  # otherwise some models work, and it is only a warning


HANGS = (
    Hang("1.3.0rc10", "gb10", "crashes or hangs in NCCL across Sparks", hosts=2, always=True),
    Hang("1.3.0rc15", "gb10", "is known to hang on a Spark while it loads MoE weights"),
    Hang(
        "1.2.0rc6", "gb10", "is known to freeze a Spark with this model", model="nemotron-3-super"
    ),
)


def check_image(entry: ModelEntry, hosts: int, gpu: str | None) -> Findings:
    """`hosts` is how many one replica spans, or 0 if that is not known yet."""
    found, image = Findings(), entry.image or ""
    tag, name = image_tag(image), families.base_name(entry.model)
    for hang in HANGS:
        if (
            (tag, gpu) == (hang.tag, hang.gpu)
            and max(hosts, 1) >= hang.hosts
            and hang.model in name
        ):
            lines = found.errors if hang.always else found.warnings
            lines.append(f"image: {tag} {hang.what}; use 1.3.0rc12")
            return found
    for_ring = hosts == 3 and not check_ring_image(image).errors
    if tag in families.OLD_BUILDS:
        found.warnings.append(f"image: {tag} is an old development build; use 1.3.0rc13")
    elif gpu == "gb10" and hosts > 1 and image and tag not in _SPARK_PAIR_TAGS and not for_ring:
        found.warnings.append(
            "image: NVIDIA's playbooks lack this tag for a pair; if it hangs, use 1.3.0rc12"
        )
    return found


def check_fp4(entry: ModelEntry, gpu: str | None) -> Findings:
    """Goes by the model's name. Preflight's `support` check reads its config."""
    found, card = Findings(), gpu_named(gpu)
    if (
        not card
        or card.fp4
        or not re.search(r"(?<![a-z])(nv)?fp4", families.base_name(entry.model))
    ):
        return found
    if support.is_known(entry.image or ""):
        found.errors.append(
            f"model: in this image FP4 needs Blackwell, not {card.key} (skipChecks: support). "
            + support.FP4_ON_HOPPER
        )
    elif "marlin" not in str([block(entry.options, each) for each in _KERNELS]).lower():
        found.warnings.append(f"model: FP4 may not load on {card.key}. {support.FP4_ON_HOPPER}")
    return found
