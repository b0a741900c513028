"""The agents example, tried by programs that we did not write. They have no route out of the lab.

Beside its coding model there are one that reasons and one that embeds, on the newest image.
"""

import base64
import json
import os

import pytest

from lab import clients, deployed, team
from lab.internet import REPOSITORY
from lab.system import wait_until, write
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.providers import adapter_archive

NEWEST = {"image": f"nvcr.io/{REPOSITORY}:1.3.0rc28"}
THINKER = "o3-claude-4"  # llm-comply skips its checks of reasoning unless the name is like this
BESIDE = [
    NEWEST | {"name": THINKER, "model": "nvidia/Qwen3-8B-FP8", "gpus": [1]},
    {"name": "embed", "recipe": "qwen3-embedding-0.6b", "gpus": [2]},
]
SUITES = {"openai-chat": 9, "open-responses": 13, "anthropic": 9}
# The checks that do not pass, each with the error that explains it.
READS_NO_IMAGES = dict.fromkeys(("chat-image-input", "image-input", "anth-image-input"), "HTTP 400")
DOES_NOT_REASON = dict.fromkeys(
    ("chat-reasoning-summary", "reasoning-summary", "anth-thinking-display"), " requires "
)
# That event is in the suite's own copy of the specification, and misspelt in its code.
SUITES_FAULT = dict.fromkeys(
    ("streaming-response", "streaming-usage"),
    "unknown SSE event type: response.reasoning_summary_text",
)
EXPLAINED = {"coder": READS_NO_IMAGES | DOES_NOT_REASON, THINKER: READS_NO_IMAGES | SUITES_FAULT}
BEFORE, AFTER, DONE = "Hello, wrold\n", "Hello, world\n", "The typo is corrected."


@pytest.fixture(scope="module")
def agents(lab):
    new = deployed.begin(lab, "agents")
    new.head.fit_gpus(3)
    (coder,) = new.stack.settings()["models"]
    new.stack.configure(gpusPerHost=3, models=[coder | {"gpus": [0]}, *BESIDE])
    new.stack.secret("apiKey", team.KEY)
    new.stack.up()
    return new


def test_each_model_passes_selftest_with_no_tuning(lab, agents):
    report = json.loads(lab.run("trtllm-deploy", "selftest", "--stack", "agents", "--json").stdout)
    passed = {
        (each["subject"], each["check"]) for each in report["checks"] if each["result"] == "pass"
    }
    wanted = {(model, check) for model in EXPLAINED for check in ("tool-calls", "json-output")}
    assert wanted | {(THINKER, "reasoning"), ("embed", "embeddings")} <= passed


@pytest.mark.parametrize("model", EXPLAINED)
def test_llm_comply_passes_but_for_what_is_explained(lab, agents, model):
    url, failed = agents.stack.outputs()["endpoint"], {}
    for api, checks in SUITES.items():
        asking = ["--json", "--format", api, "-u", url, "-k", team.KEY, "-m", model]
        if api == "anthropic":
            asking += ["--auth-header", "x-api-key", "--no-bearer"]
        done = lab.run(*clients.comply(), *asking, on=agents.head, check=False)
        results = json.loads(done.stdout)["results"]
        assert len(results) == checks
        failed |= {each["id"]: each["errors"] for each in results if each["status"] != "passed"}
    assert failed.keys() == EXPLAINED[model].keys(), failed
    assert all(cause in failed[check][0] for check, cause in EXPLAINED[model].items()), failed


def task(client, file):
    """The client's arguments, and the calls by which the model makes the edit with its tools."""
    ask, path = "Correct the typo in greeting.txt", str(file)
    if client == "claude":
        edit = {"file_path": path, "old_string": "wrold", "new_string": "world"}
        calls = [("Read", {"file_path": path}), ("Edit", edit)]
        return ["-p", ask, "--permission-mode", "acceptEdits"], calls
    if client == "codex":
        patch = f"*** Begin Patch\n*** Update File: {file.name}\n@@\n-{BEFORE}+{AFTER}*** End Patch"
        calls = [("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND"})]
        return ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", ask], calls
    edit = {"filePath": path, "oldString": "wrold", "newString": "world"}
    return ["run", ask], [("read", {"filePath": path}), ("edit", edit)]


@pytest.mark.skipif(not os.environ.get("LAB_CLIENTS"), reason="needs scripts/test --clients")
@pytest.mark.parametrize("client", ["claude", "codex", "opencode"])
def test_a_coding_agent_edits_a_file(lab, agents, client):
    file = lab.user.home / f"work-of-{client}/greeting.txt"
    write(file, BEFORE)
    arguments, calls = task(client, file)
    steps = [{"calls": [{"name": name, "arguments": given}]} for name, given in calls]
    launch = ["trtllm-deploy", "launch", client, "--project", lab.project, "--stack", "agents"]
    env = {"PATH": f"{lab.user.environment()['PATH']}:{clients.agents()}"}
    with deployed.mended(lab):
        agents.head.fault("script", json.dumps([*steps, {"say": DONE}]))
        done = lab.run(*launch, "--", *arguments, cwd=file.parent, env=env)
    assert (file.read_text(), DONE in done.stdout) == (AFTER, True), done.output


def test_a_new_adapter_cuts_no_stream_and_none_is_left_once_it_is_turned_off(lab, agents):
    def units():
        return agents.head.ssh("systemctl list-units --no-legend 'trtllm-gateway-adapter*'").stdout

    archive = base64.b64encode(adapter_archive.archive()).decode()
    ledger = json.loads(agents.head.ssh(f"cat {paths.LEDGER}").stdout)
    newer = json.dumps({"owner": ledger["owners"]["adapter"], "version": "new", "archive": archive})
    with deployed.mended(lab), agents.head.network():
        api = team.client(agents.stack.outputs()["endpoint"])
        agents.head.fault("slow-stream", 5)
        stream = api.responses.create(model="coder", input="Hi", stream=True)
        agents.head.ssh(f"sudo {paths.NODE} adapter", stdin=newer)
        assert "deactivating" in units()
        agents.head.clear()
        assert list(stream)[-1].type == "response.completed"
        assert api.responses.create(model="coder", input="Hi").output_text
        wait_until(lambda: len(units().splitlines()) == 1, "the old adapter to end")

        with agents.stack.trying(gateway=None):
            agents.stack.up()
        left = agents.head.ssh(f"ls {paths.STATE} {paths.UNITS}").stdout
        assert not units() and "adapter" not in left
        assert api.chat.completions.create(model="coder", messages=team.HELLO).choices
