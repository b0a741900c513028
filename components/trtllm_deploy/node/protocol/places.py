"""What each slot has of a host, what it is to have, and who is in whose way."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .requirements import Preflight
from .servers import Container
from .slots import Slot

ALWAYS, NEVER, ON_DEMAND = "always", "never", "onDemand"


@dataclass(frozen=True)
class Place:
    """A slot's GPUs, memory and port on one host."""

    slot: str
    gpus: list[int] = field(default_factory=list)  # empty for all
    memory_share: int = 0  # bytes on each GPU; 0 for all of it
    port: int = 0  # only its head has one
    load: str = ALWAYS  # when it is to run
    name: str = ""  # what clients ask for
    replicas: int = 1  # of that name, on all hosts

    @classmethod
    def of(cls, container: Container, port: int = 0) -> "Place":
        return cls(container.slot, container.gpus, container.memory_share, port)

    def within(self, other: "Place") -> bool:
        """Whether it needs nothing that the other place does not have."""
        gpus = not other.gpus or set(self.gpus or [-1]) <= set(other.gpus)
        memory = not other.memory_share or 0 < self.memory_share <= other.memory_share
        return gpus and memory and self.port in (0, other.port)

    def crowded_by(self, others: Sequence["Place"], shareable: float) -> list["Place"]:
        """The others on each of its GPUs that cannot hold them all. A slot counts once."""
        found = []
        for gpu in self.gpus or {0}.union(*(each.gpus for each in others)):
            beside = [e for e in others if e.slot != self.slot and gpu in (e.gpus or [gpu])]
            ordered = sorted([self, *beside], key=lambda each: each.memory_share)
            shares = {each.slot: each.memory_share for each in ordered}
            if not ordered[0].memory_share or sum(shares.values()) > shareable:
                found += beside
        return found


@dataclass(frozen=True)
class Assignment:
    """All the slots that the stack wants on a host."""

    places: list[Place] = field(default_factory=list)
    unplaced: list[str] = field(default_factory=list)  # those whose place is not known yet

    @property
    def slots(self) -> list[str]:
        return [*(each.slot for each in self.places), *self.unplaced]

    @property
    def running(self) -> list[Place]:
        return [each for each in self.places if each.load == ALWAYS]

    def place(self, slot: str) -> Place | None:
        return next((each for each in self.places if each.slot == slot), None)

    def moves(self, occupied: Place) -> bool:
        """Whether the slot stays on the host, and is to give up some of what it has."""
        place = self.place(occupied.slot)
        return bool(place and (place.load == NEVER or not occupied.within(place)))

    def obstacles(self, place: Place, occupied: Sequence[Place], shareable: float) -> list[str]:
        """The slots that have to stop or move before this place can be taken.

        Room is kept for the wanted slots that have not started yet, as all start side by side.
        """
        if any(each.slot == place.slot and place.within(each) for each in occupied):
            return []
        crowd = place.crowded_by([*occupied, *self.running], shareable)
        return [
            each.slot
            for each in occupied
            if each.slot != place.slot
            and (each in crowd or each.port == place.port != 0)
            and self.gives_way(each, place)
        ]

    def hands_over(
        self, old: Place, new: Place, occupied: Sequence[Place], shareable: float
    ) -> bool:
        """Whether a model's only replica has the room to load beside itself, on another port."""
        wanted = [new, *(each for each in self.places if each.load != NEVER)]
        ports = {0, *(each.port for each in wanted)}
        if (old.load, new.load, new.replicas) != (ALWAYS, ALWAYS, 1) or old.port in ports:
            return False
        outgoing = replace(old, slot=Slot(old.slot).outgoing.name)
        everyone = [outgoing, *wanted, *(each for each in occupied if each.slot != old.slot)]
        return not any(each.crowded_by(everyone, shareable) for each in (outgoing, new))

    def gives_way(self, occupied: Place, to: Place) -> bool:
        """The gateway puts an on-demand model to sleep when one that always runs needs its room."""
        wanted, own = self.place(occupied.slot), self.place(to.slot) or to
        return not wanted or self.moves(occupied) or (wanted.load, own.load) == (ON_DEMAND, ALWAYS)


@dataclass(frozen=True)
class Assign:
    assignment: Assignment
    preflight: Preflight | None = None


@dataclass(frozen=True)
class Obstacles:
    """What keeps a slot from taking its place on a host."""

    waits_for: list[Place]  # slots that stay, each with the place to which it is to move
    leaving: list[str]  # slots that have left the stack
    is_in_the_way: bool  # whether another slot waits for this one in turn
    own_model: bool  # whether another replica of the same model is among the obstacles
