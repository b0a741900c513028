"""Earlier releases: their code, from git's history, and a record of their stacks' state.

To record the state of a release's stacks: python -m lab.released VERSION
"""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .borrow import borrowed
from .host import Host
from .stack import Stack
from .system import CHECKOUT, cached, run, write
from .team import KEY

COMMITS = {
    "0.1.0": "ec4f64295dffb538916e2b215beb5dbc945c451c",
    "0.1.0-late": "43386a21274d1ae1fb29a7e2870be178333afb48",
}
RECORDS = CHECKOUT / "tests/compat/released"
OF_THIS_MACHINE = ("sourcePosition", "stackTrace")
WITH_EVERYTHING = {"gateway": {"tls": True}, "monitoring": True}


def source(version: str) -> Path:
    def export(folder: Path) -> None:
        archive = folder / "source.tar"
        git = ("git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT)
        run(*git, "archive", "--output", archive, COMMITS[version])
        run("tar", "-xf", archive, "-C", folder)

    return cached("release", [COMMITS[version]], export)


def configure(stack: Stack, version: str) -> None:
    """Gives a stack the release's stack file. `team` also gets a key, TLS and monitoring."""
    (file,) = source(version).glob(f"**/{stack.file.name}")
    theirs = Stack(stack.name, stack.user, file.parent).settings()
    stack.configure(**dict.fromkeys(stack.settings()) | theirs)
    if stack.name == "team":
        stack.configure(**WITH_EVERYTHING)
        stack.secret("apiKey-ci", KEY)


@contextlib.contextmanager
def code(stack: Stack, version: str, hosts: Sequence[Host]) -> Iterator[Stack]:
    """The stack as a user of the release runs it."""
    program = stack.project / "__main__.py"
    program.unlink()
    program.symlink_to(source(version) / program.name)
    for host in hosts:  # these releases cannot load most tokenizers offline
        host.fault("tokenizer-by-id")
    yield dataclasses.replace(stack, env={"PYTHONPATH": str(source(version) / "components")})
    for host in hosts:
        host.clear("tokenizer-by-id")
    program.unlink()
    program.symlink_to(CHECKOUT / program.name)


def record(version: str, *names: str) -> None:
    with borrowed("released") as lab:
        for name in names or ("spark", "h100", "gpt-oss", "team"):
            configure(stack := lab.up(name), version)
            with code(stack, version, lab.hosts) as old:
                old.up()
            write(RECORDS / version / f"{name}.json", exported(stack))


def exported(stack: Stack) -> str:
    state = stack.export()
    for resource in state["deployment"]["resources"]:
        for key in OF_THIS_MACHINE:
            resource.pop(key, None)
    return json.dumps(state) + "\n"


if __name__ == "__main__":
    record(*sys.argv[1:])
