"""Finds a model and reads its config through the real libraries, and checks that it is whole."""

import json
from pathlib import Path

from . import libraries
from .arguments import Arguments
from .host import Fatal, Json, log


def resolve(arguments: Arguments, model: str, revision: str | None = None) -> str:
    """The folder of a model, which is downloaded unless HF_HUB_OFFLINE is set."""
    if Path(model).is_dir():
        return model
    log(f"Downloading model {model} from HuggingFace")
    folder = libraries.call(arguments.version, "download", model, revision=revision)
    log(f"Finished downloading model {model}")
    return str(folder)


def load(arguments: Arguments, folder: Path) -> Json:
    """The model's config, with `bytes` and `fp8_kv_cache`, which come from its other files."""
    trust = arguments.trusts_remote_code
    loaded = libraries.call(arguments.version, "config", str(folder), trust_remote_code=trust)
    config: Json = {key: value for key, value in loaded.items() if value is not None}
    try:
        quantized = folder / "hf_quant_config.json"
        scheme = json.loads(quantized.read_text())["quantization"] if quantized.exists() else {}
        config["fp8_kv_cache"] = scheme.get("kv_cache_quant_algo") == "FP8"
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_text())["weight_map"] if index.exists() else {}
        names = sorted({*shards.values()}) or ["model.safetensors"]
        config["bytes"] = sum(_check_shard(folder / name) for name in names)
    except (OSError, ValueError) as error:
        raise Fatal(f"{type(error).__name__}: {error}") from None
    return config


def _check_shard(path: Path) -> int:
    size = path.stat().st_size
    with path.open("rb") as shard:
        length = int.from_bytes(shard.read(8), "little")
        header = json.loads(shard.read(length)) if 0 < length < size else {}
    ends = [tensor["data_offsets"][1] for tensor in header.values() if "data_offsets" in tensor]
    if not ends or 8 + length + max(ends) != size:
        raise Fatal(
            "safetensors_rust.SafetensorError: Error while deserializing header: "
            f"incomplete metadata, file not fully covered ({path.name})"
        )
    return size
