"""From hosts with no image and no weights to the first answer, behind one slow uplink."""

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .. import images, team
from ..core import Lab
from ..hub import Hub
from ..observe import DRAFT, QWEN, TINYLLAMA
from ..stack import Stack
from ..system import LabError, say
from . import baselines, measure
from .measure import Reading

SHARD_BYTES = 64 << 20


@dataclass(frozen=True)
class Start:
    seconds: float
    megabytes: float
    first_token: float


@dataclass(frozen=True)
class Cold:
    """Each start is made once, on fresh hosts, when a row first needs it."""

    lab: Lab
    transfer_seconds: float

    def uplink(self) -> Reading:
        raw = {"uplink_mb": self._pair.megabytes, "one_copy_mb": self._one_copy}
        return Reading(raw["uplink_mb"] / raw["one_copy_mb"], raw)

    def uplink_of_the_team(self) -> Reading:
        """Two hosts in no MPI group, which both serve one of the two models."""
        stack, internet = self.lab.up("team"), self.lab.internet
        internet.restart_hub(SHARD_BYTES)
        stack.secret("apiKey", team.KEY)
        before = internet.uplink_bytes()
        measure.up(stack)
        one_copy = _megabytes(("nvidia/Qwen3-8B-FP8", TINYLLAMA), images.haproxy())
        raw = {"uplink_mb": (internet.uplink_bytes() - before) / 1e6, "one_copy_mb": one_copy}
        return Reading(raw["uplink_mb"] / one_copy, raw)

    def against_the_uplink(self) -> Reading:
        pair = self._pair
        raw = {"first_token_s": pair.first_token, "transfer_s": self.transfer_seconds}
        return Reading(pair.first_token / self.transfer_seconds, raw | {"up_s": pair.seconds})

    def against_the_guide(self) -> Reading:
        pair, guide = self._pair, self._start("spark", self._follow_the_guide)
        raw = {"up_s": pair.seconds, "guide_s": guide.seconds, "guide_uplink_mb": guide.megabytes}
        return Reading(pair.seconds / guide.seconds, raw | {"transfer_s": self.transfer_seconds})

    def four_nodes(self) -> Reading:
        pair, four = self._pair, self._start("spark4", measure.up)
        raw = {"four_s": four.seconds, "two_s": pair.seconds, "four_uplink_mb": four.megabytes}
        return Reading(four.seconds / pair.seconds, raw)

    @functools.cached_property
    def _pair(self) -> Start:
        return self._start("spark", measure.up)

    @functools.cached_property
    def _one_copy(self) -> float:
        return _megabytes((QWEN, DRAFT))

    def _follow_the_guide(self, _: Stack) -> float:
        baselines.by_hand(self.lab, "trust")
        return baselines.guide(self.lab)

    def _start(self, name: str, deploy: Callable[[Stack], float]) -> Start:
        stack, internet = self.lab.up(name), self.lab.internet
        head = self.lab["spark-a"]
        internet.restart_hub(SHARD_BYTES)
        for repo in (QWEN, DRAFT):  # the stand-in hub hashes its files when it is first asked
            head.ssh('curl -sSf "$1"', f"https://huggingface.co/api/models/{repo}?blobs=true")
        megabits = self._one_copy * 8 / self.transfer_seconds
        internet.throttle(megabits)
        say(f"{len(self.lab.hosts)} fresh hosts, {self._one_copy:.0f} MB at {megabits:.0f} Mbit/s")
        before = internet.uplink_bytes()
        ended = threading.Event()

        def until_a_token() -> None:
            while not measure.answers(head) and not ended.wait(0.2):
                pass

        with ThreadPoolExecutor() as pool:
            first_token = pool.submit(measure.timed, until_a_token)
            try:
                seconds = deploy(stack)
            finally:
                ended.set()
        if not measure.answers(head):
            raise LabError(f"The cold start of {name} ended, but its server does not answer")
        return Start(seconds, (internet.uplink_bytes() - before) / 1e6, first_token.result())


def _megabytes(models: Iterable[str], *more: images.Image) -> float:
    """Of the engine's image and these, by the registry's and the hub's own sizes."""
    hub = Hub(SHARD_BYTES)
    files = [file for repo in models for file in hub.snapshot(repo)[1].values()]
    layers = {
        layer.path for each in (images.tensorrt_llm("1.3.0rc12"), *more) for layer in each.layers
    }
    return (sum(each.stat().st_size for each in layers) + sum(file.size for file in files)) / 1e6
