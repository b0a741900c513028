"""The gateway's settings, and API keys with their limits."""

import json
import re

import pytest

from trtllm_deploy.settings import SettingsError, load
from trtllm_deploy.settings.secrets import api_keys

BASE = {"hosts": ["a"], "image": "example.com/trtllm:1.2.1", "model": "org/model", "expose": "lan"}
CI = {"apiKey-ci": "canary-0123456789"}


def read(changes, secrets=CI):
    values = BASE | changes | secrets
    config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
    return load(config, list(secrets))


def test_keys_are_read_as_people_type_them():
    secrets = {"api_key_Ann-B": " canary-of-ann-0123\n", "apiKey-default": "canary-of-all-0123"}
    limits = {"name": "Ann-B", "models": "org/model", "requests_per_minute": "60"}
    loaded = read({"keys": [limits]}, secrets)
    values = {label: loaded.secrets[name] for label, name in api_keys(loaded.secrets).items()}
    assert values == {"Ann-B": "canary-of-ann-0123", "default": "canary-of-all-0123"}
    (limits,) = loaded.settings.keys
    assert (limits.models, limits.requests_per_minute) == (["org/model"], 60)


def test_there_may_be_more_keys_than_settings():
    secrets = {f"apiKey-{number}": f"canary-0123456789-{number}" for number in range(1000)}
    assert len(read({}, secrets).secrets) == 1000


@pytest.mark.parametrize(
    ("changes", "secrets", "problem"),
    [
        ({}, {}, "apiKey: expose: lan needs it"),
        ({}, {"apiKey-ci": "canary"}, "apiKey-ci: use 16 or more"),
        ({}, {"apiKey-c i": CI["apiKey-ci"]}, "apiKey-c i: a key's label is"),
        ({"apiKey-x": "canary-0123456789-x"}, CI, "apiKey-x: is stored in the clear"),
        ({"keys": [{"name": "cj"}]}, CI, r"keys\[0\].name: there is no key cj"),
        ({"keys": [{"name": "ci"}] * 2}, CI, "keys: ci has 2 entries"),
        ({"keys": [{"name": "ci", "models": ["org/mode"]}]}, CI, r"keys\[0\].models: .*mean org/"),
        ({"keys": [{"name": "ci", "requestsPerMinute": 0}]}, CI, r"keys\[0\].requestsPerMinute: "),
        ({"gateway": {"origins": ["example.com"]}}, CI, r"gateway.origins\[0\]: write a scheme"),
        ({"gateway": {"image": "caddy:2.10.2"}}, CI, "gateway.image: the gateway is HAProxy"),
        ({"gateway": {"listen": "0.0.0.0"}}, CI, "gateway.listen: that is every address"),
        ({"gateway": {"listen": "10.0.0.1:8000"}}, CI, "gateway.listen: write an interface"),
        ({"gateway": {"listen": "10.0.0.0/24"}}, CI, "gateway.listen: write an interface"),
        (
            {"keys": [{"name": "ci", "expires": "03/01/2027"}]},
            CI,
            r"keys\[0\].expires: write a date",
        ),
        (
            {"keys": [{"name": "ci", "expires": "2027-02-30"}]},
            CI,
            r"keys\[0\].expires: write a date",
        ),
        ({"keys": [{"name": "ci", "expires": 20270301}]}, CI, r"keys\[0\].expires: write a date"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_shown(changes, secrets, problem):
    with pytest.raises(SettingsError) as refusal:
        read(changes, secrets)
    (found,) = str(refusal.value).splitlines()[1:]
    assert re.match(f"  - {problem}", found)
    assert "canary" not in found


def test_a_key_that_nothing_asks_for_gets_a_warning():
    assert any("nothing asks for a key" in each for each in read({"expose": "loopback"}).warnings)


@pytest.mark.parametrize(
    "typed",
    [
        "2027-03-01",
        "2027-03-01 00:00:00 +0000 UTC",
        "2027-03-01T00:00:00Z",
        "2027-03-01T01:00+01:00",
        "2027-03-01 01:00:00 +0100 +0100",
    ],
)
def test_a_key_expires_at_the_start_of_its_date_in_utc(typed):
    (limits,) = read({"keys": [{"name": "ci", "expires": typed}]}).settings.keys
    assert limits.expires_at == 1803859200
