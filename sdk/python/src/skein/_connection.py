"""Deadlines, retries, failover and errors."""

import enum
import random
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from ._channel import Call
from ._coordinators import Coordinators
from ._errors import Error
from .v1 import inference_pb2 as wire

Response = TypeVar("Response", bound=Message)
# One message, or what makes the messages of an upload anew for each try.
Request = Message | Callable[[], Iterable[Message]]

FIRST_WAIT, LONGEST_WAIT = 0.25, 8.0
# How long a broken stream looks for another of several coordinators, and how often.
RESUME_TIME, RESUME_WAIT = 30.0, 0.1
# gRPC takes a much longer one for a time that has passed.
LONGEST_TIMEOUT = 1e8
# Only the words of gRPC, or of a coordinator that lets nothing in, tell a call that never began from one that was cut
# off. With other words, it counts as cut off.
NEVER_BEGUN = re.compile(
    "is unavailable: (failed to connect to all addresses|DNS resolution failed|errors resolving"
    "|this coordinator stays out of its pool|this coordinator cannot reach the one that leads)"
)
# Each call has its own type of response, so that type names it.
PATHS = {
    method.output_type.name: f"/{service.full_name}/{method.name}"
    for service in wire.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Repeat(enum.Enum):
    """When a call may be sent again."""

    FREELY = enum.auto()
    IF_IT_HAD_NO_EFFECT = enum.auto()
    NEVER = enum.auto()

    @staticmethod
    def of(request: wire.GenerateRequest | wire.CreateStateRequest) -> "Repeat":
        """A call that moves the name of the state that it starts from would add its text twice."""
        moves_its_state = request.save.replace and request.save.name == request.state
        return Repeat.IF_IT_HAD_NO_EFFECT if moves_its_state else Repeat.FREELY


@dataclass(frozen=True)
class Connection:
    coordinators: Coordinators
    timeout: float | None
    retries: int

    async def call(self, request: Request, kind: type[Response], repeat: Repeat = Repeat.FREELY) -> Response:
        return await Exchange(self, request, kind, repeat).only()

    async def remove(self, request: Message, kind: type[Response]) -> None:
        """For a call that deletes something. If a later try does not find that, an earlier one got through."""
        exchange = Exchange(self, request, kind)
        try:
            await exchange.only()
        except Error as error:
            if not (error.code == "NOT_FOUND" and exchange.may_have_had_effect):
                raise


class Exchange(Generic[Response]):
    """One call, with all its tries. Its deadline counts from the first."""

    def __init__(
        self, connection: Connection, request: Request, kind: type[Response], repeat: Repeat = Repeat.FREELY
    ) -> None:
        self._connection, self._request, self._kind, self._repeat = connection, request, kind, repeat
        self._call: Call | None = None
        self._coordinator = 0
        self._deadline: float | None = None
        self._is_cancelled = False
        self._retries = Retries(connection)
        self._is_flowing = False
        """Whether a response of the present try has been passed on."""
        self.may_have_had_effect = False
        """Whether a try that failed may have been carried out."""

    async def next(self) -> Response | None:
        """The next response. Before asking for another, the caller must say how to `go_on`."""
        while True:
            try:
                return await self._read()
            except Error as error:
                await self._prepare_retry(error)

    def go_on(self, request: Message | None) -> None:
        """If the call breaks now, this request asks for the rest. Without one, a break is an error."""
        self._is_flowing = True
        self._retries = Retries(self._connection, is_resuming=True)
        if request is None:
            self._repeat = Repeat.NEVER
        else:
            self._request, self._repeat = request, Repeat.FREELY

    async def all(self) -> list[Response]:
        """Every response. Nobody has seen any of them yet, so the call can be repeated at any point."""
        while True:
            responses = []
            try:
                while (response := await self._read()) is not None:
                    responses.append(response)
                return responses
            except Error as error:
                await self._prepare_retry(error)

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
            raise explain(failure, self._connection.coordinators.addresses[self._coordinator]) from None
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
        self._coordinator = self._connection.coordinators.current
        channel = self._connection.coordinators.channels[self._coordinator]
        request, path = self._request, PATHS[self._kind.__name__]
        if isinstance(request, Message):
            return channel.start(path, request.SerializeToString(), timeout)
        return channel.start(path, (part.SerializeToString() for part in request()), timeout)

    async def _prepare_retry(self, error: Error) -> None:
        """Raises the error if there is to be no other try."""
        if not error.retryable:
            raise error
        # A queue that is full is the whole pool's, so another coordinator would not help.
        is_away = error.code == "UNAVAILABLE"
        if is_away:
            self._connection.coordinators.leave(self._coordinator)
        if is_away and not NEVER_BEGUN.search(str(error)):
            self.may_have_had_effect = True

        if self._repeat is Repeat.NEVER or (self._is_flowing and not is_away):
            raise error
        if self._repeat is Repeat.IF_IT_HAD_NO_EFFECT and self.may_have_had_effect:
            raise Error(
                f"the call may have moved its state's name, so it is not repeated: {error}", error.code
            ) from None
        wait = self._retries.next_wait(is_away)
        if wait is None:
            raise error
        if (left := self._time_left()) is not None and left <= wait:
            raise Error(f"the call's deadline leaves no time to try again: {error}", "DEADLINE_EXCEEDED") from None
        self._call, self._is_flowing = None, False
        await self._connection.coordinators.channels[self._coordinator].sleep(wait)

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())


class Retries:
    """The tries that a call has left. Each round of them goes to every coordinator."""

    def __init__(self, connection: Connection, is_resuming: bool = False) -> None:
        self._connection = connection
        self._is_patient = is_resuming and len(connection.coordinators) > 1
        self._untried = len(connection.coordinators)
        self._rounds = 0
        self._first_failure: float | None = None

    def next_wait(self, is_away: bool) -> float | None:
        """The time until the next try, or `None` if there is none."""
        if self._first_failure is None:
            self._first_failure = time.monotonic()
        self._untried -= 1
        if is_away and self._untried > 0:
            return 0.0

        if self._is_patient and time.monotonic() - self._first_failure < RESUME_TIME:
            wait = RESUME_WAIT
        elif not self._is_patient and self._rounds < self._connection.retries:
            wait = min(FIRST_WAIT * 2 ** min(self._rounds, 16), LONGEST_WAIT)
        else:
            return None
        self._rounds += 1
        self._untried = len(self._connection.coordinators)
        return wait * (0.5 + random.SystemRandom().random())


def explain(failure: Any, address: str) -> Error:
    code, message = failure.code().name, failure.details()
    is_final = ("grpc-retry-pushback-ms", "-1") in map(tuple, failure.trailing_metadata() or ())
    if code == "UNAVAILABLE":
        message = f"the coordinator at {address} is unavailable: {message}"
    elif code == "UNIMPLEMENTED" and not message:
        message = f"the server at {address} is not a Skein coordinator, or is too old for this call"
    return Error(message or code, code, code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED") and not is_final)
