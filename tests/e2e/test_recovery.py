"""Faults on a serving pair, with no Pulumi running.

These need real processes, MPI or a network. test_supervisor_in_memory.py has the others.
"""

import json
import time

import pytest

from lab.observe import chat, containers, ranks, recovers, supervisor
from lab.system import wait_until


@pytest.fixture
def pair(chat_pair):
    return chat_pair.hosts


@pytest.mark.parametrize("victim", [0, 1], ids=["head", "worker"])
@pytest.mark.parametrize("fault", ["kill-rank", "kill-dockerd"])
def test_every_rank_restarts_on_a_dropped_page_cache_when_something_dies(pair, fault, victim):
    old = [set(ranks(host)) for host in pair]
    for host in pair:
        host.ssh(": >/proc/sys/vm/drop_caches")
    recovers(pair[0], lambda: pair[victim].fault(fault))
    assert all(pids.isdisjoint(ranks(host)) for pids, host in zip(old, pair, strict=True))
    assert [host.ssh("cat /proc/sys/vm/drop_caches").stdout for host in pair] == ["3\n"] * 2


def test_stop_on_the_head_stops_every_rank_and_our_probes_leave_the_port_free(pair):
    """A start by hand also ends the waits that the restarts so far have earned."""
    head = pair[0]
    head.ssh("ss -K state time-wait 'sport = :8355'; sleep 2; systemctl stop trtllm-multinode")
    assert [containers(host) + ranks(host) for host in pair] == [[], []]
    assert head.ssh("ss -Htan 'sport = :8355'").stdout == ""
    recovers(head, lambda: head.ssh("systemctl start trtllm-multinode"))


def test_closed_connections_do_not_hold_up_the_restart_after_a_container_is_removed(pair):
    head, worker = pair
    head.ssh("curl -sf --http1.0 -H 'Connection: close' http://127.0.0.1:8355/v1/models")
    held = "exec 3<>/dev/tcp/127.0.0.1/8355; cat <&3"
    head.ssh('systemd-run -q --collect bash -c "$1"', held)
    # The kernel would keep the port for 60 s.
    recovers(head, lambda: worker.ssh("docker rm -f trtllm-multinode"), within=50)


def test_after_a_power_cut_the_head_waits_for_its_peer_and_needs_no_internet(lab, pair):
    head, worker = pair
    lab.internet.cut()
    for host in pair:
        host.power_off(hard=True)
    head.power_on()
    wait_until(lambda: "spark-b does not answer" in supervisor(head)["detail"], "it to wait")
    recovers(head, worker.power_on)


def test_busy_is_not_down_and_a_hang_that_spins_is_healed(chat_pair):
    """With this stallSeconds, 15 s with no answer is past both limits."""
    stack, (head, worker) = chat_pair.stack, chat_pair.hosts
    assert "A prompt may have up to 32,768 tokens" in chat_pair.first_up.stdout
    stack.configure(stallSeconds=10)
    stack.up()
    body = {"model": "any", "messages": [{"role": "user", "content": "word " * 12000}]}
    curl = 'curl -sf 127.0.0.1:8355/v1/chat/completions -H "Content-Type: application/json" -d "$1"'
    assert json.loads(head.ssh(curl, json.dumps(body)).stdout)["usage"]["prompt_tokens"] > 12000

    starts = len(head.starts())
    for fault in ("busy", "long-prefill"):
        for host in (worker, head):
            host.fault(fault, 600)
        deadline = time.monotonic() + 18
        while time.monotonic() < deadline:
            status = supervisor(head)
            assert (status["phase"], status["overdue"]) == ("serving", False), fault
            time.sleep(0.5)
        for host in (head, worker):
            host.clear()
        wait_until(lambda: chat(head), "an answer")
    assert len(head.starts()) == starts
    assert "num_scheduled_requests" not in head.ssh("journalctl -u trtllm-multinode").stdout

    head.fault("gpu-spin")
    recovers(head, lambda: worker.fault("freeze-rank"), within=45)
    head.fault("low-clock")
    assert "700 MHz" in head.ssh("/usr/local/lib/trtllm-deploy/node status </dev/null").stdout


def test_it_comes_back_after_the_worker_loses_its_power_or_its_cable(pair):
    """The head is told of neither, and notices only that generation has stalled."""
    head, worker = pair
    recovers(head, lambda: worker.reboot(hard=True))

    worker.fault("cut-fabric")
    wait_until(lambda: "does not answer" in supervisor(head)["detail"], "it to wait")
    recovers(head, worker.clear)


def test_a_frozen_rank_is_noticed_and_silent_starts_are_capped_until_a_refresh(chat_pair):
    stack, (head, worker) = chat_pair.stack, chat_pair.hosts
    starts = len(head.starts())
    stack.configure(stallSeconds=10, silenceSeconds=5, maxRestarts=supervisor(head)["starts"])
    stack.up()

    head.fault("silent-start")
    worker.fault("freeze-rank")
    assert head.ssh("curl -sf http://127.0.0.1:8355/health").ok
    wait_until(lambda: supervisor(head)["phase"] == "gave-up", "it to give up", 90)
    assert "(stallSeconds)" in head.ssh("journalctl -u trtllm-multinode").stdout
    failure = supervisor(head)["failure"]
    for words in ("silenceSeconds", "profiling memory", "rank 0:", "rank 1:", "spark-b has"):
        assert words in failure
    assert "Cause:" not in failure
    wait_until(lambda: not containers(head) + containers(worker), "the ranks to be cleared")
    assert len(head.starts()) == starts + 1

    head.clear()
    stack.configure(stallSeconds=None, silenceSeconds=None, maxRestarts=None)
    stack.up("--refresh")
    assert chat(head)
