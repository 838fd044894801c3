"""Every call, written once. `_blocking` makes the blocking client from these."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from typing_extensions import Self, Unpack

from . import _requests as requests
from . import _responses as responses
from ._channel import AsyncChannel, Channel
from ._connection import Connection, Exchange, Repeat
from ._coordinators import Coordinators
from ._requests import ChatOptions, ModelOptions, Options, Prompt, SaveOptions, Seconds, Source, Text, state_id
from ._stream import AsyncStream
from ._target import Pem, Target, addresses
from ._types import Message, Model, Owner, Ranking, Reply, Score, State, Status, Tool, Usage
from .v1 import inference_pb2 as wire


class BaseClient:
    _channel: ClassVar[type[Channel]]

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        timeout: Seconds | None = None,
        retries: int = 2,
        tls_ca: Pem | None = None,
        tls_cert: Pem | None = None,
        tls_key: Pem | None = None,
        tls_name: str | None = None,
    ) -> None:
        """Connects at the first call, and again whenever the connection has broken.

        Args:
            address: `HOST:PORT`, or `https://HOST:PORT` for TLS with a public authority. A pool's coordinators are
                given as a list, or with commas between them. Default: `SKEIN_SERVER`, or else 127.0.0.1:7450.
            api_key: An API key or the admin key, or `@FILE`. Default: `SKEIN_API_KEY`.
            timeout: The deadline of each call, with its retries and its whole stream. Default: none.
            retries: How often a call is repeated while the server is away or full. Each time, every address is tried.
            tls_ca: Use TLS, and trust these certificates: a PEM file, or its bytes. Default: `SKEIN_TLS_CA`.
            tls_cert: A certificate chain, for a server that asks for one. Default: `SKEIN_TLS_CERT`.
            tls_key: Its private key. Default: `SKEIN_TLS_KEY`.
            tls_name: The name in the server's certificate, if that is not the host. Default: `SKEIN_TLS_NAME`.
        """
        pool = addresses(address)
        targets = [Target(each, api_key, tls_ca, tls_cert, tls_key, tls_name, len(pool) > 1) for each in pool]
        self._connection = Connection(Coordinators(self._channel, targets), None, retries)
        self._model: str | None = None
        self._set_timeout(timeout)

    def with_model(self, name: str | None) -> Self:
        """A client on the same connection, whose calls use this model unless they name their own."""
        client = copy.copy(self)
        client._model = name
        return client

    def with_timeout(self, timeout: Seconds | None) -> Self:
        """A client on the same connection, whose calls have this deadline."""
        client = copy.copy(self)
        client._set_timeout(timeout)
        return client

    def _set_timeout(self, timeout: Seconds | None) -> None:
        self._connection = replace(self._connection, timeout=None if timeout is None else requests.seconds(timeout))


class AsyncClient(BaseClient):
    """A client of a Skein coordinator, for asyncio. Any number of tasks may share it."""

    _channel = AsyncChannel

    async def chat(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Reply:
        """Answers a conversation. Text alone is a message from the user."""
        return await generate(self._connection, requests.generate(requests.turns(messages), options, self._model))

    def chat_stream(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> AsyncStream:
        """Gives the answer in pieces, as it is generated."""
        return AsyncStream(self._connection, requests.generate(requests.turns(messages), options, self._model))

    async def generate(self, prompt: Text = "", **options: Unpack[Options]) -> Reply:
        """Continues text or token ids as they are, with no chat format."""
        return await generate(self._connection, requests.generate(prompt, options, self._model))

    def generate_stream(self, prompt: Text = "", **options: Unpack[Options]) -> AsyncStream:
        """Gives the continuation in pieces, as it is generated."""
        return AsyncStream(self._connection, requests.generate(prompt, options, self._model))

    async def render(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> str:
        """The text that the model would read for these messages, after any state."""
        request = wire.RenderPromptRequest(request=requests.generate(prompt, options, self._model))
        return (await self._connection.call(request, wire.RenderPromptResponse)).text

    async def score(
        self, text: Text, *, state: State | str | None = None, top_logprobs: int | None = None, model: str | None = None
    ) -> Score:
        """The log-probability of each token. All of a text is scored; of ids with no state, all but the first."""
        request = wire.ScoreRequest(
            **requests.text_field(text), state=state_id(state), top_logprobs=top_logprobs, model=model or self._model
        )
        score = await self._connection.call(request, wire.ScoreResponse)
        ranked, usage = responses.ranked(score.ranked), responses.flat(Usage, score.usage)
        return Score(
            tokens=list(score.tokens),
            logprobs=list(score.logprobs),
            ranked=ranked,
            usage=usage,
            fingerprint=score.fingerprint,
        )

    async def rank(
        self,
        context: Prompt,
        continuations: Sequence[str],
        *,
        state: State | str | None = None,
        model: str | None = None,
    ) -> Ranking:
        """Scores several continuations of a text, or answers to a chat. The context is read once."""
        texts = requests.several(continuations, "continuations")
        request = wire.RankRequest(
            **requests.prompt_field(context, {}), continuations=texts, state=state_id(state), model=model or self._model
        )
        ranking = await self._connection.call(request, wire.RankResponse)
        logprobs = {text: scored.logprob for text, scored in zip(texts, ranking.continuations, strict=True)}
        usage = responses.flat(Usage, ranking.usage)
        return Ranking(best=texts[ranking.best], logprobs=logprobs, usage=usage, fingerprint=ranking.fingerprint)

    async def embed(
        self,
        inputs: Sequence[Text],
        *,
        layer: int = -1,
        normalize: bool = False,
        state: State | str | None = None,
        model: str | None = None,
    ) -> list[list[float]]:
        """The hidden vector after `layer`, at the last token of each input."""
        parts = map(requests.text_field, requests.several(inputs, "inputs"))
        request = wire.EmbedRequest(
            inputs=parts, layer=layer, normalize=normalize, state=state_id(state), model=model or self._model
        )
        return [list(each.values) for each in (await self._connection.call(request, wire.EmbedResponse)).embeddings]

    async def tokenize(self, text: str, *, model: str | None = None) -> list[int]:
        """The ids of a text, in the model's vocabulary."""
        request = wire.TokenizeRequest(text=text, model=model or self._model)
        return list((await self._connection.call(request, wire.TokenizeResponse)).tokens)

    async def model(self, name: str | None = None) -> Model:
        """Describes one model. Default: the client's, or else the server's first."""
        request = wire.GetModelRequest(model=name or self._model)
        return responses.flat(Model, await self._connection.call(request, wire.GetModelResponse))

    async def models(self) -> list[Model]:
        """Describes all of the server's models, the default first."""
        listed = await self._connection.call(wire.ListModelsRequest(), wire.ListModelsResponse)
        return [responses.flat(Model, model) for model in listed.models]

    async def load_model(self, name: str, source: Source, **options: Unpack[ModelOptions]) -> Model:
        """Adds a model, or replaces the one of that name, and returns when it serves. This takes the admin key.

        Paths are those of the coordinators' machines. If the load fails, the old model goes on serving, unless the
        error says otherwise.
        """
        loaded = await self._connection.call(requests.load_model(name, source, options), wire.LoadModelResponse)
        return responses.flat(Model, loaded.model)

    async def unload_model(self, name: str) -> None:
        """New requests for the model are refused, and those that are running finish. This takes the admin key."""
        await self._connection.remove(wire.UnloadModelRequest(name=name), wire.UnloadModelResponse)

    async def status(self) -> Status:
        """Describes the load."""
        return responses.status(await self._connection.call(wire.GetStatusRequest(), wire.GetStatusResponse))

    async def create_state(
        self,
        prompt: Prompt,
        *,
        name: str | None = None,
        state: State | str | None = None,
        tools: Sequence[Tool] | None = None,
        model: str | None = None,
        **options: Unpack[SaveOptions],
    ) -> State:
        """Reads text, token ids or messages, perhaps after another state, and saves the state after them."""
        body = requests.prompt_field(prompt, {"tools": tools})
        if tools and "chat" not in body:
            raise TypeError("tools belong to a chat, so the prompt must be a list of messages")
        save = requests.save_options(name, options)
        request = wire.CreateStateRequest(**body, state=state_id(state), save=save, model=model or self._model)
        created = await self._connection.call(request, wire.CreateStateResponse, Repeat.of(request))
        return responses.state(created.state)

    async def state(self, state: State | str, *, owner: str | None = None) -> State:
        """Describes one state, as it is now. With the admin key, it may be any `owner`'s."""
        request = wire.GetStateRequest(id=state_id(state), owner=owner)
        return responses.state((await self._connection.call(request, wire.GetStateResponse)).state)

    async def states(self, *, prefix: str | None = None, owner: str | None = None) -> list[State]:
        """The states that this key can use, by id. With the admin key, those of any `owner`."""
        request, states = wire.ListStatesRequest(prefix=prefix, owner=owner), list[State]()
        while True:
            page = await self._connection.call(request, wire.ListStatesResponse)
            states.extend(map(responses.state, page.states))
            if not page.next_page_token:
                return states
            request.page_token = page.next_page_token

    async def owners(self) -> list[Owner]:
        """How much each owner has in the state store. This takes the admin key."""
        listed = await self._connection.call(wire.ListOwnersRequest(), wire.ListOwnersResponse)
        return [Owner(name=usage.owner, states=usage.states, bytes=usage.bytes) for usage in listed.owners]

    async def delete_state(self, state: State | str, *, owner: str | None = None) -> None:
        """Requests that are running from the state, and states that were made from it, are not affected."""
        request = wire.DeleteStateRequest(id=state_id(state), owner=owner)
        await self._connection.remove(request, wire.DeleteStateResponse)

    async def expire_state(self, state: State | str, ttl: Seconds | None) -> State:
        """Has the state deleted that long from now, or never."""
        request = wire.ExpireStateRequest(id=state_id(state), ttl_seconds=requests.whole_seconds(ttl))
        return responses.state((await self._connection.call(request, wire.ExpireStateResponse)).state)

    async def export_state(self, state: State | str, *, with_tokens: bool = False) -> bytes:
        """The state's file. With its tokens it holds the text, and other weights with that tokenizer can import it."""
        request = wire.ExportStateRequest(id=state_id(state), with_tokens=with_tokens)
        exchange = Exchange(self._connection, request, wire.ExportStateResponse)
        return b"".join(part.chunk for part in await exchange.all())

    async def import_state(
        self, file: bytes, *, name: str | None = None, model: str | None = None, **options: Unpack[SaveOptions]
    ) -> State:
        """Takes the contents of an exported file, or of a tuned state's `.pth` or `.st`."""
        if not isinstance(file, bytes):
            raise TypeError(f"import_state takes a file's bytes, not {type(file).__name__}")
        upload = functools.partial(requests.upload, file, requests.save_options(name, options), model or self._model)
        imported = await self._connection.call(upload, wire.ImportStateResponse)
        return responses.state(imported.state)

    async def close(self) -> None:
        """Cancels the calls that are running, and disconnects."""
        await self._connection.coordinators.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def generate(connection: Connection, request: wire.GenerateRequest) -> Reply:
    response = await connection.call(request, wire.GenerateResponse, Repeat.of(request))
    return responses.reply([response, *response.others])
