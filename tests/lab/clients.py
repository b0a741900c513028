"""Other people's programs that the tests point at an endpoint, each at the version last run."""

import os
import shutil
import sys
from pathlib import Path

from .system import LabError, cached, run, say

COMPLY = "llm-comply==0.5.0"
AGENTS = ("@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4", "opencode-ai@1.19.5")


def comply() -> list[str]:
    """The command of llm-comply, a conformance suite for the OpenAI and Anthropic APIs."""

    def build(folder: Path) -> None:
        run(sys.executable, "-m", "pip", "install", "--target", folder, COMPLY)

    folder = cached("llm-comply", [COMPLY, sys.version], build)
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-m", "llm_comply.cli"]


def agents() -> str:
    """The folders to add to PATH for `claude`, `codex` and `opencode`."""
    if not (npm := shutil.which("npm")):
        raise LabError("The coding agents need npm.")

    def build(folder: Path) -> None:
        say("installing Claude Code, Codex and OpenCode, about 1 GB (once)")
        run(npm, "install", "--prefix", folder, *AGENTS, env=os.environ)

    return f"{cached('agents', AGENTS, build)}/node_modules/.bin:{Path(npm).parent}"
