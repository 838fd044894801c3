"""gRPC's blocking and asyncio channels behind one interface, so that all else is written once, as coroutines.

On the wire every call is a stream of responses, so a unary one is read as a stream of one.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, Protocol

import grpc

from ._target import Target


class Call(NamedTuple):
    read: Callable[[], Awaitable[bytes | None]]
    """Gives the next response, or `None` after the last."""
    cancel: Callable[[], object]


class Channel(Protocol):
    def __init__(self, target: Target) -> None: ...

    def start(self, path: str, request: bytes | Iterator[bytes], timeout: float | None) -> Call: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class BlockingChannel:
    """Its coroutines never suspend, so they need no event loop."""

    def __init__(self, target: Target) -> None:
        self._metadata, self._channel = target.metadata, target.dial(grpc)

    def start(self, path: str, request: bytes | Iterator[bytes], timeout: float | None) -> Call:
        method = self._channel.unary_stream if isinstance(request, bytes) else self._channel.stream_stream
        call = method(path)(request, timeout=timeout, metadata=self._metadata)

        async def read() -> bytes | None:
            return next(call, None)

        return Call(read, call.cancel)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        self._channel.close()


class AsyncChannel:
    """gRPC ties a channel to an event loop, so it is made at the first call in each."""

    def __init__(self, target: Target) -> None:
        self._target, self._uploads, self._is_closed = target, target.dial(grpc), False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._channel: Any = None

    def start(self, path: str, request: bytes | Iterator[bytes], timeout: float | None) -> Call:
        if self._is_closed:
            raise ValueError("the client is closed")
        if not isinstance(request, bytes):
            # If the server refuses an upload part-way, `grpc.aio` replaces its reason with "Internal error from Core".
            upload = self._uploads.stream_stream(path)(request, timeout=timeout, metadata=self._target.metadata)
            return Call(lambda: asyncio.to_thread(next, upload, None), upload.cancel)

        if self._loop is not asyncio.get_running_loop():
            self._loop, self._channel = asyncio.get_running_loop(), self._target.dial(grpc.aio)
        call = self._channel.unary_stream(path)(request, timeout=timeout, metadata=self._target.metadata)

        async def read() -> bytes | None:
            response = await call.read()
            return response if isinstance(response, bytes) else None

        return Call(read, call.cancel)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        self._is_closed = True
        self._uploads.close()
        if self._channel is not None:
            await self._channel.close()
