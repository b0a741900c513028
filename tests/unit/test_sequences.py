"""Random sequences of what two people can do to one host, with failures at any step.

After every move: one stack owns the host, the last good release of each model serves, and
`destroy` has left nothing of ours and all of everyone else's. SEQUENCES=1000 searches further.
"""

import contextlib
import os
import re

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lab.memory import World, requests
from lab.memory.stacks import PORTS, Stack
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol import paths
from trtllm_deploy.node.protocol.errors import Failure

GOOD = [{"RELEASE": "1"}, {"RELEASE": "2"}]
BAD = {"ENGINE": "crashes"}
releases = st.sampled_from([*GOOD, BAD])
models = st.sampled_from([[""], ["chat"], ["chat", "code"], ["code"], ["large"]]).flatmap(
    lambda slots: st.fixed_dictionaries(dict.fromkeys(slots, releases))
)
# A step by its number, or the first that has one of these texts in it.
STEPS = [*range(0, 60), *3 * ["systemctl start", "is-active", "status.json", "trial", "docker"]]
faults = st.tuples(st.sampled_from(STEPS), st.sampled_from(["error", "kill", "reboot"]))
DAMAGEABLE = ["etc/*/ledger.json", "var/lib/*/ledger.json", "**/*status.json", "**/release.json"]
DAMAGEABLE += ["**/container.json", "**/*current", "**/*limits.json", "run/*/jobs/*/*"]


class TwoStacks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.host = host = self.world.host()
        host.add_user("grace", ldap=True)
        requests.model(host)
        host.run("docker", "run", "--name", "theirs", "--detach", requests.IMAGE, "sleep", "1d")
        host.write("/etc/systemd/system/theirs.service", "[Service]\n")
        host.write("/home/ada/.cache/huggingface/token", "")
        host.write("/home/grace/.cache/huggingface/token", "")
        self.untouched = host.snapshot()
        self.expected = {}  # for each slot that has to be serving, the releases that it may run

    def teardown(self):
        self.world.close()

    @initialize()
    def deploy(self):
        self.owner = Stack(self.host, "spark")
        self.other = Stack(self.host, "spark", "grace")
        self.owner.models = {"": GOOD[0]}
        self.up()
        self.owner.version = "2"

    def attempt(self, action, fault=None):
        """Returns the error, if there was one, once the host has settled."""
        if fault:
            self.host.fault(*fault)
        try:
            return action()
        except Failure as error:
            return str(error)
        finally:
            self.host.clear_faults()
            self.host.sleep(8)

    def serving(self):
        found = {slot: self.host.serving(port) for slot, port in PORTS.items()}
        return {slot: {"RELEASE": each.env["RELEASE"]} for slot, each in found.items() if each}

    def holder(self):
        ledger = self.host.module("host.ledger").peek()
        return ledger and ledger.stack

    def up(self, fault=None, **options):
        wanted = self.owner.models
        error = self.attempt(lambda: self.owner.up(**options), fault)
        if not error:
            assert self.serving() == wanted
            self.expected = {slot: [env] for slot, env in wanted.items()}
            return
        assert fault or options.get("killed_in") or BAD in wanted.values(), error
        if BAD in wanted.values() and fault and fault[1] == "error":
            self.expected = {}  # it may have hit the rollback itself. The next `up` must recover
        # A model that left the stack file may have made room, unless no successor could start.
        # A successor can also be an older release of a wanted slot, which a rollback restored.
        restored = wanted.keys() & self.serving().keys() - self.expected.keys()
        replaced = restored or any(env != BAD for env in wanted.values())
        self.expected = {
            slot: [*allowed, wanted.get(slot)]
            for slot, allowed in self.expected.items()
            if slot in wanted or not replaced
        }

    @rule(wanted=models, fault=st.none() | faults)
    def change(self, wanted, fault):
        self.owner.models = wanted
        self.up(fault)

    @rule(release=releases, fault=faults)
    def change_the_release_and_fail(self, release, fault):
        self.change(dict.fromkeys(self.owner.models, release), fault)

    @rule(wanted=models, fault=st.none() | faults)
    def change_and_revert(self, wanted, fault):
        before = self.owner.models
        self.change(wanted, fault)
        self.change(before, None)

    @rule(wanted=models)
    def kill_pulumi_during_a_switch(self, wanted):
        self.owner.models = wanted
        self.up(killed_in="activate")

    def is_settled(self):
        return self.expected == {slot: [env] for slot, env in self.owner.models.items()}

    def up_without_a_restart(self, **options):
        starts, settled = len(self.host.docker.starts), self.is_settled()
        self.owner.refresh()
        self.up(**options)
        assert not settled or len(self.host.docker.starts) == starts

    @rule(name=st.sampled_from(["spark", "production"]), version=st.sampled_from("234"))
    def rename_and_upgrade(self, name, version):
        self.owner.name, self.owner.version = name, version
        self.up_without_a_restart()

    @precondition(lambda self: self.expected)
    @rule(pattern=st.sampled_from(DAMAGEABLE), then_destroy=st.booleans())
    def damage_a_file(self, pattern, then_destroy):
        for file in self.host.root.glob(pattern):
            file.write_text(file.read_text()[:7])
        if then_destroy:
            self.destroy(None)
        else:
            self.owner.refresh()
            self.expected = {}
            self.up()

    @precondition(lambda self: self.holder())
    @rule(wanted=models, refresh=st.booleans(), destroy=st.booleans())
    def the_other_stack_changes_nothing(self, wanted, refresh, destroy):
        before = (self.holder(), self.host.snapshot(), self.serving())
        self.other.models = {slot: {"RELEASE": "theirs"} for slot in wanted}
        if refresh:
            self.other.refresh()
        assert "holds this host" in self.attempt(self.other.up)
        if destroy:
            self.other.destroy()
        assert (self.holder(), self.host.snapshot(), self.serving()) == before

    @precondition(lambda self: self.holder())
    @rule()
    def take_over(self):
        self.other.models = self.owner.models
        self.other.refresh()
        holder = re.search(rf"{protocol.TAKE_OVER}=(\S+)", self.attempt(self.other.up))[1]
        self.owner, self.other = self.other, self.owner
        self.up_without_a_restart(take_over=holder)

    @rule(fault=st.none() | faults)
    def destroy(self, fault):
        if not self.holder():  # an install that is killed before it claims the host leaves this
            config = self.host.path(paths.CONFIG)
            for draft in config.glob(".trtllm-deploy-*"):
                draft.unlink()
            with contextlib.suppress(OSError):
                config.rmdir()
        if error := self.attempt(self.owner.destroy, fault):
            assert fault, error
            if "pulumi up --refresh" in (self.attempt(self.owner.destroy) or ""):
                self.owner.refresh()
                self.attempt(self.owner.up)
            self.owner.destroy()
            with contextlib.suppress(OSError):  # if the very last step failed, this is left empty
                self.host.path(paths.CONFIG).rmdir()
        self.expected = {}
        assert self.host.snapshot() == self.untouched

    @invariant()
    def the_last_good_release_serves(self):
        serving = self.serving()
        for slot, allowed in self.expected.items():
            assert serving.get(slot, "nothing") in allowed, slot

    @invariant()
    def nothing_of_anyone_elses_is_gone(self):
        assert self.untouched <= self.host.snapshot()

    @invariant()
    def old_versions_do_not_pile_up(self):
        assert len(list(self.host.path(paths.PROGRAM).glob("*.pyz"))) <= len(PORTS) + 1


