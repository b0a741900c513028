"""Several slots on one host: the places that the stack wants them in, and making room for those.

Pulumi deletes a removed resource last, so a model that has left the stack would hold its GPUs until
its successor had failed to start. It is therefore evicted as soon as it is in another's way. A slot
that stays is never evicted: the other waits until its own change has moved it.
"""

import functools
from dataclasses import replace
from typing import Any

from .. import protocol
from ..cluster import peers
from ..host import docker, ledger, machine, system, systemd
from ..protocol import Assignment, Place, Slot, paths
from ..protocol.errors import Absent
from . import draining, handover, releases, stage, yielding


def assign(request: protocol.Assign) -> dict[str, Any]:
    """Runs preflight, and then records the places. Also returns who is in whose way now."""
    result = {}
    if request.preflight:
        from .. import checks  # slow to import, and every start of a model imports this module

        result = checks.preflight(request.preflight)
    system.save(paths.ASSIGNMENT, plan := request.assignment)
    owners = ledger.read().owners
    for slot, unit in releases.units().items():
        if slot.evicted.exists() and (place := plan.place(slot.name)) and place.port:
            _bring_back(slot)  # the `up` that evicted it did not finish, and was reverted
        elif owners.get(slot.part) == protocol.NO_OWNER and slot.name not in plan.slots:
            # It is of a stack from which this host was taken over, so no delete will come for it.
            systemd.install(slot, unit, enabled=False)
            retire(slot)
    occupied = {each.slot: each for each in _occupied()}
    found = {each.slot: _in_the_way(plan, each, [*occupied.values()]) for each in plan.places}
    in_the_way = {
        slot: [occupied[each] for each in names] for slot, names in found.items() if names
    }
    return {**result, "obstacles": in_the_way}


def _in_the_way(plan: Assignment, place: Place, occupied: list[Place]) -> list[str]:
    if place.load == protocol.NEVER or not any(plan.gives_way(each, place) for each in occupied):
        return []  # as it mostly is, and then nvidia-smi need not be asked
    return plan.obstacles(place, occupied, _shareable(place, occupied))


def _assignment() -> Assignment:
    """Before the first `assign`, every slot stays where it is."""
    found = system.load(Assignment, paths.ASSIGNMENT)
    return found or Assignment(unplaced=[each.slot for each in stage.stored()])


def _occupied() -> list[Place]:
    """The place of each slot that has a container here now."""
    plan, slots = _assignment(), filter(None, map(Slot.of_container, docker.containers()))
    return [
        system.load(Place, slot.occupied) or plan.place(slot.name) or Place(slot.name)
        for slot in slots
    ]


def wanted(place: Place) -> Place:
    """The slot's place as the stack has it, with its model's name and number of replicas."""
    return _assignment().place(place.slot) or place


def wanted_slots() -> list[Slot]:
    """The slots that the stack wants here, and those that have a unit all the same."""
    return list(dict.fromkeys([*map(Slot, _assignment().slots), *releases.units()]))


def in_use() -> list[protocol.Container]:
    """The containers that are staged, serving, or needed for a rollback."""
    slots = {*wanted_slots(), *(Slot(each.slot) for each in _occupied())}
    return [each for each in stage.stored() if Slot(each.slot) in slots]


def obstacles(request: Place) -> protocol.Obstacles:
    """What is in the way of this place on this host. It changes nothing."""
    plan, occupied = _assignment(), _occupied()
    found = _in_the_way(plan, request, occupied)
    moving = [place for name in found if (place := plan.place(name))]
    leaving = [name for name in found if name not in plan.slots]
    is_head, was_head = bool(request.port), Slot(request.slot) in releases.units()
    if was_head and not is_head:  # a rank takes over from a whole replica
        leaving.append(request.slot)
    changes_role = is_head != was_head and any(each.slot == request.slot for each in occupied)
    own = plan.place(request.slot) or request
    return protocol.Obstacles(
        waits_for=moving,
        leaving=leaving,
        is_in_the_way=any(
            request.slot in _in_the_way(plan, each, occupied)
            for each in (plan.running if moving else ())
        ),
        own_model=changes_role or any(each.name == own.name for each in moving),
    )


