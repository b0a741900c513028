"""The parsers that turn a known model's text into `tool_calls` and `reasoning_content`.

The engine's own `auto` reads the config from a folder, and fails for a hub id.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..node.protocol import versions
from ..node.protocol.support import LATER
from .serve import Serve

FIRST_IMAGE = "1.2.0"  # earlier ones lack --tool_parser, and most reasoning parsers
OLD_BUILDS = ("gpt-oss-dev", "spark-single-gpu-dev")  # tags from before that


@dataclass(frozen=True)
class Family:
    pattern: str  # searched for in the model's name, in lower case and without its owner
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    first_image: str | None = None  # that is known to have these parsers, if 1.2 does not


# The first match wins. The reasoning parser follows from the chat template: with `qwen3` the model
# opens <think> itself, with `deepseek-r1` the template opens it, and with `nano-v3` the template
# opens it unless a request turns thinking off. A model that never thinks must have none, because
# with one, JSON output begins with a forced <think>.
FAMILIES = (
    Family(r"-base\b|embed|rerank|guard|reward"),
    Family(r"deepseek-r1-(distill|0528-qwen)", None, "deepseek-r1"),
    Family(r"deepseek-r1-0528", "deepseek_v3", "deepseek-r1"),
    Family(r"deepseek-r1", None, "deepseek-r1"),
    Family(r"deepseek-v3\.1", "deepseek_v31"),
    Family(r"deepseek-v3\.2(?!-exp)", "deepseek_v32"),
    Family(r"deepseek-v3(?!\.)", "deepseek_v3"),
    Family(r"nemotron-3-(nano|super|ultra)", "qwen3_coder", "nano-v3"),
    Family(r"qwen3-coder", "qwen3_coder"),
    Family(r"qwen3\.5-(0\.8|2)b", "qwen3_coder"),  # these think only when asked to
    Family(r"qwen3\.[5-8]", "qwen3_coder", "nano-v3"),
    Family(r"qwen3-.*thinking|\bqwq-", "qwen3", "deepseek-r1"),
    Family(r"qwen(3|2\.5)-.*instruct", "qwen3"),
    Family(r"qwen3-", "qwen3", "qwen3"),
    Family(r"kimi-k2-instruct", "kimi_k2"),
    Family(r"kimi-k2-thinking", "kimi_k2", "qwen3"),
    Family(r"glm-4\.[56](?!v)", "glm4", "qwen3", LATER),
    Family(r"glm-(4\.7|5)", "glm47", "nano-v3", LATER),
    Family(r"minimax-m2", "minimax_m2", "deepseek-r1", LATER),
    Family(r"gemma-4-.*-(it|nvfp4)\b", "gemma4", "gemma4", LATER),
)


def base_name(model: str) -> str:
    return model.rpartition("/")[2].lower().replace("_", "-")


def is_harmony(model: str) -> bool:
    """The engine parses the tool calls and reasoning of gpt-oss with no flag."""
    return "gpt-oss" in base_name(model)


def family(model: str, image: str) -> Family | None:
    """None if the name is not known, or the image may lack the family's parsers."""
    version = versions.image_version(image)
    found = next((each for each in FAMILIES if re.search(each.pattern, base_name(model))), None)
    if versions.before(version, FIRST_IMAGE) or image.endswith(OLD_BUILDS):
        return None
    if found and found.first_image and not versions.since(version, found.first_image):
        return None
    return found


def with_parsers(serve: Serve, options: Mapping[str, Any], model: str, image: str) -> Serve:
    """Adds a known family's parsers, where the user has not named one or turned it off."""
    known = family(model, image)
    if not known:
        return serve
    reasoning = None if options.get("reasoning_parser") else known.reasoning_parser
    return serve.model_copy(
        update={
            "tool_parser": serve.tool_parser or known.tool_parser,
            "reasoning_parser": serve.reasoning_parser or reasoning,
        }
    )
