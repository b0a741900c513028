"""`activate` and the supervisor, on in-memory hosts."""

import pytest

from trtllm_deploy.node.protocol.errors import Failure

UNIT = "trtllm-openai"


@pytest.fixture
def head(host):
    host.install()
    host.deploy(env={"RELEASE": "good"})
    return host


def supervisor(host):
    return host.verb("status")["slots"][""]["supervisor"]


def test_an_equal_release_and_new_limits_restart_nothing(head):
    head.deploy(env={"RELEASE": "good"}, limits={"max_restarts": 5})
    assert head.docker.starts == [head.serving()]
    assert head.systemd.reloads == 1


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        ("crashes", "exited with status 1"),
        ("silent", "silenceSeconds"),
        ("refuses", "does not answer"),
        ("hangs", "stallSeconds"),
    ],
)
def test_a_release_that_fails_is_rolled_back(head, engine, reason):
    with pytest.raises(Failure, match=f"(?s){reason}.*previous release was restored"):
        head.deploy(env={"ENGINE": engine})
    assert head.serving().env["RELEASE"] == "good"
    assert head.verb("inspect")["findings"] == []


def test_a_first_release_that_fails_leaves_nothing_running(host):
    host.install()
    with pytest.raises(Failure, match="no earlier release"):
        host.deploy(env={"ENGINE": "crashes"})
    host.reboot()
    host.sleep(5)
    assert (host.systemd.state(UNIT), host.docker.containers) == ("inactive", {})


@pytest.mark.parametrize(
    "fault",
    [
        lambda host: host.docker.kill(UNIT),
        lambda host: host.serving().env.update(ENGINE="hangs"),
        lambda host: host.systemd.units[UNIT].main.kill(),
        lambda host: host.reboot(),
    ],
    ids=["container killed", "engine hangs", "supervisor killed", "reboot"],
)
def test_the_model_comes_back_with_one_restart(head, fault):
    fault(head)
    head.sleep(60)
    assert head.docker.starts[1:] == [head.serving()]


def test_the_supervisor_gives_up_at_the_cap_and_activate_tries_again(head):
    for _ in range(4):
        head.docker.kill(UNIT)
        head.sleep(10)
    assert (supervisor(head)["phase"], head.serving()) == ("gave-up", None)
    head.deploy(env={"RELEASE": "good"})
    assert head.serving()


def test_a_repair_is_not_judged_by_a_start_that_began_before_it(head):
    head.docker.load_seconds = 1000
    head.docker.kill(UNIT)
    head.sleep(2)
    head.docker.load_seconds = 0.1
    head.deploy(env={"RELEASE": "good"})
    assert head.serving()


def test_a_stopped_model_stays_stopped_after_a_reboot(head):
    head.deploy(env={"RELEASE": "good"}, running=False)
    head.reboot()
    head.sleep(5)
    assert head.docker.containers == {}


def test_a_group_waits_for_an_absent_peer_without_using_up_its_restarts(world):
    head, peer = world.host("spark-a"), world.host("spark-b")
    head.install()
    peer.install()
    head.deploy(peers=[peer])
    assert list(peer.docker.containers) == ["trtllm-multinode"]
    peer.reachable = False
    head.docker.kill("trtllm-multinode")
    head.sleep(30)
    assert supervisor(head)["phase"] == "waiting"
    peer.reachable = True
    head.sleep(5)
    assert head.docker.starts[1:] == [head.serving()]
