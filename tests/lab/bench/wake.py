"""How long a request for a sleeping model takes, beside a plain restart of the same model."""

import functools
import itertools
import time

from .. import team
from ..core import Lab
from ..observe import TINYLLAMA
from ..system import say, wait_until
from . import measure
from .measure import Reading

PORT = 9000  # of the copy that always runs
_ON_DEMAND = {"model": TINYLLAMA, "gpuMemory": "60GiB", "load": "onDemand"}
MODELS = [
    {"name": "plain", "model": TINYLLAMA, "gpuMemory": "10GiB", "serve": {"port": PORT}},
    {"name": "a"} | _ON_DEMAND,
    {"name": "b"} | _ON_DEMAND,
]


def wake(lab: Lab, runs: int) -> Reading:
    """Each request has to put the other model to sleep first, as a restart has to stop its own."""
    say("deploying two models that exclude each other")
    stack, head = lab.up("library"), lab.hosts[0]
    stack.configure(models=MODELS)
    measure.up(stack)
    url, names = f"http://127.0.0.1:{team.PORT}/v1", itertools.cycle("ab")

    def starts() -> int:
        return sum(each["port"] == PORT for each in head.starts())

    def restart() -> None:
        """The old engine answers until the new supervisor has replaced its container."""
        before = starts()
        head.ssh("systemctl restart trtllm-model@plain")
        wait_until(lambda: starts() > before and measure.answers(head, PORT), "the new engine")

    def request() -> float:
        time.sleep(2)  # for the other model to be idle
        create = functools.partial(api.chat.completions.create, messages=team.HELLO, max_tokens=1)
        return measure.timed(lambda: create(model=next(names)))

    with head.network(), team.client(url) as api:
        request()
        raw = measure.medians(runs, wake_s=request, restart_s=lambda: measure.timed(restart))
        with team.steady_load(url, "a", "b") as tally:
            time.sleep(75)  # over two turns
    say(str(tally))
    counts = {"answered": tally.answered, "lost": len(tally.failures)}
    return Reading(raw["wake_s"] - raw["restart_s"], raw | counts, not tally.failures)
