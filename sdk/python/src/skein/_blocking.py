"""The blocking client. It runs the methods of `AsyncClient` on a channel that blocks where the other would suspend."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from typing_extensions import Self

from ._channel import BlockingChannel
from ._client import AsyncClient, BaseClient
from ._stream import AsyncStream
from ._types import Piece, Reply

P = ParamSpec("P")
T = TypeVar("T")


def blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(cast(AsyncClient, self), *args, **kwargs))

    return call


def streaming(
    method: Callable[Concatenate[AsyncClient, P], AsyncStream],
) -> Callable[Concatenate["Client", P], "Stream"]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> "Stream":
        return Stream(method(cast(AsyncClient, self), *args, **kwargs))

    return call


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking channel never suspends")


class Client(BaseClient):
    """A client of a Skein coordinator. Any number of threads may share it."""

    _channel = BlockingChannel

    chat = blocking(AsyncClient.chat)
    chat_stream = streaming(AsyncClient.chat_stream)
    generate = blocking(AsyncClient.generate)
    generate_stream = streaming(AsyncClient.generate_stream)
    render = blocking(AsyncClient.render)
    score = blocking(AsyncClient.score)
    rank = blocking(AsyncClient.rank)
    embed = blocking(AsyncClient.embed)
    tokenize = blocking(AsyncClient.tokenize)
    model = blocking(AsyncClient.model)
    models = blocking(AsyncClient.models)
    load_model = blocking(AsyncClient.load_model)
    unload_model = blocking(AsyncClient.unload_model)
    status = blocking(AsyncClient.status)
    create_state = blocking(AsyncClient.create_state)
    state = blocking(AsyncClient.state)
    states = blocking(AsyncClient.states)
    owners = blocking(AsyncClient.owners)
    delete_state = blocking(AsyncClient.delete_state)
    expire_state = blocking(AsyncClient.expire_state)
    export_state = blocking(AsyncClient.export_state)
    import_state = blocking(AsyncClient.import_state)
    close = blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream:
    """A reply in pieces. It begins at the first read. Closing or dropping it stops the server's work."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            return finish(anext(self._stream))
        except StopAsyncIteration:
            raise StopIteration from None

    def reply(self) -> Reply:
        """Waits for the end, and gives the whole reply, with the pieces that were read before."""
        return finish(self._stream.reply())

    def close(self) -> None:
        """Stops the reply."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
