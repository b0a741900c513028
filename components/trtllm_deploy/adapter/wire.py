"""One HTTP exchange on a Unix socket. HAProxy is at the other end, and opens one for each."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping

import h11

_READ_BYTES = 1 << 18


class Wire:
    def __init__(
        self, role: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._http, self._reader, self._writer = role, reader, writer

    async def send(self, *events: h11.Event) -> None:
        self._writer.write(b"".join(self._http.send(each) or b"" for each in events))
        await self._writer.drain()

    async def receive(self) -> object:
        """The next event. Raises ConnectionError if the other end has gone."""
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(_READ_BYTES))
        except h11.RemoteProtocolError as error:
            raise ConnectionError from error
        if isinstance(event, h11.ConnectionClosed):
            raise ConnectionError
        return event

    async def body(self) -> AsyncIterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.receive(), h11.Data):
            yield bytes(event.data)

    @contextlib.contextmanager
    def cancelling_on_hang_up(self) -> Iterator[None]:
        """Cancels the current task if the other end, which has said all it had to, hangs up."""
        task = asyncio.current_task()

        async def watch() -> None:
            with contextlib.suppress(OSError):
                await self._reader.read()
            assert task
            task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    def close(self) -> None:
        self._writer.close()


def headers_of(message: h11.Request | h11.Response) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in message.headers}


def as_headers(fields: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in fields.items()]
