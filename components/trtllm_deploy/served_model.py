"""One replica of a model: an OpenAI-compatible server that stays up."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pulumi
from pulumi import Input

from . import endpoint
from ._steps import console
from ._steps.handles import Runtime
from ._steps.inputs import report, when_known
from ._steps.replica import Serving, serve
from ._steps.step import combine
from .endpoint import Lan, Open
from .node import protocol
from .plan import placement
from .plan.placement import Placed
from .settings import Eagle3, Limits, Mount, Serve, entry_of
from .settings.image_checks import check_fp4
from .trtllm_container import TrtllmContainer


class PlacedModel(pulumi.ComponentResource):
    """A replica whose place has been decided and checked, as those of a stack file are."""

    def __init__(self, wanted: Serving, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("trtllm:index:ServedModel", wanted.name, None, opts)
        self.replica = serve(wanted, self)


class ServedModel(PlacedModel):
    """Fetches the weights while the old model serves, then switches, or rolls back and fails.

    Args:
        model: A hub id, or a folder that every host has.
        task: "embed" serves /v1/embeddings in place of chat and completions.
        context_length: The tokens in a prompt and its answer. It sets all that this needs.
        options: TensorRT-LLM's own YAML, in its own spelling.
        expose: For a model with no Endpoint. Default: loopback only, for `tunnel` to reach.
        running: False frees the GPUs and keeps everything else.
        served_as: The name that clients ask an Endpoint for. Models that share a host each need
            one. Replicas with the same name restart one at a time, in the order declared.
        aliases: Other names that clients may ask for.
        gpus: The GPUs on each host, numbered as by nvidia-smi. Default: as many as its ranks need.
        gpu_memory: Its share of each of those GPUs, such as `40GiB`. Default: all of it.
        env: Added to the container's.
        mounts: Added to the container's.
        engine_metrics: Has the engine serve its own Prometheus metrics, for a Monitoring. Turning
            it on restarts the model. Turning it off does not.
    """

    endpoint: pulumi.Output[str]
    """The base URL, which ends in `/v1`."""
    model: pulumi.Output[str]
    """The name to put in requests to that URL."""
    tunnel: pulumi.Output[str]
    """An `ssh -L` line that brings the engine's port to this machine."""
    ca_certificate: pulumi.Output[str] | None = None
    """With TLS, the certificate for clients to trust."""

    def __init__(
        self,
        name: str,
        *,
        container: TrtllmContainer,
        model: Input[str],
        revision: Input[str] | None = None,
        speculative: Input[Eagle3] | None = None,
        task: Literal["generate", "embed"] = "generate",
        context_length: Input[int] | None = None,
        serve: Input[Serve] | None = None,
        options: Input[Mapping[str, Any]] | None = None,
        limits: Input[Limits] | None = None,
        expose: Lan | Open | None = None,
        running: Input[bool] = True,
        served_as: str | None = None,
        aliases: Input[Sequence[Input[str]]] = (),
        gpus: Input[Sequence[Input[int]]] = (),
        gpu_memory: Input[str] | None = None,
        env: Input[Mapping[str, Input[str]]] | None = None,
        mounts: Input[Sequence[Input[Mount]]] = (),
        engine_metrics: bool = False,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        if served_as and expose:
            raise console.refusal(f"{name}: a model with `served_as` is exposed by its Endpoint.")
        arguments = {
            "name": served_as,
            "model": model,
            "revision": revision,
            "aliases": aliases,
            "speculative": speculative,
            "task": task,
            "contextLength": context_length,
            "serve": serve,
            "options": options,
            "running": running,
            "gpus": gpus,
            "gpuMemory": gpu_memory,
            "env": env,
            "mounts": mounts,
        }
        slot, placed = _place(name, container.runtime, served_as or "", arguments)
        wanted = Serving(
            name=name,
            runtime=container.runtime,
            served_as=served_as or "",
            slot=slot,
            placed=placed,
            limits=limits or Limits(),
            has_draft=speculative is not None,
            sizes_cache=gpu_memory is not None and task != "embed",
            is_open=isinstance(expose, Open),
            engine_metrics=engine_metrics,
            independent=isinstance(placed, Placed) and not (opts and opts.depends_on),
        )
        super().__init__(wanted, opts)
        replica = self.replica
        front = endpoint.reach(name, expose, container.runtime.group.head, replica, self)
        self.endpoint, self.ca_certificate = front.url, front.certificate
        self.model = combine(lambda listed, _: str(listed), replica.engine_model, replica.ready)
        self.tunnel = combine(endpoint.tunnel, replica.port, replica.hosts[0].login)
        self.register_outputs(
            {"endpoint": self.endpoint, "model": self.model, "tunnel": self.tunnel}
        )


def _place(
    owner: str, runtime: Runtime, served_as: str, arguments: Mapping[str, Any]
) -> tuple[protocol.Slot, Input[Placed]]:
    """Checks the arguments as a stack file's are checked, and against each host's other models."""
    group = runtime.group
    index = group.head.bookings.next_index(served_as)
    slot = placement.slot_name(served_as, index)

    def place(own: dict[str, Any], image: str, env: dict[str, str], mounts: Any) -> Placed:
        entry = entry_of(own).over(image, env, mounts)
        placed = placement.place(entry, [host.name for host in group.hosts], index)
        found = placement.check(placed, group.head.gpu)
        report(found if "support" in group.head.skip else found + check_fp4(entry, group.head.gpu))
        return placed

    placed = when_known(place, arguments, runtime.image, runtime.env, runtime.mounts)
    checks = [each.bookings.check(owner, slot, placed) for each in group.machines]
    return protocol.Slot(slot), when_known(lambda placed, *_: placed, placed, *checks)
