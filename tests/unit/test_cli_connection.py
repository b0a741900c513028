"""Which way `chat`, `bench` and `harmony` take to a stack's model."""

import contextlib
import socket

import pytest

from trtllm_deploy.cli import arguments, connection
from trtllm_deploy.cli.deployment import Deployment, Replica

CHAT = Replica("chat", "org/chat", ["b"], "chat", 10000, ["default"])


@pytest.fixture
def gateway():
    with socket.create_server(("127.0.0.2", 0)) as listener:
        yield listener


@pytest.fixture
def tunnels(monkeypatch):
    opened = []

    class Session(contextlib.ExitStack):
        def tunnel(self, port):
            opened.append((self.host, port))
            return contextlib.nullcontext(4242)

    def session(_, host):
        made = Session()
        made.host = host
        return made

    monkeypatch.setattr(Deployment, "session", session)
    monkeypatch.delenv("TRTLLM_API_KEY", raising=False)
    return opened


def way(url, jump=False):
    hosts = [{"name": "a", "jumps": ["bastion"] * jump}, {"name": "b"}]
    deployment = Deployment(url, [CHAT], hosts, keys={"ann": "sk-ann"})
    args = arguments.parse(["chat", "--model", "default"])
    with connection.connect(args, deployment) as (client, model):
        assert (model, client.headers["authorization"]) == ("chat", "Bearer sk-ann")
        return str(client.base_url).rstrip("/")


def test_a_gateway_that_this_machine_reaches_needs_no_ssh(gateway, tunnels):
    url = f"http://127.0.0.2:{gateway.getsockname()[1]}/v1"
    assert (way(url), tunnels) == (url, [])


@pytest.mark.parametrize("why", ["loopback", "jump", "firewall"])
def test_a_tunnel_leads_to_the_gateway_and_not_to_an_engine(gateway, tunnels, why):
    port = gateway.getsockname()[1]
    if why == "firewall":
        gateway.close()
    url = f"http://127.0.0.{1 if why == 'loopback' else 2}:{port}/v1"
    assert way(url, jump=why == "jump") == "http://127.0.0.1:4242/v1"
    assert tunnels == [("a", port)]
