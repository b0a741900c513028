"""`models` in a stack file, and several ServedModels in a program, under Pulumi's mocks."""

import json

import pulumi
import pytest
import yaml
from pulumi.runtime.mocks import MockMonitor

from lab.system import CHECKOUT
from trtllm_deploy import GpuHost, Needs, Serve, ServedModel, TrtllmContainer

TEAM, KEY = "examples/Pulumi.team.yaml", {"apiKey": "k" * 20}
IMAGE, MODEL = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1", "nvidia/Qwen3-8B-FP8"
H100 = {"hosts": ["vm"], "gpu": "h100", "gpusPerHost": 2, "image": IMAGE}
FOUR = {"hosts": list("abcd")}


def entry(name, **keys):
    return {"name": name, "model": MODEL} | keys


def request(resource):
    stdin = resource.inputs["stdin"]
    return json.loads(stdin["value"] if isinstance(stdin, dict) else stdin)


@pytest.fixture
def team(preview_stack):
    def run(*models, **changes):
        run.resources = preview_stack(TEAM, KEY, **changes | ({"models": models} if models else {}))
        described = preview_stack.outputs["models"]
        return {name: each["replicas"] for name, each in described.items()}

    return run


def test_the_team_stack_places_each_replica(team):
    placed = team()
    assert [each["hosts"] for each in placed["chat"]] == [["spark-a"], ["spark-b"]]
    assert [each["hosts"] for each in placed["small"]] == [["spark-b"]]
    told = request(team.resources["spark-b-preflight"])
    assert [(p["slot"], p["port"], p.get("replicas", 1)) for p in told["assignment"]["places"]] == [
        ("chat", placed["chat"][1]["port"], 2),
        ("small", placed["small"][0]["port"], 1),
    ]
    servers = told["preflight"]["servers"]
    assert [each["memory_share"] for each in servers] == [40 * 2**30, 10 * 2**30]
    assert len([name for name in team.resources if name.endswith("-pull")]) == 2


def test_adding_a_model_changes_nothing_of_the_others(team):
    def chat():
        names = [name for name in team.resources if name.startswith("chat@")]
        return sorted(names), request(team.resources["chat@vm-activate"])

    team(entry("chat", gpus=[1]), **H100)
    alone = chat()
    team(entry("first", gpus=0), entry("chat", gpus=[1]), **H100)
    assert chat() == alone


def test_replicas_split_hosts_or_gpus(team):
    spans = team(entry("big", replicas=2), **FOUR)["big"]
    assert [each["hosts"] for each in spans] == [["a", "b"], ["c", "d"]]
    assert {"group@a", "group@c"} <= team.resources.keys()
    assert [each["slot"] for each in team(entry("m", replicas=2), **H100)["m"]] == ["m", "m.2"]
    servers = request(team.resources["vm-preflight"])["preflight"]["servers"]
    assert [each["gpu_indices"] for each in servers] == [[0], [1]]


def test_lists_and_sizes_may_be_typed_loosely(team):
    clean = team(entry("m", hosts=["spark-b"], gpuMemory="40GiB", aliases=["x", "y"]))
    inputs = request(team.resources["spark-b-preflight"])
    assert team(entry("m", hosts="spark-b", gpu_memory="40 gib", aliases="x, y")) == clean
    assert request(team.resources["spark-b-preflight"]) == inputs


