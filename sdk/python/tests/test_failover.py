"""Real coordinators that die, freeze and come back."""

import signal
import socket

import openai
import pytest
import skein
from pool import PATIENCE, serve, start, user, wait_until

COUNT_TO_100 = ", ".join(map(str, range(1, 101))) + "."


@pytest.fixture
def absent():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


def test_a_call_that_reached_nobody_goes_to_the_next_address(connect, absent, server):
    def client():
        return connect([absent, server], retries=0)

    client().create_state("Geese", name="flock", replace=True)
    assert client().create_state(" fly", state="flock", name="flock", replace=True).tokens == len("Geese fly")
    with pytest.raises(skein.Error, match="nobody") as failure:
        client().delete_state("nobody")
    assert failure.value.code == "NOT_FOUND"


def test_a_call_that_a_coordinator_did_not_let_in_goes_to_the_next(connect, pool):
    connect(pool.addresses).create_state("Geese", name="flock")
    with start(*pool.options, "--state-quota-bytes=5") as outsider:
        status = connect(outsider.address).status
        wait_until(lambda: "stays out" in status().detail)
        client = connect([outsider.address, pool.leader.address], retries=0)
        assert client.create_state(" fly", state="flock", name="flock", replace=True).tokens == len("Geese fly")


def test_each_address_is_checked(connect, server):
    with pytest.raises(ValueError, match="'' is not HOST:PORT"):
        connect(f"{server},")


def test_a_stream_and_its_save_go_on_through_another_coordinator(connect, pool):
    client = connect(pool.addresses, retries=0)
    status = client.status()
    assert (status.leader, status.coordinators) == (pool.leader.address, (pool.leader.address, pool.follower.address))
    client.chat("My name is Marika.", save="chat")
    stream = client.chat_stream("Count to 100.", temperature=0, state="chat", save="chat", replace=True)
    text = next(stream).text
    pool.kill_leader(running=1)
    assert text + "".join(piece.text for piece in stream) == COUNT_TO_100
    assert stream.reply().state == client.state("chat")
    assert client.status().leader == pool.follower.address


def test_a_coordinator_that_falls_silent_is_left(pool):
    with skein.Client([pool.follower.address, pool.leader.address], retries=0, timeout=30) as client:
        assert client.model().name == "tiny"
        pool.follower.send_signal(signal.SIGSTOP)
        assert client.chat("What is 12 + 30?").text == "42"


def test_a_stream_and_a_chat_go_on_after_the_coordinator_restarts(connect, tmp_path):
    with serve("--state-store", tmp_path) as address:
        client = connect(address, retries=8)
        state = client.chat("My name is Marika.", save=True).state
        stream = client.chat_stream("Count to 100.", temperature=0)
        next(stream)
        assert client.status().running == 1
    with serve("--state-store", tmp_path, listen=address):
        assert stream.reply().text == COUNT_TO_100
        assert client.chat("What is my name?", state=state).text == "Your name is Marika."


def test_plain_openai_streams_through_a_follower_outlive_the_leader(pool):
    digits = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 130, "maxItems": 130}
    schema = {"type": "object", "properties": {"digits": digits}, "required": ["digits"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "note", "parameters": schema, "strict": True}}
    shared = {"model": "tiny", "seed": 7, "stream": True, "stream_options": {"include_usage": True}}
    requests = [
        {
            "messages": user("Tell me a story."),
            "max_tokens": 300,
            "top_p": 1,
            "frequency_penalty": 0.01,
            "extra_body": {"min_tokens": 300},
        },
        {
            "messages": user("Note some digits."),
            "tools": [tool],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
    ]

    def outcome(chunks):
        *chunks, last = chunks
        assert len({chunk.id for chunk in chunks}) == 1
        deltas = [chunk.choices[0].delta for chunk in chunks]
        calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
        return "".join(delta.content or "" for delta in deltas), calls, chunks[-1].choices[0].finish_reason, last.usage

    with openai.OpenAI(
        base_url=f"http://{pool.follower.address}/v1", api_key="-", max_retries=0, timeout=PATIENCE
    ) as api:
        streams = [api.chat.completions.create(**shared, **request) for request in requests]
        begun = [next(stream) for stream in streams]
        pool.kill_leader(running=2)
        broken = [outcome([first, *stream]) for first, stream in zip(begun, streams, strict=True)]
        streams = [api.chat.completions.create(**shared, **request) for request in requests]
        assert broken == list(map(outcome, streams))
    (story, *_), (_, calls, reason, _) = broken
    assert len(story) > 250 and (calls[0].name, reason) == ("note", "tool_calls")
