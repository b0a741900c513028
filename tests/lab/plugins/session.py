"""Runs one command over SSH and reports on it as the command plugin does."""

import asyncio
import contextlib
import json
import re
import signal

import asyncssh

from . import dial
from .protocol import Failure, Properties

_LONGEST_LINE = 64 * 1024
_ACCEPTED_BY_STOCK_SSHD = re.compile(r"LANG|LC_.*")


class _Output:
    """Both streams, apart and as they arrived, with the logged ones shown line by line."""

    def __init__(self, logging: str, log: dial.Log) -> None:
        self.streams = {"stdout": bytearray(), "stderr": bytearray()}
        self.both = bytearray()
        self._logged = [name for name in self.streams if name in logging.lower()]
        self._log = log
        self._unfinished = b""

    async def read(self, name: str, stream: asyncssh.SSHReader[bytes]) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):
            while data := await stream.read(_LONGEST_LINE):
                self.streams[name] += data
                self.both += data
                if name in self._logged:
                    await self._show(data)

    async def finish(self) -> None:
        if self._unfinished:
            await self._show(b"\n")

    async def _show(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if max(map(len, [*lines, self._unfinished])) >= _LONGEST_LINE:
            raise Failure("a logged line reached 64 KiB, on which the real plugin hangs for good")
        for line in lines:
            await self._log(line.decode(errors="replace").removesuffix("\r"))


async def run(script: str, state: Properties, log: dial.Log) -> Properties:
    """The command's stdout and stderr."""
    output = _Output(state.get("logging", "stdoutAndStderr"), log)
    async with contextlib.AsyncExitStack() as closing:
        connection = await dial.connect(state["connection"], log, closing)
        variables = await _environment(state, log)
        try:
            process = await connection.create_process(script, env=variables, encoding=None)
        except (OSError, asyncssh.Error):
            raise Failure("EOF") from None
        with contextlib.suppress(OSError):
            process.stdin.write(state.get("stdin", "").encode())
            process.stdin.write_eof()
        await asyncio.gather(
            output.read("stdout", process.stdout), output.read("stderr", process.stderr)
        )
        await process.wait_closed()
        await output.finish()
    if process.returncode != 0:
        quoted, text = json.dumps(script, ensure_ascii=False), output.both.decode(errors="replace")
        raise Failure(f"{_ending(process)}: running {quoted}:\n{text}")
    return {
        name: data.decode(errors="replace").removesuffix("\n")
        for name, data in output.streams.items()
    }


async def _environment(state: Properties, log: dial.Log) -> dict[str, str]:
    """asyncssh never learns that sshd refused a variable, so this assumes a stock AcceptEnv."""
    variables: dict[str, str] = state.get("environment", {})
    for name in variables:
        if not _ACCEPTED_BY_STOCK_SSHD.fullmatch(name):
            raise Failure(f'could not set environment variable "{name}": ssh: setenv failed')
    for name in ("stdout", "stderr"):
        if state[name] and state.get("addPreviousOutputInEnv", True):
            await log(f"Unable to set 'PULUMI_COMMAND_{name.upper()}'.", "WARNING")
    return variables


def _ending(process: asyncssh.SSHClientProcess[bytes]) -> str:
    if process.exit_signal:
        name = process.exit_signal[0]
        status = 128 + getattr(signal, f"SIG{name}", 0)
        return f"Process exited with status {status} from signal {name}"
    if process.exit_status is None:
        return "wait: remote command exited without exit status or exit signal"
    return f"Process exited with status {process.exit_status}"
