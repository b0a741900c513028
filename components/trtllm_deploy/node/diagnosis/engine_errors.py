"""Known errors of the model, its settings and the memory that it needs."""

from ..protocol.replies import NO_CHAT_TEMPLATE
from .signature import Severity, Signature

TABLE = (
    Signature(
        "host-memory",
        r"NV_ERR_NO_MEMORY|[Oo]ut of memory: Kill|oom-kill"
        r"|stopped answering while loading|went down while the model loaded",
        "The host most likely ran out of memory, which on a Spark the GPU shares.",
        "Stop other workloads, lower `serve.kvCacheFraction`, or set "
        "TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL=1 under `env`. Power-cycle a frozen host.",
    ),
    Signature(
        "gpu-memory",
        r"insufficient GPU memory|(?i:cuda.{0,80}out of memory)|OutOfMemoryError"
        r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUBLAS_STATUS_ALLOC_FAILED",
        "The GPU ran out of memory.",
        "Lower `serve.kvCacheFraction`, `serve.maxNumTokens` or `serve.maxBatchSize`, "
        "stop other GPU processes, or choose a smaller `model`.",
    ),
    Signature(
        "kv-cache-small",
        r"Impossible to fit in any sequence in kvCache",
        "The KV cache cannot hold one sequence.",
        "Raise `serve.kvCacheFraction`, or lower `contextLength`.",
    ),
    Signature(
        "shm-full",
        r"(?i)(/dev/shm|\bshm\w*\.(h|cc):\d+|shared memory|sem_open).*no space left on device"
        r"|no space left on device.*/dev/shm",
        "The host's shared memory, /dev/shm, is full.",
        "Look at `df -h /dev/shm` on the host, and remove stale files there.",
    ),
    Signature(
        "disk-full",
        r"(?i)no space left on device|not enough free disk space|disk quota exceeded",
        "The disk is full.",
        "Free some space; `trtllm-deploy gc` shows what takes it.",
    ),
    Signature(
        "option-rejected",
        r"got invalid argument|Extra inputs are not permitted|No such option"
        r"|Invalid decoding type|does not match any of the expected tags|Invalid value for '--",
        "This image's TensorRT-LLM rejects that option.",
        "Correct or remove it under `options`, `serve` or `speculative`, or change `image`.",
    ),
    Signature(
        "long-prompt",
        r"should not exceed max_num_tokens",
        "A prompt is longer than the server takes.",
        "Set `contextLength`.",
        Severity.REQUEST,
    ),
    Signature(
        "beam-search",
        r"is not equal to max_beam_width",
        "With max_beam_width above 1, the engine refuses all but beam search requests.",
        "Remove max_beam_width from `options` and `serve.flags`.",
    ),
    Signature(
        "heads-not-divisible",
        r"heads\W* % \W*[\w.]*tp_size|heads.{0,40}divisible",
        "The model's attention heads do not divide among the ranks.",
        "Choose a `serve.tensorParallel` that divides them.",
    ),
    Signature(
        "port-in-use",
        r"(?i)(bind|errno 98).*address already in use|port is already allocated",
        "Something else holds the port.",
        "Stop what `sudo ss -ltnp` shows on it, or change `serve.port`.",
    ),
    Signature(
        "vocabulary",
        r"loading vocab file|load vocab file|invalid tiktoken vocab file",
        "The harmony vocabulary of gpt-oss is missing or damaged.",
        "Run `pulumi up --refresh`, and keep TIKTOKEN_ENCODINGS_BASE out of `env`.",
    ),
    Signature(
        "hub-refuses",
        r"Cannot access gated repo|GatedRepoError|repository requires approval"
        r"|40[13] Client Error|RepositoryNotFoundError|Invalid (user token|credentials)",
        "The hub refuses the model: it is gated, private or misspelt, or the token is wrong.",
        "Check `model`, accept its terms on the hub, and set the secret `hfToken`.",
    ),
    Signature(
        "no-tokenizer",
        r"Failed to load (hf )?tokenizer from|Couldn't instantiate the backend tokenizer",
        "The model's tokenizer did not load, so the server cannot read a prompt.",
        "Set `serve.trustRemoteCode` if it has code of its own, or a newer `image`, or name "
        "another folder in `serve.flags.tokenizer`.",
    ),
    Signature(
        "guided-decoding",
        r"no attribute 'vocab_size_padded'|Unsupported tokenizer type"
        r"|Failed to set guided decoder|Guided decoding is not supported",
        "This image cannot guide this model's output, which `response_format` needs.",
        "Set `options.guided_decoding_backend: none`, or a newer `image`.",
    ),
    Signature(
        "weights-damaged",
        r"Cannot find an appropriate cached snapshot|OfflineModeIsEnabled|SafetensorError"
        r"|No such file or directory.*\.safetensors",
        "A file of the model is missing or damaged, and serving is offline.",
        "Run `pulumi up --refresh`. If that finds nothing, delete the model's folder in the cache.",
    ),
    Signature(
        "draft-config",
        r"(no attribute|KeyError:|Required field) 'draft_vocab_size'",
        "The draft model is not an Eagle3 checkpoint, or the image is too old to read it.",
        "Set `speculative.model` to an Eagle3 draft for this model, or set a newer `image`.",
    ),
    Signature(
        "no-chat-template",
        NO_CHAT_TEMPLATE.pattern,
        "The model has no chat template, so it serves /v1/completions and refuses chat.",
        "For chat, set `model` to its instruct version.",
        Severity.WARNING,
    ),
    Signature(
        "model-too-new",
        r"Unknown architecture for AutoModel|does not recognize this architecture"
        r"|is not supported in TRT-LLM yet",
        "This image's TensorRT-LLM does not know the model's architecture.",
        "Set a newer `image`, or another `model`.",
    ),
    Signature(
        "remote-code",
        r"contains custom code which must be executed",
        "The model needs to run code of its own.",
        "If you trust it, set `serve.trustRemoteCode`.",
    ),
    Signature(
        "fp4-unsupported",
        r"Arch unsupported for CUTLASS FP4|(?i:fp4.{0,60}(not|only) supported)",
        "Without Marlin kernels, FP4 checkpoints need a Blackwell GPU.",
        "Set `model` to an FP8 or BF16 checkpoint.",
    ),
    Signature(
        "fp8-block-scales",
        r"(?i)(DeepGEMM|fp8 blockscale gemm) only supports? Hopper",
        "The default MoE kernels for block-scaled FP8 run only on Hopper.",
        "On a B200, set `options.moe_config.backend` to DEEPGEMM. On a Spark or an RTX card, "
        "set `model` to an NVFP4 or BF16 checkpoint.",
    ),
    Signature(
        "moe-backend",
        r"FusedMoE (does not support|requires) SM",
        "That MoE backend does not run on this GPU.",
        "Set moe_config.backend to CUTLASS under `options`.",
    ),
    Signature(
        "triton-compiler",
        r"ptxas fatal",
        "Triton's own ptxas cannot compile for this GPU.",
        "Set TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas under `env`, or a newer `image`.",
    ),
    Signature(
        "image-lacks-gpu",
        r"only supported on SM ?\d|no kernel image is available",
        "The image has no kernels for this model on this GPU.",
        "Set a newer `image`; for gpt-oss on a Spark, release:1.3.0rc13.",
    ),
)