REFUSED = {
    r"a 70\.0 GiB \+ b 50\.0 GiB = 120\.0 GiB.*lower gpuMemory by": (
        [entry("a", gpuMemory="70GiB"), entry("b", gpuMemory="50GiB")],
        {},
    ),
    "a and b want GPU 0 of spark-a": ([entry("a"), entry("b", gpuMemory="9GiB")], {}),
    "a and b want port 9000": (
        [entry("a", gpus=0, serve={"port": 9000}), entry("b", gpus=1, serve={"port": 9000})],
        H100,
    ),
    "there is no GPU 2": ([entry("a", gpus=[2])], H100),
    r"did you mean spark-b\?": ([entry("a", hosts=["sparkb"])], {}),
    "2 hosts cannot be split evenly between 3": ([entry("a", replicas=3)], {}),
    "a is a name or an alias 2 times": ([entry("a"), entry("b", aliases=["a"])], {}),
    "cannot tell a/b from a-b": ([entry("a/b", gpus=0), entry("a-b", gpus=1)], H100),
    "b would be in the MPI groups": (
        [entry("x", hosts="a b", gpuMemory="9G"), entry("y", hosts="b c", gpuMemory="9G")],
        FOUR,
    ),
    r"models\[0\]\.gpuMemory: write a size": ([entry("a", gpuMemory=0.4)], {}),
    r"models\[1\]\.model: is required": ([entry("a"), {"name": "b"}], {}),
    r"models\[0\]\.options\.no_such": ([entry("a", options={"no_such": 1})], H100),
    "model: with models, each entry has its own": ([entry("a")], {"model": MODEL}),
    "give at most 64": ([entry(f"m{number}") for number in range(65)], {}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_plan_that_cannot_work_is_refused(team, words):
    models, changes = REFUSED[words]
    with pytest.raises(pulumi.RunError, match=words):
        team(*models, **changes)


def on_one_host(image=IMAGE, **host):
    return TrtllmContainer("trtllm", on=GpuHost("a", **{"ssh": "a"} | host), image=image)


def test_preflight_checks_what_a_program_serves(preview):
    resources = preview(lambda: ServedModel("m", container=on_one_host(), model=MODEL))
    (server,) = request(resources["a-preflight"])["preflight"]["servers"]
    assert (server["image"], server["models"][0]["model"], server["ports"]) == (
        IMAGE,
        MODEL,
        [8000],
    )


def test_a_hosts_slots_may_be_written_as_they_are_served(preview):
    def program():
        container = on_one_host(slots=["org/chat:8b", "org/chat:8b.2"])
        ServedModel("m", container=container, model=MODEL, served_as="org/chat:8b")

    told = request(preview(program)["a-preflight"])["assignment"]
    assert ([p["slot"] for p in told["places"]], told["unplaced"]) == (
        ["org-chat-8b"],
        ["org-chat-8b.2"],
    )


def test_every_argument_may_be_an_output(preview):
    plain = {
        "model": MODEL,
        "revision": "main",
        "serve": Serve(max_batch_size=4),
        "options": {"kv_cache_config": {"dtype": "fp8"}},
        "running": True,
        "gpus": [1],
    }

    def resources(wrap):
        arguments = {key: wrap(value) for key, value in plain.items()}
        return preview(lambda: ServedModel("m", container=on_one_host(wrap(IMAGE)), **arguments))

    class Later:  # an Output can be made only inside a program
        def __init__(self, value):
            self.value = value

        def __await__(self):
            return pulumi.Output.from_input(self.value).future().__await__()

    known, late = resources(lambda value: value), resources(Later)
    assert request(late["m-activate"]) == request(known["m-activate"]) | {"planned": ""}
    assert yaml.safe_load(request(late["m-activate"])["server"]["options"])["kv_cache_config"]
    assert (
        request(late["m-preflight-a"])["servers"]
        == request(known["a-preflight"])["preflight"]["servers"]
    )


def served(host=None, **arguments):
    return lambda: ServedModel(
        "m", container=on_one_host(**host or {}), **{"model": MODEL} | arguments
    )


def sharing_a_gpu():
    container = on_one_host()
    for name in "xy":
        ServedModel(name, container=container, model=MODEL, served_as=name)


MISTAKES = {
    "FP4 needs Blackwell": served({"needs": Needs(gpu="h100")}, model="nvidia/Qwen3-8B-FP4"),
    "a folder has no revisions": served(model="/models/x", revision="v1"),
    "revision: quote a branch": served(revision="../x"),
    "have the target /b": served(mounts=["/a:/b", "/c:/b"]),
    "env.HF_TOKEN": served(env={"HF_TOKEN": "x"}),
    "hfToken: paste the token alone": served({"hf_token": "Bearer hf_x"}),
    "sshPrivateKey: give the private key's text": served({"private_key": "~/.ssh/id_ed25519"}),
    "hostKey": served({"host_key": "ssh-rsa AAAA"}),
    "did you mean disk": served({"needs": Needs(skip=["disc"])}),
    "x and y want GPU 0": sharing_a_gpu,
    "model: write a hub id": lambda: served(model=pulumi.Output.from_input("two words"))(),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_program_gets_the_checks_of_a_stack_file(preview, words):
    with pytest.raises(pulumi.RunError, match=words):
        preview(MISTAKES[words])


def test_models_on_demand_need_fit_only_beside_those_that_always_run(team, monkeypatch):
    notes = []
    monkeypatch.setattr("pulumi.log.info", lambda text, *_, **__: notes.append(text))
    sleepers = [entry(name, gpus=0, gpuMemory="50GiB", load="onDemand") for name in "ab"]
    team(entry("always", gpus=0, gpuMemory="10GiB"), *sleepers, **H100)
    assert (
        "GPU 0 of vm has 61.7 GiB for models on demand (71.7 GiB, less always 10.0 GiB). As many "
        "as fit are awake at once: a 50.0 GiB, b 50.0 GiB."
    ) in notes
    with pytest.raises(pulumi.RunError, match=r"always 30\.0 GiB \+ a 50\.0 GiB = 80\.0 GiB"):
        team(entry("always", gpus=0, gpuMemory="30GiB"), *sleepers, **H100)


@pytest.mark.parametrize("swap", [False, True])
def test_a_model_that_moves_starts_before_another_takes_its_room(preview, monkeypatch, swap):
    """Unless each needs the other's, which would be a cycle."""
    released = min(CHECKOUT.glob("tests/*/released/*/h100.json"))
    state = json.loads(released.read_text())["deployment"]["resources"]
    stored = {each["urn"].rpartition("::")[2]: each.get("outputs", {}) for each in state}
    obstacles = {"a": {"y": [{"slot": "x", "name": "x"}]}}
    obstacles["b"] = {"x": [{"slot": "y", "name": "y"}]} if swap else {}
    waits, register = {}, MockMonitor.RegisterResource

    def note(monitor, request):
        waits[request.name] = {each.rpartition("::")[2] for each in request.dependencies}
        return register(monitor, request)

    def answers(resource):
        found = {"fingerprint": "f", "version": "1.2.1", "model": "/m"}
        found["obstacles"] = obstacles.get(resource.name[0], {})
        known = {"login": stored["h100-identity"]["login"], "serial": "0"}
        texts = dict.fromkeys(("agent", "host_key", "private_host_key", "password"), "")
        return known | {"stdout": json.dumps(found), "address": texts | {"port": 1}}

    def program():
        for host, name in ("ay", "bx"):
            container = TrtllmContainer(
                f"t-{host}", on=GpuHost(host, ssh=host), image=f"{host}/i:1.2.1"
            )
            ServedModel(name, container=container, model="/m", served_as=name)

    monkeypatch.setattr(MockMonitor, "RegisterResource", note)
    preview(program, answers)
    assert ("x-activate" in waits["y-activate"]) == (not swap)
    assert "y-activate" not in waits["x-activate"]


@pytest.mark.parametrize(
    ("settings", "port"),
    [({}, 8000), ({"gateway": {"agents": True, "port": 9000}}, 9000), ({"expose": "lan"}, 8000)],
)
def test_the_tunnel_leads_to_an_endpoint_on_loopback(preview_stack, monkeypatch, settings, port):
    monkeypatch.setattr("trtllm_deploy.stack.combine", lambda _, first, *__: first)
    monkeypatch.setattr("trtllm_deploy.endpoint.combine", lambda _, first, *__: first)
    preview_stack("Pulumi.h100.yaml", KEY, **settings)
    assert preview_stack.outputs["tunnel"] == port
