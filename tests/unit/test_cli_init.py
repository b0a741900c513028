"""`trtllm-deploy init`"""

import json
from pathlib import Path

import pytest
import yaml

from trtllm_deploy.cli import init, main, project
from trtllm_deploy.cli.arguments import STACKS

ROOT = Path(__file__).parents[2]


def name_of(folder):
    return yaml.safe_load((folder / "Pulumi.yaml").read_text())["name"]


def test_each_stack_can_be_added_to_one_project(tmp_path):
    folder = tmp_path / "new project"
    for stack in STACKS:
        assert main(["init", stack, str(folder)]) == 0
    name = name_of(folder)
    assert name.startswith("new-project-")
    for original in (ROOT / "__main__.py", *ROOT.glob("Pulumi*.yaml")):
        written = (folder / original.name).read_text()
        assert written.replace(name, "trtllm") == original.read_text()
        assert "  trtllm:" not in written


@pytest.mark.parametrize("folder", ["endpoint", "2027", "模型 1.5"])
def test_two_projects_never_have_one_name(tmp_path, folder):
    folders = [tmp_path / parent / folder for parent in "ab"]
    for each in folders:
        assert main(["init", "h100", str(each)]) == 0
        config = yaml.safe_load((each / "Pulumi.h100.yaml").read_text())["config"]
        assert f"{name_of(each)}:hosts" in config
    assert name_of(folders[0]) != name_of(folders[1])


def test_a_project_keeps_the_name_that_it_has(tmp_path):
    (tmp_path / "Pulumi.yaml").write_text((ROOT / "Pulumi.yaml").read_text())
    assert main(["init", "h100", str(tmp_path)]) == 0
    assert (tmp_path / "Pulumi.h100.yaml").read_text() == (ROOT / "Pulumi.h100.yaml").read_text()


def test_a_key_under_both_names_is_not_merged_by_renaming():
    text = "config:\n  trtllm:gpu: a\n  mine:gpu: b\n  trtllm:model: trtllm:x\n"
    assert project.with_prefix(text, "mine") == text.replace("trtllm:model", "mine:model")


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
