"""Turns arguments into the messages of `skein.v1`. The server checks their values."""

import json
import math
import os
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast

from typing_extensions import TypedDict

from ._types import Message, State, Tool, ToolCall
from .v1 import inference_pb2 as wire

T = TypeVar("T")
Text = str | Sequence[int]
# All ids or all messages. Given two kinds of sequence, mypy would not know a literal message for one.
Prompt = str | Sequence[int | Message]
Seconds = float | timedelta
Source = str | os.PathLike[str]

# Below any sensible `--max-request-bytes`.
CHUNK_BYTES = 256 << 10
ROLES = {"system": wire.ROLE_SYSTEM, "user": wire.ROLE_USER, "assistant": wire.ROLE_ASSISTANT, "tool": wire.ROLE_TOOL}
EFFORTS = {"low": wire.EFFORT_LOW, "medium": wire.EFFORT_MEDIUM, "high": wire.EFFORT_HIGH}
TOOL_CHOICES = {
    "auto": wire.TOOL_CHOICE_UNSPECIFIED,
    "none": wire.TOOL_CHOICE_NONE,
    "required": wire.TOOL_CHOICE_REQUIRED,
}


class DefaultSampling(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_decay: float | None
    repetition_penalty: float | None


class Sampling(DefaultSampling, total=False):
    logit_bias: Mapping[int, float] | None
    seed: int | None


class SaveOptions(TypedDict, total=False):
    """The keywords of every call that saves a state."""

    ttl: Seconds | None
    """How long the state is kept. Default: until it is deleted."""
    replace: bool | None
    """If another state has the name, moves the name to the new one in one step, and deletes the other."""
    metadata: Mapping[str, str] | None
    forget_tokens: bool | None
    """Keeps no tokens. The store then does not hold the text, and the state ends with its model's weights."""
    publish: bool | None
    """Lets every key use the state. This takes the admin key."""


class Options(Sampling, SaveOptions, total=False):
    """The keywords of `generate`. One that is missing or `None` takes the server's default."""

    model: str | None
    """Default: the client's, or else the state's, or else the server's first."""
    return_token_ids: bool | None
    """For training: the reply has `prompt_token_ids` and `samples`."""
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    suffix: str | None
    """The text that follows the reply, which fills in the middle."""
    ignore_end_of_text: bool | None
    n: int | None
    top_logprobs: int | None
    schema: Mapping[str, Any] | None
    """A JSON schema that the reply must fit."""
    regex: str | None
    choices: Sequence[str] | None
    state: State | str | None
    """The state that the prompt follows."""
    save: bool | str | None
    """Saves the state after the reply: under this name, or a random one."""


class ChatOptions(Options, total=False):
    """The keywords of `chat`."""

    think: bool | Literal["low", "medium", "high"] | None
    think_budget: int | None
    tools: Sequence[Tool] | None
    tool_choice: Literal["auto", "none", "required"] | None
    tool_name: str | None
    """The one tool that the model must call."""
    single_call: bool | None


class ModelOptions(DefaultSampling, total=False):
    """The keywords of `load_model`, which mean what the options of `skein model load` do."""

    base: str | None
    tokenizer: Source | None
    chat_template: Source | None
    lora: Source | None
    lora_alpha: float | None
    quant: Literal["none", "int8", "nf4", "fp8"] | None
    state_dtype: Literal["f32", "f16"] | None
    stages: int | None
    slots: int | None
    cache_slots: int | None


def generate(prompt: Prompt, options: Options, default_model: str | None) -> wire.GenerateRequest:
    body = prompt_field(prompt, cast(ChatOptions, options))
    check_keys(options, (ChatOptions if "chat" in body else Options).__annotations__, "option")
    schema, regex, choices = options.get("schema"), options.get("regex"), options.get("choices")
    if sum(constraint is not None for constraint in (schema, regex, choices)) > 1:
        raise ValueError("schema, regex and choices rule each other out")
    stop = options.get("stop")
    request = wire.GenerateRequest(
        **body,
        max_tokens=options.get("max_tokens"),
        min_tokens=options.get("min_tokens"),
        stop_token_ids=options.get("stop_token_ids"),
        suffix=options.get("suffix"),
        model=options.get("model") or default_model,
        return_token_ids=bool(options.get("return_token_ids")),
        sampling=pick(options, Sampling),
        stop=[stop] if isinstance(stop, str) else stop,
        ignore_end_of_text=bool(options.get("ignore_end_of_text")),
        state=state_id(options.get("state")),
        n=options.get("n"),
        top_logprobs=options.get("top_logprobs"),
        json_schema=None if schema is None else to_json(schema),
        regex=regex,
        choices=None if choices is None else wire.Choices(texts=several(choices, "choices")),
    )
    saving = cast(SaveOptions, pick(options, SaveOptions))
    if save := options.get("save"):
        request.save.CopyFrom(save_options(None if save is True else save, saving))
        # With a name and a seed, a second try saves the very state that the first may have saved.
        if not request.sampling.HasField("seed"):
            request.sampling.seed = secrets.randbits(64)
    elif idle := [name for name, value in saving.items() if value is not None and value is not False]:
        raise ValueError(f"{idle[0]} is an option of a saved state, so it needs save")
    return request


def load_model(name: str, source: Source, options: ModelOptions) -> wire.LoadModelRequest:
    check_keys(options, ModelOptions.__annotations__, "option")
    return wire.LoadModelRequest(
        name=name,
        source=os.fspath(source),
        base=options.get("base"),
        tokenizer=os.fspath(options.get("tokenizer") or ""),
        chat_template=os.fspath(options.get("chat_template") or ""),
        lora=os.fspath(options.get("lora") or ""),
        lora_alpha=options.get("lora_alpha"),
        quant=options.get("quant"),
        state_dtype=options.get("state_dtype"),
        stages=options.get("stages"),
        slots=options.get("slots"),
        cache_slots=options.get("cache_slots"),
        default_sampling=pick(options, DefaultSampling),
    )


def prompt_field(prompt: Prompt, options: ChatOptions) -> dict[str, Any]:
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"chat": chat(cast(Sequence[Message], prompt), options)}
    return text_field(cast(Text, prompt))


