"""`trtllm-deploy launch`, with scripts in place of the clients. They record how they started."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from trtllm_deploy.cli import main
from trtllm_deploy.cli.deployment import Deployment, Replica
from trtllm_deploy.cli.launch import clients, destination
from trtllm_deploy.node.protocol.capabilities import Capabilities

tomllib = pytest.importorskip("tomllib")

MODEL, KEY, OTHER_KEY = 'org/it\'s "a" coder', "sk-the-key-for-coder", "sk-not-deployed-yet"
ABLE = Capabilities(context_length=131072, prompt_length=131072, tools=True)
CODER = Replica(MODEL, "org/coder", ["a"], "coder", 10001, capabilities=ABLE)
SMALL = Replica("small", "org/small", ["a"], "small", 10000, capabilities=Capabilities())
RECORDER = f"""#!{sys.executable}
import json, os, signal, sys
os.kill(os.getppid(), signal.SIGINT) if os.environ.get("CTRL_C") else None
seen = {{"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}}
json.dump(seen, open("seen.json", "w"))
sys.exit(7)
"""


class Gateway(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        cards = [{"id": "small", "max_model_len": 1024}, {"id": MODEL, "max_model_len": 131072}]
        body = json.dumps({"data": cards}).encode()
        self.send_response(200 if self.headers["authorization"] == f"Bearer {KEY}" else 401)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """Returns a function that changes the deployment. The user is in a folder of their own code."""
    for folder in ("bin", "code", "project"):
        (tmp_path / folder).mkdir()
    for name in clients.CLIENTS:
        (tmp_path / "bin" / name).write_text(RECORDER)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "project/Pulumi.yaml").touch()
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("TRTLLM_PROJECT", str(tmp_path / "project"))
    monkeypatch.delenv("TRTLLM_API_KEY", raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.2", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, hosts = f"http://127.0.0.2:{server.server_port}/v1", [{"name": "a"}]
        keys = {"new": OTHER_KEY, "ann": KEY}

        def deploy(**changes):
            base = Deployment(url, [SMALL, CODER], hosts, agents=True, keys=keys)
            deployed = {tmp_path / "project": replace(base, **changes)}
            monkeypatch.setattr(Deployment, "read", lambda _: deployed[Path.cwd()])
            return base

        deploy()
        yield deploy
        server.shutdown()


def launch(*arguments):
    assert main(["launch", *arguments]) == 7
    seen = json.loads(Path("seen.json").read_text())
    assert KEY not in str(seen["argv"]) and seen["cwd"] == str(Path.cwd())
    return seen["argv"], seen["env"]


def test_claude_gets_the_model_for_every_tier_and_none_of_the_users_keys(stack, monkeypatch):
    url = stack().endpoint
    for name in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK", "EDITOR", "NO_PROXY", "CTRL_C"):
        monkeypatch.setenv(name, "mine")
    monkeypatch.delenv("no_proxy", raising=False)
    argv, env = launch("claude", "--", "-p", "--model", "--", "x")
    assert argv == ["-p", "--model", "--", "x"]
    assert (env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"]) == (url, KEY)
    assert env["ANTHROPIC_MODEL"] == env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == MODEL
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "131072"
    assert not {"ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK"} & set(env)
    assert (env["EDITOR"], env["no_proxy"]) == ("mine", "mine,127.0.0.2")


def test_codex_gets_its_provider_as_toml_after_its_subcommand(stack):
    argv, env = launch("codex", "--model", "coder", "--", "exec", "--", "-x")
    assert (argv[0], argv[-2:]) == ("exec", ["--", "-x"])
    config = tomllib.loads("\n".join(each.removeprefix("--config=") for each in argv[1:-2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], env[provider["env_key"]]) == (stack().endpoint, KEY)
    assert (config["model"], config["model_context_window"]) == (MODEL, 131072)


def test_opencode_keeps_the_users_inline_config(stack, monkeypatch):
    mine = {"permission": {"bash": "deny"}, "provider": {"mine": {}}, "model": "mine/x"}
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(mine))
    config = json.loads(launch("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    assert config["permission"] == mine["permission"]
    assert config["model"] == config["small_model"] == f"trtllm/{MODEL}"
    assert list(config["provider"]) == ["mine", "trtllm"]
    assert config["provider"]["trtllm"]["models"][MODEL]["limit"]["context"] == 131072


@pytest.mark.parametrize("client", clients.CLIENTS)
def test_the_printed_script_starts_the_client_alike_and_holds_no_key(stack, capsys, client):
    argv, env = launch(client, "--", "hi")
    stack(ca_certificate="the CA\n")
    assert main(["launch", client, "--print", "--", "hi"]) == 0
    script = capsys.readouterr().out
    assert KEY not in script and OTHER_KEY not in script
    assert "TRTLLM_API_KEY" in subprocess.getoutput(script).splitlines()[-1]
    subprocess.run(["/bin/sh", "-c", script], env=os.environ | {"TRTLLM_API_KEY": KEY})
    seen, about = json.loads(Path("seen.json").read_text()), clients.CLIENTS[client]
    assert seen["argv"] == argv and Path(seen["env"][about.ca_variable]).read_text() == "the CA\n"
    assert all(
        seen["env"][name] == env[name]
        for name in env.keys() - {*os.environ, "no_proxy", "NO_PROXY"}
    )


def test_a_url_and_a_key_are_enough(stack, monkeypatch, capsys):
    url = stack().endpoint.removesuffix("/v1")
    monkeypatch.delenv("TRTLLM_PROJECT")
    monkeypatch.setenv("TRTLLM_API_KEY", KEY)
    assert main(["launch", "claude"]) == 1 and "--project" in capsys.readouterr().err
    assert launch("claude", "--url", url)[1]["ANTHROPIC_MODEL"] == MODEL
    assert main(["launch", "claude", "--url", url, "--model", "small"]) == 1


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"tools": False}, "`serve.toolParser`"),
        ({"prompt_length": 1024, "limited_by": "serve.maxNumTokens"}, "`contextLength`"),
        ({"prompt_length": 2048}, "all that the model allows"),
        ({"task": "embed"}, "only makes embeddings"),
    ],
)
def test_a_model_that_cannot_do_the_work_is_refused_with_the_remedy(stack, capsys, changes, remedy):
    stack(replicas=[replace(CODER, capabilities=replace(ABLE, **changes))])
    assert main(["launch", "codex"]) == 1
    assert remedy in capsys.readouterr().err and not Path("seen.json").exists()


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"agents": False}, "`pulumi config set --path gateway.agents true --stack s`"),
        ({"replicas": [replace(CODER, running=False)]}, "is paused"),
        ({"keys": {"new": OTHER_KEY}}, "answered 401"),
    ],
)
def test_a_stack_that_is_not_ready_for_agents_is_refused(stack, capsys, changes, remedy):
    stack(**changes)
    assert main(["launch", "codex", "--stack", "s"]) == 1
    assert remedy in capsys.readouterr().err and not Path("seen.json").exists()


def test_claude_needs_a_longer_context_than_the_others(stack, capsys):
    stack(replicas=[replace(CODER, capabilities=replace(ABLE, prompt_length=32768))])
    assert main(["launch", "claude"]) == 1
    assert "Claude Code needs at least 64,000" in capsys.readouterr().err
    launch("codex")


def test_a_missing_client_is_named_with_its_package(stack, tmp_path, capsys):
    (tmp_path / "bin/codex").unlink()
    assert main(["launch", "codex"]) == 1
    assert "npm install -g @openai/codex" in capsys.readouterr().err


def test_a_tunnel_that_ends_comes_back_on_its_port(stack, monkeypatch):
    opened = threading.Semaphore(0)
    listeners = []

    class Session(contextlib.ExitStack):
        @contextlib.contextmanager
        def tunnel(self, _remote, local):
            with socket.create_server(("127.0.0.1", local)) as listener:
                listeners.append(listener)
                opened.release()
                yield listener.getsockname()[1]

    monkeypatch.setattr(Deployment, "session", lambda *_: Session())
    monkeypatch.setattr(destination, "_RETRY_SECONDS", 0.01)
    with destination._tunnel(stack()) as url:
        listeners[0].close()
        assert opened.acquire(timeout=60) and opened.acquire(timeout=60)
        assert url == f"http://127.0.0.1:{listeners[1].getsockname()[1]}/v1"
    assert listeners[1].fileno() == -1
