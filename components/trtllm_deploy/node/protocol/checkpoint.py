"""A model as its file list and config describe it, which is known before any large download."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import model_config
from .model_config import block

_OWN_SCALE = ("su", "longrope", "llama3", "yarn")  # max_position_embeddings includes their factor
_OTHER_INPUTS = {"vision_config", "audio_config", "audio_processor", "vision_tower_cfg"}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    files: dict[str, int]  # sizes in bytes
    config: dict[str, Any]  # config.json
    modelopt: dict[str, Any]  # what NVIDIA's Model Optimizer wrote in hf_quant_config.json
    tokenizer: dict[str, Any] = field(default_factory=dict)  # tokenizer_config.json

    @classmethod
    def read(cls, name: str, files: dict[str, int], fetch: Callable[[str], str]) -> "Checkpoint":
        """`fetch` returns a file's content. A config that is absent or malformed is left empty."""

        def document(file: str) -> dict[str, Any]:
            try:
                return block(json.loads(fetch(file))) if file in files else {}
            except ValueError:
                return {}

        modelopt = block(document("hf_quant_config.json").get("quantization"))
        config, tokenizer = document("config.json"), document("tokenizer_config.json")
        return cls(name, files, config, modelopt, tokenizer)

    @classmethod
    def on_disk(cls, name: str, folder: Path) -> "Checkpoint":
        files = {each.name: each.stat().st_size for each in folder.iterdir() if each.is_file()}
        return cls.read(name, files, lambda file: (folder / file).read_text("utf-8"))

    @property
    def weights(self) -> int:
        """The bytes that TensorRT-LLM loads: the top-level files of the first format it finds."""
        for suffix in (".safetensors", ".bin", ".pth"):
            if found := [name for name in self.files if name.endswith(suffix) and "/" not in name]:
                shards = [name for name in found if "consolidated" not in name]
                return sum(self.files[name] for name in shards or found)
        return 0

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if names and isinstance(names, list) else ""

    @property
    def decoder(self) -> dict[str, Any]:
        """The language model's config, which a multimodal model nests."""
        return model_config.decoder(self.config)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "")

    @property
    def is_multimodal(self) -> bool:
        return not _OTHER_INPUTS.isdisjoint(self.config)

    @property
    def dtype(self) -> str:
        return str(self.decoder.get("dtype") or self.decoder.get("torch_dtype") or "")

    def number(self, key: str) -> int:
        """A count from the decoder's config, or 0 if it gives none."""
        value = self.decoder.get(key)
        return value if type(value) is int and value > 0 else 0

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer, or 0 if the config does not say."""
        rope = block(self.decoder.get("rope_scaling") or self.decoder.get("rope_parameters"))
        factor = rope.get("factor")
        scales = rope.get("type", rope.get("rope_type")) not in _OWN_SCALE
        if not (scales and isinstance(factor, int | float) and 1 < factor < math.inf):
            factor = 1
        return math.ceil(self.number("max_position_embeddings") * factor)

    @property
    def quantization(self) -> str:
        """Model Optimizer's name for the format, such as NVFP4, or else the config's own name.

        The formats that TensorRT-LLM reads from config.json get upper-case names too.
        """
        if self.modelopt:
            return str(self.modelopt.get("quant_algo")).upper()
        given = block(self.decoder.get("quantization_config"))
        method = str(given.get("quant_method", "unnamed")).lower() if given else ""
        if method == "fp8":
            return "FP8_BLOCK_SCALES" if given.get("weight_block_size") else "per-tensor fp8"
        if method == "compressed-tensors":
            group = block(block(given.get("config_groups")).get("group_0"))
            weights = block(group.get("weights"))
            kind = f"{weights.get('num_bits')}-bit {weights.get('strategy')} {method}"
            read = {
                f"8-bit channel {method}": "FP8_PER_CHANNEL_PER_TOKEN",
                f"8-bit block {method}": "FP8_BLOCK_SCALES",
            }
            return read.get(kind, kind)
        return "MXFP4" if method == "mxfp4" else method
