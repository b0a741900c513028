"""The supervisor of a pair, on in-memory hosts. tests/e2e/test_recovery.py has the real faults."""

import pytest

from trtllm_deploy.node.protocol.errors import Failure

UNIT = "trtllm-multinode"


def supervisor(head):
    return head.verb("status")["slots"][""]["supervisor"]


def before_loading(head, action):
    """Has the engine do something before it loads."""
    engine = head.docker.commands["mpirun"]
    for name in ("trtllm-serve", "mpirun"):
        head.docker.commands[name] = lambda *run: action(run[0]) or engine(*run)


def test_it_comes_back_when_the_heads_container_is_removed(pair):
    head, worker = pair
    head.deploy(peers=[worker])
    idle = worker.docker.containers[UNIT]
    head.run("docker", "rm", "--force", UNIT)
    head.sleep(5)
    assert head.docker.starts[1:] == [head.serving()]
    assert worker.docker.containers[UNIT] is not idle


def test_a_server_that_answers_without_generating_is_restarted(pair):
    head, worker = pair
    head.deploy(peers=[worker])
    answer, empty = head.listeners[8000], {"choices": [], "usage": {"completion_tokens": 0}}
    head.listeners[8000] = lambda method, *rest: (
        (200, empty) if method == "POST" else answer(method, *rest)
    )
    head.sleep(40)
    assert "stallSeconds" in supervisor(head)["failure"]
    assert head.docker.starts[1:] == [head.serving()]


@pytest.mark.parametrize("after", [0, 3, 6, 9])
def test_a_shorter_stall_limit_restarts_no_busy_engine(host, after):
    host.install()
    host.deploy(limits={"stall_seconds": 120})
    answer = host.listeners[8000]
    host.listeners[8000] = lambda *request: host.sleep(5) or answer(*request)
    host.sleep(after)
    host.deploy(limits={"stall_seconds": 10})
    host.sleep(40)
    assert len(host.docker.starts) == 1


def test_a_load_that_keeps_logging_may_outlast_the_silence_limit(pair):
    head, worker = pair

    def load_slowly(process):
        for _ in range(4):
            process.say("Loading weights concurrently")
            head.sleep(1)

    before_loading(head, load_slowly)
    head.deploy(peers=[worker], limits={"silence_seconds": 2})
    assert head.docker.starts == [head.serving()]


def test_a_known_line_gets_its_remedy(pair):
    """test_diagnosis.py has the table of all lines."""
    head, worker = pair
    line = "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
    before_loading(head, lambda process: process.say(line) or 1)
    with pytest.raises(Failure, match=r"(?s)Remedy:.*kho=off"):
        head.deploy(peers=[worker])


def test_a_supervisor_that_gave_up_stays_down_after_a_reboot(pair):
    head, worker = pair
    head.deploy(peers=[worker], limits={"max_restarts": 1})
    for _ in range(2):
        head.docker.kill(UNIT)
        head.sleep(5)
    head.reboot()
    head.sleep(30)
    assert (supervisor(head)["phase"], len(head.docker.starts)) == ("gave-up", 2)
    assert head.docker.containers == worker.docker.containers == {}


def questions(head):
    """A list that collects what the head asks its peers from now on, with one login each."""
    asked, ssh = [], head.programs["ssh"]
    head.programs["ssh"] = lambda process: asked.append(process.argv[-1]) or ssh(process)
    return asked


def test_a_changed_release_replaces_a_peers_rank_with_one_login(pair):
    head, worker = pair
    head.deploy(peers=[worker])
    idle, asked = worker.docker.containers[UNIT], questions(head)
    head.deploy(peers=[worker], env={"RELEASE": "new"})
    assert asked == ["start_rank"]
    assert worker.docker.containers[UNIT] is not idle
    head.run("systemctl", "stop", UNIT)
    assert head.docker.containers == worker.docker.containers == {}


def test_a_peer_that_the_new_release_does_not_use_loses_its_rank(pair, world):
    head, worker = pair
    other = world.host("spark-c")
    other.install()
    head.deploy(peers=[worker])
    head.deploy(peers=[other])
    assert (list(worker.docker.containers), list(other.docker.containers)) == ([], [UNIT])


def test_the_heads_container_starts_beside_a_slow_peers_and_mpirun_waits_for_it(pair):
    head, worker = pair
    docker, seen = worker.programs["docker"], []

    def slow(process):
        if process.argv[1] == "run":
            worker.sleep(5)
            seen.append((list(head.docker.containers), len(head.docker.starts)))
        return docker(process)

    worker.programs["docker"] = slow
    head.deploy(peers=[worker])
    assert seen == [([UNIT], 0)]
    assert head.serving()


def test_while_a_peer_has_no_docker_the_head_keeps_no_container(pair):
    head, worker = pair
    head.deploy(peers=[worker])
    worker.docker.running = False
    head.run("systemctl", "restart", UNIT)
    head.sleep(30)
    assert (supervisor(head)["phase"], supervisor(head)["restarts"]) == ("waiting", 0)
    assert (head.docker.containers, len(head.docker.starts)) == ({}, 1)
