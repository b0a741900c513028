"""Settings past a limit of size or nesting are refused by key, in a stack file and in a program."""

import functools
import json
import subprocess

import pytest

from trtllm_deploy.settings import (
    Gateway,
    Serve,
    Settings,
    SettingsError,
    clean_env,
    clean_options,
    load,
    sizes,
)

BASE = {"hosts": ["a"], "image": "registry/image:1", "model": "org/model"}


def read(changes, secrets=()):
    config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in (BASE | changes).items()}
    return load(config, secrets)


def nested(levels):
    return functools.reduce(lambda inner, _: {"a": inner}, range(levels), 1)


def many(count, value="v"):
    return {f"K{n}": value for n in range(count)}


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"options": nested(sizes.DEPTH + 1)}, r"options(\.a)+: is nested more than 16"),
        ({"options": '{"a":' * 900 + "1" + "}" * 900}, "options.*: is nested"),
        ({"hosts": "[" * 200_000}, "hosts: is nested"),
        ({"unknown": "[" * 200_000}, "unknown: is nested"),
        ({"env": {"BIG": "x" * 200_000}}, "env.BIG: is 200,000 bytes long"),
        ({"env": {"BIG": "€" * 30_000}}, "env.BIG: is 90,000 bytes long"),
        ({"env": many(40, "x" * 60_000)}, "env: holds more than 98,304 bytes"),
        ({"serve": {"flags": {"chat_template": "x" * 70_000}}}, "serve.flags.chat_template: is 70"),
        ({"options": many(257)}, "options: has 257 keys"),
        ({"options": {"k" * 256: 1}}, "options: has a key of more"),
        ({"options": {"a": [[]] * 100_000}}, "options: holds more"),
        ({"options": {"a": 10**400}}, "options.a: is too large a number"),
        ({"mounts": ["/a:/b"] * 100_000}, "mounts: holds more"),
        ({"mounts": ["/a:/" + "b" * 5000]}, r"mounts\[0\].target: is 5,001 bytes"),
        ({"model": "m" * 5000}, "model: is 5,000 bytes long; shorten it to 512"),
        ({"model": "m" * 70_000}, "model: is 70,000 bytes long; check what was pasted"),
        ({"registryUsername": "u" * 5000}, "registryUsername: .* shorten it to 4,096"),
        ({"serve": {"port": 10**30}}, "serve.port: is too large a number; check"),
        ({"stallSeconds": "9" * 400}, "stallSeconds: "),
        (many(300), "config: has 303 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stack_past_a_limit_is_refused(changes, text):
    with pytest.raises(SettingsError, match=f"- {text}") as refused:
        read(changes)
    assert len(str(refused.value)) < 300


@pytest.mark.parametrize("key", ["name", "aliases"])
def test_a_long_name_is_told_its_own_limit(key):
    entry = {"name": "a", "model": "org/model", key: "n" * 5000}
    with pytest.raises(SettingsError, match=rf"1 problem.*\n.*{key}\S*: use up to 100 of"):
        read({"model": "", "models": [entry]})


def test_a_long_secret_is_refused_and_not_shown():
    with pytest.raises(SettingsError, match="hfToken: is 6,000 bytes") as refused:
        read({"hfToken": "canary" * 1000}, ["hfToken"])
    assert "canary" not in str(refused.value)


def test_thousands_of_mistakes_give_a_short_list():
    with pytest.raises(SettingsError) as refused:
        read({"hosts": [{"name": "a", **many(200, 1)}] * 50})
    assert str(refused.value).count("no such setting") == 100


def circular():
    value = {}
    value["a"] = [value]
    return value


@pytest.mark.parametrize(
    "call",
    [
        lambda: clean_options(nested(5000)),
        lambda: clean_options(circular()),
        lambda: clean_options({"a": functools.reduce(lambda a, _: [a] * 10, range(12), 1)}),
        lambda: clean_env({"BIG": "x" * 200_000}),
        lambda: Serve(flags={"chat_template": "x" * 200_000}),
        lambda: Gateway(names=functools.reduce(lambda a, _: [a], range(5000), "a")),
        lambda: Settings(**BASE, options=circular()),
    ],
)
def test_so_is_an_argument_in_a_program(call):
    with pytest.raises(ValueError, match=r"is nested more|bytes"):
        call()


def test_the_largest_settings_are_accepted_and_fit_one_command_line():
    largest = {"one": "x" * sizes.FREE_TEXT_BYTES, "two": "x" * 32_000}
    options = nested(sizes.DEPTH) | {"cuda_graph_config": {"batch_sizes": list(range(1, 4097))}}
    settings = read({"env": largest, "serve": {"flags": largest}, "options": options}).settings
    assert settings.options == options
    variables = " ".join(f"--env={name}={value}" for name, value in settings.env.items())
    subprocess.run(["true", variables, *settings.serve.arguments()], env=settings.env, check=True)
