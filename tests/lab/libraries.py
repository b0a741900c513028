"""The Hugging Face libraries that the engine's images pin.

They are 250 MB, so they are mounted into the containers and are in no layer: tests pull the image
many times. The folder also keeps what they answered (see `engine/libraries.py`).
"""

import platform
import sys
from pathlib import Path

from .engine.versions import TRANSFORMERS
from .system import cached, run, say

IMAGE_PYTHON = "3.11"
OWN_PYTHON = "{}.{}".format(*sys.version_info)


def libraries(python: str = IMAGE_PYTHON) -> Path:
    """A folder with one folder of packages for each pinned version of transformers."""
    options = ["--no-compile", "--python-version", python, "--only-binary", ":all:"]
    if sys.platform == "linux":  # the image's C library may be older than this machine's
        options += [f"--platform=manylinux{tag}_{platform.machine()}" for tag in ("2014", "_2_28")]

    def build(folder: Path) -> None:
        say("installing the engine's versions of transformers (once)")
        for pin in TRANSFORMERS.values():
            wanted = ("--target", folder / pin, f"transformers=={pin}", "jinja2")
            run(sys.executable, "-m", "pip", "install", *options, *wanted)
        (folder / "answers").mkdir()

    return cached("engine-libraries", [TRANSFORMERS, options], build)
