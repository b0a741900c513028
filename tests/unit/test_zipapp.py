"""`node` as it reaches a host: one file, for a Python with nothing installed."""

import ast
import io
import shutil
import subprocess
import sys
import zipfile

import pytest

from trtllm_deploy.node.lifecycle import installation
from trtllm_deploy.ssh import remote_node

LOAD_EVERYTHING = """
import importlib, pkgutil, sys, typing
sys.path.insert(0, sys.argv[1])
import node
from node import main
for module in pkgutil.walk_packages(node.__path__, "node."):
    importlib.import_module(module.name)
for verb in main.VERBS | main.PROGRAMS | main.RPCS:
    typing.get_type_hints(main.function(verb))
    print(verb)
"""


def sources():
    with zipfile.ZipFile(io.BytesIO(remote_node.archive())) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".py")}


@pytest.fixture(params=[sys.executable, "python3.10"], ids=["this Python", "3.10"])
def python(request):
    found = shutil.which(request.param)
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip("there is no python3.10 on the PATH")
    return found


def test_it_is_python_3_10_that_imports_only_itself_and_the_standard_library():
    for name, text in sources().items():
        for each in ast.walk(ast.parse(text, name, feature_version=(3, 10))):
            modules = [alias.name for alias in each.names] if isinstance(each, ast.Import) else []
            if isinstance(each, ast.ImportFrom):
                assert each.level <= name.count("/"), name
                modules = [] if each.level else [each.module]
            for module in modules:
                assert module.partition(".")[0] in {*sys.stdlib_module_names, "node"}, name


def test_every_verb_loads_even_where_the_bytecode_is_another_pythons(python, tmp_path):
    app = tmp_path / "node"
    app.write_bytes(installation._with_bytecode(remote_node.archive()))
    loaded = subprocess.run([python, "-ISc", LOAD_EVERYTHING, app], capture_output=True, text=True)
    assert loaded.stderr == ""
    assert {"preflight", "activate", "supervise", "gate"} <= set(loaded.stdout.split())
    bare = subprocess.run([python, "-IS", app], capture_output=True, text=True)
    assert (bare.returncode, bare.stderr[:6]) == (1, "usage:")


def test_it_holds_no_dates_or_bytecode_so_that_a_teammate_sees_no_change():
    with zipfile.ZipFile(io.BytesIO(remote_node.archive())) as archive:
        assert {each.date_time[0] for each in archive.infolist()} == {1980}
        names = archive.namelist()
    assert names == sorted(name for name in names if name.endswith((".py", ".lua")))
