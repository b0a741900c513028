"""One model and how it is served: an entry of `models`, or the arguments of a ServedModel."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..node.protocol import versions
from ..node.protocol.capabilities import Capabilities
from . import families, prompts, upstream
from .fields import (
    AnyCase,
    Count,
    Folder,
    Image,
    Listed,
    Model,
    ModelName,
    Natural,
    Number,
    Revision,
    Text,
    Word,
    fold,
    matching,
    trim,
)
from .precedence import serve_wins
from .serve import OFF, Serve
from .values import Env, Options

MAX_MODELS = 64
_UNITS = {"G": 2**30, "GiB": 2**30, "GB": 10**9, "M": 2**20, "MiB": 2**20, "MB": 10**6}

ServedName = Annotated[
    Text, matching(r"[A-Za-z0-9][\w./:-]{0,99}", "use up to 100 of A-Z a-z 0-9 . _ / : and -")
]

Task = Annotated[Literal["generate", "embed"], AnyCase]
Load = Annotated[
    Literal["always", "onDemand"],
    BeforeValidator(lambda typed: {"ondemand": "onDemand"}.get(fold(str(typed)), fold(str(typed)))),
]


def _tokens(value: object) -> object:
    """Takes 128k and 131,072 as people write them."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3})", "", trim(str(value)).lower())
    if found := re.fullmatch(r"(\d{1,9}) ?([km]?)", text, re.ASCII):
        return int(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]
    raise ValueError("write a number of tokens, such as 32768 or 32k")


ContextLength = Annotated[int, Field(ge=64, le=2**24), BeforeValidator(_tokens)]
CONTEXT_LENGTH = (
    "Tokens in a prompt and its answer, such as `32768` or `32k`. Sets all that this needs, and "
    "is checked against the model and the memory."
)
TASK = "`generate` serves chat and completions, and `embed` serves `/v1/embeddings`."


def _size(value: object) -> str:
    """Spells the unit in one way, so that `40 gib` and `40GiB` are the same."""
    units = {unit.lower(): unit for unit in _UNITS} | {"gi": "GiB", "mi": "MiB"}
    found = re.fullmatch(r"(\d{1,7}(?:\.\d{1,3})?)\s*([a-z]+)", trim(str(value)).lower())
    if not found or found[2] not in units or not float(found[1]):
        raise ValueError("write a size with its unit, such as 40GiB")
    return found[1] + units[found[2]]


class Eagle3(Model):
    """Speculative decoding with an Eagle3 draft model. Other methods go through `options`."""

    method: Annotated[Literal["eagle3"], AnyCase] = Field(
        default="eagle3", description="The only method with a block of its own."
    )
    model: ModelName = Field(description="The draft model: a hub id, or a folder on the hosts.")
    draft_length: Count = Field(default=3, description="Tokens drafted at each step; try 2 to 5.")
    revision: Revision | None = Field(default=None, description="Its branch, tag or commit.")

    def __init__(self, model: str | None = None, **fields: Any) -> None:
        super().__init__(**{"model": model, **fields})

    # Tells pydantic that validation need not go through __init__, which would lose its context.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]


class Mount(Model):
    """A host path in the containers. `source:target[:ro|rw]` is a short form."""

    source: Folder = Field(description="An absolute path on every host.")
    target: Folder = Field(description="The absolute path in the container.")
    read_only: bool = Field(default=True, description="Whether the container may only read it.")

    @classmethod
    def _from_text(cls, text: str) -> object:
        parts = text.split(":")
        if len(parts) < 2 or parts[2:] not in ([], ["ro"], ["rw"]):
            raise ValueError("write source:target, source:target:ro or source:target:rw")
        return {"source": parts[0], "target": parts[1], "readOnly": parts[2:] != ["rw"]}


