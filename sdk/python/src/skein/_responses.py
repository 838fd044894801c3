"""Turns the messages of `skein.v1` into results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from datetime import datetime, timezone
from typing import Any, Literal, TypeVar

from ._errors import SaveError
from ._types import Model, ModelStatus, Piece, Reply, Sample, State, Status, Token, ToolCall, Usage
from .v1 import inference_pb2 as wire

Flat = TypeVar("Flat", Model, ModelStatus, Usage)
Generated = wire.GenerateResponse | wire.GenerateStreamResponse

FINISH_REASONS: Mapping[int, Literal["stop", "length", "tool_calls"]] = {
    wire.FINISH_REASON_LENGTH: "length",
    wire.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
LAST_SECOND = datetime(9999, 12, 31, tzinfo=timezone.utc).timestamp()


def reply(wholes: Sequence[Generated]) -> Reply:
    first, *others = (
        Reply(
            **vars(piece(whole, index)),
            finish_reason=FINISH_REASONS.get(whole.finish_reason, "stop"),
            usage=flat(Usage, whole.usage),
            state=state(whole.state) if whole.HasField("state") else None,
            others=[],
            fingerprint=whole.fingerprint,
        )
        for index, whole in enumerate(wholes)
    )
    if cause := wholes[0].save_error:
        error = SaveError(f"the reply's state was not saved: {cause}")
        error.reply = first
        raise error
    return replace(first, others=others)


def piece(given: Generated, index: int) -> Piece:
    calls = [ToolCall(id=call.id, name=call.name, arguments=json.loads(call.arguments)) for call in given.tool_calls]
    return Piece(
        text=given.text,
        reasoning=given.reasoning,
        tokens=list(given.tokens),
        tool_calls=calls,
        logprobs=ranked(given.logprobs),
        index=index,
        prompt_token_ids=list(given.prompt_token_ids),
        samples=[Sample(id=sample.id, logprob=sample.logprob, forced=sample.forced) for sample in given.samples],
    )


def ranked(places: Sequence[wire.RankedToken]) -> list[Token]:
    return [token(place.token, place.top) for place in places]


def token(given: wire.TokenLogprob, top: Sequence[wire.TokenLogprob] = ()) -> Token:
    return Token(id=given.id, piece=given.piece, logprob=given.logprob, top=list(map(token, top)))


def state(given: wire.State) -> State:
    return State(
        id=given.id,
        tokens=given.tokens,
        bytes=given.bytes,
        created=moment(given.created),
        expires=moment(given.expires) if given.HasField("expires") else None,
        model=given.model,
        parent=given.parent or None,
        metadata=dict(given.metadata),
        has_tokens=given.has_tokens,
        published=given.published,
    )


def status(given: wire.GetStatusResponse) -> Status:
    return Status(
        ready=given.ready,
        detail=given.detail,
        slots=given.slots,
        running=given.running,
        waiting=given.waiting,
        models=tuple(flat(ModelStatus, model) for model in given.models),
        coordinators=tuple(coordinator.address for coordinator in given.coordinators),
        leader=next((coordinator.address for coordinator in given.coordinators if coordinator.leads), None),
    )


def moment(seconds: int) -> datetime:
    return datetime.fromtimestamp(min(seconds, LAST_SECOND), timezone.utc)


def flat(kind: type[Flat], given: Any) -> Flat:
    """For a result whose fields are all plain fields of the message."""
    return kind(**{field.name: getattr(given, field.name) for field in fields(kind)})
