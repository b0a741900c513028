"""Whether an image can serve a checkpoint. Preflight and `recipes --fit` both ask here.

The rules come from the source of TensorRT-LLM 1.3.0rc3, which has all that 1.2 has. A later or
custom image may support more, so for those most findings are only warnings.
"""

import re
from collections.abc import Iterator

from . import versions
from .checkpoint import Checkpoint
from .requirements import Finding

_NAMES = """
    BertForSequenceClassification DeciLMForCausalLM DeepseekV32ForCausalLM DeepseekV3ForCausalLM
    Exaone4ForCausalLM ExaoneMoEForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration
    Glm4MoeForCausalLM GptOssForCausalLM HCXVisionForCausalLM HunYuanDenseV1ForCausalLM
    HunYuanMoEV1ForCausalLM Llama4ForConditionalGeneration LlamaForCausalLM LlavaLlamaModel
    LlavaNextForConditionalGeneration MiniMaxM2ForCausalLM Mistral3ForConditionalGeneration
    MistralForCausalLM MistralLarge3ForCausalLM MixtralForCausalLM MllamaForConditionalGeneration
    NemotronForCausalLM NemotronHForCausalLM NemotronH_Nano_VL_V2 Phi3ForCausalLM Phi4MMForCausalLM
    PixtralForConditionalGeneration Qwen2ForCausalLM Qwen2ForProcessRewardModel Qwen2ForRewardModel
    Qwen2MoeForCausalLM Qwen2VLForConditionalGeneration Qwen2_5_VLForConditionalGeneration
    Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM Qwen3VLForConditionalGeneration
    Qwen3VLMoeForConditionalGeneration SeedOssForCausalLM Starcoder2ForCausalLM
"""
ARCHITECTURES = frozenset(_NAMES.split())
# Added by then, according to upstream's list of models and its tests.
LATER = "1.3.0rc26"
_LATER_ARCHITECTURES = re.compile(r"Gemma4For|GlmMoeDsa|Qwen3_5")
FIRST_UNREAD = "1.3.0rc4"  # from here on, an image may have what these rules lack
_GUIDES_ALL = "1.3.0rc22"  # before it, most multimodal models crash with guided decoding
_ORIGINAL = "Set `model` to the original weights, or to an FP8 or NVFP4 copy by Model Optimizer."
FP4_ON_HOPPER = (
    "Use an FP8 or BF16 `model`, or a recent `image` with `options.moe_config.backend: MARLIN` "
    "and `options.nvfp4_gemm_config.allowed_backends: [marlin]`."
)


def is_known(image: str) -> bool:
    """Whether these rules say all that the image can do."""
    return versions.before(versions.image_version(image), FIRST_UNREAD)


def unguided(model: Checkpoint, image: str) -> str | None:
    """Why the engine would not start with guided decoding, which JSON output needs."""
    if not any(name == "tokenizer.json" or "tiktoken" in name for name in model.files):
        return "it has no tokenizer.json"
    wrapped = model.is_multimodal and not model.architecture.startswith("Llama4")
    if wrapped and not versions.since(versions.image_version(image), _GUIDES_ALL):
        return f"a multimodal model needs the image {_GUIDES_ALL} or later for that"
    return None


def file_format(model: Checkpoint) -> Finding | None:
    """Says so if the files are in a format that no image loads."""
    keys = model.config.keys()
    if {"pretrained_config", "build_config"} <= keys:
        what = "is a built TensorRT engine, which the PyTorch backend cannot load"
    elif {"architecture", "dtype"} <= keys and not model.architecture:
        what = "is a checkpoint for the TensorRT backend, which the PyTorch backend cannot load"
    elif model.weights and "config.json" in model.files:
        return None
    elif "adapter_config.json" in model.files:
        what = "is a LoRA adapter, and not a whole model"
    elif model.weights:
        what = "has no config.json, which TensorRT-LLM needs"
    elif other := re.search(r"\.(gguf|onnx)$", "\n".join(model.files), re.MULTILINE):
        what = f"has its weights only as {other[1].upper()}, which TensorRT-LLM cannot load"
    else:
        what = "has no safetensors or PyTorch weights at its top level"
    return Finding("support", f"{model.name} {what}. {_ORIGINAL}")


def findings(
    model: Checkpoint, image: str, capability: float, *, draft: bool = False
) -> Iterator[Finding]:
    """`capability` is the GPU's compute capability, or 0 if that is unknown."""
    if wrong := file_format(model):
        yield wrong
        return
    name, kind, sure = model.name, model.quantization, is_known(image)
    lacks = f"{image or 'the image'} {'does not' if sure else 'is not known to'} support"
    is_later = versions.since(versions.image_version(image), LATER)
    if is_later and _LATER_ARCHITECTURES.match(model.architecture):
        if model.architecture.startswith("Gemma4") and 0 < capability < 10:
            text = f"{name} is not known to run on a GPU older than Blackwell."
            yield Finding("support", f"{text} If it fails, choose another `model`.", blocks=False)
    elif not model.architecture:
        text = f"The config.json of {name} names no architecture, so the server may not load it."
        yield Finding("support", text, blocks=False)
    elif model.architecture not in ARCHITECTURES and not draft:
        text = f"{name} is a {model.architecture}, an architecture that {lacks}."
        yield Finding("support", f"{text} Use an `image` that has it, or another `model`.", sure)
    if kind and not kind.isupper():
        yield Finding("support", f"{name} is quantised as {kind}, which {lacks}. {_ORIGINAL}", sure)
    elif "NVFP4" in kind and 0 < capability < 10:
        text = f"{name} has NVFP4 weights, which {lacks} on a GPU older than Blackwell."
        yield Finding("support", f"{text} {FP4_ON_HOPPER}", sure)
    elif capability and _beyond_the_gpu(kind, capability):
        text = f"NVIDIA does not list {kind}, the format of {name}, for this GPU."
        yield Finding("support", f"{text} If it fails to load, use a BF16 `model`.", blocks=False)


def _beyond_the_gpu(kind: str, capability: float) -> bool:
    """Goes by the hardware table in TensorRT-LLM's docs, which lags behind its code."""
    if kind == "FP8_BLOCK_SCALES":
        return not 9 <= capability < 12
    return "FP8" in kind and capability < 8.9
