"""What a stack with rented hosts says about money, and RentedVm's arguments."""

import pulumi
import pytest

from trtllm_deploy import MassedCompute, RentedVm

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 me@laptop"
MACHINE = MassedCompute(product="gpu_1x_h100", image=184, public_keys=[KEY])
STACK, TOKEN = "examples/Pulumi.rented.yaml", {"massedComputeToken": "token"}


def hosts(limit):
    machine = {"product": "gpu_1x_h100", "image": 184, "maxHourlyPrice": limit}
    return [{"name": "h100", "massedCompute": machine}]


def test_both_steps_before_a_launch_know_the_limit(preview_stack):
    resources = preview_stack(STACK, TOKEN, hosts=hosts("2.5"))
    limits = [
        resources[f"h100-{step}"].inputs["max_hourly_price"] for step in ("lease", "instance")
    ]
    assert limits == [2.5, 2.5]


@pytest.mark.parametrize("limit", [0, -1, "$3", "inf", "nan", True])
def test_a_limit_that_is_no_price_is_refused(preview_stack, limit):
    with pytest.raises(pulumi.RunError, match=r"massedCompute\.maxHourlyPrice: "):
        preview_stack(STACK, TOKEN, hosts=hosts(limit))


@pytest.mark.parametrize("running", [True, False])
def test_stopping_the_model_warns_that_the_bill_goes_on(preview_stack, monkeypatch, running):
    warnings = []
    monkeypatch.setattr("pulumi.log.warn", lambda text, *_: warnings.append(text))
    preview_stack(STACK, TOKEN, running=running)
    assert any("does not stop the bill" in text for text in warnings) != running


def rent(preview, wrap=lambda value: value, outputs=None, **changes):
    arguments = {"machine": MACHINE, "token": "token"} | changes
    return preview(lambda: RentedVm("vm", **{k: wrap(v) for k, v in arguments.items()}), outputs)


def test_every_argument_may_be_an_output(preview):
    def launch(resources):
        return resources["vm-instance"].inputs | {"lease": "unknown in a preview"}

    plain = launch(rent(preview, public_keys=[f"{KEY}2"]))
    pasted = {"public_keys": [f"{KEY}2\n"], "token": "token\n"}
    assert launch(rent(preview, pulumi.Output.from_input, **pasted)) == plain
    assert plain["public_keys"] == [KEY, f"{KEY}2"]


def test_a_key_that_is_not_known_yet_leaves_the_machine_known(preview):
    def program():
        key = pulumi.CustomResource("tls:index:PrivateKey", "key", {"public": None})
        RentedVm("vm", machine=MACHINE, token="token", public_keys=[key.public])

    assert preview(program)["vm-instance"].inputs["product"] == "gpu_1x_h100"


@pytest.mark.parametrize("wrap", [lambda value: value, pulumi.Output.from_input])
@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"token": "Bearer canary"}, "token: paste the token alone"),
        ({"private_key": "/home/canary/id_ed25519"}, "private_key: give the private key's text"),
        ({"public_keys": ["canary.pub"]}, "paste the one line of a .pub file"),
        ({"public_keys": KEY}, "public_?[kK]eys: .*list"),
        ({"machine": {"product": "gpu_1x_h100"}}, "image: .*required"),
    ],
)
def test_an_argument_is_checked_as_in_a_stack_file(preview, wrap, changes, text):
    with pytest.raises(pulumi.RunError, match=text) as refused:
        rent(preview, wrap, **changes)
    assert "canary" not in str(refused.value)


@pytest.mark.parametrize(("limit", "warned"), [(2, True), (2.73, False), (None, False)])
def test_a_running_vm_above_the_limit_gets_a_warning(preview, monkeypatch, limit, warned):
    warnings = []
    monkeypatch.setattr("pulumi.log.warn", lambda text, *_: warnings.append(text))
    machine = MassedCompute(product="gpu_1x_h100", image=184, max_hourly_price=limit)
    rent(preview, machine=machine, outputs=lambda _: {"hourly_price": 2.73})
    assert any("above maxHourlyPrice" in text for text in warnings) == warned
