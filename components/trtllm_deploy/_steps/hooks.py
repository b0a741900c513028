"""Pulumi resource hooks that start the relay before a step, and show what the step reports.

They do not run in a preview, or in an `up` that has nothing to do, so those open no connection.
"""

import asyncio
import contextlib
import contextvars
import functools
import subprocess
import threading
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi.resource import DependencyResource
from pulumi_command import remote

from ..node import protocol
from ..node.protocol.errors import Absent, Failure, pasteable
from ..providers.base import stack_name
from ..providers.relay import RelayProvider
from ..ssh import openssh, remote_node
from ..ssh.agent import Credentials
from ..ssh.relay_address import LOOPBACK, Address
from ..ssh.runner import Runner
from ..ssh.ssh_config import Login
from . import console
from .provided import Provided

GRACE_SECONDS = 5  # once a host is lost, jobs on the others are followed for this much longer


class _RelayAddress(Provided):
    address: pulumi.Output[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Route:
    """The way to one host. The relay tells hosts apart by the user name in `connection`."""

    user: str
    connection: pulumi.Output[remote.ConnectionArgs]
    login: pulumi.Output[Login]
    credentials: pulumi.Output[dict[str, Any]]
    claim: pulumi.Output[protocol.Claim]


class Relay:
    """A program's relay. It listens from the first step until the program ends."""

    def __init__(self) -> None:
        secret = pulumi.ResourceOptions(additional_secret_outputs=["address"])
        stored = _RelayAddress(RelayProvider, "trtllm-relay", {"address": None}, secret).address
        self._address = stored.apply(lambda fields: protocol.decode(Address, fields))
        self._stack, self._lock = stack_name(), asyncio.Lock()
        self._steps: dict[str, tuple[Route, str | None]] = {}
        self._runners: dict[str, Runner] = {}
        self._rows: dict[tuple[str, str | None], pulumi.Resource] = {}  # by user and job
        self._opened = contextlib.ExitStack()
        self._closer: asyncio.Task[None] | None = None

    def route(
        self,
        name: str,
        login: pulumi.Output[Login],
        credentials: pulumi.Output[dict[str, Any]],
        claim: pulumi.Output[protocol.Claim],
    ) -> Route:
        def connection(address: Address) -> remote.ConnectionArgs:
            return remote.ConnectionArgs(
                host=LOOPBACK,
                port=address.port,
                user=user,
                password=address.password,
                host_key=address.host_key,
                agent_socket_path=address.agent,
                dial_error_limit=1,
            )

        user = protocol.digest(name)
        return Route(user, self._address.apply(connection), login, credentials, claim)

    def attend(
        self, step: str, route: Route, job: str | None, more: pulumi.ResourceHookBinding | None
    ) -> pulumi.ResourceHookBinding:
        """The hooks for the step of this name. `more` has others, for before the step.

        A preview gets them too, though it runs none. For each resource whose hooks differ from
        those in state, Pulumi would serialise the whole state once more.
        """
        self._steps[step] = route, job
        before, after = self._hooks
        return pulumi.ResourceHookBinding(
            before_create=[*((more and more.before_create) or ()), before],
            before_update=[*((more and more.before_update) or ()), before],
            after_create=[after],
            after_update=[after],
        )

    @functools.cached_property
    def _hooks(self) -> tuple[pulumi.ResourceHook, pulumi.ResourceHook]:
        hook = pulumi.ResourceHook
        return hook("trtllm-log-in", self._before), hook("trtllm-report", self._after)

    async def _before(self, args: pulumi.ResourceHookArgs) -> None:
        route, job = self._steps[args.name]
        self._rows[route.user, job] = _row(args.urn)
        async with self._lock:
            try:
                if route.user not in self._runners:
                    self._runners[route.user] = await self._runner(route)
                if not self._closer:
                    await self._listen()
            except Failure as error:
                raise console.refusal(str(error)) from None

    def _after(self, args: pulumi.ResourceHookArgs) -> None:
        result = remote_node.result((args.new_outputs or {})["stdout"])
        for note in result.get("notes", []):
            console.info(note, _row(args.urn))
        for warning in result.get("warnings", []):
            console.warn(warning, _row(args.urn))
        if "tether" in result:
            self._runners[self._steps[args.name][0].user].tether(*result["tether"])

    async def _runner(self, route: Route) -> Runner:
        known = pulumi.Output.all(route.login, route.credentials, route.claim).future()
        login, credentials, claim = await known or []
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()

        def show(job: str, line: str) -> None:
            log = functools.partial(console.info, line, self._rows[route.user, job], ephemeral=True)
            with contextlib.suppress(RuntimeError):  # the program is ending
                loop.call_soon_threadsafe(log, context=context)

        session = openssh.Session(login, Credentials(**credentials)).share()
        runner = Runner(self._opened.enter_context(session), claim, show)
        runner.log_in_meanwhile()
        return runner

    async def _listen(self) -> None:
        from ..ssh import relay_server  # slow to import

        address = await self._address.future()
        assert address
        self._opened.enter_context(relay_server.listening(address, self._run))
        self._closer = asyncio.ensure_future(self._close_at_the_end())

    async def _close_at_the_end(self) -> None:
        """The Automation API cancels this when a program ends in a process that goes on."""
        with self._opened:
            await asyncio.Event().wait()

    def _run(self, user: str, command: str, stdin: bytes) -> "subprocess.CompletedProcess[bytes]":
        """Runs in a thread of the relay's."""
        runner = self._runners[user]
        try:
            done = runner.run(command, stdin)
        except Failure as error:
            said = str(error)
            if isinstance(error, Absent):
                self._give_up(runner.session.login.name)
                said += _after_a_loss(command)
            done = subprocess.CompletedProcess(command, openssh.SSH_FAILED, b"", said.encode())
        done.stderr = pasteable(done.stderr.decode(errors="replace"), self._stack).encode()
        return done

    def _give_up(self, lost: str) -> None:
        """Pulumi ends a failed run only when every step has ended, which a download may not."""
        why = Failure(
            f"Stopped waiting for this step, since {lost} does not answer. It goes on, and the "
            "next `pulumi up` picks it up."
        )
        for runner in list(self._runners.values()):
            timer = threading.Timer(GRACE_SECONDS, runner.leave_jobs, [why])
            timer.daemon = True
            timer.start()


def relay() -> Relay:
    return _relay(pulumi.runtime.get_root_resource())


@functools.cache
def _relay(_stack: object) -> Relay:
    return Relay()


def _after_a_loss(command: str) -> str:
    hint = " If it was loading the model, it has most likely run out of memory."
    return f"{hint if ' activate ' in command else ''} The next `pulumi up` continues from here."


def _row(urn: str) -> pulumi.Resource:
    """The resource to log against. With the Command itself, Pulumi logs only once it has ended."""
    return DependencyResource(urn)
