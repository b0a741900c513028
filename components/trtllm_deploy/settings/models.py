"""The stack file as a whole, and the supervisor's limits."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ..node.protocol import CHECKS
from .access import Gateway, KeyLimits
from .entries import (
    CONTEXT_LENGTH,
    MAX_MODELS,
    TASK,
    ContextLength,
    Eagle3,
    ModelEntry,
    Mount,
    Task,
)
from .fields import (
    AnyCase,
    Count,
    Folder,
    Image,
    Model,
    ModelName,
    Natural,
    Revision,
    Text,
    Word,
    fold,
    suggest,
)
from .gpus import gpu_key, gpu_named
from .hosts import Host
from .monitoring_options import MonitoringOptions, switch_or_block
from .serve import Serve
from .values import Env, Options

OWN_KEYS = ("model", "revision", "speculative", "task", "context_length", "serve", "options")


def _check_name(name: str) -> str:
    for check in CHECKS:
        if fold(check) == fold(name):
            return str(check)
    raise ValueError(f"no such check{suggest(name, CHECKS)}; choose from {', '.join(CHECKS)}")


class Limits(Model):
    """When the supervisor restarts a server, and when it gives up."""

    stall_seconds: Count = Field(
        default=120, description="How long a server may fail to generate before it is restarted."
    )
    silence_seconds: Count = Field(default=1200, description="How long a start may log nothing.")
    start_seconds: Count = Field(default=3600, description="How long a start may take in all.")
    max_restarts: Natural = Field(default=8, description="Restarts in a row before giving up.")


class Settings(Limits):
    """One deployment."""

    _blanks: ClassVar[dict[str, object]] = {"hosts": []}

    hosts: list[Host] = Field(
        min_length=1, description="1 to 64 machines. The first has the endpoint."
    )
    gpu: Annotated[Text, AfterValidator(gpu_key)] | None = Field(
        default=None, description="The GPU model, against which model and hosts are checked."
    )
    ring: bool = Field(
        default=False,
        description="The three hosts are [cabled in a ring](fabric.md#three-sparks-in-a-ring). "
        "`up` finds that out anyway; with this, the first preview checks the image for it.",
    )
    gpus_per_host: Count | None = Field(default=None, description="The GPUs in each host.")
    recipe: Word | None = Field(
        default=None,
        description="Fills in `model`, `image` and more for the stack's `gpu`; see "
        "[recipes](recipes.md). Your own keys win.",
    )
    image: Image = Field(
        default="",
        description="The TensorRT-LLM image, pinned by tag or digest. Required, unless each of "
        "`models` has its own.",
    )
    model: ModelName = Field(
        default="",
        description="A hub id or its URL, or an absolute folder on the hosts. Set it or `models`.",
    )
    models: list[ModelEntry] = Field(
        default=[],
        max_length=MAX_MODELS,
        description=f"Up to {MAX_MODELS} models behind one endpoint. Each has its own `revision`, "
        "`speculative`, `task`, `contextLength`, `serve` and `options`.",
    )
    revision: Revision | None = Field(default=None, description="`model`'s branch, tag or commit.")
    speculative: Eagle3 | None = Field(default=None, description="An Eagle3 draft model.")
    task: Task = Field(default="generate", description=TASK)
    context_length: ContextLength | None = Field(default=None, description=CONTEXT_LENGTH)
    serve: Serve = Field(default_factory=Serve, description="Flags of `trtllm-serve`.")
    options: Options = Field(default={}, description="TensorRT-LLM's own YAML, in its spelling.")
    env: Env = Field(default={}, description="Environment variables for every rank.")
    mounts: list[Mount] = Field(default=[], description="More host paths for the containers.")
    running: bool = Field(default=True, description="`false` frees the GPUs and keeps the rest.")
    expose: Annotated[Literal["loopback", "lan", "open"], AnyCase] = Field(
        default="loopback",
        description="Who can connect: `loopback` (an SSH tunnel), `lan` (whoever has an API key) "
        "or `open` (anyone who can reach the head).",
    )
    gateway: Gateway = Field(default_factory=Gateway, description="The proxy that clients call.")
    keys: list[KeyLimits] = Field(default=[], description="Limits for some of the API keys.")
    monitoring: Annotated[MonitoringOptions | None, BeforeValidator(switch_or_block)] = Field(
        default=None, description="`true`, or a block, for [metrics and alerts](monitoring.md)."
    )
    purge_on_destroy: bool = Field(
        default=False,
        description="`destroy` also removes what this stack downloaded. Needs an `up` first.",
    )
    cache_dir: Folder | None = Field(
        default=None,
        description="Where the weights go, as `HF_HOME`: another disk or a NAS. "
        "Default: `~/.cache/huggingface`.",
    )
    docker_group: bool | None = Field(
        default=None,
        description="Adds the login to the docker group. "
        "Default: on `gb10`, or with `registryPassword`.",
    )
    registry_username: Text = Field(
        default="$oauthtoken", description="The login for `registryPassword`; the default is NGC's."
    )
    skip_checks: list[Annotated[str, AfterValidator(_check_name)]] = Field(
        default=[], description="Host checks to switch off, by name."
    )

    @property
    def written(self) -> dict[str, ModelEntry]:
        """Every model, by its keys' prefix, such as "models[0].".

        The top-level `model` is short for one entry, which has no prefix and no name.
        """
        short = ModelEntry.model_construct(name="", **{k: getattr(self, k) for k in OWN_KEYS})
        listed = {f"models[{number}].": each for number, each in enumerate(self.models)}
        return listed or {"": short}

    @property
    def entries(self) -> dict[str, ModelEntry]:
        """The models as they are served, with the stack's defaults."""
        return {
            prefix: entry.over(self.image, self.env, self.mounts).model_copy(
                update={"running": entry.running and self.running}
            )
            for prefix, entry in self.written.items()
        }

    @property
    def known_gpus_per_host(self) -> int | None:
        """A Spark has one, whatever is written."""
        card = gpu_named(self.gpu)
        return 1 if card and card.unified_memory else self.gpus_per_host

    @property
    def has_gateway(self) -> bool:
        """One model is reached at its engine's own port, unless it needs keys or other APIs."""
        return bool(self.models) or self.expose == "lan" or self.gateway.agents

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.model_fields})
