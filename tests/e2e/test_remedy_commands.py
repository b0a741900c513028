"""The `pulumi` commands that the product's messages name, against the real CLI. It needs no lab."""

import os
import shlex
import subprocess

from lab import remedies
from lab.plugins import workspace
from trtllm_deploy.node.protocol.errors import pasteable


def test_pulumi_has_every_command_and_flag(tmp_path):
    env = os.environ | workspace.variables(tmp_path)

    def is_known(command):
        command = pasteable(f"`{command}`", "team").strip("`")
        words = shlex.split(command.partition(" <")[0].replace(remedies.VARIABLE, "1"))
        done = subprocess.run([*words, "--help"], cwd=tmp_path, env=env, capture_output=True)
        return done.returncode == 0

    assert not is_known("pulumi up --refrseh")
    assert [each for each in remedies.commands("pulumi") if not is_known(each)] == []
