"""Pulumi resource hooks that log in before each Command, show its progress, and retry it.

pulumi-command waits for ever on a frozen sshd, says only "host key mismatch", and repeats all
output in its errors. So the system's ssh tries the login first, and carries the progress lines.
The hooks do not run in a preview, or in an `up` that has nothing to do.
"""

import asyncio
import atexit
import contextlib
import functools
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pulumi
from pulumi.resource import DependencyResource

from ..node import protocol
from ..node.protocol.errors import Absent, Failure
from ..ssh import openssh, remote_node, socket_folder
from ..ssh.agent import Credentials
from ..ssh.ssh_config import Login
from . import console

TRUST_SECONDS = 20  # after a login has worked, it is not tried again for this long
RETRIES = 3

_opened = contextlib.ExitStack()
close = _opened.close
atexit.register(close)


class Dialer:
    """Runs one host's SSH agents, and checks that the host answers and is still this stack's."""

    def __init__(
        self,
        name: str,
        login: pulumi.Output[Login],
        credentials: pulumi.Output[Credentials],
        claim: pulumi.Output[protocol.Claim],
    ) -> None:
        self.folder = claim.apply(lambda known: _folder(known, name))
        self._inputs = pulumi.Output.all(login, credentials, claim, self.folder)
        self._session: openssh.Session | None = None
        self._lock = asyncio.Lock()
        self._worked = -float("inf")
        # Pulumi's registrations can fill the default thread pool while they wait for these hooks.
        self._thread = ThreadPoolExecutor(1)

    async def check(self, *, patience: float = 0) -> openssh.Session:
        in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, self._thread)
        async with self._lock:
            login, credentials, claim, folder = await self._inputs.future() or []
            if not self._session:
                self._session = await in_thread(_open, login, credentials, Path(folder))
            if patience or time.monotonic() - self._worked > TRUST_SECONDS:
                await in_thread(log_in, self._session, claim, patience)
                self._worked = time.monotonic()
            return self._session


def _folder(claim: protocol.Claim, host: str) -> str:
    """The folder of the agents' sockets.

    Its path is an input of every Command, so it must be the same for each teammate.

    A stack that 0.1.0 made keeps that version's path, or upgrading would run every step again.
    """
    key = (claim.former or claim.id or claim.stack).split("/")
    return f"/tmp/trtllm-deploy-{protocol.digest(*key, host)}"


def _open(login: Login, credentials: Credentials, folder: Path) -> openssh.Session:
    _opened.enter_context(socket_folder.held(folder))
    return _opened.enter_context(openssh.Session(login, credentials, folder, **openssh.NO_SECRETS))


def log_in(session: openssh.Session, claim: protocol.Claim, patience: float = 0) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            ledger = remote_node.ledger(session)
            break
        except Absent:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.5)
    if ledger and not claim.holds(ledger):
        raise Failure(f"{session.login.name}: {claim.refusal(ledger)}")


@dataclass
class _Attended:
    """A step that has the hooks, and the task that shows its progress."""

    dialer: Dialer
    job: str | None
    watching: "asyncio.Task[None] | None" = None

    def stop_watching(self) -> None:
        if self.watching:
            self.watching.cancel()

    def watch(self, session: openssh.Session, urn: str) -> None:
        self.stop_watching()
        if self.job:
            self.watching = asyncio.ensure_future(
                _follow(self.dialer, session, self.job, _row(urn))
            )


def _row(urn: str) -> pulumi.Resource:
    """The resource to log against. With the Command itself, Pulumi logs only once it has ended."""
    return DependencyResource(urn)


async def _follow(dialer: Dialer, session: openssh.Session, job: str, row: pulumi.Resource) -> None:
    await asyncio.sleep(1)  # most steps are over by then
    try:
        while await _relay(session, job, row) == openssh.SSH_FAILED:
            await asyncio.sleep(5)
            await dialer.check(patience=60)
    except Failure as error:  # pulumi-command has no SSH keepalive, and cannot be cancelled
        console.warn(
            f"{error} If the host is frozen, Pulumi waits until it is restarted. To stop waiting, "
            "press Ctrl-C twice.",
            row,
        )


async def _relay(session: openssh.Session, job: str, row: pulumi.Resource) -> int:
    """Shows the job's progress lines, and returns ssh's exit status."""
    command = [*session.command(), shlex.join(remote_node.command("watch", job))]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        assert process.stdout
        async for line in process.stdout:
            console.info(line.decode(errors="replace").strip(), row, ephemeral=True)
        return await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


_attended: dict[str, _Attended] = {}


def attend(name: str, dialer: Dialer, job: str | None) -> pulumi.ResourceHookBinding | None:
    """The hooks for the step of this name."""
    if pulumi.runtime.is_dry_run():
        return None
    _attended[name] = _Attended(dialer, job)
    return _hooks(pulumi.runtime.get_root_resource())


@functools.cache
def _hooks(_stack: object) -> pulumi.ResourceHookBinding:
    before = pulumi.ResourceHook("trtllm-log-in", _before)
    after = pulumi.ResourceHook("trtllm-report", _after)
    return pulumi.ResourceHookBinding(
        before_create=[before],
        before_update=[before],
        after_create=[after],
        after_update=[after],
        on_error=[pulumi.ErrorHook("trtllm-reattach", _on_error)],
    )


async def _before(args: pulumi.ResourceHookArgs) -> None:
    step = _attended[args.name]
    step.watch(await step.dialer.check(), args.urn)


def _after(args: pulumi.ResourceHookArgs) -> None:
    step = _attended[args.name]
    step.stop_watching()
    result = remote_node.result((args.new_outputs or {})["stdout"])
    for note in result.get("notes", []):
        console.info(note, _row(args.urn))
    for warning in result.get("warnings", []):
        console.warn(warning, _row(args.urn))


async def _on_error(args: pulumi.ErrorHookArgs) -> bool:
    """Runs a step again if its connection failed. If its job is still running, it reattaches."""
    step = _attended[args.name]
    step.stop_watching()
    if "Process exited with status" in args.errors[0] or len(args.errors) > RETRIES:
        return False
    try:
        step.watch(await step.dialer.check(patience=15), args.urn)
    except Failure as error:
        hint = (
            " If it was loading the model, it has most likely run out of memory."
            if step.job == "activate"
            else ""
        )
        console.warn(f"{error}{hint} The next `pulumi up` continues from here.", _row(args.urn))
        return False
    return True
