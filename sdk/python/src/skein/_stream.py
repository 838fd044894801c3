from collections import defaultdict

from typing_extensions import Self

from . import _responses as responses
from ._connection import Connection, Exchange, Repeat
from ._errors import Error
from ._types import Piece, Reply
from .v1 import inference_pb2 as wire


class AsyncStream:
    """A reply in pieces. It begins at the first read. Closing or dropping it stops the server's work.

    If its coordinator is lost, it goes on through another, or through the same one restarted, with no token lost or
    repeated.
    """

    def __init__(self, connection: Connection, request: wire.GenerateRequest) -> None:
        opening = wire.GenerateStreamRequest(request=request)
        self._exchange = Exchange(connection, opening, wire.GenerateStreamResponse, Repeat.of(request))
        self._rest = wire.GenerateStreamRequest(request=request)
        """Asks for what has not come yet."""
        self._open_replies = request.n or 1
        self._pieces = defaultdict[int, list[wire.GenerateStreamResponse]](list)
        self._is_closed = False
        self._reply: Reply | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if self._is_closed or self._reply is not None:
            raise StopAsyncIteration
        try:
            piece = await self._exchange.next()
        except Error:
            # After the last piece, a break loses nothing.
            if self._open_replies:
                raise
            piece = None
        if piece is None:
            self._reply = responses.reply([join(pieces) for _, pieces in sorted(self._pieces.items())])
            raise StopAsyncIteration
        self._note(piece)
        return responses.piece(piece, piece.index)

    def _note(self, piece: wire.GenerateStreamResponse) -> None:
        self._pieces[piece.index].append(piece)
        resume = self._rest.resume
        resume.ticket = piece.ticket or resume.ticket
        while len(resume.replies) <= piece.index:
            resume.replies.add()
        resume.replies[piece.index].tokens.extend(piece.tokens)
        if piece.HasField("usage"):
            resume.replies[piece.index].has_ended = True
            self._open_replies -= 1
        # A ticket is refused if its state has moved on, so a request that has one is safe to repeat.
        self._exchange.go_on(self._rest if resume.ticket and self._open_replies else None)

    async def reply(self) -> Reply:
        """Waits for the end, and gives the whole reply, with the pieces that were read before."""
        async for _ in self:
            pass
        if self._reply is None:
            raise Error("the stream was closed before its end", "CANCELLED")
        return self._reply

    def close(self) -> None:
        """Stops the reply."""
        self._is_closed = True
        self._exchange.cancel()

    def __del__(self) -> None:
        # `grpc.aio` keeps a call alive until it ends, although nobody can read it.
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def join(pieces: list[wire.GenerateStreamResponse]) -> wire.GenerateStreamResponse:
    whole = wire.GenerateStreamResponse()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    return whole
