"""What calls take and return. Results gain fields over time, so those are never positional, and have defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    prompt_token_ids: list[int] = field(default_factory=list)
    """With `return_token_ids`, in a reply's first piece: the ids that the model read after the request's state."""
    samples: list[Sample] = field(default_factory=list)
    """With `return_token_ids`: every token that was sampled, in thoughts and stops too."""


@dataclass(frozen=True, kw_only=True)
class Reply(Piece):
    """A whole reply."""

    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    state: State | None
    """The state after the reply, if `save` asked for it."""
    others: list[Reply]
    """The other replies, if `n` is more than 1."""
    fingerprint: str = ""
    """Names the weights that made it."""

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
class Sample:
    """A token that was sampled."""

    id: int
    logprob: float
    """By the model alone: before penalties, biases, constraints and temperature."""
    forced: bool
    """Whether a constraint or the thinking budget allowed no other token."""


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
    """All that the model remembers of a context. It is kept on the server, and using it never changes it."""

    id: str
    tokens: int
    """The length of that context. 0 for a tuned state."""
    bytes: int
    created: datetime
    expires: datetime | None
    model: str
    parent: str | None = None
    """The id of the state that it followed, which may have gone or moved since."""
    metadata: dict[str, str] = field(default_factory=dict, hash=False)
    has_tokens: bool = False
    """Whether the store has all its tokens, from which it is rebuilt when its model gets other weights."""
    published: bool = False
    """Whether every key can use it."""


@dataclass(frozen=True, kw_only=True)
class Owner:
    """What one owner has in the state store."""

    name: str
    """The name from a key file, or else 32 hex digits."""
    states: int
    bytes: int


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
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """How likely each continuation of a context is."""

    best: str
    logprobs: dict[str, float]
    usage: Usage
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model that is served."""

    name: str
    version: str
    layers: int
    width: int
    head_size: int
    vocab_size: int
    parameters: int
    tokenizer: str
    """Empty if there is none, in which case only token ids are served."""
    fingerprint: str = ""
    """Names its weights."""
    base: str = ""
    """For an adapter, the name of the model that it changes."""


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
    models: tuple[ModelStatus, ...] = ()
    """The default first. A model that is being replaced is listed twice."""
    coordinators: tuple[str, ...] = ()
    """The addresses of a pool's coordinators. Empty for a coordinator that is alone."""
    leader: str | None = None
    """The one of them that leads."""


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """One model's part of the load."""

    name: str
    fingerprint: str
    state: str
    """It is `loading`, `serving`, `waiting` for a pipeline, or `retiring`."""
    detail: str
    """Why no pipeline serves it."""
    running: int
    waiting: int
    base: str = ""
    """For an adapter, the name of the model that it changes."""