TestTwoStacks = TwoStacks.TestCase
TestTwoStacks.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SEQUENCES", 20)),
    stateful_step_count=8,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # eight moves are few enough to read, and shrinking takes minutes
)


@pytest.mark.parametrize(
    ("release", "fault"),
    [
        (GOOD[1], ("systemctl start", "kill")),
        (GOOD[1], ("remove /run/trtllm-deploy/status.json", "error")),
        (BAD, ("remove /run/trtllm-deploy/trial", "kill")),
        (None, ("is-active", "error")),
        (None, ("multi-user.target.wants", "error")),
    ],
)
def test_the_steps_at_which_a_failure_hurts_most(release, fault):
    stacks = TwoStacks()
    with contextlib.closing(stacks.world):
        stacks.deploy()
        if release:
            stacks.change_the_release_and_fail(release, fault)
            stacks.the_last_good_release_serves()
        else:
            stacks.destroy(fault)


@pytest.mark.parametrize(
    ("wanted", "fault"),
    [
        ({"chat": GOOD[0], "code": BAD}, None),
        ({"chat": GOOD[0]}, ("write /etc/systemd/system/trtllm-model@", "kill")),
    ],
)
def test_a_failed_move_to_named_models_can_be_reverted(wanted, fault):
    stacks = TwoStacks()
    with contextlib.closing(stacks.world):
        stacks.deploy()
        stacks.change_and_revert(wanted, fault)
        stacks.destroy(None)


@pytest.mark.parametrize("slot", ["", "large"])
def test_a_model_that_was_staged_and_never_started_can_be_asked_for_again(slot):
    stacks = TwoStacks()
    with contextlib.closing(stacks.world):
        stacks.deploy()
        stacks.destroy(None)
        stacks.change({slot: GOOD[0]}, ("systemd-run", "error"))
        assert not stacks.serving()
        stacks.change_and_revert({"chat": BAD}, None)


def test_a_rollback_brings_back_a_neighbour_that_made_room():
    stacks = TwoStacks()
    with contextlib.closing(stacks.world):
        stacks.deploy()
        stacks.change({"chat": GOOD[0], "code": GOOD[0]}, None)
        stacks.change({"code": BAD}, None)
        assert stacks.serving() == {"chat": GOOD[0], "code": GOOD[0]}


def test_a_model_that_was_evicted_before_a_reboot_can_be_asked_for_again():
    stacks = TwoStacks()
    with contextlib.closing(stacks.world):
        stacks.deploy()
        stacks.kill_pulumi_during_a_switch({"large": GOOD[1]})
        stacks.host.reboot()
        stacks.host.sleep(8)
        assert stacks.serving() == {"large": GOOD[1]}
        stacks.owner.refresh()
        stacks.change({"": GOOD[0]}, None)