def evict(request: Place) -> None:
    """Stops the slots that have left the stack and are in the way of this place."""
    units = releases.units()

    def stop(slot: Slot) -> None:
        unit = units.get(slot)
        if not unit or systemd.is_enabled(unit):
            system.save(slot.evicted, request.slot)
        if unit:
            systemd.install(slot, unit, enabled=False)
            draining.stop(slot, unit)
        elif system.read(slot.staged):
            yielding.await_head(slot)
        docker.remove(*slot.containers)

    peers.together(functools.partial(stop, Slot(name)) for name in obstacles(request).leaving)


def reinstate(request: str) -> None:
    """Starts the slots again that were evicted for this one, which has failed."""
    for slot in {*releases.units(), *(Slot(each.slot) for each in stage.stored())}:
        if system.load(str, slot.evicted) == request:
            _bring_back(slot)


def _bring_back(slot: Slot) -> None:
    if unit := releases.units().get(slot):
        systemd.install(slot, unit, enabled=True)
        system.attempt("systemctl", "start", unit)
    system.remove(slot.evicted)


def occupy(place: Place) -> None:
    """Called before a container starts. Raises Absent while there is no room for it."""
    slot, plan = Slot(place.slot), _assignment()
    if slot.evicted.exists() and slot.name not in plan.slots:
        raise Absent("It was removed from the stack, and another model has its GPU.")
    others = _occupied()
    if blocking := place.crowded_by(others, _shareable(place, others)):
        raise Absent(f"{blocking[0].slot or 'Another model'} has not left its GPU yet.")
    if (share := place.memory_share) and (free := _memory(place.gpus)[0]) < share:
        raise Absent(
            f"Its gpuMemory is {share / 2**30:.1f} GiB, and only {free / 2**30:.1f} GiB are free. "
            "`nvidia-smi` shows what else uses the GPU."
        )
    releases.save_if_possible(slot.occupied, replace(place, name=wanted(place).name))


def hands_over(old: Place, new: Place) -> bool:
    if old.port == new.port:
        return False  # as it mostly is, and then nvidia-smi need not be asked
    free, total = _memory(new.gpus)
    fits = _assignment().hands_over(old, wanted(new), _occupied(), total * protocol.SHAREABLE)
    return fits and free >= new.memory_share


def _shareable(place: Place, others: list[Place]) -> float:
    """The bytes that models may have on each of the place's GPUs, where that matters."""
    shared = place.memory_share and any(each.slot != place.slot for each in others)
    return _memory(place.gpus)[1] * protocol.SHAREABLE if shared else float("inf")


def _memory(indices: list[int]) -> tuple[int, int]:
    """The free and the total bytes of the fullest of these GPUs."""
    gpus = [gpu for index, gpu in enumerate(machine.gpus()) if index in indices]
    if any(gpu.unified for gpu in gpus):
        memory = machine.meminfo()
        return memory["MemAvailable"], memory["MemTotal"]
    totals = [(gpu.memory_total or 0, gpu.memory_used or 0) for gpu in gpus]
    return min(((total - used, total) for total, used in totals), default=(0, 0))


def vacate_port(port: int) -> None:
    """Drains and stops the slot that has left the stack and still listens on this port."""
    plan = _assignment()
    for slot, unit in releases.units().items():
        if slot.name not in plan.slots and releases.port(slot) == port:
            draining.stop(slot, unit)


def retire(slot: Slot) -> None:
    """Drains and stops a slot that is being removed, and forgets its containers on every host."""
    own = [each for each in stage.stored() if each.slot == slot.name]
    if unit := releases.units().get(slot):
        draining.stop(slot, unit)
    handover.end(slot)
    forget(slot.name)
    peers.ask_all(sorted({peer for each in own for peer in each.peers}), "forget", slot.name, 8)


def forget(request: str) -> None:
    """Removes what was staged for the slot of this name, unless the stack still wants it here."""
    slot = Slot(request)
    if request not in _assignment().slots:
        system.remove(slot.staged)
        stage.prune(protocol.Prune(request, serving=""))
    system.remove(slot.evicted)


def drain_all() -> None:
    """For a host that leaves the stack."""
    if ledger.peek():
        peers.together(functools.partial(draining.stop, *each) for each in releases.units().items())
