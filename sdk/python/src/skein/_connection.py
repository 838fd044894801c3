"""Deadlines, retries and errors."""

import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from ._channel import Call, Channel
from ._errors import Error
from .v1 import inference_pb2 as wire

Response = TypeVar("Response", bound=Message)
# One message, or what makes the messages of an upload anew for each try.
Request = Message | Callable[[], Iterable[Message]]

FIRST_WAIT, LONGEST_WAIT = 0.25, 8.0
# gRPC takes a much longer one for a time that has passed.
LONGEST_TIMEOUT = 1e8
# Each call has its own type of response, so that type names it.
PATHS = {
    method.output_type.name: f"/{service.full_name}/{method.name}"
    for service in wire.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


@dataclass(frozen=True)
class Connection:
    channel: Channel
    address: str
    timeout: float | None
    retries: int

    async def call(self, request: Request, kind: type[Response]) -> Response:
        return await Exchange(self, request, kind).only()


class Exchange(Generic[Response]):
    """One call, with all its tries. Its deadline counts from the first."""

    def __init__(self, connection: Connection, request: Request, kind: type[Response]) -> None:
        self._connection, self._request, self._kind = connection, request, kind
        self._call: Call | None = None
        self._deadline: float | None = None
        self._has_begun = self._is_cancelled = False
        self.retried = 0

    async def next(self) -> Response | None:
        """The next response. The call is repeated only before the first, so that none comes twice."""
        while True:
            try:
                response = await self._read()
                self._has_begun = True
                return response
            except Error as error:
                if self._has_begun:
                    raise
                await self._wait_to_retry(error)

    async def all(self) -> list[Response]:
        """Every response. Nobody has seen any of them yet, so the call can be repeated at any point."""
        while True:
            responses = []
            try:
                while (response := await self._read()) is not None:
                    responses.append(response)
                return responses
            except Error as error:
                await self._wait_to_retry(error)

    async def only(self) -> Response:
        responses = await self.all()
        if len(responses) != 1:
            raise Error(f"the server sent {len(responses)} responses, not one", "INTERNAL")
        return responses[0]

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call is not None:
            self._call.cancel()

    async def _read(self) -> Response | None:
        if self._is_cancelled:
            raise Error("the call was cancelled", "CANCELLED")
        self._call = self._call or self._start()
        try:
            response = await self._call.read()
        except grpc.RpcError as failure:
            raise explain(failure, self._connection.address) from None
        except BaseException:
            # Such as Ctrl-C, after which the server should not go on working.
            self.cancel()
            raise
        return None if response is None else self._kind.FromString(response)

    def _start(self) -> Call:
        if self._deadline is None and self._connection.timeout is not None:
            self._deadline = time.monotonic() + min(self._connection.timeout, LONGEST_TIMEOUT)
        timeout = self._time_left()
        if timeout == 0:
            raise Error("the call's deadline has passed", "DEADLINE_EXCEEDED")
        request, path = self._request, PATHS[self._kind.__name__]
        if isinstance(request, Message):
            return self._connection.channel.start(path, request.SerializeToString(), timeout)
        return self._connection.channel.start(path, (part.SerializeToString() for part in request()), timeout)

    async def _wait_to_retry(self, error: Error) -> None:
        if not error.retryable or self.retried >= self._connection.retries:
            raise error
        wait = min(FIRST_WAIT * 2 ** min(self.retried, 16), LONGEST_WAIT) * (0.5 + random.SystemRandom().random())
        if (left := self._time_left()) is not None and left <= wait:
            raise Error(f"the call's deadline leaves no time to try again: {error}", "DEADLINE_EXCEEDED") from None
        self._call, self.retried = None, self.retried + 1
        await self._connection.channel.sleep(wait)

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())


def explain(failure: Any, address: str) -> Error:
    code, message = failure.code().name, failure.details()
    is_final = ("grpc-retry-pushback-ms", "-1") in map(tuple, failure.trailing_metadata() or ())
    if code == "UNAVAILABLE":
        message = f"the coordinator at {address} is unavailable: {message}"
    elif code == "UNIMPLEMENTED" and not message:
        message = f"the server at {address} is not a Skein coordinator, or is too old for this call"
    return Error(message or code, code, code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED") and not is_final)
