"""Every call, written once. `_blocking` makes the blocking client from these."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from typing_extensions import Self, Unpack

from . import _requests as requests
from . import _responses as responses
from ._channel import AsyncChannel, Channel
from ._connection import Connection, Exchange
from ._errors import Error
from ._requests import ChatOptions, Options, Prompt, Seconds, Text, state_id
from ._stream import AsyncStream
from ._target import Pem, Target
from ._types import Message, Model, Ranking, Reply, Score, State, Status, Tool, Usage
from .v1 import inference_pb2 as wire


class BaseClient:
    _channel: ClassVar[type[Channel]]

    def __init__(
        self,
        address: str | None = None,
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
            address: `HOST:PORT`, or `https://HOST:PORT` for TLS with a public authority. Default: `SKEIN_SERVER`, or
                else 127.0.0.1:7450.
            api_key: A key, or `@FILE`. Default: `SKEIN_API_KEY`.
            timeout: The deadline of each call, with its retries and its whole stream. Default: none.
            retries: How often a call is repeated while the server is away or full.
            tls_ca: Use TLS, and trust these certificates: a PEM file, or its bytes. Default: `SKEIN_TLS_CA`.
            tls_cert: A certificate chain, for a server that asks for one. Default: `SKEIN_TLS_CERT`.
            tls_key: Its private key. Default: `SKEIN_TLS_KEY`.
            tls_name: The name in the server's certificate, if that is not the host. Default: `SKEIN_TLS_NAME`.
        """
        target = Target(address, api_key, tls_ca, tls_cert, tls_key, tls_name)
        self._connection = Connection(self._channel(target), target.address, None, retries)
        self._set_timeout(timeout)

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
        return await generate(self._connection, requests.generate(requests.turns(messages), options))

    def chat_stream(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> AsyncStream:
        """Gives the answer in pieces, as it is generated."""
        return AsyncStream(self._connection, requests.generate(requests.turns(messages), options))

    async def generate(self, prompt: Text = "", **options: Unpack[Options]) -> Reply:
        """Continues text or token ids as they are, with no chat format."""
        return await generate(self._connection, requests.generate(prompt, options))

    def generate_stream(self, prompt: Text = "", **options: Unpack[Options]) -> AsyncStream:
        """Gives the continuation in pieces, as it is generated."""
        return AsyncStream(self._connection, requests.generate(prompt, options))

    async def render(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> str:
        """The text that the model would read for these messages, after any state."""
        request = wire.RenderPromptRequest(request=requests.generate(prompt, options))
        return (await self._connection.call(request, wire.RenderPromptResponse)).text

    async def score(self, text: Text, *, state: State | str | None = None, top_logprobs: int | None = None) -> Score:
        """The log-probability of each token. All of a text is scored; of ids with no state, all but the first."""
        request = wire.ScoreRequest(**requests.text_field(text), state=state_id(state), top_logprobs=top_logprobs)
        score = await self._connection.call(request, wire.ScoreResponse)
        ranked, usage = responses.ranked(score.ranked), responses.flat(Usage, score.usage)
        return Score(tokens=list(score.tokens), logprobs=list(score.logprobs), ranked=ranked, usage=usage)

    async def rank(self, context: Prompt, continuations: Sequence[str], *, state: State | str | None = None) -> Ranking:
        """Scores several continuations of a text, or answers to a chat. The context is read once."""
        texts = requests.several(continuations, "continuations")
        request = wire.RankRequest(**requests.prompt_field(context, {}), continuations=texts, state=state_id(state))
        ranking = await self._connection.call(request, wire.RankResponse)
        logprobs = {text: scored.logprob for text, scored in zip(texts, ranking.continuations, strict=True)}
        return Ranking(best=texts[ranking.best], logprobs=logprobs, usage=responses.flat(Usage, ranking.usage))

    async def embed(
        self, inputs: Sequence[Text], *, layer: int = -1, normalize: bool = False, state: State | str | None = None
    ) -> list[list[float]]:
        """The hidden vector after `layer`, at the last token of each input."""
        parts = map(requests.text_field, requests.several(inputs, "inputs"))
        request = wire.EmbedRequest(inputs=parts, layer=layer, normalize=normalize, state=state_id(state))
        return [list(each.values) for each in (await self._connection.call(request, wire.EmbedResponse)).embeddings]

    async def tokenize(self, text: str) -> list[int]:
        """The ids of a text, in the model's vocabulary."""
        return list((await self._connection.call(wire.TokenizeRequest(text=text), wire.TokenizeResponse)).tokens)

    async def model(self) -> Model:
        """Describes the model."""
        return responses.flat(Model, await self._connection.call(wire.GetModelRequest(), wire.GetModelResponse))

    async def status(self) -> Status:
        """Describes the load."""
        return responses.flat(Status, await self._connection.call(wire.GetStatusRequest(), wire.GetStatusResponse))

    async def create_state(
        self,
        prompt: Prompt,
        *,
        name: str | None = None,
        ttl: Seconds | None = None,
        state: State | str | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> State:
        """Reads text, token ids or messages, perhaps after another state, and saves the state after them."""
        body = requests.prompt_field(prompt, {"tools": tools})
        if tools and "chat" not in body:
            raise TypeError("tools belong to a chat, so the prompt must be a list of messages")
        request = wire.CreateStateRequest(**body, state=state_id(state), save=requests.save_options(name, ttl))
        return responses.state((await self._connection.call(request, wire.CreateStateResponse)).state)

    async def state(self, state: State | str) -> State:
        """Describes one state, as it is now."""
        request = wire.GetStateRequest(id=state_id(state))
        return responses.state((await self._connection.call(request, wire.GetStateResponse)).state)

    async def states(self) -> list[State]:
        """All of this key's states, by id."""
        request, states = wire.ListStatesRequest(), list[State]()
        while True:
            page = await self._connection.call(request, wire.ListStatesResponse)
            states.extend(map(responses.state, page.states))
            if not page.next_page_token:
                return states
            request.page_token = page.next_page_token

    async def delete_state(self, state: State | str) -> None:
        """Requests that are running from the state, and states that were made from it, are not affected."""
        exchange = Exchange(self._connection, wire.DeleteStateRequest(id=state_id(state)), wire.DeleteStateResponse)
        try:
            await exchange.only()
        except Error as error:
            # If it is gone at a later try, an earlier one got through.
            if not (error.code == "NOT_FOUND" and exchange.retried):
                raise

    async def expire_state(self, state: State | str, ttl: Seconds | None) -> State:
        """Has the state deleted that long from now, or never."""
        request = wire.ExpireStateRequest(id=state_id(state), ttl_seconds=requests.whole_seconds(ttl))
        return responses.state((await self._connection.call(request, wire.ExpireStateResponse)).state)

    async def export_state(self, state: State | str) -> bytes:
        """The state's file."""
        exchange = Exchange(self._connection, wire.ExportStateRequest(id=state_id(state)), wire.ExportStateResponse)
        return b"".join(part.chunk for part in await exchange.all())

    async def import_state(self, file: bytes, *, name: str | None = None, ttl: Seconds | None = None) -> State:
        """Takes the contents of an exported file, or of a tuned state's `.pth` or `.st`."""
        if not isinstance(file, bytes):
            raise TypeError(f"import_state takes a file's bytes, not {type(file).__name__}")
        save = requests.save_options(name, ttl)
        imported = await self._connection.call(lambda: requests.upload(file, save), wire.ImportStateResponse)
        return responses.state(imported.state)

    async def close(self) -> None:
        """Cancels the calls that are running, and disconnects."""
        await self._connection.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def generate(connection: Connection, request: wire.GenerateRequest) -> Reply:
    response = await connection.call(request, wire.GenerateResponse)
    return responses.reply([response, *response.others])
