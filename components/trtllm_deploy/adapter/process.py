"""The adapter's process. It runs in the gateway's folder, and ends when its last stream does."""

import asyncio
import contextlib
import logging
import os
import signal
import traceback
import warnings
from pathlib import Path

import h11

from ..node.protocol.gateway_api import ADAPTER_PID, ADAPTER_SOCKET
from .responses_api import Store
from .service import Exchange
from .wire import Wire


async def _serve() -> None:
    store, stopping = Store(), asyncio.Event()
    exchanges: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        wire = Wire(h11.Connection(h11.SERVER, 1 << 16), reader, writer)
        exchanges.add(task := asyncio.create_task(_exchange(wire, store)))
        task.add_done_callback(exchanges.discard)

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    # Renaming takes the socket over from an older version with no moment between.
    own = Path(f"{ADAPTER_SOCKET}.{os.getpid()}")
    await asyncio.start_unix_server(accept, own, backlog=4096)
    own.replace(ADAPTER_SOCKET)
    Path(ADAPTER_PID).write_text(str(os.getpid()))
    await stopping.wait()
    while exchanges:
        await asyncio.wait(exchanges)


async def _exchange(client: Wire, store: Store) -> None:
    try:
        with contextlib.closing(client), contextlib.suppress(ConnectionError):
            if isinstance(head := await client.receive(), h11.Request):
                await Exchange(client, head, store).run()
    except Exception as error:  # its message could quote a prompt
        print(type(error).__name__, "".join(traceback.format_tb(error.__traceback__)), flush=True)


def main() -> None:
    logging.disable()  # the libraries' warnings could quote a prompt
    warnings.simplefilter("ignore")
    asyncio.run(_serve())
