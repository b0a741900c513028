"""Running programs on this machine, and the two folders that the lab keeps on it."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SOURCE = Path(__file__).resolve().parent
CHECKOUT = SOURCE.parent.parent
CACHE = Path("/var/cache" if os.geteuid() == 0 else Path.home() / ".cache", "trtllm-lab")
# Each checkout has a lab of its own, and one more for each value of TRTLLM_LAB. pytest's first
# worker uses the checkout's lab, and its second worker the lab called gw1.
_WORKER = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw0")
_OWNER = f"{CHECKOUT}:{os.environ.get('TRTLLM_LAB', '')}{_WORKER}"
NAME = f"trtllm-lab-{hashlib.sha256(_OWNER.encode()).hexdigest()[:6]}"
STATE = Path("/var/tmp", NAME)
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class LabError(Exception):
    """The lab, or a command that was expected to succeed in it, failed."""


@dataclass(frozen=True)
class Result:
    """A finished command."""

    returncode: int
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.returncode == 0

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


def run(
    *argv: str | Path,
    stdin: str = "",
    check: bool = True,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
) -> Result:
    done = subprocess.run(
        argv,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        env=env or {**os.environ, "PATH": PATH},
        check=False,
    )
    result = Result(done.returncode, done.stdout, done.stderr)
    if check and not result.ok:
        command = " ".join(map(str, argv))
        raise LabError(f"{command} exited with {result.returncode}:\n{result.output[-6000:]}")
    return result


def spawn(argv: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None) -> int:
    """Start a daemon that outlives this process and is not its child, and return its id."""
    script = 'log=$1; shift; setsid "$@" >>"$log" 2>&1 </dev/null & echo $!'
    return int(run("sh", "-c", script, "sh", log, *argv, env={"PATH": PATH, **(env or {})}).stdout)


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Poll until the condition gives something true, and return that.

    A slow condition is asked less often, as it takes the processor from what is awaited.
    """
    deadline = (asked := time.monotonic()) + timeout
    while not (value := condition()):
        if (now := time.monotonic()) > deadline:
            raise LabError(f"Waited {timeout:g} s for {what}")
        time.sleep(min(max(0.1, 3 * (now - asked)), 0.4))
        asked = time.monotonic()
    return value


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def locked(name: str, waiting: str = "") -> Iterator[None]:
    """Hold a lock that all labs on this machine share, saying `waiting` if it is taken."""
    (CACHE / "locks").mkdir(parents=True, exist_ok=True)
    with (CACHE / "locks" / name).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                say(waiting)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def digest(inputs: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(inputs)).encode()).hexdigest()[:12]


def cached(name: str, inputs: Iterable[object], build: Callable[[Path], object]) -> Path:
    """Return a folder that `build` filled, building it once for each set of inputs."""
    folder = CACHE / f"{name}-{digest(inputs)}"
    with locked(folder.name):
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder


def contents(folder: Path) -> list[tuple[str, bytes]]:
    """A source folder as an input of `cached`."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return sorted((str(path.relative_to(folder)), path.read_bytes()) for path in files)
