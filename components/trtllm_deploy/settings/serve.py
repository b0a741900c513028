"""The command line of trtllm-serve."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from . import upstream
from .fields import Count, Fraction, Model, Port, Word
from .values import OFF_WORDS, block_of, entries, scalar

OFF = "none"  # turns off what would be there by default

# Each field's flag, then the other names that the same thing has as a flag or an option.
NAMES = {
    "tensor_parallel": ("tp_size", "tensor_parallel_size"),
    "pipeline_parallel": ("pp_size", "pipeline_parallel_size"),
    "expert_parallel": ("ep_size", "moe_expert_parallel_size"),
    "max_num_tokens": ("max_num_tokens",),
    "max_batch_size": ("max_batch_size",),
    "max_seq_len": ("max_seq_len",),
    "kv_cache_fraction": ("kv_cache_free_gpu_memory_fraction", "free_gpu_memory_fraction"),
    "trust_remote_code": ("trust_remote_code",),
    "reasoning_parser": ("reasoning_parser",),
    "tool_parser": ("tool_parser",),
}

# What the deployment has to know or decide, whether it is given as a flag or as an option.
OWNED = {
    name: remedy
    for names, remedy in {
        "host": "set expose instead",
        "port": "set serve.port instead",
        "model": "set the top-level key model instead",
        "revision hf_revision": "set the top-level key revision instead",
        "config extra_llm_api_options": "put the file's content under options instead",
        "tp tp_size tensor_parallel_size": "set serve.tensorParallel instead",
        "pp pp_size pipeline_parallel_size": "set serve.pipelineParallel instead",
        "cp_size context_parallel_size": "remove it: ranks are tensorParallel x pipelineParallel",
        "served_model_name": "remove it: readiness looks for the model under its own name",
        "grpc": "remove it: readiness and recovery need the HTTP API",
    }.items()
    for name in names.split()
}


def _flag_name(typed: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", typed.lstrip("-")).lower()


def _flag(name: str, value: object) -> object:
    if name in OWNED:
        raise ValueError(OWNED[name])
    for field, names in NAMES.items():
        if name in names:
            raise ValueError(f"set serve.{Serve.model_fields[field].alias} instead")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError("write the flag's name as the key, and its value as the value")
    if not isinstance(value, str | int | float) or value == "":
        raise ValueError("give one value, or true for a flag that takes none; quote JSON")
    if value == ":":
        raise ValueError("use another value: mpirun takes a lone colon for a second program")
    return scalar(name, value)


def _parser(name: str) -> str | None:
    """`auto` is our default. The engine's own needs a folder, and fails for a hub id."""
    name = name.lower()
    return None if name == "auto" else OFF if name in OFF_WORDS else name


Parser = Annotated[Word, AfterValidator(_parser)]
Flags = Annotated[
    dict[str, str | int | float | bool], block_of(lambda flags: entries(flags, _flag_name, _flag))
]


class Serve(Model):
    """Flags of `trtllm-serve`. What is not set keeps the engine's default."""

    port: Port = Field(default=8000, description="The engine's port, on the replica's head.")
    tensor_parallel: Count | None = Field(
        default=None, description="`--tp_size`. Default: hosts x GPUs / `pipelineParallel`."
    )
    pipeline_parallel: Count = Field(default=1, description="`--pp_size`.")
    expert_parallel: Count | None = Field(default=None, description="`--ep_size`, for MoE models.")
    max_num_tokens: Count | None = Field(
        default=None, description="Tokens in a batch. Without chunked prefill, also in a prompt."
    )
    max_batch_size: Count | None = Field(default=None, description="Requests in a batch.")
    max_seq_len: Count | None = Field(default=None, description="Tokens in prompt plus answer.")
    kv_cache_fraction: Fraction | None = Field(
        default=None, description="The share of free GPU memory for the KV cache, such as 0.3."
    )
    trust_remote_code: bool = Field(default=False, description="Runs the model's own Python code.")
    reasoning_parser: Parser | None = Field(
        default=None,
        description="Separates reasoning from the answer, such as `qwen3`. "
        "Default: that of a known family of models. `none` turns it off.",
    )
    tool_parser: Parser | None = Field(
        default=None,
        description="Turns tool calls into `tool_calls`, such as `qwen3`. "
        "Default: that of a known family of models. `none` turns it off.",
    )
    flags: Flags = Field(
        default={}, description="Any other flag and its value; `true` for one that takes none."
    )

    def sized(self, hosts: int, gpus_per_host: int | None = None) -> "Serve":
        """Spread the model over all GPUs, unless tensor_parallel says otherwise."""
        spread = max(1, hosts * (gpus_per_host or 1) // self.pipeline_parallel)
        return self.model_copy(update={"tensor_parallel": self.tensor_parallel or spread})

    @property
    def ranks(self) -> int:
        return (self.tensor_parallel or 1) * self.pipeline_parallel

    def arguments(self) -> list[str]:
        """Every flag but the host, the port and the options file."""
        own = {names[0]: getattr(self, field) for field, names in NAMES.items()}
        values = {name: value for name, value in own.items() if value != OFF} | self.flags
        arguments = []
        for name, value in values.items():
            if value is None or value is False or (name in ("tp_size", "pp_size") and value == 1):
                continue
            flag = "--" + (name.replace("_", "-") if name in upstream.DASHED_FLAGS else name)
            arguments += [flag] if value is True else [flag, str(value)]
        return arguments
