"""Runs `pretrained.py` on the libraries that this version's image pins.

Importing transformers takes seconds, and the tests start hundreds of engines. So an offline answer
is kept under a hash of all that decides it: the call, the libraries' variables, and the model's
files as this process sees them. A change in any of them makes a new call.
"""

import hashlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import versions
from .host import Fatal

FOLDER = Path(os.environ.get("LAB_LIBRARIES", "/lab-libraries"))
ANSWERS = FOLDER / "answers"
PROGRAM = Path(__file__).with_name("pretrained.py")
AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
UNREAD = (".safetensors", ".bin", ".md")
PLACE = "<the model's place>"


def module(version: str, name: str) -> Any:
    """One of the libraries that is quick to import."""
    if (packages := str(FOLDER / versions.transformers(version))) not in sys.path:
        sys.path.append(packages)
    return importlib.import_module(name)


def call(version: str, function: str, model: str, **options: object) -> Any:
    """`model` is a folder or a hub id. Raises Fatal with the library's own error."""
    pin, place = versions.transformers(version), _place(model)
    arguments, files = json.dumps([model, options]), _files(place)
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(("HF_", "TRANSFORMERS_")) and name not in ("HF_HOME", "HF_HUB_CACHE")
    )
    inputs = repr([PROGRAM.read_bytes(), pin, function, arguments, variables, files])
    kept = ANSWERS / hashlib.sha256(inputs.replace(str(place), PLACE).encode()).hexdigest()
    if kept.exists():
        text = kept.read_text().replace(PLACE, str(place))
    else:
        command = [sys.executable, "-I", "-S", PROGRAM, FOLDER / pin, ANSWERS, function, arguments]
        trusting = {"REQUESTS_CA_BUNDLE": AUTHORITIES, "SSL_CERT_FILE": AUTHORITIES}
        quiet = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}  # that PyTorch is missing
        text = subprocess.check_output(command, env=trusting | quiet | os.environ, text=True)
        runs_code = any(name.endswith(".py") for name, _ in files)
        if os.environ.get("HF_HUB_OFFLINE") == "1" and not runs_code:
            partial = kept.with_suffix(f".{os.urandom(8).hex()}")
            partial.write_text(text.replace(str(place), PLACE))
            partial.rename(kept)
    answer = json.loads(text)
    if "error" in answer:
        raise Fatal(answer["error"])
    return answer["value"]


def _place(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    home = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()
    return Path(os.environ.get("HF_HUB_CACHE", home / "hub"), f"models--{model.replace('/', '--')}")


def _files(place: Path) -> list[tuple[str, str]]:
    found = []
    for folder, inner, names in os.walk(place, followlinks=True):
        inner[:] = set(inner) - {"blobs"}
        for path in (Path(folder, name) for name in (".", *names)):
            found.append((str(path.relative_to(place)), _state(path)))
    return sorted(found)


def _state(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return "" if path.suffix in UNREAD else hashlib.sha256(file.read()).hexdigest()
    except OSError as error:
        return type(error).__name__
