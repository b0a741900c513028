"""examples/Pulumi.team.yaml from its first `up`, through every change."""

import json

import httpx
import openai
import pytest

from lab import team
from lab.observe import containers
from lab.system import wait_until
from lab.team import HELLO, KEY

LONG = [{"role": "user", "content": "Hi" + " " * 3_000_000}]


def ask(api, model, messages=HELLO, **more):
    return api.chat.completions.create(model=model, messages=messages, max_tokens=8, **more)


def keys(lab, *arguments):
    return lab.run("trtllm-deploy", "keys", *arguments, "--stack", "team").stdout.strip()


def starts(hosts, port):
    return [sum(each["port"] == port for each in host.starts()) for host in hosts]


def engines(host):
    prefix = "trtllm-model-"
    return [each.removeprefix(prefix) for each in containers(host) if each.startswith(prefix)]


def test_a_team_shares_one_endpoint_through_every_change(lab, team_pair):
    pair, stack, hosts = team_pair, team_pair.stack, team_pair.hosts
    stack.secret("apiKey", KEY)
    ci = keys(lab, "add", "ci", "--model", "small")
    assert {
        "chat starts on spark-a, spark-b.",
        "small starts on spark-b.",
        "The gateway accepts the key ci.",
    } <= set(team.foretold(stack))
    assert "small: A prompt may have up to" in stack.up().stdout
    the_replicas_started_side_by_side(stack)
    assert team.foretold(stack) == []
    url, ports = stack.outputs()["endpoint"], team.ports(stack)
    assert url == f"http://{pair.head.address}:8000/v1"

    with lab.network(), team.client(url) as api:
        requests_are_routed_across_hosts(api, hosts)
        no_engine_is_reachable_without_a_key(url, hosts, ports)
        with team.steady_load(url, "chat", "chat", "small") as tally:
            a_bad_change_stops_at_the_first_replica(stack, hosts, ports)
            team.change_chat(stack, team.GOOD_CHANGE)
            assert team.foretold(stack) == ["chat rolls, with no downtime."]
            stack.up()
            assert (starts(hosts, ports["chat"]), starts(hosts, ports["small"])) == ([3, 2], [0, 1])
            a_new_key_cuts_no_stream(lab, stack, url, ci, hosts[1], ports)
        assert tally.answered > 100 and not tally.failures, str(tally)
        it_comes_back_after_a_reboot(api, hosts)
        replicas_move_and_leave_and_no_request_fails(stack, url, hosts)

    assert KEY not in json.dumps(stack.export()) + pair.head.ssh("journalctl").stdout
    assert stack.up("--refresh").changes == {}


def the_replicas_started_side_by_side(stack):
    def name(urn):
        return urn.rpartition("::")[2]

    needs = {
        name(each["urn"]): list(map(name, each.get("dependencies", ())))
        for each in stack.export()["deployment"]["resources"]
    }
    for host in ("spark-a", "spark-b"):
        earlier = needs[f"chat@{host}-start"]
        assert earlier and not [each for each in earlier if each.endswith(("start", "activate"))]


def requests_are_routed_across_hosts(api, hosts):
    assert [each.id for each in api.models.list()] == ["chat", "small"]
    for model in ("chat", "chat", "default", "small"):
        assert ask(api, model).choices[0].finish_reason
    assert [team.served(host, "chat") for host in hosts] == [1, 1]
    assert [team.served(host, "small") for host in hosts] == [0, 1]
    tunnels = [each for each in hosts[0].ssh("ss -Hlxp").stdout.splitlines() if '"ssh"' in each]
    assert [int(each.split()[3]) >= 1000 for each in tunnels] == [True, True]  # their backlogs
    ask(api, "small", LONG)
    assert team.served(hosts[1], "small") == 2
    for response in [api.responses.create(model="chat", input="Hi") for _ in range(2)]:
        for _ in range(2):
            assert api.responses.retrieve(response.id).id == response.id


