"""scripts/demo goes on without its small model. Nothing here is downloaded."""

import sys

from lab import demo, system


def test_a_hub_that_does_not_serve_the_model_costs_one_sentence(tmp_path, monkeypatch, capsys):
    def run(*argv, **_):
        if "pip" not in argv:
            system.run(sys.executable, "-c", "raise OSError('403 Forbidden')")

    monkeypatch.setattr(demo, "run", run)
    for module in (demo, system):
        monkeypatch.setattr(module, "CACHE", tmp_path)
    assert demo.install_model() is None
    _, sentence = capsys.readouterr().err.splitlines()
    assert "could not be downloaded" in sentence and "fixed text" in sentence
    assert "403 Forbidden" in (tmp_path / "demo-model.log").read_text()
