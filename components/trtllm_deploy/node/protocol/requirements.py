"""What preflight checks on a host."""

from dataclasses import dataclass, field

from .sources import Hub, Source, Weights

CHECKS = (
    "gpu",
    "cuda",
    "toolkit",
    "memory",
    "fit",
    "disk",
    "cache",
    "port",
    "model",
    "support",
    "image",
    "rdma",
    "link",
    "smoke",
)
SHAREABLE = 0.9  # of a GPU's memory; the rest is for the driver or, on a GB10, the host


@dataclass(frozen=True)
class Context:
    """The user's `contextLength`, and what decides whether the KV cache can hold it."""

    length: int
    stretched: bool = False  # the engine is told to go past the model's own context
    cached: bool = True  # False if there is no KV cache, or the user shapes it by hand
    stages: int = 1  # of the pipeline
    kv_dtype: str = ""
    kv_fraction: float = 0  # of the free memory; 0 for the engine's default


@dataclass(frozen=True)
class Needs:
    """What one server needs from a host. Whatever is left out is not checked."""

    gpu: str = ""
    gpu_pattern: str = ""  # matches the name that nvidia-smi gives
    gpus: int = 1  # on this host
    nodes: int = 1
    head: bool = True  # the head downloads and listens
    image: str = ""
    private_image: bool = False
    models: list[Source] = field(default_factory=list)  # the model, then any draft
    ports: list[int] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)
    gpu_indices: list[int] = field(default_factory=list)  # default: the first `gpus`
    memory_share: int = 0  # bytes on each GPU; 0 is the whole GPU
    tensor_parallel: int = 0  # the ranks that share the attention heads; 0 if unknown
    custom_loader: bool = False  # not the stock PyTorch backend, so the format is not checked
    cache_tokens: int = 0  # the user's own limit on the KV cache
    on_demand: bool = False  # it has to fit only beside the servers that always run
    context: Context | None = None
    own_tokenizer: bool = False  # the settings name one, or do without
    trusts_code: bool = False  # the model's own Python code may run
    wants_json: bool = False  # guided decoding is on by default, and not by the user's choice

    @property
    def indices(self) -> list[int]:
        return (self.gpu_indices or list(range(self.gpus))) if self.gpus else []


@dataclass(frozen=True)
class Preflight:
    """`servers` has each ServedModel's needs. `needs` is the GpuHost's, with `gpu` and `skip`."""

    needs: Needs
    hub: Hub
    servers: list[Needs] = field(default_factory=list)

    @property
    def all_needs(self) -> list[Needs]:
        return [*self.servers, self.needs]


@dataclass(frozen=True)
class CacheSize:
    """Asks how many tokens of KV cache fit in a server's share of each GPU."""

    model: Weights
    draft: Weights | None
    memory_share: int
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    attention_dp: bool = False
    kv_dtype: str = ""
    cache_tokens: int = 0  # the user's own limit, which is the answer if the config gives none


@dataclass(frozen=True)
class Finding:
    check: str  # its name in `skipChecks`; empty if it cannot be skipped
    text: str
    blocks: bool = True  # otherwise it is a warning

    def __str__(self) -> str:
        first, newline, rest = self.text.partition("\n")
        name = f" (skipChecks: {self.check})" if self.check else ""
        return first + name + newline + rest