def text_field(text: Text) -> dict[str, Any]:
    if isinstance(text, bytes | bytearray):
        raise TypeError("bytes would be taken for token ids; decode them first")
    return {"text": text} if isinstance(text, str) else {"tokens": wire.TokenIds(ids=text)}


def turns(messages: str | Sequence[Message]) -> Sequence[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not messages or not all(isinstance(turn, Mapping) for turn in messages):
        raise TypeError('a chat is text, or a list of at least one {"role": ..., "content": ...}')
    return messages


def chat(messages: Sequence[Message], options: ChatOptions) -> wire.Chat:
    think = options.get("think")
    return wire.Chat(
        messages=map(message, messages),
        think=bool(think),
        effort=one_of(EFFORTS, think, "think") if isinstance(think, str) else None,
        think_budget=options.get("think_budget"),
        tools=map(tool, options.get("tools") or ()),
        tool_choice=one_of(TOOL_CHOICES, options.get("tool_choice") or "auto", "tool_choice"),
        tool_name=options.get("tool_name"),
        single_call=bool(options.get("single_call")),
    )


def message(turn: Message) -> wire.ChatMessage:
    check_keys(turn, Message.__annotations__, "message key")
    role, calls = one_of(ROLES, turn.get("role"), "role"), map(tool_call, turn.get("tool_calls") or ())
    return wire.ChatMessage(role=role, content=turn.get("content"), tool_calls=calls)


def tool_call(call: ToolCall) -> wire.ToolCall:
    return wire.ToolCall(id=call.id, name=call.name, arguments=to_json(call.arguments))


def tool(given: Tool) -> wire.Tool:
    check_keys(given, Tool.__annotations__, "tool key")
    return wire.Tool(
        name=given.get("name"),
        description=given.get("description"),
        parameters=to_json(given["parameters"]) if "parameters" in given else None,
        strict=bool(given.get("strict")),
    )


def upload(file: bytes, save: wire.SaveOptions, model: str | None) -> Iterator[wire.ImportStateRequest]:
    yield wire.ImportStateRequest(save=save, model=model)
    for start in range(0, len(file), CHUNK_BYTES):
        yield wire.ImportStateRequest(chunk=file[start : start + CHUNK_BYTES])


def save_options(name: str | None, options: SaveOptions) -> wire.SaveOptions:
    """A save that has a name is safe to repeat."""
    check_keys(options, SaveOptions.__annotations__, "option")
    for option in "replace", "publish":
        if options.get(option) and not name:
            raise ValueError(f"{option} needs a name for the state")
    metadata = options.get("metadata") or {}
    if not all(isinstance(part, str) for entry in metadata.items() for part in entry):
        raise TypeError("the keys and values of metadata are strings")
    return wire.SaveOptions(
        name=name or f"st-{secrets.token_hex(12)}",
        ttl_seconds=whole_seconds(options.get("ttl")),
        replace=bool(options.get("replace")),
        metadata=metadata,
        forget_tokens=bool(options.get("forget_tokens")),
        publish=bool(options.get("publish")),
    )


def pick(options: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Those of the options that are keys of that `TypedDict`."""
    return {name: value for name, value in options.items() if name in kind.__annotations__}


def whole_seconds(time: Seconds | None) -> int | None:
    return None if time is None else math.ceil(seconds(time))


def seconds(time: Seconds) -> float:
    return time.total_seconds() if isinstance(time, timedelta) else time


def state_id(state: State | str | None) -> str | None:
    return state.id if isinstance(state, State) else state


def several(items: Sequence[T], name: str) -> list[T]:
    if isinstance(items, str):
        raise TypeError(f"{name} takes a list, not one string")
    return list(items)


def to_json(value: Mapping[str, Any]) -> str:
    if not isinstance(value, Mapping):
        raise TypeError(f"a schema, like a call's arguments, is a dict, not {type(value).__name__}")
    return json.dumps(dict(value), ensure_ascii=False, separators=(",", ":"))


def one_of(known: Mapping[str, T], given: str | None, name: str) -> T:
    if given is None or given not in known:
        raise ValueError(f"{name} is {given!r}, which is none of {', '.join(known)}")
    return known[given]


def check_keys(given: Collection[str], known: Collection[str], what: str) -> None:
    for key in given:
        if key not in known:
            raise TypeError(f"unknown {what} {key!r}; the known ones are {', '.join(known)}")
