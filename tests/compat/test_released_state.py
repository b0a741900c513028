"""State that a released version wrote. docs/testing.md says how to add one."""

import json
import re
from pathlib import Path

import pytest

from lab import released

RELEASED = sorted(Path(__file__).with_name("released").glob("*/*.json"))
OLD_TUNNELS = {"api-key-cleanup", "api-tunnel-cleanup-spark-b"}


@pytest.fixture(scope="module", autouse=True)
def controller(lab):
    lab.boot()


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_it_previews_with_nothing_replaced_or_removed_and_says_what_restarts(lab, file):
    state = json.loads(file.read_text())["deployment"]
    salt = state["secrets_providers"]["state"]["salt"]
    (lab.project / f"Pulumi.{file.stem}.yaml").write_text(f"encryptionsalt: {salt}\n")
    stack = lab.stack(file.stem)
    released.configure(stack, file.parent.name)
    stack.pulumi("stack", "import", "--file", str(file))

    preview = stack.preview(offline=True)
    stack.pulumi("stack", "rm", "--force", "--yes")

    assert "replace" not in preview.changes.values()
    removed = {name for name, op in preview.changes.items() if op == "delete"}
    assert {name for name in removed if "cleanup" in name} <= OLD_TUNNELS
    assert re.search("restarts, and is down|rolls, with no downtime", preview.output)
