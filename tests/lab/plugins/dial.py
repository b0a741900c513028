"""Connects as the command plugin's Go client does, with its limits and its words for failure."""

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import asyncssh

from .protocol import Failure, Properties

Log = Callable[..., Awaitable[None]]
Connection = asyncssh.SSHClientConnection


async def connect(to: Properties, log: Log, closing: contextlib.AsyncExitStack) -> Connection:
    options = await _options(to, closing)
    if "proxy" not in to:
        connection = await _retry("Dial", to, log, lambda: _dial(to, options))
        return await closing.enter_async_context(connection)
    try:
        jump = to["proxy"]
        jump_options = await _options(jump, closing)
        proxy = await _retry("Dial proxy", jump, log, lambda: _dial(jump, jump_options))
        await closing.enter_async_context(proxy)
        connection = await _retry("Dial from proxy", to, log, lambda: _hop(proxy, to, options))
    except Failure as failure:
        raise Failure(f"proxy: {failure}") from None
    return await closing.enter_async_context(connection)


async def _options(to: Properties, closing: contextlib.AsyncExitStack) -> dict[str, Any]:
    """No file of OpenSSH's is read, and the handshake has no time limit."""
    options: dict[str, Any] = {
        "username": to.get("user", "root"),
        "password": to.get("password"),
        "known_hosts": None,
        "config": None,
        "agent_path": None,
        "gss_host": None,
        "x509_trusted_certs": None,
        "compression_algs": None,
        "login_timeout": 0,
    }
    if "hostKey" in to:
        try:
            pinned = asyncssh.import_public_key(to["hostKey"])
        except asyncssh.KeyImportError:
            raise Failure("failed to parse host key: ssh: no key found") from None
        # The key's type is taken as the algorithm, which for RSA is the SHA-1 that sshd refuses.
        options["server_host_key_algs"] = [pinned.get_algorithm()]
        options["known_hosts"] = ([pinned], [], [])
    own = [_private_key(to)] if "privateKey" in to else []
    offered = await _agent_keys(to, closing)  # A dead agent is fatal even beside a private key.
    return options | {"client_keys": own or offered or None}


def _private_key(to: Properties) -> asyncssh.SSHKey:
    passphrase = to.get("privateKeyPassword")
    try:
        key = asyncssh.import_private_key(to["privateKey"])
    except asyncssh.KeyImportError as error:
        if "Passphrase" not in str(error):
            raise Failure("ssh: no key found") from None
        if passphrase is None:
            raise Failure("ssh: this private key is passphrase protected") from None
        try:
            return asyncssh.import_private_key(to["privateKey"], passphrase)
        except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError):
            raise Failure("x509: decryption password incorrect") from None
    if passphrase is not None:
        raise Failure("ssh: key is not password protected")
    return key


async def _agent_keys(to: Properties, closing: contextlib.AsyncExitStack) -> list[Any]:
    path = to.get("agentSocketPath", os.environ.get("SSH_AUTH_SOCK") or None)
    if path is None:
        return []
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(path)
    except OSError as error:
        raise Failure(f"dial unix {path}: connect: {_reason(error)}") from None
    agent = await closing.enter_async_context(asyncssh.connect_agent(path))
    try:
        return list(await agent.get_keys())
    except ValueError as error:
        raise Failure(f"ssh: handshake failed: agent: client error: {error}") from None


async def _retry(
    what: str, to: Properties, log: Log, attempt: Callable[[], Awaitable[Connection]]
) -> Connection:
    limit = int(to.get("dialErrorLimit", 10))
    for failed in itertools.count():
        try:
            return await attempt()
        except Failure as failure:
            if 0 <= limit <= failed:
                raise Failure(f"after {failed} failed attempts: {failure}") from None
        await log(f"{what} {failed + 1}/{'inf' if limit < 0 else limit} failed: retrying")
        await asyncio.sleep(min(0.1 * 1.5 ** min(failed, 10), 5))
    raise AssertionError


async def _dial(to: Properties, options: dict[str, Any]) -> Connection:
    host, port = to["host"], int(to.get("port", 22))
    endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    timeout = to.get("perDialTimeout", 15) or None
    try:
        link = await asyncio.to_thread(socket.create_connection, (host, port), timeout)
    except socket.gaierror:
        raise Failure(f"dial tcp: lookup {host}: no such host") from None
    except TimeoutError:
        raise Failure(f"dial tcp {endpoint}: i/o timeout") from None
    except OSError as error:
        raise Failure(f"dial tcp {endpoint}: connect: {_reason(error)}") from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 9)):
        if hasattr(socket, name):  # Go's probes, which notice a dead link after 150 s.
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    try:
        return await asyncssh.connect(host, port, sock=link, **options)
    except (OSError, ValueError, asyncssh.Error) as error:
        raise Failure(f"ssh: handshake failed: {_handshake_failure(error, options)}") from None


async def _hop(proxy: Connection, to: Properties, options: dict[str, Any]) -> Connection:
    try:
        return await asyncssh.connect(to["host"], int(to.get("port", 22)), tunnel=proxy, **options)
    except asyncssh.ChannelOpenError as error:
        raise Failure(f'ssh: rejected: connect failed ("{error.reason}")') from None
    except (OSError, ValueError, asyncssh.Error) as error:
        # The real one retries the handshake on the channel that the first failure closed.
        retried = to.get("dialErrorLimit", 10) != 0
        cause = "EOF" if retried else _handshake_failure(error, options)
        raise Failure(f"ssh: handshake failed: {cause}") from None


def _handshake_failure(error: Exception, options: dict[str, Any]) -> str:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return "ssh: host key mismatch"
    hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
    if isinstance(error, asyncssh.KeyExchangeFailed) or (
        hung_up and options.get("server_host_key_algs") == ["ssh-rsa"]
    ):
        return "ssh: no common algorithm for host key"
    if isinstance(error, asyncssh.PermissionDenied):
        return (
            "ssh: unable to authenticate, attempted methods [none publickey], "
            "no supported methods remain"
        )
    if isinstance(error, asyncssh.ProtocolError):
        return f'ssh: disconnect, reason {error.code}: "{error.reason}"'
    return "EOF"


def _reason(error: OSError) -> str:
    return (error.strerror or "invalid argument").lower()
