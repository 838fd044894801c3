"""Faults come from a relay in front of a real server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import grpc
import pytest
import skein
from pool import COUNT_TO_10
from skein.v1 import inference_pb2 as wire


class Fault(NamedTuple):
    code: str = "UNAVAILABLE"
    # How many responses get through. With `None`, the server never sees the call.
    after: int | None = None
    trailers: tuple = ()


class Relay(grpc.GenericRpcHandler):
    """Each call takes the next of `script`: a fault, or a list of responses to give in the server's place."""

    def __init__(self, upstream):
        self.upstream, self.script, self.calls = upstream, [], []

    def service(self, details):
        def relay(requests, context):
            self.calls.append(list(requests))
            step = self.script.pop(0) if self.script else None
            if isinstance(step, list):
                for response in step:
                    if isinstance(response, Fault):
                        context.abort(grpc.StatusCode[response.code], "a scripted fault")
                    yield response.SerializeToString()
                return
            if step is None or step.after is not None:
                try:
                    responses = list(self.upstream.stream_stream(details.method)(iter(self.calls[-1])))
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())
                yield from islice(responses, step and step.after)
            if step:
                context.set_trailing_metadata(step.trailers)
                context.abort(grpc.StatusCode[step.code], "a scripted fault")

        return grpc.stream_stream_rpc_method_handler(relay)


@pytest.fixture
def relay(server):
    with grpc.insecure_channel(server) as upstream, ThreadPoolExecutor(2) as threads:
        relay = Relay(upstream)
        front = grpc.server(threads, [relay])
        relay.address = f"127.0.0.1:{front.add_insecure_port('127.0.0.1:0')}"
        front.start()
        yield relay
        front.stop(None).wait()


@pytest.fixture
def client(connect, relay):
    return connect(relay.address)


def test_tries_again_while_the_server_is_away_or_full(client, relay):
    relay.script = [Fault("UNAVAILABLE"), Fault("RESOURCE_EXHAUSTED")]
    assert client.chat_stream("Count to 10.").reply().text == COUNT_TO_10
    assert len(relay.calls) == 3


@pytest.mark.parametrize(
    ("fault", "tries"),
    [
        (Fault(), 2),
        (Fault("INTERNAL"), 1),
        (Fault("RESOURCE_EXHAUSTED", trailers=(("grpc-retry-pushback-ms", "-1"),)), 1),
    ],
)
def test_gives_up(connect, relay, fault, tries):
    relay.script = [fault] * 3
    with pytest.raises(skein.Error, match="a scripted fault") as failure:
        connect(relay.address, retries=1).model()
    assert (failure.value.code, failure.value.retryable, len(relay.calls)) == (fault.code, tries > 1, tries)


def test_the_deadline_covers_all_tries(connect, relay):
    relay.script = [Fault()] * 100
    with pytest.raises(skein.Error) as failure:
        connect(relay.address, retries=99, timeout=0.5).model()
    assert failure.value.code == "DEADLINE_EXCEEDED"


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 2, "top_p": 1, "frequency_penalty": 1, "max_tokens": 30, "top_logprobs": 1},
        {"think": True, "stop": "9, 10", "return_token_ids": True},
        {"regex": "[a-f]{30}", "return_token_ids": True},
    ],
)
def test_a_stream_goes_on_after_more_breaks_than_it_has_retries(client, relay, options):
    def comparable(reply):
        usage = replace(reply.usage, cached_tokens=0)
        return replace(reply, usage=usage, others=list(map(comparable, reply.others)))

    whole = client.chat("Count to 20.", seed=1, **options)
    relay.script = [Fault(after=1), Fault(after=2), Fault(), Fault(after=1), Fault(after=1)]
    assert comparable(client.chat_stream("Count to 20.", seed=1, **options).reply()) == comparable(whole)
    assert wire.GenerateStreamRequest.FromString(*relay.calls[-1]).resume.replies


def test_a_break_after_the_last_piece_is_no_error(client, relay):
    relay.script = [Fault(after=1000)]
    assert client.chat_stream("Count to 10.").reply().text == COUNT_TO_10
    assert len(relay.calls) == 1


@pytest.mark.parametrize("script", [[Fault("RESOURCE_EXHAUSTED", after=1)], [Fault(after=1), Fault(), Fault()]])
def test_a_stream_that_cannot_go_on_says_why(client, relay, script):
    relay.script = list(script)
    stream = client.chat_stream("Count to 30.")
    assert COUNT_TO_10.startswith(next(stream).text)
    for read in stream.__next__, stream.reply:
        with pytest.raises(skein.Error, match="a scripted fault"):
            read()
    assert len(relay.calls) == len(script)


def test_a_stream_with_no_ticket_is_not_repeated(client, relay):
    relay.script = [[wire.GenerateStreamResponse(text="1", tokens=[50]), Fault()]]
    with pytest.raises(skein.Error, match="a scripted fault"):
        client.chat_stream("Count to 10.").reply()
    assert len(relay.calls) == 1


def test_a_call_that_moves_the_name_of_its_state_is_not_repeated_once_it_may_have(client, relay):
    moving = {"state": "moving", "replace": True}
    for move in [
        lambda: client.create_state("ab", name="moving", **moving),
        lambda: client.generate("a", max_tokens=1, regex="b", save="moving", **moving),
        lambda: client.generate_stream("a", max_tokens=1, regex="b", save="moving", **moving).reply(),
    ]:
        client.create_state("Geese", name="moving", replace=True)
        relay.script = [Fault("RESOURCE_EXHAUSTED"), Fault(after=0)]
        with pytest.raises(skein.Error, match="not repeated") as failure:
            move()
        assert not failure.value.retryable
        assert client.state("moving").tokens == len("Geeseab")


def test_a_save_whose_answer_is_lost_makes_one_state(client, relay):
    file = client.export_state(client.create_state("Geese"))
    for save in [
        lambda: client.generate("It was", temperature=2, top_p=1, max_tokens=12, save=True).state,
        lambda: client.create_state("Ducks"),
        lambda: client.import_state(file),
    ]:
        before = set(client.states())
        relay.script = [Fault(after=0)]
        state = save()
        assert relay.calls[-1] == relay.calls[-2]
        assert set(client.states()) - before == {state}


def test_a_broken_export_starts_over_and_a_lost_delete_succeeds(client, relay):
    state = client.create_state("Geese")
    relay.script = [Fault(after=1)]
    assert len(client.export_state(state)) == state.bytes
    relay.script = [Fault(after=0)]
    client.delete_state(state)
    assert len(relay.calls) == 5 and state not in client.states()


def test_lists_every_page(client, relay):
    page = wire.ListStatesResponse
    relay.script = [[page(states=[{"id": "a"}], next_page_token="a")], [page(states=[{"id": "b"}])]]
    assert [state.id for state in client.states()] == ["a", "b"]
    assert wire.ListStatesRequest.FromString(*relay.calls[1]).page_token == "a"


def test_joins_the_chunks_of_a_large_file(client, relay):
    chunks = [bytes([number]) * (1 << 20) for number in range(63)]
    relay.script = [[wire.ExportStateResponse(chunk=chunk) for chunk in chunks]]
    assert client.export_state("large") == b"".join(chunks)
