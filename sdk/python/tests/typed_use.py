"""Checked by mypy and never run. With --strict, an ignore that hides no error is itself an error."""

import skein
from typing_extensions import assert_type


def blocking(client: skein.Client) -> None:
    assert_type(client.chat("Hi", think="low", temperature=0), skein.Reply)
    assert_type(next(client.generate_stream([1, 2], max_tokens=3)), skein.Piece)
    assert_type(client.with_timeout(5).states(), list[skein.State])
    assert_type(client.with_model("chat").load_model("small", "1.5b", quant="int8"), skein.Model)
    assert_type(client.create_state("Hi", name="hi", ttl=60, replace=True), skein.State)
    client.load_model("small", "1.5b", seed=1)  # type: ignore[call-arg]
    client.chat("Hi", temprature=0)  # type: ignore[call-arg]
    client.generate("Hi", think=True)  # type: ignore[call-arg]
    client.chat([{"role": "robot", "content": "Hi"}])  # type: ignore[typeddict-item]


async def suspending(client: skein.AsyncClient) -> None:
    assert_type(await client.with_timeout(5).chat("Hi"), skein.Reply)
    async with client.chat_stream("Hi") as stream:
        async for piece in stream:
            assert_type(piece, skein.Piece)
