"""The memory arithmetic of preflight, `gpuMemory` and `recipes --fit`. Sizes are bytes per GPU."""

import math
from dataclasses import dataclass

from .checkpoint import Checkpoint
from .errors import Failure
from .support import ARCHITECTURES
from .units import gigabytes

HEADROOM = 1.1  # times the weights, for activations
RESERVE = 3 << 30  # kept from the KV cache too, for the CUDA context, graphs and workspaces
KV_FRACTION = 0.9  # TensorRT-LLM's default share of the free memory

# Config keys of models whose cache has other parts: Mamba, linear or sparse attention, and so on.
_OTHER_STATE = {
    "hybrid_override_pattern",
    "layers_block_type",
    "full_attention_interval",
    "index_head_dim",
    "block_configs",
    "cross_attention_layers",
}


def needed(weights: int, ranks: int) -> int:
    """What each rank needs to load its part of the weights and run."""
    return round(weights / ranks * HEADROOM)


def left(weights: int, ranks: int, memory: int) -> int:
    """What each rank has free for the KV cache."""
    return max(0, memory - needed(weights, ranks) - RESERVE)


def heads_divide(model: Checkpoint, ranks: int) -> bool:
    """Tensor parallelism gives each rank an equal number of attention heads."""
    return model.number("num_attention_heads") % ranks == 0


def kv_bytes_per_token(
    model: Checkpoint, ranks: int, stages: int = 1, dtype: str = ""
) -> int | None:
    """The KV cache that one token takes on each rank, or None if unknown.

    `ranks` divide the heads and `stages` the layers. `dtype` overrides the checkpoint's own.
    """
    known = model.architecture in ARCHITECTURES or "eagle" in model.architecture.lower()
    if not known or _OTHER_STATE & model.decoder.keys():
        return None
    return _attention_bytes(model, model.number("num_hidden_layers"), ranks, stages, dtype)


def least_kv_bytes_per_token(model: Checkpoint, ranks: int, stages: int, dtype: str) -> int | None:
    """Also for a hybrid model, whose other layers keep a state that does not grow."""
    config, interval = model.decoder, model.number("full_attention_interval")
    layers = str(config.get("hybrid_override_pattern")).count("*")
    layers = layers or (interval and model.number("num_hidden_layers") // interval)
    if layers:
        return _attention_bytes(model, layers, ranks, stages, dtype)
    return kv_bytes_per_token(model, ranks, stages, dtype)


def _attention_bytes(
    model: Checkpoint, layers: int, ranks: int, stages: int, dtype: str
) -> int | None:
    number, heads = model.number, model.number("num_attention_heads")
    if not heads or isinstance(model.decoder.get("num_key_value_heads"), list):  # differs by layer
        return None
    if number("kv_lora_rank"):  # MLA keeps one latent vector, whole on every rank
        values = number("kv_lora_rank") + number("qk_rope_head_dim")
    else:  # keys and values; with more ranks than KV heads, each rank copies one
        kv_heads = math.ceil((number("num_key_value_heads") or heads) / ranks)
        values = 2 * kv_heads * (number("head_dim") or number("hidden_size") // heads)
    return round(math.ceil(layers / stages) * values * kv_value_bytes(model, dtype)) or None


def kv_value_bytes(model: Checkpoint, dtype: str) -> float:
    sizes = {"FP8": 1, "NVFP4": 9 / 16}  # NVFP4 adds a byte of scale to every 16 values
    return sizes.get(dtype.upper()) or sizes.get(str(model.modelopt.get("kv_cache_quant_algo")), 2)


def share_tokens(
    models: list[Checkpoint],
    share: int,
    ranks: int,
    split: int = 1,
    stages: int = 1,
    dtype: str = "",
    given: int = 0,
) -> int:
    """The tokens of KV cache that a share of each GPU leaves beside a model and any draft.

    Of all `ranks`, `split` divide the heads and `stages` the layers. `given` is the user's own
    number, for a model whose cache cannot be sized.
    """
    sizes = [kv_bytes_per_token(each, split, stages, dtype) for each in models]
    if None in sizes and not given:
        raise Failure(
            f"The config of {models[sizes.index(None)].name} does not tell how large its KV cache "
            "is, so it cannot be held to a share. Set `options.kv_cache_config.max_tokens` to a "
            "number that fits, or remove `gpuMemory` and give it a GPU of its own."
        )
    taken = needed(sum(each.weights for each in models), ranks) + RESERVE
    tokens = given if None in sizes else (share - taken) // sum(filter(None, sizes))
    if tokens < 1 or taken > share:
        raise Failure(
            f"{models[0].name} needs {gigabytes(taken)} on each GPU before any KV cache (weights "
            f"+ 10% + {gigabytes(RESERVE)}), and its share is {gigabytes(share)}. "
            "Raise `gpuMemory`, or choose a smaller or quantised `model`."
        )
    return tokens


@dataclass(frozen=True)
class Fit:
    """How a model fits `gpus` GPUs of `memory` bytes each. None stands for unknown."""

    gpus: int
    memory: int
    needed: int
    kv_bytes_per_token: int | None
    kv_tokens: int | None
    kv_tokens_windowed: int | None  # for one sequence, if sliding layers keep only their window

    @property
    def fits(self) -> bool:
        return self.needed <= self.memory and self.kv_tokens != 0


def estimate(model: Checkpoint, gpus: int, memory: int) -> Fit:
    """TensorRT-LLM caches every token in every layer unless `max_attention_window` is set."""
    need, per_token = needed(model.weights, gpus), kv_bytes_per_token(model, gpus)
    if not per_token:
        return Fit(gpus, memory, need, None, None, None)
    tokens = int(left(model.weights, gpus, memory) * KV_FRACTION / per_token)
    return Fit(gpus, memory, need, per_token, tokens, windowed(model, tokens))


def windowed(model: Checkpoint, tokens: int) -> int | None:
    """The longest sequence in a cache of `tokens`, if sliding layers keep only their window."""
    layers, window = model.number("num_hidden_layers"), model.number("sliding_window")
    sliding = str(model.decoder.get("layer_types")).count("sliding_attention")
    if 0 < sliding < layers and 0 < window < tokens:
        return (tokens * layers - window * sliding) // (layers - sliding)
    return None
