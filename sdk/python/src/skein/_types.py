"""What calls take and return. Results gain fields over time, so they have no positional ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from typing_extensions import Required, TypedDict


class Message(TypedDict, total=False):
    """One turn of a chat. The results of tools follow in the order of their calls."""

    role: Required[Literal["system", "user", "assistant", "tool"]]
    content: str
    tool_calls: Sequence[ToolCall]


class Tool(TypedDict, total=False):
    """A function that the model may call."""

    name: Required[str]
    description: str
    parameters: Mapping[str, Any]
    """A JSON schema of the arguments."""
    strict: bool
    """Lets the model write only calls that fit their schemas."""


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What a reply has gained since its last piece."""

    text: str
    reasoning: str
    tokens: list[int]
    tool_calls: list[ToolCall]
    logprobs: list[Token]
    """Empty unless `top_logprobs` was given."""
    index: int
    """Which of the `n` replies this is part of."""


@dataclass(frozen=True, kw_only=True)
class Reply(Piece):
    """A whole reply."""

    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    state: State | None
    """The state after the reply, if `save` asked for it."""
    others: list[Reply]
    """The other replies, if `n` is more than 1."""

    @property
    def message(self) -> Message:
        """The reply as a turn, to add to a chat's messages."""
        return {"role": "assistant", "content": self.text, "tool_calls": self.tool_calls}


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model has asked for."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True, kw_only=True)
class Token:
    """A token, with its log-probability by the model alone."""

    id: int
    piece: bytes
    """Its text, which need not be whole characters."""
    logprob: float
    top: list[Token]
    """The tokens that were most likely in its place, best first."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a call cost."""

    prompt_tokens: int
    """The prompt's tokens, and those of the state that it follows."""
    completion_tokens: int
    cached_tokens: int
    """How many of `prompt_tokens` did not have to be read."""


@dataclass(frozen=True, kw_only=True)
class State:
    """All that the model remembers of a context. It is kept on the server, and never changes."""

    id: str
    tokens: int
    """The length of that context. 0 for a tuned state."""
    bytes: int
    created: datetime
    expires: datetime | None
    model: str


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely a text is."""

    tokens: list[int]
    """The ids that were scored, after the one that comes before them."""
    logprobs: list[float]
    """The natural log of the probability of each token after the first."""
    ranked: list[Token]
    """One for each of `logprobs`, if `top_logprobs` was given."""
    usage: Usage


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """How likely each continuation of a context is."""

    best: str
    logprobs: dict[str, float]
    usage: Usage


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model that is served."""

    name: str
    version: str
    layers: int
    width: int
    head_size: int
    vocab_size: int
    parameters: int
    tokenizer: str
    """Empty if there is none, in which case only token ids are served."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """The pool's load."""

    ready: bool
    detail: str
    """Why it is not ready."""
    slots: int
    """How many sequences can run at once."""
    running: int
    waiting: int
