"""An SSH server on loopback, through which Pulumi's Commands reach the hosts.

pulumi-command has an SSH client of its own, which reads no ssh_config and waits for ever on a
frozen host. So it only ever connects here, and each command is run through OpenSSH.
"""

import asyncio
import contextlib
import secrets
import subprocess
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

from ..node.protocol.errors import Failure
from . import scratch
from .relay_address import LOOPBACK, Address

with warnings.catch_warnings():  # it mentions algorithms that `cryptography` deprecates
    warnings.simplefilter("ignore")
    import asyncssh

# Takes the user name, which stands for a host, then the command and its stdin.
Handler = Callable[[str, str, bytes], "subprocess.CompletedProcess[bytes]"]
NO_KEYS = b"\0\0\0\5\x0c\0\0\0\0"  # SSH_AGENT_IDENTITIES_ANSWER


@contextlib.contextmanager
def listening(address: Address, handler: Handler) -> Iterator[None]:
    """Serves in a thread of its own, since Pulumi can fill the main loop's pool of threads."""
    started, stop = Future[None](), Future[None]()
    thread = threading.Thread(
        target=asyncio.run, args=[_serve(address, handler, started, stop)], daemon=True
    )
    thread.start()
    try:
        started.result()
    except OSError as error:
        raise Failure(
            f"Port {address.port} of this machine, or {address.agent}, was taken just now "
            f"({error.strerror}). Run `pulumi up` again, which then chooses another."
        ) from None
    with scratch.removed_afterwards(Path(address.agent)):
        try:
            yield
        finally:
            stop.set_result(None)
            thread.join(5)


async def _serve(
    address: Address, handler: Handler, started: Future[None], stop: Future[None]
) -> None:
    class Server(asyncssh.SSHServer):
        def password_auth_supported(self) -> bool:
            return True

        def validate_password(self, username: str, password: str) -> bool:
            return secrets.compare_digest(password.encode(), address.password.encode())

    with contextlib.ExitStack() as servers:
        try:
            relay = await asyncssh.listen(
                LOOPBACK,
                address.port,
                server_factory=Server,
                server_host_keys=[asyncssh.import_private_key(address.private_host_key)],
                process_factory=lambda process: _answer(process, handler),
                encoding=None,
                allow_pty=False,
                agent_forwarding=False,
                gss_host=None,
                kex_algs=["curve25519-sha256"],
            )
            servers.callback(relay.close)
            agent = await asyncio.start_unix_server(_list_no_keys, address.agent)
            servers.callback(agent.close)
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            await asyncio.wrap_future(stop)


async def _answer(process: "asyncssh.SSHServerProcess[bytes]", handler: Handler) -> None:
    request = process.get_extra_info("username"), process.command or "", await process.stdin.read()
    outcome: Future[subprocess.CompletedProcess[bytes]] = Future()

    def work() -> None:
        try:
            outcome.set_result(handler(*request))
        except Exception as error:
            outcome.set_result(subprocess.CompletedProcess([], 1, b"", repr(error).encode()))

    outcome.set_running_or_notify_cancel()
    threading.Thread(target=work, daemon=True).start()  # a pool would keep the program from ending
    done = await asyncio.wrap_future(outcome)
    with contextlib.suppress(BrokenPipeError):  # Pulumi has stopped waiting
        process.stdout.write(done.stdout)
        process.stderr.write(done.stderr)
        process.exit(done.returncode)


async def _list_no_keys(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
        while await reader.read(4096):
            writer.write(NO_KEYS)
