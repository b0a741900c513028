"""One replica of a model: an OpenAI-compatible server that stays up."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi
from pulumi import Input

from . import endpoint
from ._replica import Replica
from ._steps import handles
from ._steps.delivery import Delivered, Delivery
from ._steps.inputs import field_of, report, shared, when_known
from ._steps.step import Cleanup, Dynamic, Step, combine, stamp
from .endpoint import Lan, Open
from .node import protocol
from .plan import containers, needs, placement, server
from .plan.placement import Placed
from .providers.ready import ReadyProvider
from .settings import Eagle3, Limits, Mount, Serve, check_engine, entry_of, image_version
from .trtllm_container import TrtllmContainer


class _Ready(Dynamic, module="trtllm", name="Ready"):
    model: pulumi.Output[str]
    tokensPerStep: pulumi.Output[float]


class ServedModel(pulumi.ComponentResource):
    """Fetches the weights while the old model serves, then switches, or rolls back and fails.

    Args:
        model: A hub id, or a folder that every host has.
        options: TensorRT-LLM's own YAML, in its own spelling.
        expose: For a model with no Endpoint. Default: loopback only, for `tunnel` to reach.
        running: False frees the GPUs and keeps everything else.
        served_as: The name that clients ask an Endpoint for. Models that share a host each need
            one. Replicas with the same name are changed one at a time, in the order declared.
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
        super().__init__("trtllm:index:ServedModel", name, None, opts)
        if served_as and expose:
            raise pulumi.RunError(f"{name}: a model with `served_as` is exposed by its Endpoint.")
        runtime = container.runtime
        group, head = runtime.group, runtime.group.head.host
        self._prefix, self._container, self._head = name, runtime, head
        self._limits, self._is_open = limits or Limits(), isinstance(expose, Open)
        self._engine_metrics = engine_metrics
        arguments = {
            **{"name": served_as, "model": model, "revision": revision, "aliases": aliases},
            **{"speculative": speculative, "serve": serve, "options": options, "running": running},
            **{"gpus": gpus, "gpuMemory": gpu_memory, "env": env, "mounts": mounts},
        }
        self._placed = placed = self._place(served_as or "", arguments)
        tried = self._try_gpus()
        main, draft = self._deliver(has_draft=speculative is not None)
        identity, staged = self._stage(main, draft)
        tokens = None if gpu_memory is None else self._size_cache(main, draft)
        plan = functools.partial(server.server_of, is_open=self._is_open)
        wanted = when_known(plan, placed, tokens)

        last_ready: dict[str, pulumi.Resource] = shared("replicas", {})
        previous = [last_ready[served_as]] if served_as in last_ready else []
        activate = self._activate(identity, wanted, [*staged, *tried, *previous])
        listed = when_known(server.listed_name, field_of(placed, "entry.model"))
        self.model = combine(lambda listed, _: str(listed), listed, activate.result)
        if running is not False:
            ready = self._prove(listed, activate)
            self.model = ready.model
            if served_as:
                last_ready[served_as] = ready
        port = field_of(placed, "entry.serve.port")
        self.replica = handles.Replica(
            group.hosts,
            self._slot.name,
            port,
            served_as or listed,
            field_of(placed, "entry.aliases"),
            not served_as,
            listed,
            field_of(placed, "entry.running"),
            group.members,
            self.model,
        )
        self._replica = Replica(
            container._hosts,
            self._slot.name,
            port,
            served_as or listed,
            field_of(placed, "entry.aliases"),
            listed,
            field_of(placed, "entry.running"),
            self.model,
            group.members,
        )

        known: list[pulumi.Output[Any]] = [self.model]
        if isinstance(expose, Lan):
            front = endpoint.front(
                name, expose, container._hosts[0], port, parent=self, after=activate, model=listed
            )
            self.ca_certificate = front.result["certificate"] if expose.gateway.tls else None
            known.append(front.id)
        url = combine(functools.partial(endpoint.endpoint, expose), port, head.login)
        self.endpoint = combine(lambda url, *_: str(url), url, *known)
        self.tunnel = combine(endpoint.tunnel, port, head.login)
        self.register_outputs(
            {"endpoint": self.endpoint, "model": self.model, "tunnel": self.tunnel}
        )

    def _place(self, served_as: str, arguments: Mapping[str, Any]) -> Input[Placed]:
        """Checks the arguments as a stack file's are checked, and reserves a slot on each host."""
        container = self._container
        names = [host.name for host in container.group.hosts]
        index = container.group.head.bookings.next_index(served_as)
        self._slot = protocol.Slot(placement.slot_name(served_as, index))

        def place(own: dict[str, Any], image: str, env: dict[str, str], mounts: Any) -> Placed:
            placed = placement.place(entry_of(own).over(image, env, mounts), names, index)
            report(placement.check(placed, container.group.head.gpu), self)
            return placed

        placed = when_known(place, arguments, container.image, container.env, container.mounts)
        reserved = []
        for each in container.group.machines:
            if self._slot.name not in each.bookings._booked:
                reserved.append(each.bookings.check(placed))
            each.bookings.book(self._prefix, self._slot.name, placed)
        return when_known(lambda placed, *_: placed, placed, *reserved)

    def _try_gpus(self) -> list[Step]:
        """An all-reduce test on each host, if the model is known to use several GPUs there."""
        container, placed = self._container, self._placed
        request = needs.all_reduce(placed) if isinstance(placed, Placed) else None
        return [
            Step(
                f"{self._prefix}-all-reduce-{host.name}",
                host,
                "all-reduce",
                request,
                parent=self,
                waits_for=[container.on_head] if host is self._head else container.on_all,
            )
            for host, machine in zip(container.group.hosts, container.group.machines, strict=True)
            if request and "smoke" not in machine.skip
        ]

    def _deliver(self, *, has_draft: bool) -> tuple[Delivered, Delivered | None]:
        container, head, placed = self._container, self._head, self._placed
        checked = [
            each.bookings.require(
                f"{self._prefix}-preflight-{each.host.name}",
                when_known(needs.needs, placed, each.host.name, container.private),
                parent=self,
            )
            for each in container.group.machines
        ]
        delivery = Delivery(
            self._prefix,
            self,
            self._slot,
            head,
            [host.name for host in container.group.hosts[1:]],
            container.group.peers,
            container.image,
            container.group.head.hub,
            container.group.epoch,
            waits_for=[container.group.usable, *filter(None, checked)],
        )
        entry = field_of(placed, "entry")
        accepted = self._check_against_image(has_draft=has_draft)
        main = delivery.bring("model", when_known(server.source, entry), accepted)
        draft: Any = when_known(server.draft_of, entry)
        if not (has_draft or isinstance(draft, protocol.Source)):
            return main, None
        return main, delivery.bring("draft", draft, accepted)

    def _check_against_image(self, *, has_draft: bool) -> Input[None]:
        """Where the tag names no version, the options are checked against the image's own."""
        placed, image = self._placed, self._container.image

        def check(known: Placed, version: str | None) -> None:
            entry = known.entry
            report(check_engine(version, entry.serve, entry.options, entry.speculative), self)
            if known is not placed and server.draft_of(entry) and not has_draft:
                raise ValueError("With Outputs among the arguments, name a draft in `speculative`.")

        tagged = isinstance(image, str) and image_version(image)
        return when_known(check, placed, tagged or self._container.version)

    def _stage(
        self, main: Delivered, draft: Delivered | None
    ) -> tuple[pulumi.Output[str], list[Step]]:
        """Stores the container's description on every host, and returns its id."""
        container = self._container
        wanted = combine(
            functools.partial(containers.wanted, is_open=self._is_open),
            *(self._placed, container.fingerprint, main.weights, draft and draft.weights),
        )
        planned = combine(containers.containers, wanted, container.group.members)
        copies = map(operator.add, main.copies, draft.copies) if draft else main.copies
        return planned.apply(lambda each: each[0].id), [
            Step(
                f"{self._prefix}-stage-{host.name}",
                host,
                "stage",
                planned[index],
                parent=self,
                waits_for=sent,
                after=[container.group.epoch, *container.group.machines[index].bookings.assigned],
            )
            for index, (host, sent) in enumerate(zip(container.group.hosts, copies, strict=True))
        ]

    def _size_cache(self, main: Delivered, draft: Delivered | None) -> pulumi.Output[int]:
        request = combine(server.cache_size, self._placed, main.weights, draft and draft.weights)
        step = Step(f"{self._prefix}-size-cache", self._head, "size-cache", request, parent=self)
        return step.result.apply(lambda result: int(result["tokens"]))

    def _activate(
        self,
        container: pulumi.Output[str],
        wanted: Input[protocol.Server],
        waits_for: Sequence[pulumi.Resource],
    ) -> Step:
        name, head, slot = self._prefix, self._head, self._slot
        request = {
            "owner": name,
            "server": wanted,
            "limits": when_known(lambda each: protocol.Limits(**each.model_dump()), self._limits),
            "running": field_of(self._placed, "entry.running"),
            **({"engine_metrics": True} if self._engine_metrics else {}),
        }
        cleanup = Cleanup(
            f"{name}-cleanup",
            head,
            slot.part,
            name,
            parent=self,
            intent=stamp(request, container),
            waits_for=[*self._container.on_all, *waits_for],
        )
        return Step(
            f"{name}-activate",
            head,
            "activate",
            request,
            parent=self,
            after=[cleanup.serial, self._container.group.epoch],
            job=slot.job("activate"),
            fields={"container": container},
        )

    def _prove(self, listed: Input[str], activate: Step) -> _Ready:
        props = {
            "model": listed,
            "port": field_of(self._placed, "entry.serve.port"),
            "seconds": when_known(lambda limits: max(60, limits.stall_seconds), self._limits),
            "launched": activate.result["launched"],
            "epoch": self._container.group.epoch,
            "tokensPerStep": None,
        }
        child = pulumi.ResourceOptions(parent=self)
        ready = _Ready(ReadyProvider(), f"{self._prefix}-ready", self._head, props, child)
        if not pulumi.runtime.is_dry_run():
            combine(self._report_drafts, self._placed, ready.tokensPerStep)
        return ready

    def _report_drafts(self, placed: Placed, accepted: float) -> None:
        entry = placed.entry
        if not (entry.running and (entry.speculative or entry.options.get("speculative_config"))):
            return
        if accepted > 1:
            pulumi.log.info(f"Speculation is active: {accepted:.2f} tokens per step.", self)
        else:
            pulumi.log.warn(
                "Speculation is set up, but no draft was accepted in a test reply. Check that the "
                "draft model was made for this model.",
                self,
            )
