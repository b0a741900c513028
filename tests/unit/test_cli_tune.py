"""What `trtllm-deploy tune` makes of its measurements."""

import json

import pytest

from trtllm_deploy.cli import main, project, tune
from trtllm_deploy.cli.experiment import Change
from trtllm_deploy.inference.benchmark import Result


def trial(change, speed):
    return tune.Trial(change, Result(1, 5, 50, 60, speed, speed, None))


TRIALS = [
    trial(Change("speculative", None), 10),
    trial(Change("speculative.draftLength", "2"), 30),
    trial(Change("speculative.draftLength", "3"), 15),
    tune.Trial(Change("speculative.draftLength", "4"), None, "out of memory"),
]
BEST = "pulumi config set --stack spark --path speculative.draftLength 2"


def test_the_table_has_bars_the_speed_up_and_the_line_to_keep(capsys):
    tune.report(TRIALS, "spark", as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert [line.count("#") for line in lines[1:5]] == [8, 24, 12, 0]
    assert "3.00x" in lines[2] and lines[4].endswith("failed")
    assert f"  {BEST}" in lines


def test_json_has_the_same(capsys):
    tune.report(TRIALS, "spark", as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["speed_up"], report["command"]) == (3, BEST)
    assert report["trials"][3]["error"] == "out of memory"


@pytest.mark.parametrize(
    ("name", "model", "setting", "change"),
    [
        ("trtllm", "b", "speculative", Change("models[1].speculative", "none")),
        ("trtllm", "a", "speculative", Change("models[0].speculative", None)),
        ("trtllm", "b", "models[1].env.A", Change("models[1].env.A", None)),
        ("mine", "a", "speculative", Change("trtllm:models[0].speculative", None)),
    ],
)
def test_a_setting_is_left_out_of_its_entry_even_if_a_recipe_has_it(
    tmp_path, monkeypatch, name, model, setting, change
):
    models = [
        {"name": "a", "model": "a/b", "speculative": {"model": "a/c"}},
        {"name": "b", "recipe": "qwen3-235b-a22b-nvfp4-eagle3"},
    ]
    listing = {"trtllm:gpu": {"value": "gb10"}, "trtllm:models": {"objectValue": models}}
    (tmp_path / "Pulumi.yaml").write_text(f"name: {name}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(project, "pulumi", lambda *_, **__: json.dumps(listing))
    assert tune._placed(Change(setting, None), model, project.Config(None)) == change


def test_another_setting_needs_its_values(capsys):
    assert main(["tune", "serve.maxBatchSize"]) == 1
    assert "Give the values" in capsys.readouterr().err
