"""Busy is not down: the supervisor of a pair under long queues and long prefills, in memory."""

import dataclasses

import pytest

from lab.memory import requests
from trtllm_deploy.node.serving.rules import SLOWEST_PREFILL

BATCH, STALL = 8192, requests.LIMITS["stall_seconds"]
ITERATION = "[I] iter = 7, global_rank = 0, rank = 0, num_scheduled_requests = 2, states = {}"


class Pair:
    """A serving pair whose probe gets no answer from now on, as when it waits behind others."""

    def __init__(self, head, worker):
        self.head, self.worker = head, worker
        server = requests.model(head)[1]["server"]
        head.deploy(
            peers=[worker], server=dataclasses.replace(server, step_tokens=BATCH, working_gpus=2)
        )
        self.engine = head.serving()
        self.engine.env["ENGINE"] = "hangs"

    def load(self, head, worker):
        self.head.write("/gpu-percent", str(head))
        self.worker.write("/gpu-percent", str(worker))

    def serves_for(self, seconds, *, iterating=False):
        """How long it goes on taking requests, up to `seconds`."""
        releases = self.head.module("serving.releases")
        for elapsed in range(0, seconds, 5):
            if not releases.takes_requests(releases.Slot("")):
                return elapsed
            if iterating:
                self.engine.process.say(ITERATION)
            self.head.sleep(5)
        return seconds

    @property
    def restarted(self):
        return self.head.docker.starts != [self.engine]


@pytest.fixture
def busy(pair):
    return Pair(*pair)


def test_a_queue_of_many_minutes_is_served_and_a_hang_after_it_is_healed(busy):
    assert busy.serves_for(300, iterating=True) == 300
    assert not busy.restarted
    busy.head.sleep(STALL + 10)
    assert busy.restarted


def test_one_long_prefill_is_left_alone_and_a_deadlock_that_looks_the_same_is_not(busy):
    busy.load(96, 96)
    allowed = BATCH // SLOWEST_PREFILL
    assert allowed <= busy.serves_for(2 * allowed) <= allowed + 30
    busy.head.sleep(STALL)
    assert busy.restarted


@pytest.mark.parametrize("load", [(100, 0), (0, 100), (0, 0)])
def test_a_rank_that_spins_while_another_is_idle_is_a_hang(busy, load):
    busy.load(*load)
    assert busy.serves_for(60) <= 25
    busy.head.sleep(STALL)
    assert busy.restarted


def test_a_rank_that_spins_for_a_peer_that_is_gone_is_a_hang(busy):
    busy.load(100, 100)
    busy.head.programs["ssh"] = lambda process: 255
    assert busy.serves_for(60) <= 25