def no_engine_is_reachable_without_a_key(url, hosts, ports):
    with httpx.Client(trust_env=False) as http:
        assert http.get(f"{url}/models").status_code == 401
        keyed = {"Authorization": f"Bearer {KEY}"}
        assert http.post(url.replace("/v1", "/release_memory"), headers=keyed).status_code == 404
        for host in hosts:
            for port in ports.values():
                with pytest.raises(httpx.ConnectError):
                    http.get(f"http://{host.address}:{port}/health")


def a_bad_change_stops_at_the_first_replica(stack, hosts, ports):
    team.change_chat(stack, team.BAD_CHANGE)
    assert "previous release was restored" in stack.failed_up()
    assert starts(hosts, ports["chat"]) == [2, 1]  # the rollback; a bad flag leaves no record


def a_new_key_cuts_no_stream(lab, stack, url, old, host, ports):
    host.fault(f"slow-stream@{ports['small']}", 0.5)
    with team.client(url, old) as api:
        with pytest.raises(openai.PermissionDeniedError):
            ask(api, "chat")
        stream = team.open_stream(api, "small")
        new = keys(lab, "add", "ci", "--replace")
        assert team.foretold(stack) == ["The key ci starts working, and its old value stops."]
        assert stack.up().own_changes.keys() == {"api-keys-cleanup", "api-keys"}
        with pytest.raises(openai.AuthenticationError):
            ask(api, "small")
        host.clear()
        assert ask(api.with_options(api_key=new), "small").choices
        assert list(stream)[-1].choices[0].finish_reason


def it_comes_back_after_a_reboot(api, hosts):
    def answers(model):
        try:
            return ask(api, model)
        except (openai.APIConnectionError, openai.InternalServerError):
            return None

    for host in hosts:
        host.power_off(hard=True)
    hosts[0].power_on()
    wait_until(lambda: answers("chat"), "chat to answer from the first host alone")
    with pytest.raises(openai.InternalServerError, match="loading") as loading:
        ask(api, "small")
    assert (loading.value.status_code, loading.value.response.headers["retry-after"]) == (503, "5")
    hosts[1].power_on()
    before = team.served(hosts[1], "chat")
    wait_until(lambda: answers("small"), "small to answer")
    wait_until(lambda: answers("chat") and team.served(hosts[1], "chat") > before, "both replicas")


def replicas_move_and_leave_and_no_request_fails(stack, url, hosts):
    """The replica that is down is the one whose turn would come last."""
    chat, small = stack.settings()["models"]
    hosts[1].ssh("systemctl stop trtllm-model@chat")
    chat, small = chat | {"serve": {"port": 9100}}, small | {"hosts": ["spark-a"]}
    with team.steady_load(url, "chat", "chat", "small") as tally:
        stack.configure(models=[chat, small])
        assert team.foretold(stack) == [
            "chat rolls, with no downtime.",
            "small moves from spark-b to spark-a, with no downtime.",
        ]
        stack.up()
        assert starts(hosts, 9100) == [1, 1]
        assert [engines(host) for host in hosts] == [["chat", "small"], ["chat"]]

        # small goes back, and a new model needs its room: that one has to wait for the move.
        chat, small = chat | {"hosts": ["spark-b"], "replicas": 1}, small | {"hosts": ["spark-b"]}
        new = {"name": "new", "model": small["model"], "hosts": ["spark-a"]}
        stack.configure(models=[chat, small, new])
        assert {
            "chat loses a replica on spark-a, with no downtime.",
            "small moves from spark-a to spark-b, with no downtime.",
            "new starts on spark-a.",
        } <= set(team.foretold(stack))
        stack.up()
        assert starts(hosts, 9100) == [1, 1]
        assert [engines(host) for host in hosts] == [["new"], ["chat", "small"]]

        # Its only replica, behind the link, has the room to load beside itself.
        stack.configure(models=[chat, small | {"serve": {"port": 9200}}, new])
        assert team.foretold(stack) == ["small restarts, with no downtime."]
        hosts[1].fault("slow-load", 3)
        stack.up()
        assert (starts(hosts, 9200), engines(hosts[1])) == ([0, 1], ["chat", "small"])
    assert tally.answered > 50 and not tally.failures, str(tally)
