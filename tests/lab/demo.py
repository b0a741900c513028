"""The command behind scripts/demo."""

import os
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cgroups, toolchain
from .borrow import borrowed
from .core import Lab
from .engine.model import BACKEND_MODEL
from .host import Host
from .prepare import prepare
from .system import CACHE, SOURCE, STATE, LabError, cached, run, say, spawn, wait_until, write

QUESTION = "Paris is great because"
LIBRARIES = ("numpy>=2,<3", "tokenizers>=1,<2", "safetensors>=0.8,<1", "huggingface_hub>=2,<3")
FILES = ("config.json", "tokenizer.json", "model.safetensors")
DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=sys.argv[3:])
"""
STARTED = time.monotonic()


def heading(text: str) -> None:
    minutes, seconds = divmod(round(time.monotonic() - STARTED), 60)
    print(f"\n== [{minutes}:{seconds:02}] {text}", flush=True)


def install_model() -> Path | None:
    """The small model, and the libraries that run it, apart from the project's own."""

    def build(folder: Path) -> None:
        say(f"downloading {BACKEND_MODEL} and what runs it, about 300 MB (once)")
        packages = folder / "packages"
        run(sys.executable, "-m", "pip", "install", "--target", packages, *LIBRARIES)
        env = {**os.environ, "PYTHONPATH": str(packages), "HF_HOME": str(folder / "hub")}
        run(sys.executable, "-Sc", DOWNLOAD, BACKEND_MODEL, folder / "model", *FILES, env=env)
        if missing := [name for name in FILES if not (folder / "model" / name).exists()]:
            raise LabError(f"the hub did not send {missing[0]}")
        say("the small model is installed")

    try:
        return cached("demo-model", [BACKEND_MODEL, LIBRARIES, FILES, sys.version], build)
    except LabError as error:
        write(log := CACHE / "demo-model.log", str(error))
        say(f"{BACKEND_MODEL} could not be downloaded (see {log}), so the answer is a fixed text")
        return None


def start_model(installed: Path, head: Host) -> None:
    """Its socket is in the folder that the head's container sees as /lab."""
    socket, log = head.state / "model.sock", STATE / "model.log"
    server = (sys.executable, "-S", "-m", "lab.demo_model", installed / "model", socket)
    env = {
        "PYTHONPATH": f"{installed / 'packages'}:{SOURCE.parent}",
        "OPENBLAS_NUM_THREADS": "1",  # more would spin against the hosts for the same cores
    }
    spawn([*cgroups.inside("model"), *server], log, env)
    try:
        wait_until(socket.exists, "the small model to load")
    except LabError as error:
        raise LabError(f"{error}:\n{log.read_text()}") from None
    write(head.state / "backend", f"/lab/{socket.name}")


def show(lab: Lab, *argv: str) -> None:
    """Run a command on the controller, and print its output as it comes."""
    print(f"$ {shlex.join(argv)}", flush=True)
    process = lab.popen(*argv)
    for line in process.stdout or ():
        print(line, end="", flush=True)
    if process.wait():
        raise LabError(f"`{shlex.join(argv)}` exited with {process.returncode}")


def main() -> None:
    with borrowed("demo") as lab:
        heading("Installing what is missing")
        with ThreadPoolExecutor() as pool:
            model = pool.submit(install_model)
            prepare()
        if toolchain.official_plugin("command") is None:
            say("Pulumi's command plugin is out of reach, so that is a stand-in too")

        heading("Booting two Sparks, with no image and no weights")
        stack = lab.up("spark")
        if installed := model.result():
            start_model(installed, lab["spark-a"])
        say(", ".join(f"{host.name} is up at {host.address}" for host in lab.hosts))

        heading("Deploying Pulumi.spark.yaml")
        show(lab, "pulumi", "up", "--stack", "spark", "--yes", "--skip-preview")

        source = f"{BACKEND_MODEL} on the CPU" if installed else "the stand-in's fixed text"
        heading(f"Asking. The words are from {source}, not from Qwen3")
        show(lab, "trtllm-deploy", "chat", "--stack", "spark", "--max-tokens", "96", QUESTION)

        heading("Destroying")
        print("$ pulumi destroy --stack spark --yes", flush=True)
        deleted = stack.destroy().changes  # its output would push the answer off the screen
        print(f"{len(deleted)} resources deleted")
    heading("Done. The hosts are gone, and the builds are kept for the next run")


if __name__ == "__main__":
    main()
