"""Runs a program under Pulumi's mocks as a preview, in which every output is unknown."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import pulumi
import pytest
import yaml
from pulumi.runtime import config
from pulumi.runtime.rpc import unwrap_rpc_secret
from pulumi.runtime.stack import wait_for_rpcs

from lab.previews import without_secrets
from lab.system import CHECKOUT
from trtllm_deploy import deploy, read_settings
from trtllm_deploy._steps import records


@dataclass
class Recorder(pulumi.runtime.Mocks):
    outputs: Callable | None
    state: dict
    resources: dict = field(default_factory=dict)

    def new_resource(self, args):
        self.resources[args.name] = args
        # The mocks call no hooks. This is what Pulumi tells them.
        if (old := self.state.get(args.name, {})) != args.inputs:
            self.past.inputs[args.name] = {key: unwrap_rpc_secret(old[key]) for key in old}
        if self.outputs is None:
            return "", args.inputs
        return args.name, args.inputs | self.outputs(args)

    def call(self, args):
        if args.token == "pulumi:pulumi:readStackResourceOutputs":  # it reads the state alone
            return {}
        raise AssertionError(f"A preview must not call {args.token}")


@pytest.fixture
def preview():
    """Runs a function, and returns the resources that it declared, by name.

    With `outputs`, a function from a resource to its outputs, it runs as an `up` and not a preview.
    `after` has the resources of an earlier run, as the stack's state.
    """

    def run(program, outputs=None, after=None):
        async def main():
            pulumi.runtime.reset_options()
            pulumi.runtime.set_mocks(recorder, "trtllm", "test", preview=outputs is None)
            recorder.past = records.past()
            try:
                program()
            finally:
                await wait_for_rpcs()

        recorder = Recorder(outputs, {name: each.inputs for name, each in (after or {}).items()})
        asyncio.run(main())
        return recorder.resources

    yield run
    pulumi.runtime.reset_options()
    config.set_all_config({}, [])


@pytest.fixture
def preview_stack(preview, monkeypatch):
    """As `preview`, for a stack file with some settings and secrets laid over it."""
    monkeypatch.setattr("signal.signal", lambda *_: None)  # leaves Ctrl-C to pytest

    def run(file, secrets=None, outputs=None, after=None, **changes):
        values = yaml.safe_load(without_secrets(CHECKOUT / file))["config"]
        values |= {f"trtllm:{key}": value for key, value in (changes | (secrets or {})).items()}

        def program():
            config.set_all_config(
                {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()},
                [f"trtllm:{key}" for key in secrets or {}],
            )
            run.outputs = deploy(*read_settings())

        return preview(program, outputs, after)

    return run
