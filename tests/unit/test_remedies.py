"""Does what the product's messages say to do, on each shipped stack.

The remedies are found in the source, so a new one is tested too. One that names a setting for
which no value below fits needs an entry in VALUES.
"""

import json
import re
import shlex

import pytest
import yaml

from lab import remedies
from lab.previews import without_secrets
from lab.remedies import VARIABLE
from lab.system import CHECKOUT
from trtllm_deploy.cli import arguments
from trtllm_deploy.node.protocol.errors import pasteable
from trtllm_deploy.settings import Settings, SettingsError, load
from trtllm_deploy.settings.models import OWN_KEYS

STACKS = sorted([*CHECKOUT.glob("Pulumi.*.yaml"), *CHECKOUT.glob("examples/Pulumi.*.yaml")])
KEYS = "|".join(field.alias for field in Settings.model_fields.values())
TOKEN = "a-secret-of-enough-length"
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA\n-----END OPENSSH PRIVATE KEY-----\n"
SECRETS = {"sshPrivateKey": PRIVATE_KEY, "alertWebhook": "https://alerts.example.test/hook"}
# For a setting that is named without a value. The stack must accept one of them.
ANY_VALUE = (1, 2, 3, 4, 0.5, 4096, True, "/a/path", "org/model")
VALUES = {
    "hosts[].logins": [["bob"]],
    "options.moe_config.backend": ["CUTLASS", "DEEPGEMM"],
    "serve.flags": [{"log_level": "info"}],
    "serve.reasoningParser": ["qwen3"],
    "serve.toolParser": ["qwen3"],
}
# What a user who is given the remedy has set already.
GIVEN = {
    "alertWebhook": {"monitoring": True},
    "gateway": {"expose": "lan"},
    "speculative": {"speculative": {"model": "org/draft"}},
}


def refusal(stack, path=None, value=None, secret=None):
    """Why the stack is refused after `pulumi config set --path PATH VALUE`, or "" if it is not."""
    config = yaml.safe_load(without_secrets(stack))["config"]
    config = {key.removeprefix("trtllm:"): each for key, each in config.items()}
    secrets = {"massedComputeToken": TOKEN, "apiKey": TOKEN}
    if secret:
        secrets[secret] = SECRETS.get(secret, TOKEN)
        config = GIVEN.get(secret, {}) | config
    if path:
        *parents, last = re.findall(r"[\w-]+", path)
        block = config = json.loads(json.dumps(GIVEN.get([*parents, last][0], {}))) | config
        config["hosts"] = [{"name": h} if isinstance(h, str) else h for h in config["hosts"]]
        for key in parents:
            block = block[int(key)] if key.isdigit() else block.setdefault(key, {})
        block[last] = value
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in config.items()}
    try:
        load(texts | secrets, secrets)
    except SettingsError as error:
        return f"{stack.name}: {error}"
    return ""


def assert_can_be_set(path, values=ANY_VALUE, *, pasted=False):
    """With `models`, a reader sets a model's key in its entry. A pasted command cannot do that."""
    rented = "massedCompute" in path
    for stack in [each for each in STACKS if not rented or "massedCompute" in each.read_text()]:
        if path.startswith("speculative") and "pipelineParallel" in stack.read_text():
            continue  # it can have no draft, and so never gets a remedy about one
        own = path.replace("[]", "[0]")
        if "trtllm:models:" in stack.read_text() and own.split(".")[0] in OWN_KEYS and not pasted:
            own = f"models[0].{own}"
        assert not all(refusal(stack, own, each) for each in values), refusal(stack, own, values[0])


@pytest.mark.parametrize("path", remedies.find(rf"`((?:{KEYS})(?:\[\d*\])?(?:\.\w+)+)`"))
def test_a_named_setting_can_be_set(path):
    assert_can_be_set(path, VALUES.get(path, ANY_VALUE))


@pytest.mark.parametrize(("name", "value"), remedies.find(r"\b([A-Z_]+)=(\S+) under `env`"))
def test_a_named_variable_can_be_set(name, value):
    assert_can_be_set(f"env.{name}", [value])


@pytest.mark.parametrize("check", remedies.find(r"`([\w-]+)` to `skipChecks`"))
def test_a_named_check_can_be_skipped(check):
    assert_can_be_set("skipChecks", [[check]])


@pytest.mark.parametrize("command", remedies.commands("pulumi config set"))
def test_a_config_command_leaves_the_stack_valid(command):
    words = shlex.split(re.sub(r" (<.*|--stack \S+)", "", command))[3:]
    key, *value = [word for word in words if not word.startswith("--")]
    assert ("--path" in words) >= bool(re.search(r"[.\[]", key)), "A nested key needs --path."
    if VARIABLE in key:
        key = "hfToken" if "--secret" in words else "serve.maxBatchSize"
    if "--secret" in words:
        assert not any(refusal(stack, secret=key) for stack in STACKS)
    else:
        literal = value and not re.search(f"{VARIABLE}|^[A-Z]+$", value[0])
        assert_can_be_set(key, value if literal else VALUES.get(key, ANY_VALUE), pasted=True)


@pytest.mark.parametrize("command", remedies.commands("trtllm-deploy"))
def test_our_own_command_parses(command):
    def parses(value):
        printed = pasteable(f"`{command.replace(VARIABLE, value)}`", "team").strip("`")
        try:
            arguments.parser().parse_args(shlex.split(printed)[1:])
        except SystemExit as stop:
            return not stop.code
        return True

    assert parses("1") or parses("spark")


def test_a_wrong_remedy_is_caught():
    for path in ("serve.kvCacheFractoin", "options.tensor_parallel_size", "env.HF_TOKEN"):
        with pytest.raises(AssertionError):
            assert_can_be_set(path)
