"""`trtllm-deploy selftest`: its output, and its checks of the endpoint, on loopback."""

import json
from unittest.mock import Mock

import httpx
import pytest

from lab.engine.loopback import Loopback
from lab.observe import TINYLLAMA
from trtllm_deploy.cli import connection, main, selftest
from trtllm_deploy.cli.deployment import Deployment, Replica
from trtllm_deploy.cli.selftest import endpoint_checks, replica_checks
from trtllm_deploy.inference import openai_api
from trtllm_deploy.node.protocol.errors import Failure

HOSTS = [{"name": "a", "host": {"address": "127.0.0.1"}}]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = Loopback(tmp_path_factory.mktemp("host"))
    with host.serving(TINYLLAMA, options={"guided_decoding_backend": "xgrammar"}):
        yield host


def deployment(url, engine_port):
    return Deployment(url, [Replica("chat", TINYLLAMA, ["a"], "chat", engine_port)], HOSTS)


def test_prints_each_result_and_exits_with_3_after_a_failure(host, capsys):
    assert main(["selftest", "--url", host.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ok"]
    host.fault("garbage")
    status = main(["selftest", "--url", host.url])
    host.clear("garbage")
    out = capsys.readouterr().out
    assert status == 3 and out.startswith(f"{TINYLLAMA}\n  FAIL  chat           Asked for")
    assert "Nonsense points to" in out and out.endswith("3 passed, 1 failed, 3 skipped\n")


def test_a_gateway_that_passes_everything_on_is_found_without_calling_a_control_route(host):
    with openai_api.connect(host.url) as client:  # the engine plays such a gateway
        outcome = endpoint_checks.closed_routes(deployment(host.url, engine_port=1), client)
    assert outcome.result == "fail" and "/update_weights, /release_memory" in outcome.detail
    assert "control route was called" not in host.log


def test_a_gateway_that_takes_any_key_is_found():
    def answer(request):
        return httpx.Response(200 if request.url.path == "/v1/models" else 404)

    url, headers = "http://gateway:8000/v1", {"Authorization": "Bearer the-key"}
    client = httpx.Client(base_url=url, headers=headers, transport=httpx.MockTransport(answer))
    outcome = endpoint_checks.closed_routes(deployment(url, engine_port=1), client)
    assert (outcome.result, outcome.detail) == ("fail", "The gateway accepts a wrong key.")
    assert endpoint_checks.closed_routes(deployment(url, engine_port=8000), client).result == "skip"


def test_a_model_that_is_not_listed_fails(host):
    with openai_api.connect(host.url) as client:
        assert endpoint_checks.lists(client, [TINYLLAMA]).result == "pass"
        assert "does not list code" in endpoint_checks.lists(client, [TINYLLAMA, "code"]).detail


def test_a_sleeping_model_is_woken_only_when_it_is_named(host, monkeypatch):
    lazy = Replica("any", TINYLLAMA, ["a"], "any", host.port, on_demand=True)
    engine = Mock(phase="asleep", networks=[], server=Mock(options=""), container=Mock(peers=[]))
    monkeypatch.setattr(replica_checks, "_engines", lambda *_: {"any": engine})
    monkeypatch.setattr(connection, "is_private", lambda _: False)
    for model, result in ((None, "skip"), ("any", "pass")):
        rows = selftest.rows(Deployment(host.url, [lazy], HOSTS), model)
        results = {row["check"]: row["result"] for row in rows}
        assert (results["replicas"], results["chat"]) == ("pass", result)


def test_a_host_that_is_down_fails_the_endpoint_and_its_replica(monkeypatch):
    def session(*_):
        raise Failure("a cannot be reached.")

    monkeypatch.setattr(Deployment, "session", session)
    rows = list(selftest.rows(deployment("http://127.0.0.1:8000/v1", 8001)))
    failed = [(row["check"], row["detail"]) for row in rows if row["result"] == "fail"]
    assert failed == [("reachable", "a cannot be reached."), ("replicas", "a cannot be reached.")]
