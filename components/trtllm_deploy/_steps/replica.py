"""The steps that take one replica from its weights to its first token."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi import Input, Output

from ..node import protocol
from ..node.protocol.capabilities import Capabilities
from ..plan import containers, forecast, needs, server
from ..plan.placement import Placed
from ..settings import Limits, check_engine, image_version
from . import order, outlook, records, rollout
from .handles import Replica, Runtime
from .inputs import field_of, report, when_known
from .model_delivery import Delivery
from .step import Cleanup, Resources, Step, combine, stamp


@dataclass(frozen=True)
class Serving:
    """One replica as it is to be.

    Attributes:
        name: Its component's, with which the name of each step begins.
        served_as: What clients ask for. It is empty for a model that has its hosts alone.
        has_draft, sizes_cache: They decide which steps exist, and `placed` may be known too late.
        independent: That nothing of it waits for another model, so that others may wait for it.
    """

    name: str
    runtime: Runtime
    served_as: str
    slot: protocol.Slot
    placed: Input[Placed]
    limits: Input[Limits]
    has_draft: bool
    sizes_cache: bool
    is_open: bool = False
    engine_metrics: bool = False
    independent: bool = True
    demand: protocol.Demand | None = None


def serve(wanted: Serving, parent: pulumi.Resource) -> Replica:
    return _Steps(wanted, parent).declare()


class _Steps:
    def __init__(self, wanted: Serving, parent: pulumi.Resource) -> None:
        self.wanted, self.parent = wanted, parent
        self.name, self.placed, self.runtime = wanted.name, wanted.placed, wanted.runtime
        self.group = wanted.runtime.group
        self.head = self.group.head.host

    def declare(self) -> Replica:
        wanted, placed = self.wanted, self.placed
        for machine in self.group.machines:
            machine.bookings.book(self.name, wanted.slot.name, placed)
        tried = self._try_gpus()
        main, draft = self._deliver()
        container, staged = self._stage(main, draft)
        tokens = self._size_cache(main, draft)
        engine = when_known(
            functools.partial(server.server_of, is_open=wanted.is_open), placed, tokens
        )
        if wanted.independent:
            for machine in self.group.machines:
                machine.bookings.note_staging(wanted.slot.name, staged)
        request = self._request(engine)
        activate = self._activate(container, request, [*staged, *tried])
        listed = when_known(server.listed_name, field_of(placed, "entry.model"))
        capabilities = field_of(placed, "entry.capabilities")
        replica = Replica(
            hosts=self.group.hosts,
            slot=wanted.slot.name,
            port=field_of(placed, "entry.serve.port"),
            name=wanted.served_as or listed,
            aliases=field_of(placed, "entry.aliases"),
            any_name=not wanted.served_as,
            engine_model=listed,
            running=field_of(placed, "entry.running"),
            capabilities=capabilities,
            measured=combine(Capabilities.within, field_of(engine, "capabilities"), main.context),
            demand=wanted.demand,
            members=self.group.members,
            ready=activate.result,
        )
        outlook.add(
            outlook.Change(self.name, self.group, placed, replica, activate, request, container)
        )
        return replica

    def _try_gpus(self) -> list[Step]:
        """An all-reduce test on each host, if the model is known to use several GPUs there."""
        runtime = self.runtime
        request = needs.all_reduce(self.placed) if isinstance(self.placed, Placed) else None
        return [
            Step(
                f"{self.name}-all-reduce-{each.host.name}",
                each.host,
                "all-reduce",
                request,
                parent=self.parent,
                waits_for=[runtime.on_head] if each is self.group.head else runtime.on_all,
            )
            for each in self.group.machines
            if request and "smoke" not in each.skip
        ]

    def _deliver(self) -> tuple[Output[protocol.Weights], Output[protocol.Weights] | None]:
        runtime, group = self.runtime, self.group
        checked = [
            each.bookings.require(
                f"{self.name}-preflight-{each.host.name}",
                when_known(needs.needs, self.placed, each.host.name, runtime.private),
                parent=self.parent,
            )
            for each in group.machines
        ]
        wanted, ready = self.wanted, [*filter(None, checked)]
        delivery = Delivery(self.name, self.parent, wanted.served_as, wanted.slot, runtime, ready)
        entry, accepted = field_of(self.placed, "entry"), self._check_against_image()
        main = delivery.bring("model", when_known(server.source, entry), accepted)
        draft: Any = when_known(server.draft_of, entry)
        if not (self.wanted.has_draft or isinstance(draft, protocol.Source)):
            return main, None
        return main, delivery.bring("draft", draft, accepted)

    def _check_against_image(self) -> Input[None]:
        """Where the tag names no version, the options are checked against the image's own."""
        image = self.runtime.image

        def check(known: Placed, version: str | None) -> None:
            entry = known.entry
            report(check_engine(version, entry.serve, entry.options, entry.speculative))
            if known is not self.placed and server.draft_of(entry) and not self.wanted.has_draft:
                raise ValueError("With Outputs among the arguments, name a draft in `speculative`.")

        tagged = isinstance(image, str) and image_version(image)
        return when_known(check, self.placed, tagged or self.runtime.version)

    def _stage(
        self, main: Output[protocol.Weights], draft: Output[protocol.Weights] | None
    ) -> tuple[Output[str], list[Step]]:
        """Stores the container's description on every host, and returns its id."""
        wanted = combine(
            functools.partial(containers.wanted, is_open=self.wanted.is_open),
            self.placed,
            self.runtime.fingerprint,
            main,
            draft,
        )
        planned = combine(containers.containers, wanted, self.group.members)
        return planned.apply(lambda each: each[0].id), [
            Step(
                f"{self.name}-stage-{host.name}",
                host,
                "stage",
                planned[index],
                parent=self.parent,
                after=[self.group.epoch],
            )
            for index, host in enumerate(self.group.hosts)
        ]

    def _size_cache(
        self, main: Output[protocol.Weights], draft: Output[protocol.Weights] | None
    ) -> Output[int] | None:
        if not self.wanted.sizes_cache:
            return None
        request = combine(server.cache_size, self.placed, main, draft)
        step = Step(f"{self.name}-size-cache", self.head, "size-cache", request, parent=self.parent)
        return step.result.apply(lambda result: int(result["tokens"]))

    def _request(self, engine: Input[protocol.Server]) -> dict[str, Any]:
        """`planned` is for the next preview. The container's id comes on the command line."""
        wanted, placed = self.wanted, self.placed
        request = {
            "owner": self.name,
            "server": engine,
            "limits": when_known(lambda each: protocol.Limits(**each.model_dump()), wanted.limits),
            "running": field_of(self.placed, "entry.running"),
            "planned": forecast.fingerprint(placed, is_open=wanted.is_open)
            if isinstance(placed, Placed)
            else "",
        }
        if wanted.engine_metrics:
            request["engine_metrics"] = True
        if wanted.demand:
            request["on_demand"] = True
        return request

    def _activate(
        self, container: Output[str], request: dict[str, Any], waits_for: Sequence[pulumi.Resource]
    ) -> Step:
        wanted, slot = self.wanted, self.wanted.slot
        cleanup = Cleanup(
            f"{self.name}-cleanup",
            self.head,
            slot.part,
            self.name,
            parent=self.parent,
            intent=stamp(request, container),
            waits_for=[*self.runtime.on_all, *waits_for],
        )
        hosts = [each.bookings for each in self.group.machines]
        obstacles: Output[Any] = Output.all(*(each.obstacles(slot.name) for each in hosts))

        def making_way(found: list[list[protocol.Place]]) -> Output[list[pulumi.Resource]]:
            pairs = zip(hosts, found, strict=True)
            return combine(_joined, *(host.makes_way(each) for host, own in pairs for each in own))

        first: list[Resources] = [order.routes(self.head.name), obstacles.apply(making_way)]

        def declare(verb: str, waits_for: Resources, after: Input[str]) -> Step:
            return Step(
                f"{self.name}-{verb}",
                self.head,
                verb,
                request,
                parent=self.parent,
                waits_for=combine(_joined, waits_for, *first),
                after=[cleanup.serial, self.group.epoch, after],
                job=slot.job("activate"),
                fields={"container": container},
                in_preview=records.past().hooks if verb == "activate" else None,
            )

        planned = request["planned"] if wanted.independent else ""
        return rollout.of(wanted.served_as).join(declare, planned, obstacles.apply(any))


def _joined(*lists: Sequence[pulumi.Resource]) -> list[pulumi.Resource]:
    return [each for resources in lists for each in resources]
