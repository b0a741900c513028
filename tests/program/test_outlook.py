"""What a preview says of a change. tests/e2e/test_team.py holds it against what `up` then does."""

import json
from types import SimpleNamespace

import pytest

TEAM, KEY = "examples/Pulumi.team.yaml", {"apiKey": "k" * 20}
CHAT = {"name": "chat", "model": "nvidia/Qwen3-8B-FP8", "replicas": 2, "gpuMemory": "40GiB"}
SMALL = {"name": "small", "model": "org/small", "hosts": ["spark-b"], "gpuMemory": "10GiB"}
ON_A = {"hosts": ["spark-a"], "replicas": 1}
OPTION = {"serve": {"maxBatchSize": 7}}
DOWN, UP = "and is down while it loads.", "with no downtime."


@pytest.fixture
def said(monkeypatch):
    lines = []
    for level in ("info", "warn"):
        monkeypatch.setattr(f"pulumi.log.{level}", lambda text, *_, **__: lines.append(text))
    return lines


@pytest.fixture
def change(preview_stack, said):
    """Previews the second list of models, on the state that an `up` of the first has left."""

    def run(before, after):
        state = preview_stack(TEAM, KEY, models=before)
        said.clear()
        preview_stack(TEAM, KEY, models=after, after=state)
        # No host answers here, so a model that stays as it is can only be said to be checked.
        about_models = [each for each in said if each.startswith(("chat ", "small ", "new "))]
        return [each for each in about_models if " is checked, " not in each]

    return run


@pytest.fixture(autouse=True)
def no_cache_to_size(monkeypatch):
    monkeypatch.setattr("trtllm_deploy._steps.replica._Steps._size_cache", lambda *_: None)


CHANGES = {
    "nothing": ([CHAT, SMALL], []),
    "an alias": ([CHAT | {"aliases": ["x"]}, SMALL], []),
    "an option": (
        [CHAT | OPTION, SMALL | OPTION],
        [f"chat rolls, {UP}", f"small restarts, {DOWN}"],
    ),
    "a port": ([CHAT | {"serve": {"port": 9000}}, SMALL], [f"chat rolls, {UP}"]),
    "a lone replica's port": (
        [CHAT, SMALL | {"serve": {"port": 9000}}],
        [f"small restarts, {UP}"],
    ),
    "a lone replica's port, with no room for both": (
        [CHAT, SMALL | {"serve": {"port": 9000}, "gpuMemory": "65GiB"}],
        [f"small restarts, {DOWN}"],
    ),
    "a pause": (
        [CHAT, SMALL | {"running": False}],
        ["small stops, once its open requests have ended."],
    ),
    "a replica less": ([CHAT | ON_A, SMALL], [f"chat loses a replica on spark-b, {UP}"]),
    "a replica less, and an option": (
        [CHAT | ON_A | OPTION, SMALL],
        [f"chat restarts and loses a replica on spark-b, {UP}"],
    ),
    "a move": ([CHAT, SMALL | ON_A], [f"small moves from spark-b to spark-a, {UP}"]),
    "a move that makes room": (
        [CHAT, SMALL | ON_A, SMALL | {"name": "new", "gpuMemory": "65GiB"}],
        [f"small moves from spark-b to spark-a, {UP}", "new starts on spark-b."],
    ),
    "two replicas become one that spans": (
        [CHAT | {"replicas": 1}, SMALL],
        [f"chat restarts and loses a replica on spark-b, {DOWN}"],
    ),
    "a removal": ([CHAT], ["small is removed, once its open requests have ended."]),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_preview_says_what_becomes_of_each_model(change, what):
    models, expected = CHANGES[what]
    assert change([CHAT, SMALL], models) == expected


def test_a_replica_that_spans_is_down_while_it_becomes_two(change):
    said = change([CHAT | {"replicas": 1}], [CHAT])
    assert said == [f"chat restarts and gains a replica on spark-b, {DOWN}"]


def test_two_models_that_swap_their_hosts_are_down(change):
    whole = {"model": "org/any"}
    before, after = (
        [whole | {"name": "chat", "hosts": [one]}, whole | {"name": "small", "hosts": [other]}]
        for one, other in (("spark-a", "spark-b"), ("spark-b", "spark-a"))
    )
    assert change(before, after) == [
        f"chat moves from spark-a to spark-b, {DOWN}",
        f"small moves from spark-b to spark-a, {DOWN}",
    ]


def test_after_an_upgrade_a_model_is_said_to_restart(preview_stack, said):
    old = {"create": "node activate --container 0", "stdin": json.dumps({"running": True})}
    preview_stack("Pulumi.h100.yaml", after={"model-activate": SimpleNamespace(inputs=old)})
    assert [each for each in said if each.endswith(f" restarts, {DOWN}")]


def test_a_standing_notice_is_shown_until_an_up_has_stored_it(preview_stack, said):
    def notices(after=None, **settings):
        said.clear()
        resources = preview_stack("Pulumi.h100.yaml", after=after, expose="open", **settings)
        return resources, {each.partition(":")[0] for each in said} & {"expose", "gateway"}

    state, first = notices()
    assert first == {"expose"}
    assert notices(state)[1] == set()
    assert notices(state, gateway={"tls": True})[1] == {"gateway"}
