"""What each API provides, and the one that needs no conversion."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Protocol

from .api_errors import Json, Refusal
from .completion import Completion
from .way_back import Upstream


class Api(Protocol):
    """One request, ready to be answered in any of three ways."""

    end_of_stream: bytes

    async def whole(self) -> Json: ...

    async def prompt_tokens(self) -> int: ...

    def events(self) -> AsyncGenerator[Json, None]: ...

    def failure(self, refusal: Refusal) -> Json:
        """The event that ends a stream which has begun."""


class Chat:
    """A chat completion. The other APIs convert to it and from it."""

    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, upstream: Upstream, request: Json) -> None:
        self._completion = Completion(upstream, request)

    async def whole(self) -> Json:
        return await self._completion.whole()

    async def prompt_tokens(self) -> int:
        return await self._completion.prompt_tokens()

    async def events(self) -> AsyncGenerator[Json, None]:
        async with contextlib.aclosing(self._completion.chunks()) as chunks:
            async for chunk in chunks:
                for event in self._events_of(chunk):
                    yield event

    def _events_of(self, chunk: Json) -> Iterator[Json]:
        yield chunk

    def failure(self, refusal: Refusal) -> Json:
        return refusal.for_openai()
