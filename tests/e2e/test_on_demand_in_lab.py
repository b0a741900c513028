"""More models than fit on a pair: on the gateway's host, over the link, and across both hosts."""

import contextlib
import json

import openai
import pytest

from lab import team
from lab.observe import TINYLLAMA, containers
from lab.system import wait_until
from lab.team import HELLO, KEY

OTHER_KEY = "key-for-small-0123456789"


def entry(name, *hosts, **keys):
    place = {"hosts": [f"spark-{each}" for each in hosts], "gpuMemory": "60GiB", "load": "onDemand"}
    return {"name": name, "model": TINYLLAMA} | place | keys


MODELS = [
    entry("small", "a", gpuMemory="10GiB", load="always"),
    entry("near", "a"),
    entry("far", "b", idleMinutes=0.25),
    entry("both", "a", "b"),
]


@pytest.fixture
def pair(team_pair):
    return team_pair


@pytest.fixture
def api(lab, pair):
    with lab.network(), team.client(url(pair)) as client:
        yield client.with_options(timeout=90)


def url(pair):
    return f"http://{pair.head.address}:8000/v1"


def ask(api, model, **more):
    return api.chat.completions.create(model=model, messages=HELLO, **{"max_tokens": 4} | more)


def loaded(pair):
    names = {each for host in pair.hosts for each in containers(host) if "-model-" in each}
    return {each.removeprefix("trtllm-model-") for each in names}


def command(pair, *arguments, check=True):
    return pair.stack.user.run("trtllm-deploy", *arguments, "--stack", "team", check=check)


def test_up_proves_each_and_only_a_permitted_request_wakes_one(pair, api):
    head, peer = (len(host.starts()) for host in pair.hosts)
    pair.stack.secret("apiKey", KEY)
    pair.stack.secret("apiKey-ci", OTHER_KEY)
    pair.stack.configure(models=MODELS, keys=[{"name": "ci", "models": ["small"]}])
    pair.stack.up()
    wait_until(lambda: loaded(pair) == {"small"}, "the proved models to sleep")
    assert [len(host.starts()) for host in pair.hosts] == [head + 3, peer + 1]
    states = {each.id: each.status for each in api.models.list()}
    assert states == dict.fromkeys(("near", "far", "both"), "asleep") | {"small": "serving"}
    with pytest.raises(openai.PermissionDeniedError):
        ask(api.with_options(api_key=OTHER_KEY), "near")
    assert "asleep" in command(pair, "status").stdout
    top = json.loads(command(pair, "top", "--json").stdout)
    assert top["models"]["far"]["phases"] == ["asleep"]
    assert pair.stack.up("--refresh").changes == {}
    assert loaded(pair) == {"small"}

    assert ask(api, "near").choices and ask(api, "far").choices
    assert loaded(pair) == {"small", "near", "far"}
    wait_until(lambda: loaded(pair) == {"small", "near"}, "the idle model to sleep")


def test_clients_of_models_that_exclude_each_other_lose_nothing_even_in_an_up(pair, api):
    small, starts = team.ports(pair.stack)["small"], len(pair.head.starts())
    changed = [*MODELS[:2], MODELS[2] | {"serve": team.GOOD_CHANGE}, MODELS[3]]
    pair.stack.configure(models=changed)
    before = {name: sum(team.served(h, name) for h in pair.hosts) for name in ("near", "both")}

    def has_progressed():
        return all(team.served(pair.head, name) > count for name, count in before.items())

    with team.steady_load(url(pair), "small", "near", "both") as tally:
        pair.stack.up()
        wait_until(has_progressed, "both clients to be answered", 180)
    assert not tally.failures, str(tally)
    assert small not in [each["port"] for each in pair.head.starts()[starts:]]


def test_unload_waits_for_an_open_stream_and_a_failed_load_is_told(pair, api):
    far = pair.hosts[1]
    assert command(pair, "load", "far").stdout == "far is loaded.\n"
    far.fault("slow-stream", 0.1)
    stream = ask(api, "far", max_tokens=80, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    command(pair, "unload", "far")
    assert "far" not in loaded(pair)
    assert list(stream)[-1].choices[0].finish_reason
    assert "does not load on demand" in command(pair, "unload", "small", check=False).stderr

    far.fault("fail-start", "torch.OutOfMemoryError: CUDA out of memory")
    for _ in range(3):
        with pytest.raises(openai.InternalServerError, match=r"(?s)far failed to load.*Cause"):
            ask(api, "far")
    assert far.ssh("journalctl -u trtllm-model@far | grep -c 'supervisor: failed'").stdout == "1\n"
    far.clear()
    command(pair, "load", "far")


def test_after_a_power_cut_they_sleep_until_asked_for(pair, api):
    def answers(model):
        with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
            return ask(api, model)
        return None

    assert ask(api, "near").choices and ask(api, "far").choices
    for host in pair.hosts:
        host.power_off(hard=True)
    for host in pair.hosts:
        host.power_on()
    wait_until(lambda: answers("small"), "the model that always runs", 120)
    wait_until(lambda: loaded(pair) == {"small"}, "the containers from before to be removed")
    assert ask(api, "both").choices
    pair.stack.destroy()
    assert [pair.left_behind(host) for host in pair.hosts] == [set(), set()]
