"""Runs the stand-in engine on this machine, with no lab, for unit tests.

    host = Loopback(tmp_path)
    with host.serving("TinyLlama/TinyLlama-1.1B-Chat-v1.0"):
        httpx.get(f"{host.url}/models")

Several `Loopback`s on one folder are engines on one host: each has a port, a log and faults of its
own, and they share the GPU.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..hub import Hub
from ..libraries import OWN_PYTHON, libraries


class Loopback:
    """A host in a folder: one GPU, an empty cache, and an engine that loads at once."""

    def __init__(self, folder: Path, version: str = "1.3.0rc12") -> None:
        self.folder = folder
        (folder / "faults").mkdir(parents=True, exist_ok=True)
        (folder / "gpus.json").write_text('[{"name": "NVIDIA GB10", "compute_cap": "12.1"}]')
        (folder / "tensorrt_llm.py").write_text(f"__version__ = {version!r}\n")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._log = folder / f"{self.port}.log"
        self.fault("slow-load", "0")
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "PYTHONPATH": f"{folder}{os.pathsep}{Path(__file__).parents[1]}",
            "LAB_DIR": str(folder),
            "LAB_LIBRARIES": str(libraries(OWN_PYTHON)),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "1",
        }

    @property
    def log(self) -> str:
        return self._log.read_text()

    def fault(self, name: str, content: str = "") -> None:
        (self.folder / "faults" / f"{name}@{self.port}").write_text(content)

    def clear(self, name: str) -> None:
        (self.folder / "faults" / f"{name}@{self.port}").unlink()

    def starts(self) -> list[dict[str, Any]]:
        """Each start. One that loaded has `kv_tokens`, `kv_bytes` and `gpu_bytes`."""
        return self._records("starts.jsonl")

    def requests(self) -> list[dict[str, Any]]:
        """Each generation that has ended: the model it asked for (`as`), `tokens` and `outcome`."""
        return self._records("requests.jsonl")

    def bodies(self) -> list[dict[str, Any]]:
        """The `path` and `body` of each request that came during the fault `record`."""
        return self._records("bodies.jsonl")

    def _records(self, name: str) -> list[dict[str, Any]]:
        (self.folder / name).touch()
        records = map(json.loads, (self.folder / name).read_text().splitlines())
        return [each for each in records if each["port"] == self.port]

    def _repository(self, model: str) -> Path:
        return self.folder / "hub" / f"models--{model.replace('/', '--')}"

    def cache(self, model: str) -> Path:
        """Put a model in the cache, and return its snapshot."""
        commit, files = Hub().snapshot(model)
        repo = self._repository(model)
        contents = {
            f"snapshots/{commit}/{n}": b"".join(f.read(0, f.size)) for n, f in files.items()
        }
        for name, content in (contents | {"refs/main": commit.encode()}).items():
            if not (repo / name).exists():  # a test may have changed it
                (repo / name).parent.mkdir(parents=True, exist_ok=True)
                (repo / name).write_bytes(content)
        return repo / "snapshots" / commit

    @contextlib.contextmanager
    def start(
        self,
        model: str,
        *flags: str,
        options: object = None,
        launcher: Sequence[str] = (),
        command: str = "serve",
        tokenizer: bool = True,
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Start trtllm-serve, and end all its processes afterwards.

        With `tokenizer`, it is told the folder of a cached model's tokenizer, as `up` tells it.
        """
        if tokenizer and command == "serve":
            for snapshot in self._repository(model).glob("snapshots/*"):
                flags = ("--tokenizer", str(snapshot), *flags)
        argv = [*launcher, sys.executable, "-m", "engine.serve", command, model, *flags]
        argv += ["--host", "127.0.0.1", "--port", str(self.port)]
        if options is not None:
            (self.folder / f"{self.port}.yaml").write_text(json.dumps(options))
            argv += ["--config", str(self.folder / f"{self.port}.yaml")]
        with self._log.open("w") as log:
            server = subprocess.Popen(
                argv, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(10 if launcher else 0.5)  # it waits for its open requests
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    @contextlib.contextmanager
    def serving(self, model: str, *flags: str, **how: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Cache a model, start the server and wait until it listens."""
        self.cache(model)
        with self.start(model, *flags, **how) as server:
            deadline = time.monotonic() + 180
            while "Application startup complete" not in self.log:
                assert server.poll() is None and time.monotonic() < deadline, self.log
                time.sleep(0.02)
            yield server
