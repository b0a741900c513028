"""`trtllm-deploy init`"""

import json
from pathlib import Path

import pytest

from trtllm_deploy.cli import init, main
from trtllm_deploy.cli.arguments import STACKS

ROOT = Path(__file__).parents[2]


def test_each_stack_can_be_added_to_one_project(tmp_path):
    folder = tmp_path / "new project"
    for stack in STACKS:
        assert main(["init", stack, str(folder)]) == 0
    for original in (ROOT / "__main__.py", *ROOT.glob("Pulumi*.yaml")):
        assert (folder / original.name).read_text() == original.read_text()


def test_writes_nothing_over_or_beside_someones_project(tmp_path, capsys):
    (tmp_path / "__main__.py").write_text("mine")
    assert main(["init", "spark", str(tmp_path)]) == 1
    assert "already has its own __main__.py" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("origin", "line"),
    [
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, "-e file:///a%20b"),
        ({"url": "file:///t.whl", "archive_info": {}}, "file:///t.whl"),
        (
            {"url": "file:///repo", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+file:///repo@abc",
        ),
    ],
)
def test_requires_the_package_from_where_it_came(origin, line):
    assert init.requirement(json.dumps(origin)) == line
