"""Faults on one deployed pair, with no Pulumi running. The rules' timing is in test_rules.py."""

import time

import pytest

from lab.observe import chat, containers, ranks, recovers, supervisor
from lab.system import wait_until

STALL, SILENCE = 10, 5


@pytest.fixture(scope="module")
def deployed(spark):
    spark.configure(stallSeconds=STALL, silenceSeconds=SILENCE, maxRestarts=2)
    spark.up()
    return spark


@pytest.fixture
def pair(lab, deployed):
    """Serving, with none of the cap used: a restart by hand forgives the earlier ones."""
    head, worker = lab.hosts
    if supervisor(head)["starts"] > 1 or supervisor(head)["phase"] != "serving":
        recovers(head, lambda: head.ssh("systemctl restart trtllm-multinode"))
    yield head, worker
    for host in lab.hosts:
        host.power_on()
        host.clear()


def journal(head):
    return head.ssh("journalctl -b -u trtllm-multinode -o cat").stdout


@pytest.mark.parametrize("fault", ["kill-rank", "kill-dockerd"])
def test_it_comes_back_when_something_dies_on_either_node(pair, fault):
    for victim in pair:
        old = [set(ranks(host)) for host in pair]
        recovers(pair[0], lambda victim=victim: victim.fault(fault))
        assert all(pids.isdisjoint(ranks(host)) for pids, host in zip(old, pair, strict=True))


def test_it_comes_back_when_a_container_is_removed_and_drops_the_page_cache(pair):
    for victim in pair:
        for host in pair:
            host.ssh(": >/proc/sys/vm/drop_caches")
        recovers(pair[0], lambda victim=victim: victim.ssh("docker rm -f trtllm-multinode"))
        assert [host.ssh("cat /proc/sys/vm/drop_caches").stdout for host in pair] == ["3\n"] * 2


def test_it_comes_back_when_either_node_reboots(lab, pair):
    head, worker = pair
    lab.internet.cut()
    recovers(head, lambda: worker.reboot(hard=True))
    recovers(head, lambda: head.reboot(hard=True))
    lab.internet.restore()


def test_after_a_power_cut_the_head_waits_for_its_peer_without_using_the_cap(pair):
    head, worker = pair
    for host in pair:
        host.power_off()
    head.power_on()
    wait_until(lambda: "spark-b does not answer" in supervisor(head)["detail"], "it to wait")
    time.sleep(4)
    assert supervisor(head)["starts"] == 0
    recovers(head, worker.power_on)


def test_it_comes_back_when_the_fabric_does(pair):
    head, worker = pair
    worker.fault("cut-fabric")
    wait_until(lambda: "does not answer" in supervisor(head)["detail"], "it to wait")
    recovers(head, worker.clear)


def test_a_frozen_rank_is_noticed_though_health_is_green(pair):
    head, worker = pair

    def freeze():
        worker.fault("freeze-rank")
        assert head.ssh("curl -sf http://127.0.0.1:8355/health").ok

    recovers(head, freeze)
    assert "stallSeconds" in supervisor(head)["failure"]


def test_a_front_end_without_workers_is_restarted_though_it_answers_200(pair):
    """The frozen rank covers no answer at all, and test_probe.py the other answers."""
    recovers(pair[0], lambda: pair[0].fault("zombie", "empty"))


def test_slow_loading_and_a_long_queue_are_left_alone(pair, deployed):
    head = pair[0]
    head.fault("slow-load", 1.5 * SILENCE)
    recovers(head, lambda: head.ssh("systemctl restart trtllm-multinode"))
    starts = len(head.starts())
    head.fault("busy", 1.3 * STALL)
    assert chat(head, seconds=4 * STALL)
    assert (len(head.starts()), supervisor(head)["starts"]) == (starts, 1)


def test_connections_that_the_engine_closed_do_not_hold_up_a_restart(pair):
    head, worker = pair
    head.ssh("curl -sf --http1.0 -H 'Connection: close' http://127.0.0.1:8355/v1/models")
    held = "exec 3<>/dev/tcp/127.0.0.1/8355; cat <&3"
    head.ssh('systemd-run -q bash -c "$1"', held)
    recovers(head, lambda: worker.fault("kill-rank"), within=30)


def test_stop_on_the_head_stops_every_rank_and_our_probes_leave_the_port_free(pair):
    head = pair[0]
    head.ssh("ss -K state time-wait 'sport = :8355'; sleep 2; systemctl stop trtllm-multinode")
    assert [containers(host) + ranks(host) for host in pair] == [[], []]
    assert head.ssh("ss -Htan 'sport = :8355'").stdout == ""


def test_silent_starts_are_capped_even_across_a_reboot_until_a_refresh(pair, deployed):
    head, worker = pair
    starts = len(head.starts())
    head.fault("silent-start")
    worker.fault("kill-rank")
    wait_until(lambda: supervisor(head)["phase"] == "gave-up", "it to give up", 90)
    failure = supervisor(head)["failure"]
    assert all(each in failure for each in ("silenceSeconds", "profiling memory", "spark-b has"))
    wait_until(lambda: not containers(head) + containers(worker), "the ranks to be cleared")

    head.clear()
    head.reboot()
    wait_until(lambda: "gave-up" in journal(head), "it to stay down")
    assert len(head.starts()) == starts + 2
    deployed.up("--refresh")
    assert chat(head)
