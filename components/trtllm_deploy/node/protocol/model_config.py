"""What the transformers library makes of a config.json, as far as sizes go.

A file may leave out whatever has its class's default, and Gemma 3's and LLaVA's do. The defaults
are those that transformers 5.5.4 reports.
"""

from typing import Any

_KEYS = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_size",
    "max_position_embeddings",
)
# By model_type. With 0, the value follows from the others.
DEFAULTS = {
    "deepseek_v3": (61, 128, 128, 0, 7168, 4096),
    "gemma3_text": (26, 8, 4, 256, 2304, 131072),
    "gemma4_text": (30, 8, 4, 256, 2304, 131072),
    "glm4_moe": (46, 96, 8, 0, 4096, 131072),
    "gpt_oss": (36, 64, 8, 64, 2880, 131072),
    "llama": (32, 32, 0, 0, 4096, 2048),
    "llama4_text": (48, 40, 8, 128, 5120, 131072),
    "mistral": (32, 32, 8, 0, 4096, 131072),
    "mixtral": (32, 32, 8, 0, 4096, 131072),
    "phi3": (32, 32, 0, 0, 3072, 4096),
    "qwen2": (32, 32, 32, 0, 4096, 32768),
    "qwen2_5_vl_text": (80, 64, 8, 0, 8192, 32768),
    "qwen2_moe": (24, 16, 16, 0, 2048, 32768),
    "qwen3": (32, 32, 32, 128, 4096, 32768),
    "qwen3_5_moe_text": (40, 16, 2, 256, 2048, 32768),
    "qwen3_5_text": (32, 16, 4, 256, 4096, 32768),
    "qwen3_moe": (24, 32, 4, 0, 2048, 32768),
    "qwen3_next": (48, 16, 2, 256, 2048, 32768),
    "qwen3_vl_moe_text": (24, 16, 16, 0, 2048, 128000),
    "qwen3_vl_text": (32, 32, 32, 128, 4096, 128000),
}
_TEXT_TYPES = {"llava_next": "llama", "mistral3": "mistral"}  # others add _text to their own
_NESTED = ("text_config", "llm_config", "language_config")
_SHARED = ("dtype", "torch_dtype", "quantization_config")  # may stand at either level


def block(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def decoder(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's config, which a multimodal model nests, with its defaults."""
    own = str(config.get("model_type"))
    nested = next(filter(None, (block(config.get(key)) for key in _NESTED)), None)
    kind = str(nested.get("model_type") or _TEXT_TYPES.get(own, f"{own}_text")) if nested else own
    defaults = dict(zip(_KEYS, DEFAULTS.get(kind, ()), strict=False))
    shared = {key: config[key] for key in _SHARED if config.get(key)}
    return defaults | (nested or config) | shared