class ModelEntry(Model):
    """One of several models behind the endpoint."""

    _blanks: ClassVar[dict[str, object]] = {"name": "", "model": ""}

    name: ServedName = Field(description="What clients ask for.")
    model: ModelName = Field(description="A hub id or its URL, or an absolute folder on the hosts.")
    recipe: Word | None = Field(default=None, description="Fills in `model`, `image` and more.")
    aliases: Annotated[list[ServedName], Listed] = Field(
        default=[], max_length=16, description="Other names that clients may ask for."
    )
    hosts: Annotated[list[Word], Listed] = Field(
        default=[], description="The names of the hosts that serve it. Default: all."
    )
    replicas: Count = Field(
        default=1,
        le=64,
        description="Copies that take requests side by side. They split its hosts evenly or, "
        "where there are more replicas than hosts, each host's `gpus`.",
    )
    gpus: Annotated[list[Natural], Listed] = Field(
        default=[],
        max_length=64,
        description="The GPUs on each of its hosts, numbered as by nvidia-smi. "
        "Default: all `gpusPerHost`.",
    )
    gpu_memory: Annotated[str, BeforeValidator(_size)] | None = Field(
        default=None,
        description="Each replica's share of each of its GPUs, such as `40GiB`. "
        "Needed where models share a GPU.",
    )
    image: Image | None = Field(default=None, description="Default: the top-level `image`.")
    revision: Revision | None = Field(default=None, description="Its branch, tag or commit.")
    speculative: Eagle3 | None = Field(default=None, description="An Eagle3 draft model.")
    task: Task = Field(default="generate", description=TASK)
    context_length: ContextLength | None = Field(default=None, description=CONTEXT_LENGTH)
    serve: Serve = Field(
        default_factory=Serve,
        description="Flags of `trtllm-serve`. Default `port`: one from 10000 to 19999 that "
        "follows from `name`.",
    )
    options: Options = Field(default={}, description="TensorRT-LLM's own YAML, in its spelling.")
    env: Env = Field(default={}, description="Added to the top-level `env`.")
    mounts: list[Mount] = Field(default=[], description="Added to the top-level `mounts`.")
    running: bool = Field(default=True, description="`false` frees its GPUs and keeps the rest.")
    load: Load = Field(
        default="always",
        description="With `onDemand` it sleeps until a request asks for it, and needs to fit only "
        "beside the models that always run.",
    )
    idle_minutes: Annotated[float, Field(gt=0, le=10**6), Number] | None = Field(
        default=None,
        description="Puts an on-demand model to sleep once it has been unused for this long. "
        "Default: only when another needs its memory.",
    )

    def over(self, image: str, env: Mapping[str, str], mounts: Sequence[Mount]) -> "ModelEntry":
        """The entry as it is served. Doing this twice changes nothing.

        The image, variables and mounts of the stack or container are its defaults. The flags and
        options get what follows from `context_length` and from the model's family.
        """
        own, image = {mount.target for mount in self.mounts}, self.image or image
        serve, options, generates = self.serve, self.options, self.task == "generate"
        if length := self.context_length:
            serve, options = prompts.with_context(length, serve, options, can_chunk=generates)
        if generates:
            serve = families.with_parsers(serve, options, self.model, image)
        return self.model_copy(
            update={
                "image": image,
                "env": {**env, **self.env},
                "mounts": [*(each for each in mounts if each.target not in own), *self.mounts],
                "serve": serve,
                "options": serve_wins(serve, options)[0],
            }
        )

    @property
    def head_split(self) -> int:
        """The ranks that share the attention heads, and so work on every token together."""
        return 1 if self.options.get("enable_attention_dp") else self.serve.tensor_parallel or 1

    @property
    def on_demand(self) -> bool:
        return self.load == "onDemand"

    @property
    def capabilities(self) -> Capabilities:
        """As far as the settings tell. The model's own context may lower the lengths."""
        serve, options = self.serve, self.options
        sequence = prompts.sequence_limit(serve, options)
        if self.context_length:
            sequence = self.context_length, "contextLength"
        batch = None if prompts.is_chunked(serve, options) else prompts.batch_limit(serve, options)
        prompt = min(filter(None, (sequence, batch)), default=(0, ""))
        harmony = families.is_harmony(self.model) and self.env.get("DISABLE_HARMONY_ADAPTER") != "1"
        reasoning = serve.reasoning_parser or options.get("reasoning_parser")
        version = versions.image_version(self.image or "")
        found = Capabilities(
            task=self.task,
            context_length=sequence[0] if sequence else 0,
            prompt_length=prompt[0],
            limited_by=prompt[1],
            tools=harmony or serve.tool_parser not in (None, OFF),
            reasoning=harmony or reasoning not in (None, OFF),
            messages_api=versions.since(version, upstream.FIRST_MESSAGES_API),
            stretched=self.env.get(prompts.LONG_CONTEXT, "").lower() in ("1", "true", "yes", "y"),
        )
        return found.lowered(*prompts.cache_limit(options))

    @property
    def memory_share(self) -> int:
        """`gpu_memory` in bytes, or 0 for the whole GPU."""
        found = re.fullmatch(r"([\d.]+)(\w+)", self.gpu_memory or "")
        return int(float(found[1]) * _UNITS[found[2]]) if found else 0
